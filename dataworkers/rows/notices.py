"""The stage that takes failed and dropped rows out, to be reported with the row after them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dataworkers.core.results import Broken, Notes
from dataworkers.core.unfit import Doubts
from dataworkers.rows.blocks import Block, Notice
from dataworkers.rows.queue import Mark, Run, Stage


class Notices:
    """Holds the notices of a whole rank, until a batch or the epoch's end takes them."""

    def __init__(self, max_skips: int, doubts: Doubts) -> None:
        self.by_row: dict[int, list[Notice]] = {}  # by the id of the row that they come before
        self._max_skips, self._doubts = max_skips, doubts
        self._waiting: dict[object, list[Notice]] = {}  # for the next row of a split's source

    def without(self, stage: Stage, owner: object) -> Stage:
        return partial(self._read, stage, self._waiting.setdefault(owner, []))

    def _read(self, stage: Stage, waiting: list[Notice], need: int) -> Run | None:
        most = self._max_skips
        while len(waiting) <= most or sum(notice.skip is not None for notice in waiting) <= most:
            if (run := stage(need)) is None:
                self._check_last(waiting)
                return None
            block, values = run.block, run.block.values
            kinds = list(map(type, values)) if type(values) is list else [None]
            if not waiting and Notice not in kinds:
                return run
            for row, kind in enumerate(kinds):
                if kind is Notice:
                    waiting.append(values[row])
                elif waiting:
                    self.by_row.setdefault(int(block.ids[row]), []).extend(waiting)
                    waiting.clear()
            if Notice not in kinds:
                return run
            if len(kept := np.flatnonzero([kind is not Notice for kind in kinds])):
                return Run(block.take(kept), partial(_mark_among, run.mark, kept))
        raise Broken([notice.skip for notice in waiting if notice.skip][-1].failure)

    def _check_last(self, waiting: list[Notice]) -> None:
        """Have the loop's thread try a doubted failure in its turn, though no row comes after it.

        At the epoch's end, where it is reported, other splits would have taken its place.
        """
        for failure in (notice.skip.failure for notice in waiting if notice.skip):
            if self._doubts.of_skip(failure):
                raise Broken(failure)
            if not failure.in_process:
                self._doubts.real_errors.add(type(failure.error))

    def add_to(self, notes: Notes, ids: Iterable[int]) -> None:
        """Move the notices that come before these rows into `notes`."""
        for row in ids:
            _add(notes, self.by_row.pop(row, ()))

    def of_blocks(self, blocks: Iterable[Block]) -> Notes:
        notes = Notes()
        for block in blocks:
            self.add_to(notes, block.ids.tolist())
        return notes

    def add_rest(self, notes: Notes) -> None:
        for notices in (*self.by_row.values(), *self._waiting.values()):
            _add(notes, notices)
            notices.clear()


def _add(notes: Notes, notices: Iterable[Notice]) -> None:
    for notice in notices:
        if notice.skip is None:
            notes.dropped_rows += 1
        else:
            notes.skips.append(notice.skip)


def _mark_among(mark: Callable[[int], Mark], kept: NDArray[np.intp], count: int) -> Mark:
    return mark(int(kept[count - 1]) + 1)
