"""Who is calling: the place in the program, and the libraries on the way."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from zlib import crc32


def callers() -> Iterator[tuple[str, FrameType]]:
    """Each frame of this thread with the name of its module, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def is_called_by(*modules: str) -> bool:
    return any(name.startswith(modules) for name, _ in callers())


def call_site() -> int:
    """A number for the lines that led to this call. It is the same in every rank of a program."""
    return crc32(repr([(frame.f_code.co_name, frame.f_lineno) for _, frame in callers()]).encode())
