"""The one walk of the user's objects: what their code can reach, and which of it is theirs.

It runs no code of the user's. docs/reference/backends.md states its limits.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import gc
import inspect
import io
import itertools
import logging
import mmap
import sys
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.kinds import IMMUTABLE, attributes
from dataworkers.core.libraries import is_users_module
from dataworkers.environment.generators import is_generator

_MOST_PARTS = 10_000
# The members of a container are followed up to the first number, which the containers among them
# then share. Of a larger one, only the second number are followed.
_MOST_MEMBERS, _SAMPLED_MEMBERS = 128, 8

CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_CONSTANTS: tuple[type, ...] = (*IMMUTABLE, range, PurePath, enum.Enum, CodeType)
_CONSTANTS += (np.generic, np.dtype, np.ufunc)
_OPAQUE = (np.ndarray, mmap.mmap, io.IOBase, GeneratorType, logging.Logger)
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType, staticmethod, classmethod)
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_DYNAMIC_NAMES = frozenset({"getattr", "setattr", "vars", "__dict__", "__setattr__"})


class Part(NamedTuple):
    """An object within reach."""

    path: str
    value: Any
    is_users: bool  # whether it is the user's data, and not a library's bookkeeping
    is_whole: bool  # whether all its attributes are followed, or only those that code names
    quota: int = _MOST_MEMBERS


class Reach:
    """The objects that `roots` refer to, nearest first.

    Of the user's own objects, classes and modules, it follows only the attributes that their code
    names, so that a `map` which is a trainer's method does not reach the model and the optimiser.
    """

    def __init__(self, roots: Mapping[str, Any], every_attribute: bool = False) -> None:
        self.names: set[str] = set()  # of the attributes and globals that the user's code uses
        self._every_attribute = every_attribute
        # Users install their own packages too, so the public attributes of these count as theirs.
        self._packages = {_package_of(unwrapped(root)) for root in roots.values()}
        self._packages -= {"dataworkers", *sys.stdlib_module_names}
        self._pending = deque(_part(path, value, True) for path, value in roots.items())
        self._unnamed: dict[str, list[Part]] = {}
        found: dict[int, Part] = {}
        while self._pending and len(found) < _MOST_PARTS:
            part = self._pending.popleft()
            known = found.get(id(part.value))
            if not is_constant(part.value) and (known is None or part.is_users > known.is_users):
                found[id(part.value)] = part = known._replace(is_users=True) if known else part
                with contextlib.suppress(RuntimeError):  # another thread is changing it
                    self._enter(part)
        self.parts = list(found.values())

    @property
    def values(self) -> list[Any]:
        return [part.value for part in self.parts]

    def _enter(self, part: Part) -> None:
        value, kind = part.value, type(part.value)
        if _is_users_function(value):
            self._add_names(_names_in(value.__code__))
        if issubclass(kind, CONTAINERS):
            members = _some_members(value, part.quota)
            quota = max(part.quota // max(len(members), 1), _SAMPLED_MEMBERS)
            self._pending += [
                _part(part.path + step, member, part.is_users, True)._replace(quota=quota)
                for step, member in members
                if type(member) not in IMMUTABLE
            ]
        for name, held in attributes_of(value).items():
            if type(held) not in IMMUTABLE:
                step = step_to(name, held if issubclass(kind, type) else None)
                inner = _part(part.path + step, held, self.may_count(part, name))
                if self.follows(part, name, held):
                    self._pending.append(inner._replace(is_users=self.counts(part, name)))
                else:
                    self._unnamed.setdefault(name, []).append(inner)
        for base in value.__mro__ if issubclass(kind, type) else kind.__mro__:
            if is_users_module(base.__module__):
                self._pending.append(Part(part.path, base, True, not _is_all_users(base)))

    def _add_names(self, names: tuple[str, ...]) -> None:
        self.names.update(names)
        self._every_attribute |= not _DYNAMIC_NAMES.isdisjoint(names)
        for name in list(self._unnamed):
            if name in names or (self._every_attribute and not name.startswith("__")):
                found = self._unnamed.pop(name)
                self._pending += [part for part in found if name in names or not _is_code(part)]

    def follows(self, part: Part, name: str, held: Any) -> bool:
        """Whether the user's code can depend on this attribute."""
        kind = type(part.value)
        if issubclass(kind, (type, ModuleType)) and name.startswith("__"):
            is_called = part.is_whole or name not in _CONSTRUCTORS
            return kind is not ModuleType and type(held) is FunctionType and is_called
        if part.is_whole or name in self.names:
            return True
        return self._every_attribute and not issubclass(kind, (type, ModuleType))

    def counts(self, part: Part, name: str) -> bool:
        """Whether this attribute is the user's data."""
        kind: type = type(part.value)
        if is_users_module(kind.__module__) and not _is_all_users(kind) and name not in self.names:
            return False  # a library's base class keeps it
        return self.may_count(part, name)

    def may_count(self, part: Part, name: str = "public") -> bool:
        """Whether it would be the user's data if their code named it."""
        value = part.value
        kind: Any = type(value)
        if kind is FunctionType:
            return _is_users_function(value)
        if issubclass(kind, (type, ModuleType)) or is_users_module(kind.__module__):
            return True
        is_public = not name.startswith("_") and _package_of(value) in self._packages
        return part.is_users and (is_public or _only_holds(kind))


