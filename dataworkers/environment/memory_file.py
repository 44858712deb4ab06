"""Files in memory that have no name, and so end with their last descriptor or mapping."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from typing import Any

_CLOSE_ON_EXEC = 1
_MAP_FIXED = 0x10
_READ_WRITE = 3


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, ctypes.c_int]
    return libc


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def create(label: str) -> int:
    """Make a file in memory, and return its descriptor.

    It calls the C library, as conda's Pythons lack `os.memfd_create`.
    """
    function = getattr(_libc(), "memfd_create", None) if os.name == "posix" else None
    if function is None:
        raise OSError("this system has no memfd_create")
    _fill_standard_descriptors()
    return _checked(function(label.encode(), _CLOSE_ON_EXEC))


def _fill_standard_descriptors() -> None:
    """Open any closed standard descriptor on the null device.

    Otherwise a new file would get its number, and a worker's `print` would change that.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def map_shared(descriptor: int, size: int) -> int:
    """Map a file, and return its address.

    Python's `mmap` would hold a descriptor, and cannot be unmapped in parts.
    """
    return _checked(_libc().mmap(None, size, _READ_WRITE, mmap.MAP_SHARED, descriptor, 0))


def replace_with_private(address: int, size: int) -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    _checked(_libc().mmap(address, size, _READ_WRITE, flags, -1, 0))


def free_pages(address: int, size: int) -> None:
    """Give pages back to the system.

    Where the system cannot, as under gVisor, the pages stay until the file ends.
    """
    _libc().madvise(address, size, mmap.MADV_REMOVE)


def unmap(address: int, size: int) -> None:
    _libc().munmap(address, size)
