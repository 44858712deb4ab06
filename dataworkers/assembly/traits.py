"""Carries a subclass and its attributes from rows over to their batch.

Joining and slicing give plain arrays, but torchvision tells a mask from an image by its class, and
a quantity's unit is an attribute.
"""

from __future__ import annotations

import enum
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import attributes, is_cached_property, is_dense, warn_once
from dataworkers.assembly.nest import Path
from dataworkers.errors import BatchError


class Trait(NamedTuple):
    """The class and the attributes of one field or nest."""

    kind: type
    attributes: dict[str, Any]


Traits = dict[Path, Trait]  # of the fields and nests that have any


def traits_of(value: Any, path: Path = ()) -> Traits:
    """The classes and attributes in a row that joining would lose."""
    if type(value) is np.ndarray:
        return {}
    if (inside := nest.members(value)) is None:
        return _traits_of_array(value, path) if nest.is_array(value) else {}
    nest.check_depth(len(path))
    found: Traits = {}
    if type(value) not in (tuple, list, dict) and (extra := _extra_attributes(value, inside[0])):
        found[path] = Trait(type(value), extra)
    for key, member in zip(*inside, strict=True):
        found |= traits_of(member, (*path, key))
    return found


def traits_of_rows(samples: Sequence[Any]) -> list[Traits]:
    return list(map(traits_of, samples)) if traits_of(samples[0]) else []


def _traits_of_array(value: Any, path: Path) -> Traits:
    if isinstance(value, np.ndarray):
        is_plain = isinstance(value, (np.memmap, np.matrix)) or not _given_attributes(value)
    else:
        torch = sys.modules["torch"]
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) or not is_dense(value)
    return {} if is_plain else {path: Trait(type(value), snapshot(_given_attributes(value)))}


def _given_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes without cached properties, which hold for a row and not a batch."""
    kind = type(value)
    return {n: held for n, held in attributes(value).items() if not is_cached_property(kind, n)}


def _extra_attributes(value: Any, keys: Sequence[Any]) -> dict[str, Any]:
    """The public attributes of a nest that are neither its members nor their store."""
    extra = {
        name: held
        for name, held in _given_attributes(value).items()
        if not name.startswith("_") and name not in keys
        if not (isinstance(held, dict) and held.keys() == set(keys))
    }
    if isinstance(value, defaultdict):
        extra["default_factory"] = value.default_factory
    return extra


def build(structure: nest.Structure, fields: Sequence[Any], rows: Sequence[Traits]) -> Any:
    """A nest around `fields`, with the traits that all of `rows` share."""
    if not rows or not rows[0]:
        return structure.build(fields)
    return structure.build(fields, lambda joined, path: as_rows_were(joined, rows, path))


def as_rows_were(joined: Any, rows: Sequence[Traits], path: Path) -> Any:
    """Give a nest or a field of a batch the traits that its rows share.

    An array gets its rows' class only if they agree in all their attributes. Raises `BatchError`
    if the values of two rows are to be read in different ways.
    """
    if not rows or (trait := rows[0].get(path)) is None:
        return joined
    if not nest.is_array(joined):
        if type(joined) is trait.kind:
            nest.set_attributes(joined, _shared_attributes(rows, path))
        return joined
    is_numpy = isinstance(joined, np.ndarray)
    if not is_numpy and type(joined) is not sys.modules["torch"].Tensor:
        return joined  # Its class has joined the rows in its own way.
    for row in rows:
        _check_same_meaning(trait, row.get(path, trait), path)
    shared = _shared_attributes(rows, path)
    if len(shared) < len(trait.attributes) or not all(path in row for row in rows):
        _warn_of_loss(path, f"class, {trait.kind.__name__},")
        return joined
    joined = getattr(joined, "view" if is_numpy else "as_subclass")(trait.kind)
    nest.set_attributes(joined, shared)
    return joined


def _check_same_meaning(one: Trait, other: Trait, path: Path) -> None:
    """Refuse rows that differ in their class, or in a single value such as a format or a unit.

    Those say how an array is to be read. A collection, such as a size, only describes its own row.
    """
    theirs = {"class": other.kind, **other.attributes}
    for name, held in {"class": one.kind, **one.attributes}.items():
        describes = isinstance(held, Collection) and not isinstance(held, (str, enum.Enum))
        if not describes and not _equal(held, theirs.get(name, held)):
            raise BatchError(
                f"the rows of {nest.name_field(path)} differ in their {name}, {held} and "
                f"{theirs[name]}, and a batch can have only one; convert them to the same in map, "
                "or return plain arrays there if it does not matter"
            )


def _shared_attributes(rows: Sequence[Traits], path: Path) -> dict[str, Any]:
    others = [row[path].attributes if path in row else {} for row in rows[1:]]
    shared = {}
    for name, held in rows[0][path].attributes.items():
        if all(name in other and _equal(held, other[name]) for other in others):
            shared[name] = snapshot(held)
        elif name != "default_factory":
            _warn_of_loss(path, f"attribute {name!r}")
    return shared


def _equal(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(
            np.array_equal(one, other) if nest.is_array(one) else one == other
        )
    except Exception:  # Lists of arrays, for one, have no single truth value.
        return False


def _warn_of_loss(path: Path, lost: str) -> None:
    warn_once(
        f"the rows of {nest.name_field(path)} differ in their class or attributes, so their batch "
        f"does not keep its {lost} and may be misread; use that in map, return it as a field, or "
        "pass your own collate"
    )
