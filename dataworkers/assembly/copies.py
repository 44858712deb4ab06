"""Faithful copies of samples: the same classes, attributes and values, in memory of their own."""

from __future__ import annotations

import array
import contextlib
import copy
import enum
import functools
import itertools
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CoroutineType, FunctionType, MappingProxyType
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.images import cannot_share_frames, copy_image
from dataworkers.assembly.kinds import IMMUTABLE, attributes, is_arrow, is_dense
from dataworkers.assembly.sizes import size_of
from dataworkers.core.libraries import is_kind_of, is_users_module
from dataworkers.errors import BatchError

_CONTAINERS = (list, tuple, dict, deque)
# An instance of a class with one of these is code, or owns something that a copy must not share.
_NOT_DATA = {"__call__", "__await__", "__next__", "close", "__exit__", "__aexit__", "__del__"}
# An object inside another is copied only within these bounds, as all samples may share it.
_SMALL_DEPTH, _SMALL_MEMBERS, _SMALL_BYTES = 6, 256, 2**20
_known_by_identity: weakref.WeakSet[type] = weakref.WeakSet()


def snapshot(value: Any, depth: int = 0, for_map: bool = False) -> Any:
    """A copy that neither its maker nor whoever gets it can change for the other.

    An object of a library's unknown class is not copied, as it may own a file or a whole dataset.
    """
    kind: Any = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        if for_map:
            return value.copy("K") if value.flags.writeable else value
        return value.copy()
    if kind in IMMUTABLE:
        return value
    if kind is list and IMMUTABLE.issuperset(map(type, value)):
        return value.copy()
    if kind is dict and IMMUTABLE.issuperset(map(type, value.values())):
        return value.copy()
    if depth:
        nest.check_depth(depth)
    if kind is tuple or kind is list:
        members = []
        for member in value:
            members.append(
                member if type(member) in IMMUTABLE else snapshot(member, depth + 1, for_map)
            )
        return kind(members)
    if kind is dict:
        return {key: snapshot(member, depth + 1, for_map) for key, member in value.items()}
    copier = _copier_for(kind)
    if copier is None or kind in _known_by_identity or (for_map and _is_left_for_map(value)):
        return value
    return copier(value, lambda inner: snapshot(inner, depth + 1, for_map))


def copy_for_map(value: Any) -> Any:
    """What `map` gets, so that it may work in place.

    It is used before the source is called again. So read-only arrays and mappings that load their
    values on demand can pass as they are, and `map` may read a small part of a large one.
    """
    try:
        return snapshot(value, 0, True)
    except BatchError:
        if not nest.is_cyclic(value):
            raise
        return with_members(value, lambda m: m if nest.is_cyclic(m) else snapshot(m, 1, True))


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
            is_constant = _is_object(kind) and IMMUTABLE.issuperset(map(type, _held_by(value)))
            found = {kind} if is_constant else set()
        _known_by_identity.update(k for k in found if _lacks_equality(k) and _is_object(k))


def is_known_by_identity(kind: type) -> bool:
    return kind is object or kind in _known_by_identity


