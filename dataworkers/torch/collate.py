"""What torch's `default_collate` gives, sooner for the commonest samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from dataworkers.assembly.kinds import is_dense
from dataworkers.assembly.memory import Recycler
from dataworkers.torch.internals import collate_with


class QuickCollate:
    """Collates regular samples straight into recycled memory.

    Anything irregular is left to torch, so that its results and errors are torch's.
    """

    def __init__(self, memory: Recycler, keeps_layout: bool) -> None:
        """With `keeps_layout`, a batch of channels-last images is channels-last too.

        That is what torch does outside its workers.
        """
        self._memory = memory
        self._keeps_layout = keeps_layout

    def __call__(self, values: Sequence[Any]) -> Any:
        first = values[0]
        kind = type(first)
        if len(set(map(type, values))) == 1:
            if kind is tuple and len(set(map(len, values))) == 1:
                return [self(column) for column in zip(*values, strict=True)]
            if kind is dict:
                return {key: self([value[key] for value in values]) for key in first}
            if kind is int and min(values) >= -(2**63) and max(values) < 2**63:
                return torch.from_numpy(np.array(values, np.int64))
            if kind is np.ndarray and self._can_join(values):
                out = self._memory.empty((len(values), *first.shape), first.dtype)
                np.concatenate(values, out=out.reshape(len(values) * len(first), *first.shape[1:]))
                return torch.from_numpy(out)
        return collate_with(values, self.stack)

    def _can_join(self, arrays: Sequence[Any]) -> bool:
        first = arrays[0]
        if self._keeps_layout and not first.flags.c_contiguous:
            return False
        is_real = first.dtype.kind in "biuf" and first.dtype.isnative
        return is_real and first.ndim > 0 and _alike(arrays)

    def stack(self, tensors: Sequence[Any]) -> Any:
        """Stack tensors into recycled memory, or return None to leave them to torch."""
        first = tensors[0]
        if not _is_plain(first) or (self._keeps_layout and not first.is_contiguous()):
            return None
        # In a worker, torch stacks any batch into a given tensor, in a new file of shared memory.
        if get_worker_info() is None:
            is_small = first.nbytes * len(tensors) < self._memory.smallest
            if is_small or set(map(type, tensors)) != {torch.Tensor}:
                return None
        if not all(map(_is_plain, tensors)) or not _alike(tensors):
            return None
        # NumPy lacks some of torch's dtypes, but integers of the same width can hold their bits.
        out = self._memory.empty((len(tensors), *first.shape), np.dtype(f"i{first.itemsize}"))
        return torch.stack(list(tensors), out=torch.from_numpy(out).view(first.dtype))


def _alike(arrays: Sequence[Any]) -> bool:
    return len({(array.shape, array.dtype) for array in arrays}) == 1


def _is_plain(value: Any) -> bool:
    """Whether it is a dense CPU tensor that holds its own values, unlike a wrapping subclass."""
    if getattr(type(value), "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__:
        return False
    is_unusual = value.is_quantized or value.is_complex() or value.requires_grad
    return is_dense(value) and value.is_cpu and not is_unusual
