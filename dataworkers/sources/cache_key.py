"""What a source's items depend on, as digests that are the same in every process and run.

`Reach` decides which attributes matter. It only samples large containers, and one corrected label
must change the key, so their contents are read here in full.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import gc
import hashlib
import io
import marshal
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.kinds import IMMUTABLE, attributes, is_unread_image
from dataworkers.core.libraries import is_kind_of, is_users_module
from dataworkers.environment.generators import is_generator
from dataworkers.hazards.reach import CONTAINERS, Reach, attributes_of, is_constant

_PLAIN = IMMUTABLE | {list, tuple, dict, set, frozenset}
_CODE = (type, ModuleType, FunctionType, MethodType, BuiltinFunctionType, staticmethod, classmethod)
_MACHINERY = ("multiprocessing", "threading", "concurrent", "asyncio", "queue", "logging")
_IMAGE_FOLDERS = (("dataworkers.images", "Folder"), ("torchvision.datasets", "DatasetFolder"))
_LOCATORS = ("name", "filename", "path", "host", "base_url")
_PLAIN_DEPTH = 5  # A nest that is deeper, or cyclic, is taken member by member.
_LONGEST_PATH = 256  # Without a limit, the paths along a linked list would take quadratic space.
_SMALL_ARRAY, _LARGE_ARRAY = 2**20, 2**26  # bytes
_OF_NONE = hashlib.sha256(marshal.dumps(None, 2)).digest()

Digests = dict[str, bytes]


def digests_of(source: Any) -> Digests:
    """A digest for each attribute path, such as ".dataset.labels". A list's members share one."""
    reach = Reach({"source": source})
    hashes: dict[str, Any] = defaultdict(hashlib.sha256)
    # Each value is held beside what stands for it, so that no other takes its id.
    seen: dict[int, tuple[Any, bytes]] = {}
    counts: dict[str, int] = defaultdict(int)
    parts = {id(part.value): part for part in reach.parts}
    pending = [("", source)]
    while pending:
        path, value = pending.pop()
        if type(value) in IMMUTABLE:
            token = marshal.dumps(value, 2)
        elif id(value) in seen:
            token = seen[id(value)][1]
        elif (data := _data_in(value)) is not None:
            token = hashlib.sha256(data).digest()
            seen[id(value)] = value, token
        else:
            counts[path] += 1
            seen[id(value)] = value, f"{path}#{counts[path]}".encode()
            members, named = _contents(value)
            if (part := parts.get(id(value))) and not dataclasses.is_dataclass(type(value)):
                named = {n: held for n, held in named.items() if reach.follows(part, n, held)}
            pending += [(f"{path}.{n}"[:_LONGEST_PATH], named[n]) for n in reversed(named)]
            pending += [(path, member) for member in reversed(members)]
            token = b"(%d" % len(members)
        hashes[path].update(token)
    return {path: found.digest() for path, found in hashes.items()}


def changes_between(before: Digests, after: Digests) -> dict[str, bytes | None]:
    """The paths that differ: with the new digest if None was filled in, and otherwise with None."""
    paths = {path for path, _ in before.items() ^ after.items()}
    return {path: after.get(path) if before.get(path) == _OF_NONE else None for path in paths}


def differ(before: Digests, after: Digests, allowed: Mapping[str, bytes | None]) -> bool:
    """Whether there is a change beyond those that `changes_between` gave as `allowed`."""
    paths = changes_between(before, after)
    return any(
        path not in allowed or allowed[path] not in (None, after.get(path)) for path in paths
    )


def key_of(digests: Digests) -> str:
    return hashlib.sha256(marshal.dumps(sorted(digests.items()), 2)).hexdigest()[:24]


def _data_in(value: Any) -> bytes | None:
    """The bytes of an array of numbers or of a nest of built-in values, or else None."""
    kind = type(value)
    is_numpy = kind in (np.ndarray, np.memmap) or issubclass(kind, np.generic)
    if is_numpy and not value.dtype.hasobject:
        return f"{value.dtype.str}{value.dtype.names}{value.shape}".encode() + _bytes_of(value)
    level = [value]
    for _ in range(_PLAIN_DEPTH):
        kinds = set(map(type, level))
        if kinds <= IMMUTABLE:
            return marshal.dumps(value, 2)  # This version does not show which values are shared.
        nests = (
            level if kinds.isdisjoint(IMMUTABLE) else [m for m in level if type(m) not in IMMUTABLE]
        )
        # A nest that many members share would be written out for each of them.
        if not kinds <= _PLAIN or len(set(map(id, nests))) < len(nests):
            break
        level = gc.get_referents(*nests)
    return None


def _bytes_of(array: Any) -> bytes:
    """What stands for an array: all its bytes, sums if it is bulk data, or a large map's file."""
    limit = _LARGE_ARRAY if array.ndim == 1 else _SMALL_ARRAY
    if array.nbytes <= limit and not array.dtype.names:
        return bytes(array.tobytes())
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if array.nbytes > _LARGE_ARRAY and isinstance(whole, np.memmap) and whole.filename:
        offset = whole.offset + array.ctypes.data - whole.ctypes.data
        return repr((_versions([os.fspath(whole.filename)]), offset, array.strides)).encode()
    return b"%x" % checksum(array.T if array.flags.f_contiguous else array)