def _lacks_equality(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def is_copied(kind: type) -> bool:
    return kind in IMMUTABLE or _copier_for(kind) is not None


def _is_left_for_map(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.flags.writeable and not value.dtype.hasobject
    if isinstance(value, (dict, MappingProxyType)):
        return False
    if isinstance(value, Mapping):
        return _storage_of(value) is None
    kind = type(value)
    if is_kind_of(kind, "PIL.Image", "Image"):
        return cannot_share_frames(value)
    return is_arrow(kind)


Inner = Callable[[Any], Any]  # gives what takes the place of a member or an attribute


@functools.lru_cache(maxsize=256)
def _copier_for(kind: type) -> Callable[[Any, Inner], Any] | None:
    if kind is CoroutineType:
        return _refuse_coroutine
    if issubclass(kind, enum.Enum):
        return lambda value, _: value
    if issubclass(kind, np.ndarray):
        return _copy_array
    if is_kind_of(kind, "torch", "Tensor"):
        return _copy_tensor
    if is_kind_of(kind, "PIL.Image", "Image"):
        return lambda value, _: copy_image(value)
    if is_kind_of(kind, "pandas", "DataFrame", "Series"):
        return _copy_frame
    if is_arrow(kind):
        return lambda value, _: _copy_arrow(value)
    if nest.is_record_class(kind):
        return _copy_record
    if nest.is_nest_class(kind) or issubclass(kind, deque):
        return with_members
    if kind in (bytearray, array.array, set):
        return lambda value, _: copy.copy(value)
    if kind is memoryview:
        return lambda value, _: np.array(value).data
    if (
        issubclass(kind, np.void)  # a row of a structured array is a view of it
        or is_kind_of(kind, "scipy.sparse", "sparray", "spmatrix")
    ):
        return lambda value, _: value.copy()
    names = {name for base in kind.__mro__ for name in vars(base)}
    is_data = names.isdisjoint(_NOT_DATA) and not names >= {"__len__", "__getitem__"}
    return _copy_object if is_data and is_users_module(kind.__module__) else None


def _refuse_coroutine(value: Any, inner: Inner) -> Any:
    value.close()  # or Python would warn that it was never awaited
    raise TypeError(
        "a sample holds a coroutine, which nothing here awaits; write the __getitem__, map or "
        "function that returns it with `async def`"
    )


def _is_object(kind: type) -> bool:
    return _copier_for(kind) in (_copy_object, _copy_record)


def _copy_object(value: Any, inner: Inner) -> Any:
    """Copy an instance of a user's class with its arrays, containers and small objects."""

    def held(member: Any) -> Any:
        if _is_object(type(member)):
            return inner(member) if _is_small(member) else member
        if isinstance(member, _CONTAINERS) and not IMMUTABLE.issuperset(
            map(type, _held_by(member))
        ):
            return member if nest.is_cyclic(member) else with_members(member, held)
        return inner(member)

    if not (state := attributes(value)):  # it is a sentinel
        return value
    try:
        twin = object.__new__(type(value))
    except TypeError:  # it derives from a built-in class, such as str
        return value
    nest.set_attributes(twin, {name: held(member) for name, member in state.items()})
    return twin


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, _CONTAINERS):
        return dict.values(value) if isinstance(value, dict) else value
    return attributes(value).values() if _is_object(type(value)) else ()


def _is_small(value: Any) -> bool:
    """Whether it is cheap to copy, which it is not if it leads back to itself."""
    level = [value]
    for _ in range(_SMALL_DEPTH):
        members = itertools.chain.from_iterable(map(_held_by, level))
        level = list(itertools.islice(members, _SMALL_MEMBERS))
        if not level or len(level) == _SMALL_MEMBERS or size_of(level) > _SMALL_BYTES:
            break
    return not level


def _copy_array(value: Any, inner: Inner) -> Any:
    twin = np.array(value, order="C") if type(value) is np.memmap else value.copy()
    if twin.dtype.kind == "O" and not IMMUTABLE.issuperset(map(type, np.asarray(twin).flat)):
        for number, cell in enumerate(np.asarray(twin).flat.copy()):
            np.asarray(twin).reshape(-1)[number] = inner(cell)
    if type(twin) is not np.ndarray:
        _copy_attributes(value, twin, inner)
    return twin


def _copy_tensor(value: Any, inner: Inner) -> Any:
    torch = sys.modules["torch"]
    if not is_dense(value):
        return value.clone()
    twin = value.clone(memory_format=torch.contiguous_format)
    if type(twin) is not type(value):
        twin = twin.as_subclass(type(value))
    if type(value) is not torch.Tensor or vars(value):
        _copy_attributes(value, twin, inner)
    return twin


def _copy_attributes(value: Any, twin: Any, inner: Inner) -> None:
    """`twin` keeps the private attributes that its class has set for it, such as a mask."""
    own = {name for name in attributes(twin) if name.startswith("_")}
    nest.set_attributes(twin, {n: inner(a) for n, a in attributes(value).items() if n not in own})


def _copy_record(value: Any, inner: Inner) -> Any:
    twin = with_members(value, lambda member: member if nest.is_cyclic(member) else inner(member))
    if _lacks_equality(type(value)) and value.__dataclass_params__.frozen:
        held = attributes(twin)
        if all(held[name] is old for name, old in attributes(value).items()):
            return value  # nothing in it can change
    return twin


def _copy_frame(value: Any, inner: Inner) -> Any:
    """pandas' own copy shares the arrays and lists that its cells hold."""
    twin = value.copy()
    for number, dtype in enumerate(value.dtypes if value.ndim == 2 else [value.dtype]):
        if isinstance(dtype, np.dtype) and dtype.kind == "O":
            where = (slice(None), number) if value.ndim == 2 else slice(None)
            cells = value.iloc[where].to_numpy()
            if any(map(_copier_for, set(map(type, cells)))):
                series = sys.modules["pandas"].Series(inner(cells), twin.index, object)
                if value.ndim == 2:
                    twin.isetitem(number, series)
                else:
                    twin.iloc[:] = series
    return twin


def _copy_arrow(value: Any) -> Any:
    """Nothing can write through Arrow, but it may be a view of a buffer that its maker refills."""
    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.ChunkedArray):
        return arrow.chunked_array(list(map(_copy_arrow, value.chunks)), value.type)
    if isinstance(value, arrow.Array):
        with contextlib.suppress(NotImplementedError):
            return arrow.concat_arrays([value])
    elif value.num_columns:
        return type(value).from_arrays(list(map(_copy_arrow, value.columns)), schema=value.schema)
    return value


