"""Files in memory that have no name, and so end with their last descriptor or mapping."""

from __future__ import annotations

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(label: str) -> int:
    """Its descriptor. Straight from the C library, as conda's Pythons lack `os.memfd_create`."""
    function = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if function is None:
        raise OSError("this system has no memfd_create")
    descriptor: int = function(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
