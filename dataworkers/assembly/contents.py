"""What is inside a value of a sample, and how the value is rebuilt around other contents.

Copying, sizing and checksumming all go by `form_of` and by the functions here. Those build on
`nest.members`, which says what a batch joins, and which structures and traits follow.
"""

from __future__ import annotations

import array
import copy
import dataclasses
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, Literal

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.kinds import IMMUTABLE, attributes, is_arrow
from dataworkers.core.libraries import is_kind_of, is_users_module

# A "container" has members, a "record" keeps its members as attributes, and an "object" is the
# user's own data. A "flat" value can change, but holds nothing that needs a copy of its own. An
# "opaque" one is code, a resource, or of a library that is not known here.
Form = Literal[
    "constant", "array", "tensor", "image", "frame", "arrow", "jax", "flat",
    "container", "record", "object", "opaque",
]  # fmt: skip
Replace = Callable[[Any], Any]

SEQUENCES = (list, tuple, deque)
_KNOWN_CLASSES: dict[Form, tuple[str, ...]] = {
    "constant": ("enum", "Enum"),
    "array": ("numpy", "ndarray"),
    "tensor": ("torch", "Tensor"),
    "image": ("PIL.Image", "Image"),
    "frame": ("pandas", "DataFrame", "Series"),
    "jax": ("jax", "Array"),
    "flat": ("scipy.sparse", "sparray", "spmatrix"),
}
_BASES = (OrderedDict, defaultdict, dict, *SEQUENCES, SimpleNamespace, object)
# An instance of a class with one of these is code, or owns something that a copy must not share.
_NOT_DATA = {"__call__", "__await__", "__next__", "close", "__exit__", "__aexit__", "__del__"}


def _find_form(kind: type) -> Form:
    """Classify the instances of a class by how they hold their data."""
    for form, names in _KNOWN_CLASSES.items():
        if is_kind_of(kind, *names):
            return form
    if kind in IMMUTABLE:
        return "constant"
    if kind in (bytearray, array.array, set, memoryview) or issubclass(kind, np.void):
        return "flat"
    if is_arrow(kind):
        return "arrow"
    if issubclass(kind, (Mapping, *SEQUENCES)):
        return "container"
    if dataclasses.is_dataclass(kind) or issubclass(kind, SimpleNamespace):
        return "record"
    defined = {name for base in kind.__mro__ for name in vars(base)}
    is_data = defined.isdisjoint(_NOT_DATA) and not defined >= {"__len__", "__getitem__"}
    return "object" if is_data and is_users_module(kind.__module__) else "opaque"


def _find_base(kind: type) -> Any:
    """The built-in class that stores the members of an instance, or `object`."""
    return next(base for base in _BASES if issubclass(kind, base))


form_of: Callable[[type], Form] = functools.lru_cache(1024)(_find_form)
_base_of: Callable[[type], Any] = functools.lru_cache(1024)(_find_base)


def held_by(value: Any) -> Collection[Any]:
    """The members of a built-in container, or the attributes of a record or an object."""
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, SEQUENCES):
        return value
    return attributes(value).values() if form_of(type(value)) in ("record", "object") else ()


def holds_constants(value: Any) -> bool:
    """Whether `held_by` finds nothing in it but numbers and text."""
    return IMMUTABLE.issuperset(map(type, held_by(value)))


