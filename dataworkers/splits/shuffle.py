"""A shuffle buffer whose contents at any earlier batch can be told without copying them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dataworkers.core.permutation import random_words
from dataworkers.splits.records import Pointer, Sample

_WORDS_AT_ONCE = 512


class BufferMark(NamedTuple):
    """The buffer as it was: an earlier copy of it, and the first `length` changes since."""

    base: list[Pointer]
    journal: list[Pointer | int]  # each was put in, or is the slot that was taken out
    length: int
    drawn: int

    def pointers(self) -> list[Pointer]:
        slots = self.base.copy()
        for change in self.journal[: self.length]:
            if isinstance(change, int):
                slots[change] = slots[-1]
                slots.pop()
            else:
                slots.append(change)
        return slots


class Shuffler:
    """Fills its slots from `pull`, and gives out a random one. It drains when `pull` gives None."""

    def __init__(self, pull: Callable[[], Sample | None], capacity: int, key: int) -> None:
        self._pull = pull
        self._capacity = capacity
        self._key = key
        self._words: list[int] = []
        self.restore([], 0)

    def restore(self, samples: list[Sample], drawn: int) -> None:
        self._slots, self._drawn = samples, drawn
        self._base = [sample[3] for sample in samples]
        self._journal: list[Pointer | int] = []

    def next(self) -> Sample | None:
        slots, journal = self._slots, self._journal
        while len(slots) < self._capacity and (sample := self._pull()) is not None:
            slots.append(sample)
            journal.append(sample[3])
        if not slots:
            return None
        if not self._words:
            words = random_words(self._key, self._drawn, self._drawn + _WORDS_AT_ONCE)
            self._words = words[::-1].tolist()
        slot = self._words.pop() % len(slots)
        self._drawn += 1
        journal.append(slot)
        slots[slot], slots[-1] = slots[-1], slots[slot]
        return slots.pop()

    def mark(self) -> BufferMark:
        if len(self._journal) > 2 * len(self._slots) + 64:  # so a copy costs little for each row
            self.restore(self._slots, self._drawn)
        return BufferMark(self._base, self._journal, len(self._journal), self._drawn)
