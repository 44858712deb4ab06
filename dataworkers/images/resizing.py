"""Resizes a box of an image, closely following Pillow's antialiased bilinear filter.

OpenCV is several times faster than Pillow, but it neither antialiases nor takes a box between
pixels. A small filter before its `resize` does both. Pillow takes the cases that this cannot.

OpenCV gives large calls to a thread pool of its own, which competes with the loader's workers and
can hang after a fork. Turning it off would affect the whole process, so every call is kept small.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from dataworkers.images.boxes import Box, Extent
from dataworkers.images.decoding import Picture, Pixels
from dataworkers.images.libraries import libraries

# The most pixels that OpenCV makes on the calling thread, with a margin.
_MOST_RESIZED, _MOST_FILTERED = 96_000, 1_000_000
# A step is the distance between the result's pixels, measured in the source's.
_LONGEST_UNFILTERED_STEP = 1.25  # up to here, there is little aliasing to remove
_LONGEST_FILTERED_STEP = 4  # from here on, the filter is so long that Pillow is as fast
_SHORTEST_REDUCED_STEP = 1.35  # a reduced JPEG has aliasing of its own, which must be filtered


def resized_box(picture: Picture, box: Box, size: Extent, *, cut_first: bool) -> Pixels:
    """A new array. With `cut_first`, the pixels around the box do not blend into its edges."""
    step = min(box.height / size.height, box.width / size.width)
    pixels, reduction = picture.pixels(step / _SHORTEST_REDUCED_STEP, exact=box[2:] == size)
    box = Box(*(length / reduction for length in box))
    inside, inner_box = _cut(pixels, box)
    is_aligned = inner_box == (0, 0, *inside.shape[:2])
    if is_aligned and inside.shape[:2] == size:
        return inside.copy()
    if cut_first:
        pixels, box = inside, inner_box
    shrinks = box.height >= size.height + 1 and box.width >= size.width + 1
    if (
        (shrinks or (is_aligned and inside.shape == pixels.shape))
        and max(box.height / size.height, box.width / size.width) <= _LONGEST_FILTERED_STEP
        and inside.size <= 3 * _MOST_FILTERED
    ):
        return _with_opencv(inside, inner_box, size)
    return _with_pillow(pixels, box, size)


def _cut(pixels: Pixels, box: Box) -> tuple[Pixels, Box]:
    """The pixels that the box touches, and its place among them."""
    top, left = int(box.top), int(box.left)
    bottom, right = math.ceil(box.top + box.height), math.ceil(box.left + box.width)
    return pixels[top:bottom, left:right], Box(box.top - top, box.left - left, *box[2:])


def _with_pillow(pixels: Pixels, box: Box, size: Extent) -> Pixels:
    pillow = libraries().pillow
    image = pillow.fromarray(pixels)
    # Rounding may have put the box a little outside the image, which Pillow refuses.
    right, bottom = min(box.left + box.width, image.width), min(box.top + box.height, image.height)
    corners = (box.left, box.top, right, bottom)
    return np.array(image.resize((size.width, size.height), pillow.Resampling.BILINEAR, corners))


def _with_opencv(pixels: Pixels, box: Box, size: Extent) -> Pixels:
    cv2 = libraries().cv2
    y_step, x_step = box.height / size.height, box.width / size.width
    if box.top or box.left or max(y_step, x_step) > _LONGEST_UNFILTERED_STEP:
        y_taps, y_anchor = _filter(box.top, y_step)
        x_taps, x_anchor = _filter(box.left, x_step)
        pixels = cv2.sepFilter2D(
            pixels, -1, x_taps, y_taps, anchor=(x_anchor, y_anchor), borderType=cv2.BORDER_REPLICATE
        )
    stretched = _stretched(pixels, 1 / y_step, 1 / x_step)
    return np.ascontiguousarray(stretched[: size.height, : size.width])


def _filter(offset: float, step: float) -> tuple[NDArray[np.float32], int]:
    """Taps whose mean is `offset` from their anchor, and which blur as much as is still lacking.

    Pillow's filter is a triangle with a variance of `step**2 / 6`. That of OpenCV's
    interpolation is 1/6.
    """
    variance = (max(step, 1) ** 2 - 1) / 6
    # Three taps hold only so much variance. Each pass of [1, 2, 1] adds a half.
    passes = max(0, math.ceil(2 * variance - 1))
    mean = offset - round(offset)
    moment = variance - passes / 2 + mean**2
    taps = np.array([(moment - mean) / 2, 1 - moment, (moment + mean) / 2], np.float32)
    for _ in range(passes):
        taps = np.convolve(taps, np.array([0.25, 0.5, 0.25], np.float32))
    return taps, len(taps) // 2 - round(offset)


def _stretched(pixels: Pixels, y_factor: float, x_factor: float) -> Pixels:
    """OpenCV is given factors, as it would fit a size to the array rather than to the box."""
    resize = libraries().cv2.resize
    height, width = round(pixels.shape[0] * y_factor), round(pixels.shape[1] * x_factor)
    if height * width <= _MOST_RESIZED:
        whole: Pixels = resize(pixels, None, fx=x_factor, fy=y_factor)
        return whole
    # One axis at a time, since strips along the other then join without seams.
    rows, columns = max(1, _MOST_RESIZED // width), max(1, _MOST_RESIZED // height)
    wide = np.empty((len(pixels), width, 3), np.uint8)
    for top in range(0, len(pixels), rows):
        wide[top : top + rows] = resize(pixels[top : top + rows], None, fx=x_factor, fy=1)
    result = np.empty((height, width, 3), np.uint8)
    for left in range(0, width, columns):
        strip = np.s_[:, left : left + columns]
        result[strip] = resize(wide[strip], None, fx=1, fy=y_factor)
    return result
