"""`Shards`: the records of many files, read where they lie."""

from __future__ import annotations

import bisect
import copy
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dataworkers.batching.collators import Collator
from dataworkers.batching.pad import pads_by_itself
from dataworkers.batching.records import RecordCollator
from dataworkers.core.checks import check_callable
from dataworkers.core.permutation import Use, make_key
from dataworkers.formats.listing import expand_listed, list_files
from dataworkers.formats.partitions import find_partitions
from dataworkers.formats.problems import checked_names
from dataworkers.formats.tables import by_extension, check_extensions, is_format
from dataworkers.options import Options
from dataworkers.rows.schedule import RowSchedule
from dataworkers.sources.corpus import Corpus, portable_names
from dataworkers.sources.pipeline import Pipeline, code_for, collator_for
from dataworkers.sources.selection import Selection
from dataworkers.sources.shard_deal import ShardRows, described

ADVICE = "Each split reads one shard at a time, so more workers may also need more splits."


class Shards:
    """The records of `files`, read in parallel.

    `shuffle` permutes the files each epoch, and then their samples within windows.

    Args:
        files: A list of anything, or a glob or a folder, whose matches are taken in sorted order.
        read: Yields the records of one file. By default its extension picks one of `dw.formats`.
        columns: The only ones to read. A file that lacks one gives nulls.
        fill: For some columns, the value that stands in for a null.
        storage_options: For fsspec, to list and read URLs.
    """

    def __init__(
        self,
        files: Sequence[Any] | str | os.PathLike[str],
        read: Callable[[Any], Any] | None = None,
        *,
        columns: Sequence[str] | None = None,
        fill: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.read = by_extension if read is None else read
        check_callable("Shards' read", self.read, "file")
        columns, is_ours = checked_names("columns", columns), is_format(self.read)
        if not isinstance(fill, Mapping | None):
            raise TypeError(f'fill must be a dict by column, as in {{"age": -1}}, not {fill!r}')
        if (columns or fill) and not is_ours:
            raise TypeError("columns and fill are for dw.formats; do the same in your own read")
        given: str | os.PathLike[str] = ""
        if isinstance(files, (str, os.PathLike)):
            # Only the user's own `read` needs a `Path` for each file, which is slow to make.
            given = os.fspath(files) if read is None else files
            files = list_files(given, storage_options)
        elif not isinstance(files, Sequence) or isinstance(files, bytes):
            # A set or `Path.glob` may have another order on each rank, which would lose samples.
            raise TypeError(
                f"files must be a list, a glob or a folder, not {type(files).__name__}; "
                "pass sorted(files)"
            )
        elif is_ours:
            files = expand_listed(files, storage_options)
        if not files:
            raise ValueError("files is empty; Shards needs at least one")
        if read is None:
            check_extensions(files)
        corpus = Corpus(
            tuple(files),
            portable_names(files),
            self.read if is_ours else None,
            storage_options,
            columns,
            dict(fill or {}),
            find_partitions(files, given) if is_ours else {},
        )
        self._adopt(replace(corpus, types=corpus.types_of([*(columns or ()), *corpus.fill])))

    def _adopt(self, corpus: Corpus) -> None:
        self.corpus, self.files = corpus, corpus.files
        # It is taken now, since reading may change an object that stands for a file.
        self.described = described(corpus.names)

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        options = replace(options, tuned=False)  # Parking a worker would reopen its shards.
        code, weak = code_for(options, [self], collator_for_shards(options, [self]))
        rows = ShardRows(self.corpus, self.described)
        schedule = RowSchedule(weak, [rows], may_grow=True, count_rows=rows.count_rows)
        pipeline = Pipeline(options, code, schedule, fetching=[self.read], advice=ADVICE)
        pipeline.is_named_by = lambda _, saved: rows.is_named_by(saved)
        return pipeline

    def __dataworkers_split__(
        self, fractions: list[float], *, seed: int, shuffle: bool, by: str | None
    ) -> list[Shards]:
        corpus, edges = self.corpus, [0.0, *itertools.accumulate(fractions[:-1]), 1.0]
        if shuffle:
            if by is not None and corpus.read is not None:
                corpus = replace(corpus, types={**corpus.types_of([by]), **corpus.types})
            # A part may be split again, with the same seed.
            key = make_key(Use.PARTS, seed, len(corpus.selections))
            parts = [
                replace(corpus, selections=[*corpus.selections, Selection(low, high, key, by)])
                for low, high in itertools.pairwise(edges)
            ]
        elif by is not None:
            raise ValueError(
                "the rows of one key need not be consecutive, so by needs shuffle=True"
            )
        else:
            parts = _consecutive_parts(corpus, edges)
        for part, fraction in zip(parts, fractions, strict=True):
            if _is_empty(part):
                units = "rows" if by is None else "keys"
                raise ValueError(
                    f"a part of {fraction} would be empty, as the {units} are too few; raise its "
                    "fraction, or try another seed"
                )
        twins = [copy.copy(self) for _ in parts]
        for twin, part in zip(twins, parts, strict=True):
            twin._adopt(part)
        return twins


def _is_empty(part: Corpus) -> bool:
    if part.selections:  # The user's own `read` runs only in a loader.
        return part.read is not None and not part.keeps_any()
    return len(part.files) == 1 and part.rows[0] >= part.rows[1]


def _consecutive_parts(corpus: Corpus, edges: Sequence[float]) -> list[Corpus]:
    lengths = None if corpus.selections else corpus.lengths(range(len(corpus.files)))
    if lengths is None:
        raise ValueError(
            "with shuffle=False, split must know the rows of Shards, which only Parquet and Arrow "
            "files state, and only before a shuffled split; make a Shards of each part's files"
        )
    starts = list(itertools.accumulate(lengths, initial=0))
    low, high = corpus.rows[0], min(starts[-1], starts[-2] + corpus.rows[1])
    parts = []
    for start, stop in itertools.pairwise(low + round(edge * (high - low)) for edge in edges):
        first = min(bisect.bisect_right(starts, start), len(lengths)) - 1
        last = max(bisect.bisect_left(starts, stop) - 1, first)
        own, rows = slice(first, last + 1), (start - starts[first], stop - starts[last])
        parts.append(replace(corpus, files=corpus.files[own], names=corpus.names[own], rows=rows))
    return parts


def collator_for_shards(options: Options, sources: Sequence[object]) -> Collator:
    """Choose the collator for sources that may be `Shards`.

    Records that only our code has touched are joined as the columns of a table are.
    """
    usual, pad = collator_for(options), options.collate
    ours = [one.corpus for one in sources if isinstance(one, Shards) and one.corpus.read]
    are_ours, finders = len(ours) == len(sources), [corpus.number_keys for corpus in ours]
    if not are_ours or options.map or options.batching is not None or options.batch_axes != 0:
        return usual
    return RecordCollator(usual, pad, finders) if pad is None or pads_by_itself(pad) else usual
