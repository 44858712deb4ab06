"""The memory that one worker process shares with its loader.

It is a file in memory that has no name, so nothing is left of it once both have gone, and the size
of /dev/shm does not limit it. It is sparse: a block gets pages only while it is in use.
"""

from __future__ import annotations

import itertools
import mmap
import os
import weakref
from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.memory import Recycler
from dataworkers.remote import memory_file

SIZE = 2**36


class Placed(NamedTuple):
    """A buffer in the arena. It stays the loader's until the loader gives `token` back."""

    token: int
    start: int
    size: int


def _pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Lender(Recycler):
    """The worker's side, which builds batches in the arena."""

    smallest = 2**16

    def __init__(self, descriptor: int | None) -> None:
        super().__init__()
        self.trouble: str | None = None
        self._descriptor = descriptor
        self._lent: dict[int, Any] = {}
        self._tokens = itertools.count()
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)  # by size, with no pages
        self._end = self._size = self._address = 0
        try:
            if descriptor is not None:
                self._map = mmap.mmap(descriptor, 0)
                self._address, self._size = _address_of(self._map), len(self._map)
        except OSError as error:
            self.trouble = str(error)

    def _allocate(self, size: int) -> memoryview:
        vacant = self._vacant[size]
        start = vacant[-1] if vacant else self._end
        if self._descriptor is not None and self._size:
            try:
                if start + size > self._size:
                    raise OSError("the batches that are being kept have filled it")
                # Claim the pages now: a write to one that cannot be had would be a bus error.
                os.posix_fallocate(self._descriptor, start, size)
                self._end = max(self._end, start + _pages(size))
                del vacant[-1:]
                return memoryview(self._map)[start : start + size]
            except OSError as error:
                self.trouble = str(error)
        return super()._allocate(size)

    def _discard(self, block: memoryview) -> None:
        if (start := self._start_of(block)) is not None:
            self._map.madvise(mmap.MADV_REMOVE, start, _pages(len(block)))
            self._vacant[len(block)].append(start)

    def _start_of(self, buffer: Any) -> int | None:
        start = _address_of(buffer) - self._address
        return start if 0 <= start < self._size else None

    def lend(self, buffer: memoryview) -> Placed | None:
        """Where the loader finds `buffer`, copied if it was built elsewhere. None if nowhere."""
        held: Any = buffer
        if self._size and self._start_of(buffer) is None:
            held = self.empty((len(buffer),), np.dtype(np.uint8))
            held[:] = buffer
        if (start := self._start_of(held)) is None:
            return None
        token = next(self._tokens)
        self._lent[token] = held
        return Placed(token, start, len(buffer))

    def take_back(self, tokens: list[int]) -> None:
        for token in tokens:
            del self._lent[token]


def _address_of(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


class Borrower:
    """The loader's side, which hands out arrays and notes when nothing refers to one any more."""

    def __init__(self) -> None:
        self.descriptor = memory_file.create("dataworkers-batches")
        try:
            os.ftruncate(self.descriptor, SIZE)
            self._map = mmap.mmap(self.descriptor, SIZE)
        except BaseException:
            os.close(self.descriptor)
            raise
        self._held: dict[int, tuple[Placed, weakref.ref[Any]]] = {}
        self._released: deque[int] = deque()  # appended to by whichever thread drops an array

    def borrow(self, placed: Placed) -> Any:
        lease = np.frombuffer(self._map, np.uint8, placed.size, placed.start)
        released, token = self._released, placed.token
        self._held[token] = (placed, weakref.ref(lease, lambda _: released.append(token)))
        return lease

    def released(self) -> list[int]:
        tokens = [self._released.popleft() for _ in range(len(self._released))]
        for token in tokens:
            del self._held[token]
        return tokens

    def close(self) -> None:
        """Once the worker has gone, free all but the batches that are still in use."""
        self.released()
        start = 0
        for low, size in [*sorted(placed[1:] for placed, _ in self._held.values()), (SIZE, 0)]:
            stop = low - low % mmap.PAGESIZE
            if stop > start:
                self._map.madvise(mmap.MADV_REMOVE, start, stop - start)
            start = max(start, _pages(low + size))
