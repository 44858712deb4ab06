"""Imports the extra's libraries when they are first needed."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import NamedTuple

from dataworkers.core.libraries import require


class ImageLibraries(NamedTuple):
    cv2: ModuleType
    pillow: ModuleType
    simplejpeg: ModuleType


@functools.cache
def libraries() -> ImageLibraries:
    modules = ("cv2", "PIL.Image", "simplejpeg")
    return ImageLibraries(*(require(module, "images", "dataworkers.images") for module in modules))