def is_cyclic(value: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether a value leads back to itself, as a record's parent does, or is nested very deep.

    Saved checksums depend on the answer, so it must go on leaving out deques and objects.
    """
    is_nest = isinstance(value, (list, tuple, dict)) or form_of(type(value)) == "record"
    if not is_nest or holds_constants(value):
        return False
    if id(value) in above or len(above) >= nest.MAX_DEPTH // 2:
        return True
    return any(is_cyclic(member, (*above, id(value))) for member in held_by(value))


def own_members(value: Any) -> Collection[Any] | None:
    """The members of a nest, or None for a field. A record's parent is not among its own."""
    if (inside := nest.members(value)) is None:
        return None
    is_record = form_of(type(value)) == "record"
    return [member for member in inside[1] if not is_cyclic(member)] if is_record else inside[1]


def loads_on_demand(value: Any) -> bool:
    """Whether it is a mapping that does not hold its values, as an open `.npz` file does not."""
    if _base_of(type(value)) is not object or not isinstance(value, Mapping):
        return False
    state, keys = attributes(value), set(value)
    stores = [held for held in state.values() if isinstance(held, dict) and held.keys() == keys]
    if not stores and not (state and keys <= state.keys()):
        return True
    stored = {id(member) for store in (state, *stores) for member in store.values()}
    return not all(id(member) in stored for member in value.values())


def rebuilt(value: Any, member: Replace, attribute: Callable[[str, Any], Any]) -> Any:
    """A value of the same class, with `member(old)` and `attribute(name, old)` for what it holds.

    No constructor is called, since a subclass may give its arguments any meaning. A value that
    only its constructor can make, such as a `torch.Size`, is returned as it is. So is an object
    with no attributes, which may be a sentinel.
    """
    kind, base, state = type(value), _base_of(type(value)), attributes(value)
    if not state and form_of(kind) == "object":
        return value
    members = list(map(member, base.__iter__(value))) if base in SEQUENCES else []
    try:
        twin = tuple.__new__(kind, members) if base is tuple else base.__new__(kind)
    except TypeError:
        if form_of(kind) != "record":
            return value
        twin = copy.copy(value)  # It is a dataclass that derives from a built-in class.
    if issubclass(base, dict):
        if isinstance(getattr(kind, "__copy__", None), FunctionType):
            # It may keep an index of its keys, as a SortedDict does, that only it can copy.
            made = copy.copy(value)
            own = {n for n, held in attributes(made).items() if n.startswith("_") or callable(held)}
            if own and made is not value and type(made) is kind:
                twin, state = made, {name: state[name] for name in state if name not in own}
        for key, old in list(base.items(value)):
            base.__setitem__(twin, key, member(old))
        if isinstance(value, defaultdict):
            object.__setattr__(twin, "default_factory", value.default_factory)
        if getattr(value, "__dict__", None) is value:
            object.__setattr__(twin, "__dict__", twin)
            return twin
    elif base is list:
        list.extend(twin, members)
    elif base is deque:
        deque.__init__(twin, members, value.maxlen)
    if state:
        nest.set_attributes(twin, {name: attribute(name, old) for name, old in state.items()})
    return twin


def with_members(value: Any, replace: Replace) -> Any:
    """A container or record like `value`, with `replace(member)` for each member.

    An attribute that mirrors members still does. Public arrays and containers among the other
    attributes are replaced too. The rest are shared, as one may be a parent or a whole dataset.
    """
    base = _base_of(type(value))
    if base is object and loads_on_demand(value):
        return nest.rebuild(type(value), tuple(value), list(map(replace, value.values())))
    new: dict[int, Any] = {}

    def member(old: Any) -> Any:
        new[id(old)] = replace(old)
        return new[id(old)]

    def mirrored(old: Any) -> Any:
        return new.get(id(old), old)

    def attribute(name: str, old: Any) -> Any:
        if id(old) in new or type(old) in IMMUTABLE:
            return mirrored(old)
        is_mapping = isinstance(value, Mapping)
        if is_mapping and base is object and isinstance(old, dict) and old.keys() == set(value):
            return with_members(old, mirrored)  # This dict stores the members.
        if not name.startswith("_"):
            holds_data = type(old) in (list, tuple, dict, set) or nest.is_array(old)
            return replace(old) if holds_data else old
        is_index = is_mapping and type(old) in (list, set) and len(old) == len(value)
        return type(old)(map(mirrored, old)) if is_index else old

    if base in (object, SimpleNamespace):  # Its members are among its attributes.
        members = (nest.members(value) or ((), held_by(value)))[1]
        new.update({id(old): replace(old) for old in members})
    return rebuilt(value, member, attribute)
