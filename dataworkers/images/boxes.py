"""Chooses which part of an image to keep, from its size alone, by torchvision's rules."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_TRIES = 10


class Extent(NamedTuple):
    height: int
    width: int


class Box(NamedTuple):
    """In pixels from the image's corner, so that pixel `i` reaches from `i` to `i + 1`."""

    top: float
    left: float
    height: float
    width: float


def random_box(
    image: Extent, scale: tuple[float, float], ratio: tuple[float, float], rng: np.random.Generator
) -> Box:
    """A box of whole pixels, distributed as those of `RandomResizedCrop`."""
    for _ in range(_TRIES):
        for_area, for_shape, for_top, for_left = rng.random(4).tolist()
        area = image.height * image.width * (scale[0] + for_area * (scale[1] - scale[0]))
        shape = ratio[0] * (ratio[1] / ratio[0]) ** for_shape
        height, width = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < height <= image.height and 0 < width <= image.width:
            top = int(for_top * (image.height - height + 1))
            left = int(for_left * (image.width - width + 1))
            return Box(top, left, height, width)
    # No try fitted, so take the largest central box of an allowed shape.
    height, width = image
    if width / height < ratio[0]:
        height = max(1, round(width / ratio[0]))
    elif width / height > ratio[1]:
        width = max(1, round(height * ratio[1]))
    return Box((image.height - height) // 2, (image.width - width) // 2, height, width)


def central_box(image: Extent, resized: Extent, crop: Extent) -> Box:
    """The part of `image` that is left by resizing it, and then cropping its centre."""
    top, left = round((resized.height - crop.height) / 2), round((resized.width - crop.width) / 2)
    return Box(
        top * image.height / resized.height,
        left * image.width / resized.width,
        crop.height * image.height / resized.height,
        crop.width * image.width / resized.width,
    )
