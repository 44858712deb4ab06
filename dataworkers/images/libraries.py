"""Imports the extra's libraries when they are first needed."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import NamedTuple


class ImageLibraries(NamedTuple):
    cv2: ModuleType
    pillow: ModuleType
    simplejpeg: ModuleType


@functools.cache
def libraries() -> ImageLibraries:
    try:
        return ImageLibraries(*map(importlib.import_module, ("cv2", "PIL.Image", "simplejpeg")))
    except ImportError as error:
        raise ImportError(
            "dataworkers.images needs OpenCV, Pillow and simplejpeg: "
            f"pip install 'dataworkers[images]' ({error})"
        ) from error
