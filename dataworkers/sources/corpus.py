"""`Corpus`: the files of a `Shards`, and what is taken from each. It has no user's code."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.checksums import checksum
from dataworkers.core.position import ENDLESS
from dataworkers.core.reading import reading_alone
from dataworkers.formats.partitions import Partitions, folder_of
from dataworkers.formats.problems import name_of
from dataworkers.formats.records import Blocks, FileExtent, Query, RecordBlock, Records, Span
from dataworkers.formats.remote import with_options
from dataworkers.formats.tables import Read
from dataworkers.sources.selection import Selection

if TYPE_CHECKING:
    from pyarrow import Array, DataType, RecordBatch

WHOLE: Span = (0, ENDLESS)
_MOST_SEARCHED = 16  # files, for a column that the first lacks
_TYPED_RECORDS = 1000
_MEASURED_AT_ONCE = 16  # files, as each may wait for a store


@dataclass(frozen=True)
class Corpus:
    files: Sequence[Any]
    names: Sequence[Any]  # of the files, and the same wherever they lie
    read: Read | None  # unless it is the user's
    storage_options: Mapping[str, Any] | None = field(repr=False)
    columns: Sequence[str] | None
    fill: Mapping[str, Any]
    partitions: Partitions
    types: Mapping[str, DataType | None] = field(default_factory=dict)  # for files that lack them
    selections: Sequence[Selection] = ()
    rows: Span = WHOLE  # from that row of the first file up to that row of the last

    def address(self, shard: int) -> Any:
        return with_options(self.files[shard], self.storage_options)

    def span_of(self, shard: int) -> Span:
        low, high = self.rows
        return 0 if shard else low, ENDLESS if shard + 1 < len(self.files) else high

    def _records(self, shard: int) -> Records:
        assert self.read is not None
        return self.read(self.address(shard))

    # Looking at files

    def measure(self, shard: int) -> FileExtent:
        with reading_alone():
            return self._records(shard).measure()

    def lengths(self, shards: Collection[int]) -> list[int] | None:
        """The rows of each of these whole files, or None unless they all state that."""
        if self.read is None or not all(self._records(shard).is_columnar for shard in shards):
            return None
        with ThreadPoolExecutor(_MEASURED_AT_ONCE) as pool:
            lengths = list(pool.map(self._length_of, shards))
        return None if -1 in lengths else lengths

    def _length_of(self, shard: int) -> int:
        extent = self.measure(shard)
        return -1 if extent.schema is None else extent.length

    def count_before(self, shard: int, section: int) -> int:
        """Count the records before a section by reading them all. Bad records count too."""
        with reading_alone() as bad:
            blocks = self._records(shard).blocks(0, None, (0, section), ())
            return sum(len(block.records) for block in blocks) + len(bad)

    def types_of(self, names: Sequence[str]) -> dict[str, DataType | None]:
        """Look for these columns at the start of a few files, and refuse one that is in none."""
        found: dict[str, DataType | None]
        found = {key: _type_of(values) for key, values in self._partition_values().items()}
        count = len(self.files)
        for shard in sorted({(count - 1) * n // _MOST_SEARCHED for n in range(_MOST_SEARCHED + 1)}):
            if found.keys() >= set(names):
                break
            found = self._columns_of(shard, names) | found
        for name in names:
            if name not in found and not (name in self.fill and name in (self.columns or ())):
                raise ValueError(
                    f"Shards finds no column {name!r}; {name_of(self.files[0])} has "
                    f"{list(self._columns_of(0, None))}. If it is only rare, name it in both "
                    "columns and fill"
                )
        return found

    def _partition_values(self) -> dict[str, list[Any]]:
        folders = self.partitions.values()
        return {key: [own[key] for own in folders] for key in next(iter(folders), ())}

    def _columns_of(self, shard: int, names: Sequence[str] | None) -> dict[str, DataType | None]:
        with reading_alone(), closing(self._records(shard)) as records:
            if (schema := records.measure().schema if records.is_columnar else None) is None:
                first = next(records.blocks(0, columns=names), RecordBlock(0, [], ())).records
                if isinstance(first, list):
                    return {key: None for one in first if type(one) is dict for key in one}
                schema = first.schema
        return dict(zip(schema.names, schema.types, strict=True))

    def number_keys(self) -> set[str]:
        """The keys that have a number in the first records, if the first file states no types."""
        with reading_alone(), closing(self._records(0)) as records:
            first = islice(records, 0 if records.is_columnar else _TYPED_RECORDS)
            dicts = (one for one in first if type(one) is dict)
            return {key for one in dicts for key in one if type(one[key]) in (int, float)}

    def keeps_any(self) -> bool:
        """Whether the selections keep any record, which is found by reading until one does.

        Files may be sorted, so the first block of every file is tried before the rest of any.
        """
        keys = [selection.by for selection in self.selections if selection.by is not None]
        narrow = replace(self, columns=keys or self.columns)
        shards = np.random.default_rng(0).permutation(len(self.files)).tolist()
        for most, shard in product((1, None), shards):
            with reading_alone(), closing(narrow.open(shard, self.span_of(shard))) as records:
                if any(np.any(block.kept) for block in islice(records.blocks(0), most)):
                    return True
        return False

    # Reading

    def open(self, shard: int, span: Span | None) -> Records:
        """Return the records of a file that has one of our formats."""
        return Records(partial(self._blocks, shard, span))

    def kept(self, shard: int, place: int, records: list[Any] | RecordBatch) -> NDArray[np.bool_]:
        """Say for each of these records whether every selection keeps it."""
        salt = checksum(self.names[shard])
        kept = [selection.keeps(salt, place, records) for selection in self.selections]
        return np.asarray(np.all(kept, axis=0))

    def _blocks(self, shard: int, span: Span | None, query: Query) -> Blocks:
        keys = [selection.by for selection in self.selections if selection.by is not None]
        added = dict.fromkeys([*(self.columns or ()), *self.fill, *keys])
        needed = self.columns and list(added)
        added |= dict.fromkeys(next(iter(self.partitions.values()), ()))
        added |= self.partitions.get(folder_of(self.files[shard]), {}) if self.partitions else {}
        with closing(self._records(shard)) as whole:
            for block in whole.blocks(query.start, query.checksum, span, needed, query.is_held):
                first, records, _, place, kept = block
                if added:
                    records = self._completed(shard, records, added)
                if self.selections:
                    kept = self.kept(shard, first if place is None else place, records)
                if self.columns:
                    records = _only(records, self.columns)
                yield block._replace(records=records, kept=kept)

    def _completed(
        self, shard: int, records: list[Any] | RecordBatch, added: Mapping[str, Any]
    ) -> list[Any] | RecordBatch:
        """Give the records each column in `added` that they lack, and fill in their nulls."""
        if isinstance(records, list):
            for record in (record for record in records if type(record) is dict):
                for name, value in added.items():
                    if record.setdefault(name, value) is None and name in self.fill:
                        record[name] = copy.deepcopy(self.fill[name])
            return records
        arrow = sys.modules["pyarrow"]
        columns = dict(zip(records.schema.names, records.columns, strict=True))
        for name, value in added.items():
            if name not in columns or columns[name].type == arrow.null():
                columns[name] = arrow.repeat(
                    arrow.scalar(value, self.types.get(name)), len(records)
                )
            if self.fill.get(name) is not None:
                columns[name] = self._filled(shard, name, columns[name])
        return arrow.RecordBatch.from_pydict(columns)

    def _filled(self, shard: int, name: str, column: Array) -> Array:
        arrow, value = sys.modules["pyarrow"], self.fill[name]
        column = column.dictionary_decode() if hasattr(column, "dictionary_decode") else column
        if column.type == arrow.null():
            return arrow.repeat(value, len(column))
        try:
            scalar = arrow.scalar(value, column.type)
            if isinstance(value, float) and arrow.types.is_integer(column.type):
                scalar = arrow.scalar(value).cast(column.type)  # This one refuses to round.
            return column.fill_null(scalar)
        except (arrow.ArrowException, OverflowError, TypeError) as error:
            raise ValueError(
                f"the column {name!r} of {name_of(self.files[shard])} has the type {column.type}, "
                f"which cannot hold fill's {value!r}; choose another value"
            ) from error


def _type_of(values: list[int | str | None]) -> str:
    """Return the type that pyarrow gives a partition's column with these values."""
    if any(type(value) is str for value in values):
        return "string"
    return "int32" if all(abs(int(value or 0)) < 2**31 for value in values) else "int64"


def _only(records: list[Any] | RecordBatch, names: Sequence[str]) -> list[Any] | RecordBatch:
    if not isinstance(records, list):
        return records.select(names)
    return [{name: one[name] for name in names} if type(one) is dict else one for one in records]


def portable_names(files: Sequence[Any]) -> list[Any]:
    """Name the files without the folder that they share, and without the keys in their URLs."""
    names = [os.fspath(file) if isinstance(file, os.PathLike) else file for file in files]
    if set(map(type, names)) != {str}:
        return names
    bare = [name_of(name) if "@" in name or "?" in name else name for name in names]
    names = bare if len(set(bare)) == len(set(names)) else names  # A query may name the file.
    shared = os.path.commonprefix(names).partition("?")[0]  # noqa: RUF071
    start = max(shared.rfind("/"), shared.rfind(os.sep)) + 1
    return [name[start:] for name in names]
