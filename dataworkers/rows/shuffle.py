"""The stage that shuffles a split's rows, one window after another.

Its mark is the reader's from before the window in hand, with a `window`: its `number`, and once
some of it has been taken, its `size`, the key at its `end` and how many rows are `taken`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.chunk import Chunk
from dataworkers.batching.measured import WithLayout
from dataworkers.core.permutation import Permutation
from dataworkers.core.results import Notes
from dataworkers.errors import StateError
from dataworkers.rows.blocks import Block, Sample, join_blocks
from dataworkers.rows.notices import Notices
from dataworkers.rows.queue import LazyMark, Mark, RowQueue, Run
from dataworkers.rows.reader import CHANGED
from dataworkers.state.migrations import rest_of_old_shuffle

_FEWEST_SPLITS, _FLOOR = 8, 128
# With shuffle=True, a rank holds rows of about so many bytes, and at most so many of them.
_DEFAULT_BYTES, _MOST_SAMPLES, _MOST_ROWS_OF_COLUMNS = 2**26, 2**13, 2**17
_SIZED, _BYTES_OF_AN_OBJECT = 16, 2**16


class WindowSize(NamedTuple):
    rows: int  # the N of shuffle=N, or 0 to go by the size of the first rows
    splits: int  # that share those
    sources: int

    def of(self, rows: int) -> int:
        """Return one window's share of `rows`. It has a floor, so that many splits still mix."""
        share = max(rows / self.splits, min(rows / _FEWEST_SPLITS, _FLOOR))
        return -int(-share // self.sources)


class Shuffle:
    def __init__(
        self,
        rows: RowQueue,
        size: WindowSize,
        key: Callable[[int], int],
        mark: Mark,
        cut_at: int,
        notices: Notices,
    ) -> None:
        """`key` gives that of a window by its number. Longer rows than `cut_at` go in as pieces."""
        self._rows, self._size, self._key, self._cut_at = rows, size, key, cut_at
        self._notices = notices
        self._saved: dict[str, Any] = mark.get("window", {})
        self._number: int = self._saved.get("number", 0)

    def read(self, need: int) -> Run | None:
        while True:
            rows, saved, before = self._rows, self._saved, self._rows.mark
            size = saved.get("size") or self._size.of(self._size.rows or self._default_rows())
            if not (size := min(rows.require(size), size)) and not saved.get("size"):
                return None
            block = join_blocks(rows.take(size)) if size else None
            if block is None or ("end" in saved and saved["end"] != _end_of(rows.mark())):
                raise StateError(f"the rows that were being shuffled have changed. {CHANGED}")
            window = {**saved, "number": self._number, "size": size}
            if self._cut_at and "old" not in saved:
                block = _in_pieces(block, self._cut_at)
            if "old" in saved:
                provenance, row = next(block.sources())
                rest, starts = rest_of_old_shuffle(saved["old"], size, provenance.key(row))
                order = np.array(rest, np.int64)
                for row, start in starts.items():
                    block.values[row] = block.values[row]._replace(start=start)
            else:
                order = Permutation(len(block), self._key(self._number)).take(0, len(block))
            self._saved, self._number = {}, self._number + 1
            order = order[saved.get("taken", 0) :]
            if saved:  # A chunk that failed before a delivered row has been counted.
                self._notices.add_to(Notes(), np.delete(block.ids, order).tolist())
            if len(order):
                return Run(block.take(order), partial(_mark, before, rows.mark, window, len(order)))

    def _default_rows(self) -> int:
        """Choose how many rows to shuffle by the data alone, so that all back ends agree."""
        if not self._rows.require(_SIZED):
            return 1
        values = join_blocks(self._rows.peek(min(self._rows.rows, _SIZED))).values
        if type(values) is Chunk:
            nbytes = plain_bytes(values.fields)
        else:
            nbytes = sum(
                map(plain_bytes, values if type(values) is list else values.as_table().to_pylist())
            )
        most = _MOST_SAMPLES if type(values) is list else _MOST_ROWS_OF_COLUMNS
        return max(min(_DEFAULT_BYTES * len(values) // (nbytes + 1), most), _SIZED)


def plain_bytes(value: Any) -> int:
    """Estimate a value's bytes. Unlike `size_of`, this is the same in any process."""
    if type(value) is Sample:
        value = value.value
    if type(value) is WithLayout:
        value = value.sample
    if nest.is_array(value):
        return int(value.nbytes)
    if isinstance(value, (str, bytes)):
        return len(value)
    if value is None or isinstance(value, nest.NUMBERS):
        return 8
    if type(value) is list and value and isinstance(value[0], nest.NUMBERS):
        return 8 * len(value)
    members = value if type(value) is list else (nest.members(value) or (None, None))[1]
    return _BYTES_OF_AN_OBJECT if members is None else sum(map(plain_bytes, members))


def _in_pieces(block: Block, length: int) -> Block:
    """Cut long sequences into pieces, which would otherwise all come together and in order."""
    samples, counts = [], np.ones(len(block), np.int64)
    for row, sample in enumerate(block.values):
        if type(sample) is Sample and sample.length > length:
            counts[row] = len(starts := range(0, sample.length, length))
            samples += [sample.steps(at, min(at + length, sample.length)) for at in starts]
        else:
            samples.append(sample)
    return Block(samples, block.ids.repeat(counts), block.provenances)


def _end_of(mark: Mark) -> list[int]:
    return list(mark["done"][-1])


def _mark(before: LazyMark, after: LazyMark, window: dict[str, Any], rows: int, count: int) -> Mark:
    end = after()
    if count == rows:
        return {**end, "window": {"number": window["number"] + 1}}
    start, taken = before(), window.get("taken", 0) + count
    checks = [check for check in start.get("checks", ()) if check not in end["checks"]]
    window = {**window, "end": _end_of(end), "taken": taken}
    return {**start, "round": end["round"], "checks": checks + end["checks"], "window": window}
