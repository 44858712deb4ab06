"""How many bytes a value holds, for the buffer's bound."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.kinds import IMMUTABLE, TEXT, attributes, is_dense
from dataworkers.core.libraries import is_kind_of

# Inside an object, which may refer to anything, the search is cut short.
_OBJECT_DEPTH, _OBJECT_MEMBERS, _OBJECT_VISITS = 6, 32, 512
_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2}  # Pillow stores most other modes in 4


def size_of(value: Any, depth: int = 0, counted: set[int] | None = None) -> int:
    """The bytes that `value` holds. What several of its objects refer to is counted once."""
    kind = type(value)
    if kind is np.ndarray:
        if value.dtype.kind != "O":
            return value.nbytes  # type: ignore[no-any-return]
        values: Any = value.flat
    elif kind in IMMUTABLE:
        return 8 if kind in nest.PLAIN_NUMBERS else sys.getsizeof(value)
    elif (
        kind is list
        and value
        and type(value[0]) in nest.PLAIN_NUMBERS
        and nest.holds_numbers(value)
    ):
        return 8 * len(value)
    elif kind is list and value and type(value[0]) in TEXT and TEXT.issuperset(map(type, value)):
        return sum(map(sys.getsizeof, value))
    elif kind is tuple or kind is list:
        values = value
    elif kind is dict:
        values = value.values()
    elif nest.is_tensor(value):
        return _size_of_tensor(value)
    elif (inside := nest.members(value)) is not None:
        values = nest.own_members(value, inside[1])
    else:
        counted = set() if counted is None else counted
        return _size_of_object(value, 0, counted, len(counted) + _OBJECT_VISITS)
    nest.check_depth(depth)
    total = 0
    for member in values:
        if type(member) is np.ndarray and not member.dtype.hasobject:
            total += member.nbytes
        elif type(member) in nest.PLAIN_NUMBERS:
            total += 8
        else:
            counted = set() if counted is None else counted
            total += size_of(member, depth + 1, counted)
    return total


def _size_of_tensor(tensor: Any) -> int:
    if is_dense(tensor):
        return int(tensor.nbytes)
    if tensor.is_mkldnn:
        return int(tensor.numel() * tensor.element_size())
    values = tensor._values() if tensor.is_sparse else tensor.values()
    index_bytes = 0 if tensor.is_nested else 8 * tensor.ndim
    return int(values.numel() * (values.element_size() + index_bytes))


def _size_of_object(value: Any, depth: int, counted: set[int], most_counted: int) -> int:
    kind = type(value)
    if kind in IMMUTABLE:
        return sys.getsizeof(value)
    if id(value) in counted or isinstance(value, (type, ModuleType, FunctionType, np.memmap)):
        return 0
    counted.add(id(value))
    if nest.is_tensor(value):
        return _size_of_tensor(value)
    if is_kind_of(kind, "PIL.Image", "Image"):
        return int(value.width * value.height * _PIXEL_BYTES.get(value.mode, 4))
    if is_kind_of(kind, "pandas", "DataFrame", "Series"):
        return sys.getsizeof(value)
    state = attributes(value)
    try:
        nbytes = value.nbytes if hasattr(kind, "nbytes") else state.get("nbytes")
    except Exception:  # such as that of a lazy array whose shape is not known yet
        nbytes = None
    if isinstance(nbytes, int):
        return nbytes
    if depth == _OBJECT_DEPTH or len(counted) > most_counted:
        return sys.getsizeof(value)
    held: Any = value if kind in (list, tuple, set, deque) else state.values()
    held = value.values() if kind is dict else held
    some = list(itertools.islice(held, _OBJECT_MEMBERS))
    inside = sum(_size_of_object(member, depth + 1, counted, most_counted) for member in some)
    return sys.getsizeof(value) + inside * len(held) // max(len(some), 1)
