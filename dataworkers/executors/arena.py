"""The memory that one worker process shares with its loader.

It is a file in memory that has no name, so nothing is left of it once both have gone, and the size
of /dev/shm does not limit it. It is sparse: a block gets pages only while it is in use.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import itertools
import mmap
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.memory import Recycler
from dataworkers.environment import memory_file
from dataworkers.executors.arrays import bytes_at

SIZE = 2**36


class Placed(NamedTuple):
    """A buffer in the arena. It stays the loader's until the loader gives `token` back."""

    token: int
    start: int
    size: int
    block: tuple[int, int]  # the start and end of the pages that it lies in, and may share


def _pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Lender(Recycler):
    """The worker's side, which builds batches in the arena."""

    smallest, is_shared = 2**16, True

    def __init__(self, descriptor: int | None) -> None:
        super().__init__()
        self.trouble: str | None = None
        self._descriptor = descriptor
        self._lent: dict[int, Any] = {}
        self._tokens = itertools.count()
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)  # by size, with no pages
        self._edges = [0]  # between blocks, which keep their sizes
        self._size = self._address = 0
        try:
            if descriptor is not None:
                self._map = mmap.mmap(descriptor, 0)
                self._address, self._size = _address_of(self._map), len(self._map)
        except OSError as error:
            self.trouble = str(error)

    def _allocate(self, size: int) -> memoryview:
        vacant = self._vacant[size]
        start = vacant[-1] if vacant else self._edges[-1]
        if self._descriptor is not None and self._size:
            try:
                if start + size > self._size:
                    raise OSError("the batches that are being kept have filled it")
                # Claim the pages now: a write to one that cannot be had would be a bus error.
                os.posix_fallocate(self._descriptor, start, size)
                if not vacant:
                    self._edges.append(start + _pages(size))
                del vacant[-1:]
                return memoryview(self._map)[start : start + size]
            except OSError as error:
                self.trouble = str(error)
        return super()._allocate(size)

    def _discard(self, block: memoryview) -> None:
        if (start := self._start_of(block)) is not None:
            memory_file.free_pages(self._address + start, _pages(len(block)))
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
        after = bisect.bisect_right(self._edges, start)
        return Placed(token, start, len(buffer), (self._edges[after - 1], self._edges[after]))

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
            self._size = SIZE
            self.address = memory_file.map_shared(self.descriptor, SIZE)
        except BaseException:
            os.close(self.descriptor)
            raise
        self.process_id = os.getpid()
        self._blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()
        self._released: deque[int] = deque()  # appended to by whichever thread drops an array

    def borrow(self, placed: Placed) -> Any:
        lease = bytes_at(self.address + placed.start, placed.size, None)
        block = self._blocks.get(placed.block[0]) or _Block(self, *placed.block)
        self._blocks[block.start] = block
        key, in_use = (id(self), placed.token), _in_use

        def returned(_: Any) -> None:
            del in_use[key]
            self._released.append(placed.token)

        in_use[key] = (block, weakref.ref(lease, returned))
        return lease

    def released(self) -> list[int]:
        return [self._released.popleft() for _ in range(len(self._released))]

    def close(self) -> None:
        """Once the worker has gone, free each block that is not in use, and the rest as they go."""
        blocks = sorted(self._blocks.values(), key=lambda block: block.start)
        edges = [0, *(edge for block in blocks for edge in (block.start, block.end)), self._size]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            self._free(start, end)
        for block in blocks:  # Each range has one owner, as a second unmapping could hit anything.
            weakref.finalize(block, self._free, block.start, block.end).atexit = False

    def _free(self, start: int, end: int) -> None:
        if start < end:
            if self.process_id == os.getpid():  # After a fork, the pages are the parent's.
                memory_file.free_pages(self.address + start, end - start)
            memory_file.unmap(self.address + start, end - start)


class _Block:
    """A range of the arena's pages, which lives as long as any array that was borrowed from it."""

    def __init__(self, arena: Borrower, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.shared = True
        self._address = arena.address + start

    def content(self) -> bytes:
        return bytes(bytes_at(self._address, self.end - self.start, None))

    def make_private(self, content: bytes) -> None:
        memory_file.replace_with_private(self._address, len(content))
        ctypes.memmove(self._address, content, len(content))
        self.shared = False


_in_use: dict[tuple[int, int], tuple[_Block, weakref.ref[Any]]] = {}
_forking = threading.local()


@contextlib.contextmanager
def sharing_with_child() -> Iterator[list[object]]:
    """Let a fork within this block share the batches in use, instead of copying them.

    The caller must keep the list that it yields for as long as that child lives.
    """
    _forking.shares = True
    try:
        yield [lease() for _, lease in _in_use.copy().values()]
    finally:
        _forking.shares = False


def _before_fork() -> None:
    """Copy the batches in use for a child, now, before any of their blocks can be reused."""
    shares = vars(_forking).pop("shares", False)
    blocks = () if shares else {block for block, _ in _in_use.copy().values() if block.shared}
    _forking.copies = [(block, block.content()) for block in blocks]


def _in_child() -> None:
    while _forking.copies:
        block, content = _forking.copies.pop()
        block.make_private(content)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.copies.clear(),
        after_in_child=_in_child,
    )
