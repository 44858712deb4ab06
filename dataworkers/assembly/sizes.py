"""How many bytes a value holds, for the buffer's bound."""

from __future__ import annotations

import itertools
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.contents import form_of, held_by, own_members
from dataworkers.assembly.kinds import IMMUTABLE, TEXT, attributes, is_dense

# Inside an object, which may refer to anything, the search is cut short.
_OBJECT_DEPTH, _OBJECT_MEMBERS, _OBJECT_VISITS = 6, 32, 512
_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2}  # Pillow stores most other modes in 4


def size_of(value: Any, depth: int = 0, counted: set[int] | None = None) -> int:
    """The bytes that `value` holds. What several of its objects refer to is counted once."""
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind != "O":
        return value.nbytes  # type: ignore[no-any-return]
    if kind in IMMUTABLE:
        return 8 if kind in nest.PLAIN_NUMBERS else sys.getsizeof(value)
    if kind is list and value:
        if type(value[0]) in nest.PLAIN_NUMBERS and nest.holds_numbers(value):
            return 8 * len(value)
        if type(value[0]) in TEXT and TEXT.issuperset(map(type, value)):
            return sum(map(sys.getsizeof, value))
    members: Any
    if kind is tuple or kind is list:
        members = value
    elif kind is dict or kind is np.ndarray:
        members = value.values() if kind is dict else value.flat
    elif form_of(kind) == "tensor":
        return _size_of_tensor(value)
    elif (members := own_members(value)) is None:
        counted = set() if counted is None else counted
        return _size_of_object(value, 0, counted, len(counted) + _OBJECT_VISITS)
    nest.check_depth(depth)
    total = 0
    for member in members:
        if type(member) is np.ndarray and not member.dtype.hasobject:
            total += member.nbytes
        elif type(member) in nest.PLAIN_NUMBERS:
            total += 8
        else:
            counted = set() if counted is None else counted
            total += size_of(member, depth + 1, counted)
    return total


def _size_of_tensor(tensor: Any) -> int:
    if is_dense(tensor) or tensor.is_mkldnn:
        return int(tensor.numel() * tensor.element_size())
    values = tensor._values() if tensor.is_sparse else tensor.values()
    index_bytes = 0 if tensor.is_nested else 8 * tensor.ndim
    return int(values.numel() * (values.element_size() + index_bytes))


def _size_of_object(value: Any, depth: int, counted: set[int], most_counted: int) -> int:
    """The size that an object states, or else an estimate from some of what it holds."""
    if type(value) in IMMUTABLE:
        return sys.getsizeof(value)
    if id(value) in counted or isinstance(value, (type, ModuleType, FunctionType, np.memmap)):
        return 0
    counted.add(id(value))
    if isinstance(stated := _stated_size(value), int):
        return stated
    if depth == _OBJECT_DEPTH or len(counted) > most_counted:
        return sys.getsizeof(value)
    held = value if type(value) is set else attributes(value).values() or held_by(value)
    some = list(itertools.islice(held, _OBJECT_MEMBERS))
    inside = sum(_size_of_object(member, depth + 1, counted, most_counted) for member in some)
    return sys.getsizeof(value) + inside * len(held) // max(len(some), 1)


def _stated_size(value: Any) -> object:
    match form_of(type(value)):
        case "image":
            return value.width * value.height * _PIXEL_BYTES.get(value.mode, 4)
        case "frame":
            return sys.getsizeof(value)
        case "tensor":
            return _size_of_tensor(value)
    try:
        return value.nbytes if hasattr(type(value), "nbytes") else attributes(value).get("nbytes")
    except Exception:  # A lazy array may not know its shape yet.
        return None
