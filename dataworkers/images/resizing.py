"""Resizes a box of an image, closely following Pillow's antialiased bilinear filter.

OpenCV is several times faster than Pillow, but it neither antialiases nor takes a box between
pixels. A filter and some padding before its `resize` make up for that. Pillow takes the rest.

OpenCV gives large calls to a thread pool of its own, which competes with the loader's workers and
can hang after a fork. Turning it off would affect the whole process, so every call is kept small.
"""

from __future__ import annotations

import math
from typing import NamedTuple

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
_SHORTEST_REDUCED_STEP = 1.25  # a reduced JPEG has aliasing of its own, which must be filtered
_HARMLESS_SHIFT = 0.04  # of a pixel
_MOST_DROPPED = 32  # beyond this, resizing the padding costs as much as uneven taps


def resized_box(picture: Picture, box: Box, size: Extent, *, cut_first: bool) -> Pixels:
    """A new array. With `cut_first`, the pixels around the box do not blend into its edges."""
    step = min(box.height / size.height, box.width / size.width)
    # Reduced pixels reach over the box's edges, which make up much of a tiny result.
    shortest_step = _SHORTEST_REDUCED_STEP * (2 if min(size) < 32 else 1)
    pixels, reduction = picture.pixels(step / shortest_step, exact=box[2:] == size)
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
    y, x = _alignment(box.top, y_step), _alignment(box.left, x_step)
    if y.shift or x.shift or max(y_step, x_step) > _LONGEST_UNFILTERED_STEP:
        taps = _filter(x.shift, x_step), _filter(y.shift, y_step)
        pixels = cv2.sepFilter2D(pixels, -1, *taps, borderType=cv2.BORDER_REPLICATE)
    if y.padding or x.padding:
        pixels = cv2.copyMakeBorder(pixels, y.padding, 1, x.padding, 1, cv2.BORDER_REPLICATE)
    stretched = _stretched(pixels, 1 / y_step, 1 / x_step)
    return np.ascontiguousarray(stretched[y.dropped :, x.dropped :][: size.height, : size.width])


class _Alignment(NamedTuple):
    padding: int  # pixels to put before the source
    dropped: int  # pixels of the result that then come before the box
    shift: float  # what is left for the filter to correct


def _alignment(offset: float, step: float) -> _Alignment:
    """OpenCV begins at a pixel's edge, so this finds one that is whole steps before the box.

    The filter could shift by all of `offset`, but uneven taps are slower and less accurate.
    """
    for dropped in range(_MOST_DROPPED):
        distance = dropped * step - offset
        if distance > -0.5 and abs(distance - round(distance)) <= _HARMLESS_SHIFT:
            return _Alignment(round(distance), dropped, 0)
    if offset <= 0.5:
        return _Alignment(0, 0, offset)
    padding = round(step - offset)
    return _Alignment(padding, 1, padding + offset - step)


def _filter(shift: float, step: float) -> NDArray[np.float32]:
    """Taps whose mean is `shift`, and which blur as much as OpenCV's interpolation does not.

    That has a variance of 1/6, and Pillow's filter has `step**2 / 6`.
    """
    variance = (max(step, 1) ** 2 - 1) / 6
    # Three taps hold only so much variance. Each pass of three equal ones adds 2/3.
    passes = 0 if variance <= 0.6 else max(1, math.ceil(1.5 * (variance - 1)))
    moment = variance - passes * 2 / 3 + shift**2
    taps = np.array([(moment - shift) / 2, 1 - moment, (moment + shift) / 2], np.float32)
    for _ in range(passes):
        taps = np.convolve(taps, np.full(3, 1 / 3, np.float32))
    return taps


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
