"""Applies a function to the image in a sample or a batch, and keeps the label."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from dataworkers.assembly import nest
from dataworkers.core.libraries import is_kind_of
from dataworkers.images.boxes import Extent
from dataworkers.images.files import image_extensions

_ENCODED_IMAGE = re.compile(rb"(?s)\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|RIFF.{4}WEBP|BM.{4}\0")
# COCO, Pascal VOC and torchvision keep coordinates under such keys, often as plain numbers.
_COORDINATES = re.compile(r"(?i)(b|bnd|\b|_)box(es)?\b|keypoints|landmarks|polygon")
_LEAST_SCALED_MASK = 16  # a smaller array may have the image's proportions by chance


def change_image(function: Callable[[Any], object], value: Any) -> Any:
    """The image is the first field of a tuple, or else the whole value."""
    if not isinstance(value, tuple) or not value:
        return function(value)
    fields = (function(value[0]), *value[1:])
    return getattr(value, "_make", tuple)(fields)  # a named tuple keeps its class


def check_other_fields(sample: Any, size: Extent) -> None:
    """Refuse a sample in which a mask or boxes would not follow its image, which has this size."""
    if not isinstance(sample, tuple) or nest.PLAIN_NUMBERS.issuperset(map(type, sample[1:])):
        return
    structure = nest.structure_of((None, *sample[1:]))
    for path, value in zip(structure.paths(), structure.fields((None, *sample[1:])), strict=True):
        if _COORDINATES.search(str(path)) or _is_spatial(value, sample[0], size):
            raise ValueError(
                f"{nest.name_field(path)} looks like a mask, boxes or a second image, but only the "
                "first field is cropped or scaled. Change them together, as torchvision's "
                "transforms.v2 do; or if they are unrelated, call this on the image alone, as in "
                "map=lambda sample: (crop(sample[0]), *sample[1:])"
            )


def _is_spatial(value: Any, image: Any, size: Extent) -> bool:
    if isinstance(value, (bytes, bytearray)):
        return _ENCODED_IMAGE.match(value) is not None
    if isinstance(value, (str, os.PathLike)):  # Beside its own path or name, an image is alone.
        is_other = isinstance(image, (str, os.PathLike)) and str(value) != str(image)
        return (
            is_other and os.path.isfile(value) and str(value).lower().endswith(image_extensions())
        )
    if not nest.is_array(value):
        return is_kind_of(type(value), "PIL.Image", "Image")
    is_boxes = value.shape[1:] == (4,)
    return (
        is_boxes
        or is_kind_of(type(value), "torchvision.tv_tensors", "TVTensor")
        or any(
            height * size.width == width * size.height
            and height >= min(_LEAST_SCALED_MASK, size.height)
            for height, width in zip(value.shape, value.shape[1:], strict=False)
        )
    )
