"""Finds objects within reach of user code that two threads cannot use at once."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import mmap
import os
import random
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dataworkers.assembly.kinds import IMMUTABLE, attributes
from dataworkers.core.libraries import is_kind_of

_MOST_OBJECTS, _MOST_MEMBERS, _DEPTH = 400, 8, 7
_UNSAFE = {
    ("tokenizers", "Tokenizer"): "a fast tokenizer, whose truncation and padding each call sets",
    ("sqlite3", "Cursor"): "a database cursor",
    ("http.client", "HTTPConnection"): "an HTTP connection",
    ("cv2", "VideoCapture"): "an open video",
    ("av.container", "InputContainer"): "an open video",
    ("decord", "VideoReader"): "an open video",
    ("soundfile", "SoundFile"): "an open sound file",
}
# These hold an open file, but lock it or read it by position.
_SAFE = (
    ("zipfile", "ZipFile"),
    ("numpy.lib.npyio", "NpzFile"),
    ("h5py", "HLObject"),
    ("logging", "Logger"),
    ("PIL.Image", "Image"),
    ("datasets", "Dataset"),
    ("torch", "Tensor"),
)


def find_unsafe(roots: dict[str, Any]) -> tuple[str, str] | None:
    """The path to the nearest such object, and what it is. No code of the user's is run."""
    found = list(within_reach(roots))
    mapped = {_size_of_file(value) for _, value in found if type(value) in (mmap.mmap, np.memmap)}
    for path, value in found:
        # A file that is kept beside its memory map is read through that.
        if (what := _what_is_unsafe(value)) and _size_of_file(value) not in mapped - {None}:
            return path, what
    return None


def find_generator(roots: dict[str, Any]) -> str | None:
    """The path to the nearest random generator of the user's own."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    for path, value in within_reach(roots):
        if issubclass(type(value), kinds) or is_kind_of(type(value), "torch", "Generator"):
            return path
    return None


def _size_of_file(value: Any) -> int | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if issubclass(type(value), io.IOBase):
            return os.fstat(value.fileno()).st_size
        if type(value) in (mmap.mmap, np.memmap):
            return int(getattr(value, "_mmap", value).size())
    return None


def within_reach(roots: dict[str, Any], members: int = _MOST_MEMBERS) -> Iterator[tuple[str, Any]]:
    """The objects that these refer to, nearest first, each with the path to it.

    Only the first `members` of a list or dict are followed.
    """
    pending = deque((path, value, 0) for path, value in roots.items())
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        path, value, depth = pending.popleft()
        if type(value) in IMMUTABLE or id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if depth < _DEPTH:
            with contextlib.suppress(RuntimeError):  # a worker has changed it meanwhile
                pending += [(path + step, part, depth + 1) for step, part in _parts(value, members)]


def _what_is_unsafe(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, (io.BufferedReader, io.BufferedRandom, io.TextIOWrapper, io.FileIO)):
        with contextlib.suppress(ValueError):  # it is closed
            if value.readable() and value is not sys.stdin:
                return "an open file, which has one position for all threads"
    return next((what for names, what in _UNSAFE.items() if is_kind_of(kind, *names)), None)


def _parts(value: Any, members: int) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is FunctionType:
        yield from _parts_of_function(value)
    elif kind is MethodType:
        yield from (("", value.__self__), ("", value.__func__))
    elif kind is functools.partial:
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind is list or kind is tuple:
        yield from ((f"[{n}]", part) for n, part in enumerate(value[:members]))
    elif issubclass(kind, dict):
        items = itertools.islice(dict.items(value), members)
        yield from ((f"[{key!r}]" if type(key) in IMMUTABLE else "[]", part) for key, part in items)
    elif issubclass(kind, (type, ModuleType, np.ndarray, mmap.mmap)):
        return
    elif is_kind_of(kind, "dataworkers.engine.controller", "Controller"):
        # Python reads an object's attributes more slowly once they have been listed, and the rest
        # of an engine holds nothing more of the user's.
        yield ".options", value.options
    elif not any(is_kind_of(kind, *names) for names in _SAFE) and not _is_per_thread(kind):
        yield from ((f".{name}", part) for name, part in attributes(value).items())
        for name in ("__getitem__", "__getitems__", "__call__"):
            if type(method := getattr(kind, name, None)) is FunctionType:
                yield "", method


def _is_per_thread(kind: type) -> bool:
    return is_kind_of(kind, "threading", "local")


def _parts_of_function(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield f"'s variable {name}", cell.cell_contents
    yield "'s defaults", function.__defaults__
    inner = [constant for constant in code.co_consts if type(constant) is CodeType]
    for name in dict.fromkeys(name for part in (code, *inner) for name in part.co_names):
        if name in function.__globals__:
            yield f"'s global {name}", function.__globals__[name]
