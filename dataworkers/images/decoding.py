"""Reads an image's size, and its pixels as `convert("RGB")` gives them.

Common JPEGs go to simplejpeg, which can decode them at a reduced size once the crop is known.
Pillow reads the rest.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.copies import copy_for_map
from dataworkers.assembly.images import file_of_image
from dataworkers.core.libraries import is_kind_of
from dataworkers.formats.problems import damaged
from dataworkers.images.boxes import Extent
from dataworkers.images.files import FileBytes, read_file
from dataworkers.images.libraries import libraries

Pixels = NDArray[np.uint8]  # [height, width, 3]

MAX_PIXELS = 178_956_970  # as in Pillow, so that the files which ImageFolder refuses are refused

# libjpeg goes on after these, with pixels that it makes up. Its other warnings lose no data.
_LOST_DATA = re.compile(r"premature end|bad (huffman|arithmetic) code|instead of RST", re.I)
_REDUCTIONS = (8, 4, 2)  # libjpeg-turbo offers other eighths, but they cost more than they save
_LEAST_SIDE_TO_REPEAT_CHROMA = 256  # in a thumbnail, colours change too quickly for that
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a tag of a TIFF's page, and two of its bits


class Picture:
    """An image that has been decoded already."""

    def __init__(self, array: NDArray[Any]) -> None:
        is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] == 3)
        if array.dtype != np.uint8 or not is_image or not array.size:
            raise ValueError(
                "an image array must be uint8 [height, width, 3], or [height, width] for grey, not "
                f"{array.dtype} {list(array.shape)}. Convert it, or give encoded data as bytes"
            )
        self._array = np.asarray(array) if array.ndim == 3 else np.dstack([array] * 3)
        self.size = Extent(*array.shape[:2])

    def pixels(self, most_reduction: float, exact: bool) -> tuple[Pixels, int]:
        """The pixels, and how many of the full image's lie along the side of each.

        Unless they must be `exact`, a JPEG's chroma may be repeated, which is faster than
        interpolating it.
        """
        return self._array, 1


def open_picture(image: Any) -> Picture:
    if isinstance(image, np.ndarray):
        return Picture(image)
    if is_kind_of(type(image), "PIL.Image", "Image"):
        # A copy is converted, or the source would hold the pixels of every image that it opened.
        name = getattr(image, "filename", "") or "a Pillow image"
        with _named_errors(name):
            image = copy_for_map(image)
        return Picture(_as_rgb(image, name))
    if isinstance(image, (str, os.PathLike)):
        image = read_file(image)
    elif isinstance(image, (bytearray, memoryview)):
        image = bytes(image)
    elif not isinstance(image, bytes):
        raise TypeError(
            "an image must be encoded bytes, a path, a Pillow image or a uint8 NumPy array, or a "
            f"tuple that begins with one, not {type(image).__name__}. Give this as map, which "
            "gets one sample, and not as transform; or pick out the image in a function of your own"
        )
    name = image.path if isinstance(image, FileBytes) else f"an image of {len(image):,} bytes"
    return _as_jpeg(image, name) or Picture(_by_pillow(image, name))


def _as_jpeg(data: bytes, name: str) -> _JpegPicture | None:
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = libraries().simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second for chroma subsampling that it has no name for
        return None
    _check_size(name, Extent(height, width))
    return _JpegPicture(data, name, Extent(height, width), colours)


def _check_size(name: str, size: Extent) -> None:
    if size.height * size.width > MAX_PIXELS:
        raise _too_large(name, f"It has {size.width} x {size.height}")


def _too_large(name: str, evidence: str) -> ValueError:
    return ValueError(f"{name} has too many pixels to decode safely. {evidence}. Scale it down")


class _JpegPicture(Picture):
    """A JPEG, which is decoded only once it is known how far it may be reduced."""

    def __init__(self, data: bytes, name: str, size: Extent, colours: str) -> None:
        self._data, self._name, self.size, self._colours = data, name, size, colours

    def pixels(self, most_reduction: float, exact: bool) -> tuple[Pixels, int]:
        # Asked to reduce a lossless file, libjpeg writes past the end of the array. It refuses
        # such a file if it must convert the colours, so those two kinds are safe.
        # simplejpeg infers the reduction from a size, and that is ambiguous below 8 pixels.
        can_reduce = self._colours in ("YCbCr", "Gray") and min(self.size) >= 8
        reduction = next((n for n in _REDUCTIONS if can_reduce and n <= most_reduction), 1)
        pixels = self._decode(reduction, exact)
        # simplejpeg converts CMYK in its own way, so it has only checked such a file for damage.
        if pixels is None or self._colours in ("CMYK", "YCCK"):
            return _by_pillow(self._data, self._name), 1
        return pixels, reduction

    def _decode(self, reduction: int, exact: bool) -> Pixels | None:
        """None if simplejpeg objects to something that Pillow may accept."""
        height, width = (math.ceil(side / reduction) for side in self.size)
        repeats_chroma = not exact and min(self.size) >= _LEAST_SIDE_TO_REPEAT_CHROMA
        try:
            pixels: Pixels = libraries().simplejpeg.decode_jpeg(
                self._data, min_height=height, min_width=width, fastupsample=repeats_chroma
            )
        except ValueError as error:
            if _LOST_DATA.search(str(error)) and not _loads_truncated_images():
                raise damaged(self._name, str(error)) from None
            return None
        return pixels


def _by_pillow(data: bytes, name: str) -> Pixels:
    """It is decoded at once, since a header may not have the final size, as in a rotated TIFF."""
    pillow = libraries().pillow
    # Left to load its formats on demand, Pillow overlooks those that another thread is loading.
    pillow.preinit()
    pillow.init()
    with _named_errors(name):
        image = pillow.open(io.BytesIO(data))
    _check_size(name, Extent(image.height, image.width))
    with _named_errors(name):
        # Decoding ignores a PNG's checksums, and makes up pixels where its end has been zeroed.
        if image.format == "PNG" and not _loads_truncated_images():
            pillow.open(io.BytesIO(data)).verify()
    return _as_rgb(image, name)


def _loads_truncated_images() -> bool:
    return getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False)


def _as_rgb(image: Any, name: str) -> Pixels:
    """Convert a Pillow image, unless that would clip its values or drop its other frames."""
    if image.mode.partition(";")[0] in ("I", "F"):
        raise ValueError(
            f"{name} has more than 8 bits for each value (Pillow's mode {image.mode}), and only "
            "you know which values mean black and white. Open it with Pillow, and scale it to uint8"
        )
    with _named_errors(name):
        if not _has_other_frames(image):
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    raise ValueError(
        f"{name} has several pages or frames, and all but the first would be lost. Open it with "
        "Pillow, seek the frame that you want, and pass image.copy()"
    )


def _has_other_frames(image: Any) -> bool:
    """Previews and layers are parts of one picture, and a frame that was sought is a choice."""
    if image.format in ("MPO", "PSD") or image.tell() or file_of_image(image) is None:
        return False
    if image.format != "TIFF":
        return getattr(image, "is_animated", False)
    pages = 0
    for page in reversed(range(image.n_frames)):
        image.seek(page)
        pages += not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK
    return pages > 1


@contextlib.contextmanager
def _named_errors(name: str) -> Iterator[None]:
    """Pillow reports damage in many ways, mostly as an `OSError`, which would be retried."""
    pillow = libraries().pillow
    try:
        yield
    except MemoryError:
        raise
    except pillow.DecompressionBombError as error:
        raise _too_large(name, str(error).rstrip(".")) from None
    except pillow.UnidentifiedImageError:
        raise damaged(name, "it has no header of a known image format") from None
    except Exception as error:
        raise damaged(name, str(error)) from error
