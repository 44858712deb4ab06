"""Turns a batch of uint8 images into the floats that a model takes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.memory import Recycler
from dataworkers.images.fields import change_image
from dataworkers.images.libraries import libraries

# So many pixels stay in the cache between two calls, and OpenCV uses no threads for them.
_PIXELS_AT_ONCE = 2**16


class Normalize:
    """A `transform` from uint8 [batch, height, width, 3] to float32 [batch, 3, height, width].

    Each value is `(pixel / 255 - mean) / std`, as after torchvision's `ToTensor` and `Normalize`.
    Given a tuple, it changes the first field.
    """

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        means, stds = _for_each_channel("mean", mean), _for_each_channel("std", std)
        if (stds <= 0).any():
            raise ValueError(f"std must be above 0, not {std!r}; 1 leaves the spread as it is")
        if (means > 1).any():
            raise ValueError(
                f"mean is for pixels that run from 0 to 1, so it cannot be {mean!r}; divide mean "
                "and std by 255"
            )
        self.mean, self.std = mean, std
        levels = np.arange(256, dtype=np.float32) / np.float32(255)
        self._tables = (levels - means[:, None]) / stds[:, None]
        self._memory = Recycler()
        libraries()

    def __call__(self, batch: Any) -> Any:
        return change_image(self._normalize, batch)

    def __reduce__(self) -> tuple[object, ...]:
        """Each process has its own memory to reuse."""
        return type(self), (self.mean, self.std)

    def __repr__(self) -> str:
        return f"Normalize({self.mean!r}, {self.std!r})"

    def _normalize(self, images: Any) -> NDArray[np.float32]:
        _check_batch(images)
        count, height, width, _ = images.shape
        result = self._memory.empty((count, 3, height, width), np.dtype(np.float32))
        if not result.size:
            return result
        cv2, area = libraries().cv2, height * width
        pixels, planes = images.reshape(count, area, 3), result.reshape(count, 3, area)
        rows = max(1, _PIXELS_AT_ONCE // area)
        for row, start in itertools.product(range(0, count, rows), range(0, area, _PIXELS_AT_ONCE)):
            some, part = slice(row, row + rows), slice(start, start + _PIXELS_AT_ONCE)
            for channel, plane in enumerate(cv2.split(pixels[some, part])):
                cv2.LUT(plane, self._tables[channel], planes[some, channel, part])
        return result


def _for_each_channel(name: str, value: Any) -> NDArray[np.float32]:
    wanted = f"{name} must be a finite number, or three for red, green and blue, not {value!r}"
    try:
        values = np.broadcast_to(np.asarray(value, np.float32), 3)
    except (TypeError, ValueError):
        raise ValueError(wanted) from None
    if not np.isfinite(values).all():
        raise ValueError(wanted)
    return values


def _check_batch(images: Any) -> None:
    wanted = "Normalize takes a uint8 NumPy array [batch, height, width, 3]"
    fix = "Pass it as the loader's transform, with a batch_size, and a crop as its map"
    if not isinstance(images, np.ndarray):
        raise TypeError(f"{wanted}, not {type(images).__name__}. {fix}")
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise ValueError(f"{wanted}, not {images.dtype} {list(images.shape)}. {fix}")
