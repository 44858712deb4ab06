"""Where the elements of a strided array lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def byte_span(array: NDArray[Any], strides: Sequence[int]) -> tuple[int, int]:
    """The memory that a non-empty array spans with these strides, and its first element's offset.

    The offset is 0 unless a stride is negative.
    """
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
    size = sum(map(abs, reaches)) + array.itemsize
    return size, -sum(reach for reach in reaches if reach < 0)


def copy_with_strides(array: NDArray[Any], strides: Sequence[int]) -> NDArray[Any]:
    """Copy a non-empty array into fresh memory with these strides, and zeros in any gaps."""
    size, start = byte_span(array, strides)
    copy = np.ndarray(array.shape, array.dtype, np.zeros(size, np.uint8), start, strides)
    copy[...] = array
    return copy