def _part(path: str, value: Any, is_users: bool, is_member: bool = False) -> Part:
    """Describe an object. A container's member may be a sample, so all its attributes count."""
    kind: type = type(value)
    is_whole = kind is not ModuleType and (is_member or not _is_all_users(kind))
    return Part(path, value, is_users, is_whole)


def attributes_of(value: Any) -> Mapping[str, Any]:
    """What an object holds by name. For a function, that includes the variables that it uses."""
    kind = type(value)
    if kind in CONTAINERS or issubclass(kind, _OPAQUE):
        return {}
    if kind is FunctionType:
        return _variables_of(value)
    if issubclass(kind, (type, ModuleType)):
        return dict(vars(value))
    if kind is MethodType and _is_users_function(function := value.__func__):
        owner = _narrowed(value.__self__, function, next(iter(function.__code__.co_varnames), ""))
        if owner is not None:
            return {"__func__": function, **owner}
    if kind in _METHODS:
        return {name: getattr(value, name, None) for name in ("__self__", "__func__")}
    if kind is functools.partial:
        return {"__func__": value.func, "args": value.args, "keywords": value.keywords}
    if hasattr(kind, "__dataworkers_holds__"):  # one of ours, apart from its bookkeeping
        return dict(value.__dataworkers_holds__)
    if is_generator(value) or nest.is_tensor(value):
        return {}
    own = attributes(value)
    if own or is_users_module(kind.__module__) or issubclass(kind, CONTAINERS):
        return own
    # An extension's object, such as a data frame's blocks, shows its parts only to the collector.
    return {f"_{number}": held for number, held in enumerate(gc.get_referents(value)[:16])}


def is_constant(value: Any) -> bool:
    """Whether nothing in it is worth following, as with a number or a library's module."""
    kind = type(value)
    if issubclass(kind, type):
        return not is_users_module(value.__module__)
    if issubclass(kind, ModuleType):
        return kind is not ModuleType or not is_users_module(vars(value).get("__name__"))
    return issubclass(kind, _CONSTANTS)


def unwrapped(value: Any) -> Any:
    """The user's object within a wrapper of ours, such as a part of a split."""
    while hasattr(type(value), "__dataworkers_wrapped__"):
        value = value.__dataworkers_wrapped__
    return value


def _package_of(value: Any) -> str:
    named = value if type(value) is FunctionType else type(value)
    return str(named.__module__).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_all_users(kind: type) -> bool:
    """Whether only the user's code keeps attributes on its instances."""
    keepers = [base for base in kind.__mro__[:-1] if base is kind or "__init__" in vars(base)]
    is_users = kind is not object and all(is_users_module(base.__module__) for base in keepers)
    return is_users or kind is SimpleNamespace or kind.__module__ == "argparse"


@functools.lru_cache(maxsize=1024)
def _only_holds(kind: type) -> bool:
    """Whether a library's class does no more than hold what it is given."""
    holders = (MutableMapping, MutableSequence, MutableSet, SimpleNamespace, functools.partial)
    return (
        issubclass(kind, (*holders, *_METHODS, type(iter(int, 1))))
        or kind.__module__ in ("queue", "argparse")
        or hasattr(kind, "__dataworkers_holds__")
    )


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users_module(value.__globals__.get("__name__"))


