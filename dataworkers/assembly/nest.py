"""Nests: tuples, lists, dicts, named tuples and dataclasses around the fields of a row."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.errors import BatchError

NUMBERS = (int, float, complex, np.number, np.bool_)
PLAIN_NUMBERS = frozenset({bool, int, float})
_IMMUTABLE = PLAIN_NUMBERS | {str, bytes, type(None)}
_MAX_DEPTH = 64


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
    if kind is np.ndarray or kind in _IMMUTABLE:
        return None
    if kind is tuple:
        return range(len(value)), value
    if kind is list:
        if holds_numbers(value) or all(map(_is_opaque, value)):
            return None
        return range(len(value)), value
    if isinstance(value, Mapping):
        return tuple(value), tuple(value.values())
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return kind._fields, value
    if dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind))
        return names, [getattr(value, name) for name in names]
    return None


def _is_opaque(value: Any) -> bool:
    if isinstance(value, (list, StandIn, *NUMBERS)) or is_array(value):
        return False
    return members(value) is None


def rebuild(kind: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """The inverse of `members`."""
    if kind is tuple or kind is list:
        return kind(values)
    if kind is dict or issubclass(kind, Mapping):
        plain = dict(zip(keys, values, strict=True))
        try:
            return plain if kind is dict else kind(plain)
        except TypeError:  # such as defaultdict, whose first argument is something else
            return plain
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    # Not through __init__: its checks and conversions were written for one row.
    return _set_fields(object.__new__(kind), keys, values)


def _set_fields(instance: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


class Mismatch(Exception):
    """A value does not have the structure expected: what was found, and where."""

    def __init__(self, expected: Structure, found: Any) -> None:
        self.expected = expected.outline()
        self.found = structure_of(found).outline()
        self.path: list[Any] = []


class Structure(NamedTuple):
    """A nest without its fields. `kind` is None where a field stands."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Structure, ...]
    flat: bool  # every child is a field

    def fields(self, value: Any) -> Sequence[Any]:
        """The fields of `value`, in this structure's order. Raises `Mismatch`.

        Where a field should stand, anything is taken: the caller checks fields.
        """
        kind, keys, children, flat = self
        if kind is None:
            return (value,)
        values = self._values(value)
        if flat:
            return values
        found: list[Any] = []
        for key, child, member in zip(keys, children, values, strict=True):
            try:
                found += child.fields(member)
            except Mismatch as mismatch:
                mismatch.path.insert(0, key)
                raise
        return found

    def _values(self, value: Any) -> Sequence[Any]:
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
        raise Mismatch(self, value)

    def build(self, fields: Sequence[Any]) -> Any:
        """A nest of this structure around `fields`."""
        if self.flat:
            return tuple(fields) if self.kind is tuple else rebuild(self.kind, self.keys, fields)
        return self._build(iter(fields))

    def _build(self, fields: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(fields)
        return rebuild(self.kind, self.keys, [child._build(fields) for child in self.children])

    def paths(self) -> list[tuple[Any, ...]]:
        """The keys that lead to each field."""
        if self.kind is None:
            return [()]
        return [
            (key, *path)
            for key, child in zip(self.keys, self.children, strict=True)
            for path in child.paths()
        ]

    def outline(self) -> str:
        if self.kind is None:
            return "a single field"
        if self.kind in (tuple, list):
            return f"a {self.kind.__name__} of {len(self.keys)} fields"
        return f"a {self.kind.__name__} with the fields {list(self.keys)}"


_FIELD = Structure(None, (), (), False)


def structure_of(value: Any, depth: int = 0) -> Structure:
    inside = members(value)
    if inside is None:
        return _FIELD
    _check_depth(depth)
    children = tuple([structure_of(member, depth + 1) for member in inside[1]])
    flat = children.count(_FIELD) == len(children)
    return Structure(type(value), tuple(inside[0]), children, flat)


def _check_depth(depth: int) -> None:
    if depth >= _MAX_DEPTH:
        raise BatchError(
            f"a value is nested more than {_MAX_DEPTH} deep, or contains itself; "
            "flatten it, or wrap it in an object of your own, which passes by reference"
        )


def name_field(path: Sequence[Any]) -> str:
    if not path:
        return "the value"
    return f"field {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy of the arrays and nests in `value`, so that its maker may refill them."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind in _IMMUTABLE:
        return value
    inside = members(value)
    if inside is None:
        if kind is np.memmap:
            return np.array(value, order="C")
        if kind is list or isinstance(value, np.ndarray):
            return value.copy()
        if is_tensor(value):
            return value.contiguous().clone() if _is_dense(value) else value.clone()
        return value
    _check_depth(depth)
    values = [snapshot(member, depth + 1) for member in inside[1]]
    if kind is tuple:
        return tuple(values)
    if isinstance(value, (list, tuple, Mapping)):
        return rebuild(kind, inside[0], values)
    return _set_fields(copy.copy(value), inside[0], values)


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided


def size_of(value: Any, depth: int = 0) -> int:
    """The bytes that `value` holds. An opaque object counts its `nbytes`, if it has that."""
    kind = type(value)
    if kind is np.ndarray:
        if value.dtype.kind != "O":
            return value.nbytes  # type: ignore[no-any-return]
        values: Any = value.flat
    elif kind in _IMMUTABLE:
        return 8 if kind in PLAIN_NUMBERS else sys.getsizeof(value)
    elif kind is list and value and type(value[0]) in PLAIN_NUMBERS and holds_numbers(value):
        return 8 * len(value)
    elif kind is tuple or kind is list:
        values = value
    elif kind is dict:
        values = value.values()
    elif (inside := members(value)) is not None:
        values = inside[1]
    elif is_tensor(value) and not _is_dense(value):
        return sys.getsizeof(value)
    else:
        nbytes = getattr(value, "nbytes", None)
        return nbytes if isinstance(nbytes, int) else sys.getsizeof(value)
    _check_depth(depth)
    total = 0
    for member in values:
        plain = type(member) is np.ndarray and not member.dtype.hasobject
        total += member.nbytes if plain else size_of(member, depth + 1)
    return total
