"""Carries a subclass and its attributes from rows over to their batch.

Joining and slicing give plain arrays, but torchvision tells a mask from an image by its class, and
a quantity's unit is an attribute.
"""

from __future__ import annotations

import enum
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import attributes, is_cached_property, is_dense, warn_once
from dataworkers.errors import BatchError

Path = tuple[Any, ...]


class Trait(NamedTuple):
    kind: type
    attributes: dict[str, Any]


Traits = dict[Path, Trait]  # of the fields and nests that have any


def traits_of(value: Any, path: Path = ()) -> Traits:
    if type(value) is np.ndarray:
        return {}
    inside = nest.members(value)
    if inside is None:
        trait = _trait_of_array(value) if nest.is_array(value) else None
        return {} if trait is None else {path: trait}
    nest.check_depth(len(path))
    found: Traits = {}
    if type(value) not in (tuple, list, dict) and (extra := _extra_attributes(value, inside[0])):
        found[path] = Trait(type(value), extra)
    for key, member in zip(*inside, strict=True):
        found |= traits_of(member, (*path, key))
    return found


def traits_of_rows(samples: Sequence[Any]) -> list[Traits]:
    return list(map(traits_of, samples)) if traits_of(samples[0]) else []


def _trait_of_array(value: Any) -> Trait | None:
    if isinstance(value, np.ndarray):
        state = {} if isinstance(value, (np.memmap, np.matrix)) else _given_attributes(value)
        return Trait(type(value), snapshot(state)) if state else None
    torch = sys.modules["torch"]
    if type(value) in (torch.Tensor, torch.nn.Parameter) or not is_dense(value):
        return None
    return Trait(type(value), snapshot(_given_attributes(value)))


def _given_attributes(value: Any) -> dict[str, Any]:
    """What a row has computed and cached is true of that row, and not of a batch."""
    kind = type(value)
    return {n: held for n, held in attributes(value).items() if not is_cached_property(kind, n)}


def _extra_attributes(value: Any, keys: Sequence[Any]) -> dict[str, Any]:
    def holds_members(held: Any) -> bool:
        return isinstance(held, dict) and held.keys() == set(keys)

    extra = {
        name: held
        for name, held in _given_attributes(value).items()
        if not (name.startswith("_") or name in keys or holds_members(held))
    }
    if isinstance(value, defaultdict):
        extra["default_factory"] = value.default_factory
    return extra


def build(structure: nest.Structure, fields: Sequence[Any], rows: Sequence[Traits]) -> Any:
    """A nest around `fields`, with the traits that all of `rows` share."""
    if not rows or not rows[0]:
        return structure.build(fields)
    return _build(structure, iter(fields), rows, ())


def _build(
    structure: nest.Structure, fields: Iterator[Any], rows: Sequence[Traits], path: Path
) -> Any:
    if structure.kind is None:
        return as_rows_were(next(fields), rows, path)
    pairs = zip(structure.keys, structure.children, strict=True)
    members = [_build(child, fields, rows, (*path, key)) for key, child in pairs]
    built = nest.rebuild(structure.kind, structure.keys, members)
    if type(built) is structure.kind and path in rows[0]:
        nest.set_attributes(built, _shared_attributes(rows, path))
    return built


def as_rows_were(joined: Any, rows: Sequence[Traits], path: Path) -> Any:
    """A plain array or tensor with the class of its rows, if they agree in all their attributes.

    Raises `BatchError` if the values of two rows are to be read in different ways.
    """
    trait = rows[0].get(path) if rows else None
    if trait is None or not nest.is_array(joined):
        return joined
    is_numpy = isinstance(joined, np.ndarray)
    if not is_numpy and type(joined) is not sys.modules["torch"].Tensor:
        return joined  # its class has joined the rows in its own way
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
    """A class or a single value, such as a format or a unit, says how an array is to be read.

    A collection, such as a size or a file's metadata, only describes its own row.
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
    except Exception:  # such as lists of arrays, which have no one truth value
        return False


def _warn_of_loss(path: Path, lost: str) -> None:
    warn_once(
        f"the rows of {nest.name_field(path)} differ in their class or attributes, so their batch "
        f"does not keep its {lost} and may be misread; use that in map, return it as a field, or "
        "pass your own collate"
    )