def _is_code(part: Part) -> bool:
    return issubclass(type(part.value), (FunctionType, type, ModuleType))


def step_to(name: str, class_member: Any = None) -> str:
    """What an attribute adds to a path. Saved states hold such paths, so it must never change."""
    if name in ("__self__", "__func__") or type(class_member) is FunctionType:
        return ""
    return name if name.startswith("'") else f".{name}"


def _some_members(container: Any, quota: int) -> list[tuple[str, Any]]:
    """The members to follow: all if they are few, datasets or transforms, and else a sample."""
    base: Any = next(base for base in CONTAINERS if isinstance(container, base))
    size = base.__len__(container)
    values = dict.values(container) if base is dict else base.__iter__(container)
    is_code = size > quota and _is_dataset_or_function(next(iter(values)))
    count = min(size, _MOST_PARTS) if size <= quota or is_code else _SAMPLED_MEMBERS
    if base in (list, tuple):
        numbers = [size * n // count for n in range(count)]
        return [(f"[{number}]", base.__getitem__(container, number)) for number in numbers]
    items = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    return [
        (f"[{key!r}]" if type(key) in IMMUTABLE else "[]", member)
        for key, member in itertools.islice(items, count)
    ]


def _is_dataset_or_function(value: Any) -> bool:
    is_data = isinstance(value, (*CONTAINERS, *_CONSTANTS)) or nest.is_array(value)
    return not is_data and (callable(value) or hasattr(type(value), "__getitem__"))


def _variables_of(function: FunctionType) -> dict[str, Any]:
    code, variables = function.__code__, function.__globals__
    found = dict(vars(function))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            held = cell.cell_contents
            if (taken := _narrowed(held, function, name)) is None:
                found[f"'s variable {name}"] = held
            else:
                found |= {f"'s variable {name}.{inner}": each for inner, each in taken.items()}
    found["'s defaults"] = function.__defaults__
    found["'s keyword defaults"] = function.__kwdefaults__
    if is_users_module(variables.get("__name__")):
        used = [name for name in _names_in(code, "_GLOBAL") if name in variables]
    else:
        used = [name for name in code.co_names if is_generator(variables.get(name))]
    return found | {f"'s global {name}": variables[name] for name in used}


def _narrowed(owner: Any, function: Any, variable: str) -> dict[str, Any] | None:
    """What a function takes from an object that the user shares with a library's base class.

    That is less than a trainer keeps in a model. It is None if the function may use all of it.
    """
    kind: Any = type(owner)
    if not is_users_module(kind.__module__) or _is_all_users(kind):
        return None
    found: dict[str, Any] = {}
    calls = [(function.__code__, variable)]
    for call in calls:
        if (names := _taken_from(*call)) is None:
            return None
        for name in [name for name in names if name not in found]:
            held = inspect.getattr_static(owner, name, None)
            code: Any = held.fget if type(held) is property else held
            if _is_users_function(code):
                found[name] = code
                calls += [(code.__code__, first) for first in code.__code__.co_varnames[:1]]
                continue
            if type(held) is not property and hasattr(type(held), "__get__"):
                return None
            try:
                found[name] = getattr(owner, name, None)
            except Exception:
                return None
            if found[name] is not getattr(owner, name, None):  # it is computed from the rest
                return None
    return found


@functools.lru_cache(maxsize=4096)
def _taken_from(code: CodeType, variable: str) -> tuple[str, ...] | None:
    """The attributes of a variable that code uses, or None if it also passes the variable on."""
    found = []
    for step, after in itertools.pairwise(_steps_of(code)):
        loaded = step.argval if type(step.argval) is tuple else (step.argval,)
        if ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and variable in loaded:
            if after.opname not in _ATTRIBUTE_STEPS or variable in loaded[:-1]:
                return None
            found.append(after.argval)
    return None if "super" in code.co_names else tuple(dict.fromkeys(found))


@functools.lru_cache(maxsize=8192)
def _names_in(code: CodeType, ending: str = "") -> tuple[str, ...]:
    """The attributes and globals that code names, by instructions whose names have this ending."""
    steps = [step for step in _steps_of(code) if step.opcode in dis.hasname]
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith(ending)))


def _steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function, and then those of the functions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _steps_of(constant)
