"""Who is calling: the place in the program, and the libraries on the way."""

from __future__ import annotations

import dis
import itertools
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


def loop_counters() -> dict[str, int]:
    """The variables of the `for` loops around this call that hold whole numbers."""
    counters: dict[str, int] = {}
    for _, frame in callers():
        steps = (s for s in dis.get_instructions(frame.f_code) if s.opname != "EXTENDED_ARG")
        for loop, store in itertools.pairwise(steps):
            if loop.opname == "FOR_ITER" and loop.offset < frame.f_lasti < loop.argval:
                # Python 3.13 may fuse the store with the next instruction.
                name = store.argval[0] if type(store.argval) is tuple else store.argval
                if type(value := frame.f_locals.get(name)) is int:
                    counters.setdefault(name, value)
    return counters
