"""Faithful copies of samples: the same classes, attributes and values, in memory of their own."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CoroutineType, MappingProxyType
from typing import Any

import numpy as np

from dataworkers.assembly import contents, nest
from dataworkers.assembly.contents import Form, Replace, form_of, held_by, is_cyclic, with_members
from dataworkers.assembly.images import cannot_share_frames, copy_image
from dataworkers.assembly.kinds import IMMUTABLE, attributes, is_dense
from dataworkers.assembly.sizes import size_of
from dataworkers.errors import BatchError

_ARRAY = np.ndarray  # Looking it up in `np` would take a tenth of the time to copy a tiny sample.
_WIDE = 8  # In a dict with more members than this, checking them all at once is faster.
# An object inside another is copied only within these bounds, as all samples may share it.
_SMALL_DEPTH, _SMALL_MEMBERS, _SMALL_BYTES = 6, 256, 2**20
_known_by_identity: weakref.WeakSet[type] = weakref.WeakSet()


def snapshot(value: Any, depth: int = 0, for_map: bool = False) -> Any:
    """Copy a sample, so that neither its maker nor whoever gets it can change it for the other.

    An object of a library's unknown class is not copied, as it may own a file or a whole dataset.
    """
    kind = type(value)
    if kind is _ARRAY and not value.dtype.hasobject:
        if for_map:
            return value.copy("K") if value.flags.writeable else value
        return value.copy()
    if kind in IMMUTABLE:
        return value
    if kind is list and IMMUTABLE.issuperset(map(type, value)):
        return value.copy()
    if depth:
        nest.check_depth(depth)
    if kind is dict:
        twin = value.copy()
        if len(twin) > _WIDE and IMMUTABLE.issuperset(map(type, twin.values())):
            return twin
        for key, member in twin.items():
            if type(member) not in IMMUTABLE:
                twin[key] = snapshot(member, depth + 1, for_map)
        return twin
    if kind is tuple or kind is list:
        members = []
        for member in value:
            if type(member) not in IMMUTABLE:
                member = snapshot(member, depth + 1, for_map)
            members.append(member)
        return members if kind is list else tuple(members)
    return _copy_by_form(value, depth, for_map)


def copy_for_map(value: Any) -> Any:
    """Copy a sample for `map`, so that it may work in place.

    It is used before the source is called again. So read-only arrays and mappings that load their
    values on demand can pass as they are, and `map` may read a small part of a large one.
    """
    try:
        return snapshot(value, 0, True)
    except BatchError:
        if not is_cyclic(value):
            raise
        return with_members(value, lambda m: m if is_cyclic(m) else snapshot(m, 1, True))


def with_new_members(value: Any, members: Sequence[Any]) -> Any:
    """A nest like `value`, with its other attributes, around `members`."""
    keys, old = nest.members(value) or ((), ())
    if type(value) in (tuple, list, dict) or contents.loads_on_demand(value):
        return nest.rebuild(type(value), keys, members)
    new = {id(one): other for one, other in zip(old, members, strict=True)}
    return with_members(value, lambda member: new.get(id(member), member))


def keep_identities(values: Iterable[Any]) -> None:
    """Stop copying the classes whose instances code may look up or compare, as a copy would miss.

    `values` are what `map`, `collate` and `transform` reach. The classes are those of the keys of
    their dicts and sets, and those of their constants, which hold nothing but numbers and text.
    """
    for value in values:
        kind = type(value)
        if issubclass(kind, (dict, set, frozenset)):
            base: Any = next(base for base in (dict, set, frozenset) if issubclass(kind, base))
            keys = list(itertools.islice(base.__iter__(value), _SMALL_MEMBERS))
            keys += [part for key in keys if type(key) is tuple for part in key]
            found = {type(key() if type(key) is weakref.ref else key) for key in keys}
        else:
            found = {kind} if _is_object(kind) and contents.holds_constants(value) else set()
        _known_by_identity.update(k for k in found if _lacks_equality(k) and _is_object(k))


def is_known_by_identity(kind: type) -> bool:
    return kind is object or kind in _known_by_identity


def _lacks_equality(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def _is_object(kind: type) -> bool:
    return form_of(kind) in ("record", "object")


def is_copied(kind: type) -> bool:
    """Whether `snapshot` takes the instances of a class for data."""
    return form_of(kind) == "constant" or form_of(kind) in _COPIERS


def _copy_by_form(value: Any, depth: int, for_map: bool) -> Any:
    kind = type(value)
    if kind is CoroutineType:
        value.close()  # Otherwise Python would warn that it was never awaited.
        raise TypeError(
            "a sample holds a coroutine, which nothing here awaits; write the __getitem__, map or "
            "function that returns it with `async def`"
        )
    copier = _COPIERS.get(form_of(kind))
    if copier is None or kind in _known_by_identity or (for_map and _is_left_for_map(value)):
        return value
    return copier(value, lambda held: snapshot(held, depth + 1, for_map))


def _is_left_for_map(value: Any) -> bool:
    form = form_of(type(value))
    if form == "array":
        return not value.flags.writeable and not value.dtype.hasobject
    if form == "container":
        return type(value) is not MappingProxyType and contents.loads_on_demand(value)
    return form == "arrow" or (form == "image" and cannot_share_frames(value))


def _copy_object(value: Any, inner: Replace) -> Any:
    """Copy an instance of a user's class with its arrays, containers and small objects."""

    def held(member: Any) -> Any:
        form = form_of(type(member))
        if form in ("record", "object"):
            return inner(member) if _is_small(member) else member
        if form == "container" and not contents.holds_constants(member):
            return member if is_cyclic(member) else with_members(member, held)
        return member if form == "constant" else inner(member)

    return contents.rebuilt(value, held, lambda _, old: held(old))