def _contents(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """What a value consists of: members in order, and attributes by name."""
    kind = type(value)
    if kind is CodeType:
        names = value.co_names, value.co_varnames, value.co_freevars
        return [value.co_code, value.co_exceptiontable, names, *value.co_consts], {}
    if issubclass(kind, _CODE):
        return _code_of(value), {} if is_constant(value) else dict(attributes_of(value))
    if issubclass(kind, PurePath):
        return [str(value)], {}
    if kind is property:
        return [value.fget], {}
    if is_generator(value) or str(kind.__module__).partition(".")[0] in _MACHINERY:
        return [], {}
    if is_kind_of(kind, "dataworkers", "Cached"):
        return [], {"source": value.source}
    if kind is pickle.PickleBuffer:
        return [np.frombuffer(value.raw(), np.uint8)], {}
    if nest.is_tensor(value):
        try:
            return [kind, value.numpy(force=True)], {}
        except (TypeError, RuntimeError):  # It is sparse, or of a dtype that NumPy lacks.
            return [kind, str(value.dtype), tuple(value.shape), checksum(value)], {}
    if kind is dict and set(map(type, value.values())) == {MethodType}:
        # A table of methods may have been filled from a set, as those of albumentations are.
        return sorted(value.items(), key=lambda pair: repr(pair[0])), {}
    members: list[Any] = [kind]
    if any(is_kind_of(kind, *names) for names in _IMAGE_FOLDERS):
        members.append(_versions(path for path, *_ in value.samples))
    if issubclass(kind, CONTAINERS):
        base: Any = next(base for base in CONTAINERS if issubclass(kind, base))
        members += sorted(value, key=repr) if base in (set, frozenset) else base.__iter__(value)
        members += dict.values(value) if base is dict else ()
        members += [value.default_factory] if issubclass(kind, defaultdict) else ()
        return members, attributes(value)
    has_own_value = issubclass(kind, (int, float, str, bytes, np.ndarray))
    if is_users_module(kind.__module__) and not has_own_value:
        return members, attributes(value)
    if not _is_handle(value):
        with contextlib.suppress(Exception):
            return _pickled_state(value, members)
    return [*members, _location(value), _location(getattr(value, "file", None))], {}


def _code_of(value: Any) -> list[Any]:
    """Describe code by its name and bytecode, and not its file or lines, so that it may move."""
    found = [getattr(value, "__qualname__", None)]
    if isinstance(value, ModuleType):
        found.append(value.__name__)
    elif isinstance(value, FunctionType):
        found.append(value.__code__)
    elif isinstance(value, type):
        # The walk leaves out constructors and installed classes, which can be edited too.
        methods = [vars(value).get(name) for name in ("__init__", "__getitem__", "__call__")]
        found += [(m.__code__, m.__defaults__) for m in methods if type(m) is FunctionType]
        found += value.__bases__
    elif isinstance(value, BuiltinFunctionType):
        found.append(value.__module__)
    return found


def _is_handle(value: Any) -> bool:
    """Whether a library's object stands for a file or a connection, rather than holding data."""
    kind = type(value)
    if is_kind_of(kind, "PIL.Image", "Image"):
        return is_unread_image(value) and bool(getattr(value, "filename", None))
    holds_data = hasattr(kind, "__getitem__") or kind in (io.BytesIO, io.StringIO)
    return hasattr(kind, "close") and not holds_data


def _pickled_state(value: Any, members: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """What pickle would save of a library's object, which leaves out most of its bookkeeping."""
    reduce = copyreg.dispatch_table.get(type(value))
    reduced: Any = reduce(value) if reduce else value.__reduce_ex__(5)
    if isinstance(reduced, str):  # It is saved by name, as a function under `lru_cache` is.
        return [*members, reduced, getattr(value, "__wrapped__", None)], {}
    _, arguments, state, *items = list(reduced) + [None]  # noqa: RUF005
    members = [*members, arguments, *(list(each) for each in items[:2] if each)]
    if type(state) is dict and all(type(name) is str for name in state):
        return members, state
    return [*members, state], {}


def _location(handle: Any) -> list[Any]:
    """What a handle says that it is open on, with the version of any file of that name."""
    names = []
    for attribute in _LOCATORS:
        with contextlib.suppress(Exception):
            found = getattr(handle, attribute)
            names.append(os.fspath(found() if callable(found) else found))
    return _versions(names)


def _versions(paths: Iterable[str]) -> list[Any]:
    """Each path, with its file's size and time if there is one."""
    found: list[Any] = []
    for path in paths:
        try:
            status = os.stat(path)
            found += path, status.st_size, status.st_mtime_ns
        except (OSError, ValueError):
            found.append(path)
    return found
