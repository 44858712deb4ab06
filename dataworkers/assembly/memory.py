"""Reuses the memory of large batches, as fresh pages cost more than the copy that fills them."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_SPARE_BLOCKS = 32
_MOST_SPARE_BYTES = 2**29
_MOST_SLACK = 4  # A spare block may serve for an array that is this many times smaller.

LARGE = 2**17  # bytes; below this, the C allocator reuses memory by itself


def _aligned(size: int) -> memoryview:
    """Memory that is aligned to 64 bytes, which suits vector code, and which JAX need not copy."""
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw.data[start : start + size]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an empty array, which is aligned to 64 bytes if it is large and holds numbers."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < LARGE or dtype.kind not in "biufc":
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _aligned(nbytes))


class Recycler:
    """Gives out arrays, and takes a block back once nothing refers to it.

    Every view and tensor of an array keeps its lease alive, and only the lease's death returns
    the block. That may happen on any thread, so there is no lock: blocks move only by the atomic
    operations of a deque, and each is in one place at a time.
    """

    smallest, is_shared = LARGE, False

    def __init__(self, exact: bool = False) -> None:
        """Begin with no blocks. Unless `exact`, sizes are rounded up so that they share blocks."""
        self._exact = exact
        self._spare: deque[memoryview] = deque()
        self._leases: dict[int, weakref.ref[Any]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self.smallest or dtype.hasobject:
            return np.empty(shape, dtype)
        grain = 1 if self._exact else 1 << (nbytes.bit_length() - 4)
        block = self._block(-(-nbytes // grain) * grain)
        # NumPy makes the base of a view the first array that does not itself view an array.
        lease = np.frombuffer(block, np.uint8)
        key, owner = id(block), weakref.ref(self)

        def returned(_: Any) -> None:
            if (recycler := owner()) is not None:
                del recycler._leases[key]
                recycler._take_back(block)

        self._leases[key] = weakref.ref(lease, returned)
        return np.ndarray(shape, dtype, lease)

    def _block(self, size: int) -> memoryview:
        """A spare block or a new one. A larger spare will do, or each size would need its own."""
        for slack in (1,) if self._exact else (1, _MOST_SLACK):
            for _ in range(len(self._spare)):
                try:
                    block = self._spare.pop()  # The latest is the likeliest to be in the cache.
                except IndexError:
                    break
                if size <= len(block) <= slack * size:
                    return block
                self._spare.appendleft(block)
        return self._allocate(size)

    def _take_back(self, block: memoryview) -> None:
        self._spare.append(block)
        self.trim(min(_MOST_SPARE_BLOCKS, max(2, _MOST_SPARE_BYTES // len(block))))

    def trim(self, blocks: int = 0) -> None:
        """Free the oldest spare blocks, until at most `blocks` are left."""
        while len(self._spare) > blocks:
            try:
                self._discard(self._spare.popleft())
            except IndexError:
                return

    def _allocate(self, size: int) -> memoryview:
        return _aligned(size)

    def _discard(self, block: memoryview) -> None:
        pass