def _is_small(value: Any) -> bool:
    """Whether an object is cheap to copy, which it is not if it leads back to itself."""
    level = [value]
    for _ in range(_SMALL_DEPTH):
        members = itertools.chain.from_iterable(map(held_by, level))
        level = list(itertools.islice(members, _SMALL_MEMBERS))
        if not level or len(level) == _SMALL_MEMBERS or size_of(level) > _SMALL_BYTES:
            break
    return not level


def _copy_record(value: Any, inner: Replace) -> Any:
    twin = with_members(value, lambda member: member if is_cyclic(member) else inner(member))
    if _lacks_equality(type(value)) and value.__dataclass_params__.frozen:
        held = attributes(twin)
        if all(held[name] is old for name, old in attributes(value).items()):
            return value  # Nothing in it can change.
    return twin


def _copy_array(value: Any, inner: Replace) -> Any:
    twin = np.array(value, order="C") if type(value) is np.memmap else value.copy()
    cells = np.asarray(twin)
    if cells.dtype.kind == "O" and not IMMUTABLE.issuperset(map(type, cells.flat)):
        cells.flat[:] = np.fromiter(map(inner, cells.flat), object, cells.size)
    return twin if type(twin) is np.ndarray else _with_attributes(value, twin, inner)


def _copy_tensor(value: Any, inner: Replace) -> Any:
    torch = sys.modules["torch"]
    if not is_dense(value):
        return value.clone()
    twin = value.clone(memory_format=torch.contiguous_format)
    if type(value) is torch.Tensor and not vars(value):
        return twin
    twin = twin if type(twin) is type(value) else twin.as_subclass(type(value))
    return _with_attributes(value, twin, inner)


def _with_attributes(value: Any, twin: Any, inner: Replace) -> Any:
    """Give `twin` copies of the attributes, but for private ones that its class has set for it."""
    own = {name for name in attributes(twin) if name.startswith("_")}
    nest.set_attributes(twin, {n: inner(a) for n, a in attributes(value).items() if n not in own})
    return twin


def _copy_frame(value: Any, inner: Replace) -> Any:
    """Copy a frame or series with the arrays and lists in its cells, which pandas would share."""
    twin = value.copy()
    for number, dtype in enumerate(value.dtypes if value.ndim == 2 else [value.dtype]):
        if isinstance(dtype, np.dtype) and dtype.kind == "O":
            where = (slice(None), number) if value.ndim == 2 else slice(None)
            cells = value.iloc[where].to_numpy()
            if any(form_of(kind) in _COPIERS for kind in set(map(type, cells))):
                series = sys.modules["pandas"].Series(inner(cells), twin.index, object)
                if value.ndim == 2:
                    twin.isetitem(number, series)
                else:
                    twin.iloc[:] = series
    return twin


def _copy_arrow(value: Any) -> Any:
    """Copy Arrow data. It is read-only, but may be a view of a buffer that its maker refills."""
    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.ChunkedArray):
        return arrow.chunked_array(list(map(_copy_arrow, value.chunks)), value.type)
    if isinstance(value, arrow.Array):
        with contextlib.suppress(NotImplementedError):
            return arrow.concat_arrays([value])
    elif value.num_columns:
        return type(value).from_arrays(list(map(_copy_arrow, value.columns)), schema=value.schema)
    return value


def _copy_flat(value: Any, _: Replace) -> Any:
    if type(value) is memoryview:
        return np.array(value).data
    return value.copy() if hasattr(value, "copy") else copy.copy(value)


# A value of any other form is passed by reference.
_COPIERS: dict[Form, Callable[[Any, Replace], Any]] = {
    "array": _copy_array,
    "tensor": _copy_tensor,
    "image": lambda image, _: copy_image(image),
    "frame": _copy_frame,
    "arrow": lambda data, _: _copy_arrow(data),
    "flat": _copy_flat,
    "container": with_members,
    "record": _copy_record,
    "object": _copy_object,
}
