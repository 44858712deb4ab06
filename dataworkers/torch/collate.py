"""What torch's `default_collate` gives, sooner for the commonest samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from dataworkers.assembly.memory import Recycler
from dataworkers.torch.internals import collate_rules_are_stock

_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}
_ARRAY_DTYPES = frozenset(_DTYPES.values())


def can_replace(collate_fn: Any) -> bool:
    """Whether it is torch's own, with none of its rules changed."""
    return collate_fn is default_collate and collate_rules_are_stock()


def quick_collate(values: Sequence[Any], memory: Recycler) -> Any:
    """Anything irregular is left to torch, so that its results and errors are torch's."""
    first = values[0]
    kind = type(first)
    if len(set(map(type, values))) > 1:
        return default_collate(values)
    if kind is tuple and len(set(map(len, values))) == 1:
        return [quick_collate(column, memory) for column in zip(*values, strict=True)]
    if kind is dict:
        return {key: quick_collate([value[key] for value in values], memory) for key in first}
    if kind is int and min(values) >= -(2**63) and max(values) < 2**63:
        return torch.from_numpy(np.array(values, np.int64))
    if kind is np.ndarray and first.dtype in _ARRAY_DTYPES and first.ndim and _alike(values):
        out = memory.empty((len(values), *first.shape), first.dtype)
        np.concatenate(values, out=out.reshape(len(values) * len(first), *first.shape[1:]))
        return torch.from_numpy(out)
    if kind is torch.Tensor and _is_large(values, memory) and _alike(values):
        out = memory.empty((len(values), *first.shape), _DTYPES[first.dtype])
        return torch.stack(list(values), out=torch.from_numpy(out))
    return default_collate(values)


def _alike(arrays: Sequence[Any]) -> bool:
    return len({(array.shape, array.dtype) for array in arrays}) == 1


def _is_large(tensors: Sequence[Any], memory: Recycler) -> bool:
    first = tensors[0]
    if first.dtype not in _DTYPES or first.is_nested or first.layout is not torch.strided:
        return False
    large = first.numel() * first.element_size() * len(tensors) >= memory.smallest
    return large and all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors)
