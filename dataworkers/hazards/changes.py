"""Notices when the objects within reach of the user's code change.

docs/reference/backends.md states its limits.
"""

from __future__ import annotations

import io
import itertools
import mmap
import operator
import os
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.copies import is_copied
from dataworkers.assembly.kinds import IMMUTABLE, is_dense
from dataworkers.core.budget import Budget
from dataworkers.core.libraries import is_users_module
from dataworkers.hazards.reach import CONTAINERS, Part, Reach, attributes_of, is_constant, step_to

# Sizes are in bytes, and a container's member counts as so many, since it takes as long to compare.
_MEMBER = 128
_SMALL, _MOST_LARGE = 2**16, 2**24
_SAMPLE = 64  # members or elements of a large value, which every look compares

Contents = dict[Any, Any]


class _Watched:
    """A way to read the contents of an object, and what they last were."""

    def __init__(self, part: Part, read: Callable[[], Contents]) -> None:
        self.part, self._read = part, read
        self.before = self.read()

    def read(self) -> Contents:
        try:
            return self._read()
        except RuntimeError:  # another thread is changing it, so this differs from any other result
            return {None: object()}


class ChangeWatch:
    """The contents of some objects when it was made."""

    def __init__(self, reach: Reach, in_worker: bool) -> None:
        """Read the objects. In a worker, libraries' bookkeeping and new handles are no change."""
        self.found_handle = False
        self._in_worker = in_worker
        self._quick: list[_Watched] = []
        self._large: list[_Watched] = []
        self._quick_budget, self._large_budget = Budget(), Budget()
        room = _MOST_LARGE
        for part in reach.parts:
            value, size = part.value, _size_of(part.value)
            if size is not None and (part.is_users or not in_worker or nest.is_array(value)):
                read = _of_array if nest.is_array(value) else _of_container
                self._quick.append(_Watched(part, partial(read, value, size <= _SMALL)))
                if _SMALL < size <= room:
                    room -= size
                    self._large.append(_Watched(part, partial(read, value, True)))
            if type(value) not in CONTAINERS and (not in_worker or reach.may_count(part)):
                self._quick.append(
                    _Watched(part, partial(_of_attributes, reach, part, in_worker, {}))
                )

    @property
    def next_look(self) -> float:
        """The time from which another look would keep within its share of the time."""
        return self._quick_budget.due

    def change(self, thorough: bool = False) -> str | None:
        """The path to something that has changed. Large values are compared whole now and then."""
        with self._quick_budget:
            found = self._first_change(self._quick)
        if found is None and self._large and (thorough or self._large_budget.is_due):
            with self._large_budget:
                return self._first_change(self._large)
        return found

    def _first_change(self, watched: list[_Watched]) -> str | None:
        for each in watched:
            before, now = each.before, each.read()
            if all(map(operator.is_, now.values(), before.values())) and list(now) == list(before):
                continue
            for key in _differences(before, now):
                if not self._is_bookkeeping(before.get(key), now.get(key)):
                    is_attribute = type(key) is str and key in attributes_of(each.part.value)
                    return each.part.path + (step_to(key) if is_attribute else "")
                self.found_handle = True
            each.before = now
        return None

    def _is_bookkeeping(self, old: Any, new: Any) -> bool:
        if not self._in_worker:
            return False
        if type(new) is int and new == os.getpid():  # beside a handle, to reopen it in a fork
            return True
        return _is_handle(new) and (old is None or _is_handle(old))


def _differences(before: Contents, now: Contents) -> Iterator[Any]:
    for key in before | now:
        old, new = before.get(key, ...), now.get(key, ...)
        is_equal_constant = type(old) is type(new) and type(old) in IMMUTABLE and old == new
        if old is not new and not is_equal_constant:
            yield key


def _is_handle(value: Any) -> bool:
    """Whether it gives access to data, as a file or a tokenizer does, and is no data itself."""
    kind = type(value)
    if issubclass(kind, (np.memmap, mmap.mmap)):
        return True
    if kind in (list, tuple, dict):
        return bool(value) and all(map(_is_handle, value.values() if kind is dict else value))
    if issubclass(kind, (Mapping, io.IOBase)):  # which loads on demand, as an HDF5 group does
        return not issubclass(kind, (dict, UserDict, io.BytesIO, io.StringIO))
    if is_copied(kind) or is_constant(value) or hasattr(kind, "__next__"):
        return False
    if hasattr(kind, "close") or hasattr(kind, "__exit__"):
        return True
    is_library = not is_users_module(kind.__module__)  # or its first call may have changed it
    return is_library and (callable(value) or hasattr(kind, "__getitem__"))


def _size_of(value: Any) -> int | None:
    """The bytes to compare, or None if it holds nothing that a fork could change for itself."""
    if isinstance(value, (tuple, frozenset, np.memmap)):
        return None
    if isinstance(value, (*CONTAINERS, bytearray)):
        return len(value) * _MEMBER
    if nest.is_tensor(value):
        is_plain = is_dense(value) and not value.is_shared()
        return value.numel() * value.element_size() if is_plain else None
    return value.nbytes if isinstance(value, np.ndarray) else None


def _of_attributes(reach: Reach, part: Part, in_worker: bool, known: dict[str, bool]) -> Contents:
    found = attributes_of(part.value)
    for name in found.keys() - known.keys():
        is_followed = reach.follows(part, name, found[name])
        known[name] = is_followed and (not in_worker or reach.counts(part, name))
    return {name: held for name, held in found.items() if known[name]}


def _of_container(value: Any, whole: bool) -> Contents:
    if isinstance(value, dict):
        members: Iterator[tuple[Any, Any]] = iter(dict.items(value))
    elif whole or not isinstance(value, list):
        members = enumerate(value)
    else:
        members = enumerate(list.__getitem__(value, slice(0, None, len(value) // _SAMPLE + 1)))
    return dict(members) if whole else {**dict(itertools.islice(members, _SAMPLE)), ...: len(value)}


def _of_array(value: Any, whole: bool) -> Contents:
    version = None
    if not isinstance(value, np.ndarray):
        version = value.data_ptr(), value.is_inference() or value._version
        value = _elements_of(value)
    elements = np.asarray(value) if whole else np.asarray(value).flat[:: value.size // _SAMPLE | 1]
    # The bytes of an array of objects are their addresses.
    summed = checksum(elements.tobytes() if elements.dtype.hasobject else elements)
    return {"elements": f"{version} {value.shape} {summed}"}


def _elements_of(tensor: Any) -> Any:
    """A view of a tensor's bytes, since a change through `.data` leaves its version as it is.

    `Tensor.numpy` would not do, as it fixes the size of the tensor's storage for good.
    """
    if not tensor.is_cpu or not tensor.is_contiguous() or not tensor.numel():
        return np.zeros(0)
    torch = sys.modules["torch"]
    return np.from_dlpack(tensor.detach().reshape(-1).view(torch.uint8))


def files_in(reach: Reach) -> dict[str, Any]:
    """The open files that the user's own objects hold, by their paths."""
    standard = set(map(id, (sys.stdin, sys.stdout, sys.stderr)))
    return {
        part.path: part.value
        for part in reach.parts
        if part.is_users and isinstance(part.value, io.IOBase) and id(part.value) not in standard
    }


def position_in(file: Any) -> object:
    """A file's position. If reading by lines hides it, the result is equal to no other."""
    try:
        return None if file.closed or not file.seekable() else file.tell()
    except (OSError, ValueError):
        return object()
