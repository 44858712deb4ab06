"""Nests: tuples, lists, dicts, named tuples and dataclasses around the fields of a row."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.kinds import IMMUTABLE
from dataworkers.errors import BatchError

NUMBERS = (int, float, complex, np.number, np.bool_)
PLAIN_NUMBERS = frozenset({bool, int, float})
MAX_DEPTH = 64

Path = tuple[Any, ...]  # the keys that lead to a field or an inner nest
Finish = Callable[[Any, Path], Any]


class StandIn:
    """Takes an array's place in a nest."""

    __slots__ = ()


def is_tensor(value: object) -> bool:
    # If torch was never imported, nothing can be a tensor.
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def holds_numbers(values: list[Any]) -> bool:
    return all(issubclass(kind, NUMBERS) for kind in set(map(type, values)))


def members(value: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The keys and values of a nest, or None for a field.

    A list is a field if it holds only numbers (it stands for an array) or only opaque objects
    such as strings.
    """
    kind = type(value)
    if kind is np.ndarray or kind in IMMUTABLE:
        return None
    if kind is list and (holds_numbers(value) or all(map(_is_opaque, value))):
        return None
    if kind is tuple or kind is list:
        return range(len(value)), value
    if isinstance(value, Mapping):
        return tuple(value), tuple(value.values())
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return kind._fields, value
    if dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind))
        # A field with init=False may be unset.
        return names, [getattr(value, name, None) for name in names]
    return None


def _is_opaque(value: Any) -> bool:
    if isinstance(value, (list, StandIn, *NUMBERS)) or is_array(value):
        return False
    return members(value) is None


def rebuild(kind: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """Make a nest of a class from its keys and values. It is the inverse of `members`."""
    if kind is tuple or kind is list:
        return kind(values)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    plain = dict(zip(keys, values, strict=True))
    if kind is dict or issubclass(kind, Mapping):
        return plain if kind is dict else _rebuild_mapping(kind, plain)
    # `__init__` is not called, as its checks and conversions were written for one row.
    instance = object.__new__(kind)
    for name, value in plain.items():
        object.__setattr__(instance, name, value)
    return instance


def _rebuild_mapping(kind: Any, plain: dict[Any, Any]) -> Any:
    """Use the class's constructor if that takes a dict as `dict` does.

    Otherwise a dict or `UserDict` is filled without it, and any other mapping becomes a plain dict.
    """
    with contextlib.suppress(Exception):
        built = kind(dict(plain))
        if list(built) == list(plain) and all(_stands_for(built[k], v) for k, v in plain.items()):
            return built
    if issubclass(kind, UserDict):
        built = object.__new__(kind)
        vars(built)["data"] = plain
    elif issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        built = base.__new__(kind)
        for key, value in plain.items():
            base.__setitem__(built, key, value)
    else:
        return plain
    return built


def _stands_for(built: Any, given: Any) -> bool:
    """Whether `built` is `given`, or wraps it as a mapping with attribute access may."""
    if built is given:
        return True
    inside, wanted = members(built), members(given)
    if inside is None or wanted is None:
        return type(built) is type(given) is list and len(built) == len(given)
    return list(inside[0]) == list(wanted[0]) and all(map(_stands_for, inside[1], wanted[1]))


def set_attributes(instance: Any, values: Mapping[str, Any]) -> None:
    """Store attributes without running a `__setattr__` or a property of its class."""
    for name, value in values.items():
        if isinstance(getattr(type(instance), name, None), MemberDescriptorType):  # a slot
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value


class Mismatch(Exception):
    """A value does not have the structure expected: what was found, and where."""

    def __init__(self, expected: Structure, found: Any, path: Path) -> None:
        self.expected = expected.outline()
        self.found = structure_of(found).outline()
        self.path = path


class Structure(NamedTuple):
    """A nest without its fields. `kind` is None where a field stands."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Structure, ...]
    flat: bool  # every child is a field

    def fields(self, value: Any, path: Path = ()) -> Sequence[Any]:
        """The fields of `value`, in this structure's order. Raises `Mismatch`.

        Where a field should stand, anything is taken: the caller checks fields.
        """
        kind, keys, children, flat = self
        if kind is None:
            return (value,)
        values = self._values(value, path)
        if flat:
            return values
        found: list[Any] = []
        for key, child, member in zip(keys, children, values, strict=True):
            found += (member,) if child is _FIELD else child.fields(member, (*path, key))
        return found

    def _values(self, value: Any, path: Path) -> Sequence[Any]:
        kind, keys, _, _ = self
        if kind is tuple or kind is list:
            if type(value) in (tuple, list) and len(value) == len(keys):
                return value  # type: ignore[no-any-return]
        elif kind is dict is type(value):
            if len(value) == len(keys):
                try:
                    return [value[key] for key in keys]
                except KeyError:
                    pass
        elif type(value) is kind or (issubclass(kind, Mapping) and isinstance(value, Mapping)):
            by_key = dict(zip(*members(value) or ((), ()), strict=True))
            if by_key.keys() == set(keys):
                return [by_key[key] for key in keys]
        raise Mismatch(self, value, path)

    def build(self, fields: Sequence[Any], finish: Finish | None = None) -> Any:
        """A nest of this structure around `fields`. `finish` may replace each field and nest."""
        if self.flat and finish is None:
            return tuple(fields) if self.kind is tuple else rebuild(self.kind, self.keys, fields)
        return self._build(iter(fields), finish, ())

    def _build(self, fields: Iterator[Any], finish: Finish | None, path: Path) -> Any:
        if self.kind is None:
            built = next(fields)
        else:
            pairs = zip(self.keys, self.children, strict=True)
            inside = [child._build(fields, finish, (*path, key)) for key, child in pairs]
            built = rebuild(self.kind, self.keys, inside)
        return built if finish is None else finish(built, path)

    def paths(self) -> list[Path]:
        """The keys that lead to each field."""
        if self.kind is None:
            return [()]
        return [
            (key, *path)
            for key, child in zip(self.keys, self.children, strict=True)
            for path in child.paths()
        ]

    def difference(self, other: Structure) -> tuple[Path, Structure, Structure] | None:
        """The path at which the two stop having the same fields, and what each has there."""
        if _family(self.kind) is not _family(other.kind) or set(self.keys) != set(other.keys):
            return (), self, other
        others = dict(zip(other.keys, other.children, strict=True))
        for key, child in zip(self.keys, self.children, strict=True):
            if (found := child.difference(others[key])) is not None:
                return (key, *found[0]), found[1], found[2]
        return None

    def outline(self) -> str:
        if self.kind is None:
            return "a single field"
        if self.kind in (tuple, list):
            return f"a {self.kind.__name__} of {len(self.keys)} fields"
        return f"a {self.kind.__name__} with the fields {list(self.keys)}"


def _family(kind: Any) -> Any:
    """Return what nests must share to join. Any two mappings do, as do a list and a tuple."""
    if kind is not None and issubclass(kind, Mapping):
        return Mapping
    return tuple if kind is list else kind


_FIELD = Structure(None, (), (), False)


def structure_of(value: Any, depth: int = 0) -> Structure:
    inside = members(value)
    if inside is None:
        return _FIELD
    check_depth(depth)
    children = tuple([structure_of(member, depth + 1) for member in inside[1]])
    flat = children.count(_FIELD) == len(children)
    return Structure(type(value), tuple(inside[0]), children, flat)


def check_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise BatchError(
            f"a value is nested more than {MAX_DEPTH} deep, or contains itself; "
            "flatten it, or wrap it in an object of your own"
        )


def name_field(path: Sequence[Any]) -> str:
    if not path:
        return "the value"
    return f"field {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])
