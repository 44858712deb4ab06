"""The functions for `map`, from any kind of image to a new uint8 [height, width, 3].

Given a tuple, they change its first field, and refuse a mask or boxes that would be left behind.
They hold no state, so threads can share them.
They never change their input, and say so, which spares the loader a copy of it.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataworkers.core.checks import check_flag, whole_number
from dataworkers.core.scope import rng
from dataworkers.images.boxes import Box, Extent, central_box, random_box
from dataworkers.images.decoding import Picture, Pixels, open_picture
from dataworkers.images.fields import change_image, check_other_fields
from dataworkers.images.libraries import libraries
from dataworkers.images.resizing import resized_box
from dataworkers.options import parse_count


class RandomCrop:
    """torchvision's `RandomResizedCrop` and then `RandomHorizontalFlip`, drawing from `dw.rng()`.

    `size` is a side or `(height, width)`. `scale` bounds the box's share of the image's area, and
    `ratio` its width over its height.
    """

    __dataworkers_only_reads__ = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: bool = True,
    ) -> None:
        self.size = _checked_size(size)
        self.scale = _checked_bounds("scale", scale, "(0.08, 1)")
        self.ratio = _checked_bounds("ratio", ratio, "(3/4, 4/3)")
        if self.scale[0] > 1:
            raise ValueError(f"scale is a share of the area, so begin at 1 or less, not {scale!r}")
        check_flag("flip", flip)
        self.flip = flip
        libraries()

    def __call__(self, sample: Any) -> Any:
        return _changed(self._crop, sample)

    def __repr__(self) -> str:
        return f"RandomCrop({tuple(self.size)}, {self.scale}, {self.ratio}, flip={self.flip})"

    def _crop(self, picture: Picture) -> Pixels:
        generator = rng()
        box = random_box(picture.size, self.scale, self.ratio, generator)
        pixels = resized_box(picture, box, self.size, cut_first=True)
        if self.flip and generator.random() < 0.5:
            pixels = libraries().cv2.flip(pixels, 1)
        return pixels


class CenterCrop:
    """torchvision's `Resize(resize)`, which sets the shorter side, and then `CenterCrop(size)`.

    Without `resize` it only crops. As there, an image that is too small gets a black border.
    """

    __dataworkers_only_reads__ = True

    def __init__(self, size: int | Sequence[int], resize: int | None = None) -> None:
        self.size = _checked_size(size)
        self.resize = parse_count("resize", resize)
        libraries()

    def __call__(self, sample: Any) -> Any:
        return _changed(self._crop, sample)

    def __repr__(self) -> str:
        return f"CenterCrop({tuple(self.size)}, resize={self.resize})"

    def _crop(self, picture: Picture) -> Pixels:
        full = picture.size
        shorter = self.resize or min(full)
        resized = Extent(*(shorter * side // min(full) for side in full))
        kept = Extent(*map(min, resized, self.size))
        pixels = resized_box(picture, central_box(full, resized, kept), kept, cut_first=False)
        if kept == self.size:
            return pixels
        gaps = (self.size.height - kept.height, self.size.width - kept.width, 0)
        return np.pad(pixels, [(gap // 2, gap - gap // 2) for gap in gaps])


class Decode:
    """The whole image, scaled down if its longer side exceeds `max_side`. It draws nothing."""

    __dataworkers_only_reads__ = True

    def __init__(self, max_side: int | None = None) -> None:
        self.max_side = parse_count("max_side", max_side)
        libraries()

    def __call__(self, sample: Any) -> Any:
        return _changed(self._decode, sample, self.max_side or math.inf)

    def __repr__(self) -> str:
        return f"Decode(max_side={self.max_side})"

    def _decode(self, picture: Picture) -> Pixels:
        full = picture.size
        longer = min(self.max_side or math.inf, max(full))
        size = Extent(*(max(1, round(longer * side / max(full))) for side in full))
        return resized_box(picture, Box(0, 0, *full), size, cut_first=True)


def _changed(function: Callable[[Picture], Pixels], sample: Any, kept_side: float = 0) -> Any:
    """Apply `function` to a sample's image. It moves no pixel of one that fits `kept_side`."""

    def change(image: Any) -> Pixels:
        picture = open_picture(image)
        if max(picture.size) > kept_side:
            check_other_fields(sample, picture.size)
        return function(picture)

    return change_image(change, sample)


def _checked_size(size: Any) -> Extent:
    sides = size if isinstance(size, (tuple, list)) and len(size) == 2 else (size, size)
    return Extent(*(whole_number("size", side, 1, ", or (height, width)") for side in sides))


def _checked_bounds(name: str, bounds: Any, example: str) -> tuple[float, float]:
    wanted = f"{name} must be (least, most), both above 0, such as {example}, not {bounds!r}"
    is_pair = isinstance(bounds, Sequence) and len(bounds) == 2
    if not is_pair or not all(isinstance(bound, numbers.Real) for bound in bounds):
        raise TypeError(wanted)
    least, most = map(float, bounds)
    if not 0 < least <= most < math.inf:
        raise ValueError(wanted)
    return least, most
