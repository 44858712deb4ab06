"""Where the elements of a strided array lie in memory."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray


def byte_span(array: NDArray[Any]) -> tuple[int, int]:
    """The size of the memory that a non-empty array spans, and its first element's offset in it.

    The offset is 0 unless a stride is negative.
    """
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    size = sum(map(abs, reaches)) + array.itemsize
    return size, -sum(reach for reach in reaches if reach < 0)
