"""A net's arguments and results as nests, in a form that needs none of the user's classes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import Any

from dataworkers.assembly import nest
from dataworkers.assembly.nest import Structure

FIELD = nest.structure_of(None)


def form(structure: Structure) -> str:
    """Name the kind of a nest: "tuple", "list", "dict" or "record".

    Named tuples and dataclasses are both a "record", whose fields are read by name.
    """
    kind = structure.kind
    if kind in (tuple, list):
        return str(kind.__name__)
    return "dict" if issubclass(kind, Mapping) else "record"


def describe(structure: Structure) -> list[object] | None:
    """The nest in a form that JSON can hold. `rebuild` is the inverse."""
    if structure.kind is None:
        return None
    return [form(structure), list(structure.keys), [describe(c) for c in structure.children]]


@functools.cache
def record(keys: tuple[str, ...]) -> type:
    """A named tuple class whose instances can be pickled, though no module holds it."""
    base = collections.namedtuple("Record", keys)  # type: ignore[misc]
    return type("Record", (base,), {"__reduce__": lambda self: (_filled_record, (keys, (*self,)))})


def _filled_record(keys: tuple[str, ...], values: tuple[object, ...]) -> object:
    return record(keys)(*values)


def rebuild(description: Any) -> Structure:
    if description is None:
        return FIELD
    name, keys, inner = description
    children = tuple(map(rebuild, inner))
    keys = tuple(keys if name in ("dict", "record") else range(len(children)))
    if len(set(keys)) != len(children) or not all(type(key) in (str, int) for key in keys):
        raise ValueError(f"the keys {list(keys)} must be different strings or whole numbers")
    kind = record(keys) if name == "record" else {"tuple": tuple, "list": list, "dict": dict}[name]
    return Structure(kind, keys, children, children.count(FIELD) == len(children))


def flatten(structure: Structure, value: Any, where: str) -> list[Any]:
    """The fields of `value`, whose classes need not be the ones that were traced."""
    if structure.kind is None:
        return [value]
    keys, shape = structure.keys, form(structure)
    if shape == "record":
        members = [getattr(value, key) for key in keys if hasattr(value, key)]
    elif shape == "dict":
        fits = isinstance(value, Mapping) and len(value) == len(keys)
        members = [value[key] for key in keys if fits and key in value]
    else:
        members = list(value) if isinstance(value, (tuple, list)) else []
    if len(members) != len(keys):
        found = nest.structure_of(value).outline()
        raise TypeError(f"{where} takes {structure.outline()}, as when it was traced, not {found}")
    if structure.flat:
        return members
    pairs = zip(structure.children, members, strict=True)
    return [field for child, member in pairs for field in flatten(child, member, where)]