def with_new_members(value: Any, members: Sequence[Any]) -> Any:
    """A nest like `value`, with its other attributes, around `members`."""
    keys, old = nest.members(value) or ((), ())
    computed = (
        isinstance(value, Mapping) and not isinstance(value, dict) and _storage_of(value) is None
    )
    if type(value) in (tuple, list, dict) or computed:
        return nest.rebuild(type(value), keys, members)
    new = {id(one): other for one, other in zip(old, members, strict=True)}
    return with_members(value, lambda member: new.get(id(member), member))


def with_members(value: Any, inner: Inner) -> Any:
    """A container like `value` in which `inner(member)` stands for each member.

    No constructor is called, since a subclass may give its arguments any meaning.
    """
    made: dict[int, Any] = {}  # so that an attribute which mirrors a member still does

    def member(old: Any) -> Any:
        new = inner(old)
        made.setdefault(id(old), (old, new))
        return new

    kind, storage = type(value), None
    twin: Any
    own: set[str] = set()  # attributes that the class has made for the copy
    if isinstance(value, dict):
        base: Any = next(b for b in (OrderedDict, defaultdict, dict) if isinstance(value, b))
        if isinstance(getattr(kind, "__copy__", None), FunctionType):
            # It may keep an index of its keys, as a SortedDict does, that only it can copy.
            twin = copy.copy(value)
            own = {n for n, held in attributes(twin).items() if n.startswith("_") or callable(held)}
        if not own or twin is value or type(twin) is not kind:
            twin, own = base.__new__(kind), set()
        for key, old in list(base.items(value)):
            base.__setitem__(twin, key, member(old))
        if base is defaultdict:
            object.__setattr__(twin, "default_factory", value.default_factory)  # type: ignore[attr-defined]
        if getattr(value, "__dict__", None) is value:
            object.__setattr__(twin, "__dict__", twin)
            return twin
    elif isinstance(value, tuple):
        try:
            twin = tuple.__new__(kind, map(member, value))
        except TypeError:  # a class of a C extension, such as torch.Size
            return value
    elif isinstance(value, list):
        twin = list.__new__(kind)
        list.extend(twin, map(member, list.__iter__(value)))
    elif isinstance(value, deque):
        twin = deque.__new__(kind)
        deque.__init__(twin, map(member, value), value.maxlen)
    elif not isinstance(value, Mapping):
        twin = copy.copy(value)
        for old in (nest.members(value) or ((), attributes(value).values()))[1]:
            member(old)
    elif (storage := _storage_of(value)) is not None:
        twin = object.__new__(kind)
        for old in value.values():
            member(old)
    else:
        return nest.rebuild(kind, tuple(value), [inner(old) for old in value.values()])

    def replaced(old: Any) -> Any:
        return made[id(old)][1] if id(old) in made else old

    def attribute(name: str, old: Any) -> Any:
        if name in (storage or ()):
            return with_members(old, replaced)
        is_index = (
            isinstance(value, Mapping) and type(old) in (list, set) and len(old) == len(value)
        )
        if is_index and name.startswith("_") and id(old) not in made:
            return type(old)(map(replaced, old))
        # Any other object may refer back to this one, as a parent does.
        holds_data = type(old) in (list, tuple, dict, set) or nest.is_array(old)
        copied = holds_data and id(old) not in made and not name.startswith("_")
        return inner(old) if copied else replaced(old)

    nest.set_attributes(
        twin, {n: attribute(n, old) for n, old in attributes(value).items() if n not in own}
    )
    return twin


def _storage_of(mapping: Mapping[Any, Any]) -> Sequence[str] | None:
    """The attributes that hold a mapping's values, or None if it computes them when asked."""
    state = attributes(mapping)
    dicts = {name: held for name, held in state.items() if isinstance(held, dict)}
    keys = set(mapping)
    storage = [name for name, held in dicts.items() if held.keys() == keys]
    if not storage and not (state and keys <= state.keys()):
        return None
    held = {id(member) for group in (state, *map(dicts.get, storage)) for member in group.values()}  # type: ignore[union-attr]
    return storage if all(id(member) in held for member in mapping.values()) else None
