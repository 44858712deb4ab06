"""What Parquet and Arrow files share: how they are opened, and how some of their rows are taken."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

import numpy as np

from dataworkers.core.libraries import require
from dataworkers.core.position import ENDLESS
from dataworkers.formats.compression import COMPRESSED_START
from dataworkers.formats.files import open_stored
from dataworkers.formats.problems import File, damaged, name_of
from dataworkers.formats.records import Blocks, Query, RecordBlock

if TYPE_CHECKING:
    from pyarrow import DataType, RecordBatch

_TAIL_BYTES = 2**14
_AWKWARD_TYPE = re.compile(r"_view|dictionary<")


class Columnar(NamedTuple):
    """An open Parquet or Arrow file."""

    name: str  # for messages
    source: Any  # for pyarrow
    nbytes: int
    head: bytes
    tail: bytes  # It has some of the index, and so stands for the file in checksums.


@contextmanager
def open_columnar(file: File, kind: str) -> Iterator[Columnar]:
    """Open a file of that `kind`, and name it in any error that pyarrow raises meanwhile."""
    arrow, name = require("pyarrow", "formats", f"Reading {kind}"), name_of(file)
    with open_stored(file, streaming=False) as stored:
        if COMPRESSED_START.match(head := stored.read(10)):
            raise ValueError(f"{name} is compressed whole, and {kind} needs to seek. Unpack it")
        size = stored.seek(0, io.SEEK_END)
        tail = stored.read(size - stored.seek(max(size - _TAIL_BYTES, 0)))
        stored.seek(0)
        # pyarrow reads a file of its own without taking the interpreter's lock.
        source = stored if "://" in os.fspath(file) else arrow.OSFile(os.fsencode(stored.name))
        try:
            with closing(source):
                yield Columnar(name, source, size, head, tail)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if failure := getattr(stored.raw, "failure", None):
                raise failure from None
            is_of_system = isinstance(error, OSError) and error.errno is not None
            if is_of_system or isinstance(error, (MemoryError, NotImplementedError)):
                error.add_note(f"while reading {name}")
                raise
            if tail.endswith(b"PARE") or "crypt" in str(error):
                raise ValueError(f"{name} is encrypted; decrypt it in a read of your own") from None
            # pyarrow reports much damage as an OSError, which would be tried again.
            raise damaged(name, f"it is not valid {kind} ({str(error).strip()})") from None


def first_row(query: Query) -> int:
    """Return the number in the whole file of the first row that `query` asks for."""
    return query.start + (query.span[0] if query.span else 0)


def blocks_of(batches: Iterator[tuple[int, RecordBatch]], query: Query, stamp: bytes) -> Blocks:
    """Take the query's span from batches that each come with the number of their first row."""
    low, high = query.span or (0, ENDLESS)
    checksum = np.uint32(crc32(stamp + repr(query.span).encode()))
    for first, batch in batches:
        start, stop = max(first, low), min(first + len(batch), high)
        if start < stop:
            own = batch.slice(start - first, stop - start)
            _check_text(own)
            if _AWKWARD_TYPE.search(own.schema.to_string()):
                arrow = sys.modules["pyarrow"]
                # Views cannot be taken by their codes, so they are replaced first.
                for decodes in (False, True):
                    own = own.cast(arrow.schema(_reorderable(arrow.struct(own.schema), decodes)))
            yield RecordBlock(start - low, own, np.broadcast_to(checksum, len(own)), start)
        if stop == high:
            return


def _reorderable(kind: DataType, decodes: bool) -> DataType:
    """Return a type for the same values, in which pyarrow can join and reorder any rows.

    polars writes text as views, which it cannot reorder. Categories become their values, as
    every join of rows would otherwise go through all of them, and narrow codes would overflow.
    """
    arrow = sys.modules["pyarrow"]
    if arrow.types.is_dictionary(kind):
        values = _reorderable(kind.value_type, decodes)
        return values if decodes else arrow.dictionary(kind.index_type, values, kind.ordered)
    fields = [kind.field(number) for number in range(kind.num_fields)]
    fields = [field.with_type(_reorderable(field.type, decodes)) for field in fields]
    if arrow.types.is_struct(kind):
        return arrow.struct(fields)
    if arrow.types.is_list(kind) or arrow.types.is_large_list(kind):
        return arrow.large_list(fields[0])
    if arrow.types.is_fixed_size_list(kind):
        return arrow.list_(fields[0], kind.list_size)
    plain = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}
    return plain.get(str(kind), kind)


def _check_text(batch: RecordBatch) -> None:
    """Raise `UnicodeDecodeError` for damaged text now, while the error can still name the file."""
    try:
        batch.validate(full=True)
    except ValueError:
        batch.to_pylist()  # Validation alone would also refuse odd values that Python can hold.
