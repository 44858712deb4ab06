"""Which part of a job's data a DataLoader reads."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

from dataworkers.environment.launcher import torch_shard
from dataworkers.environment.mesh import data_shard
from dataworkers.torch.data.sampling import samplers_of

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

# The names of the rank and the world size in torch's sampler, and in Accelerate's.
_NAMES = (("rank", "num_replicas"), ("process_index", "num_processes"))
_from_meshes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def job_rank() -> int:
    return (torch_shard() or (0, 1))[0]


def data_rank(loader: DataLoader[Any]) -> int:
    """Return the number of the part of the data that this process reads.

    Ranks that share a model, as under tensor parallelism, have the same one.
    """
    rank, size = torch_shard() or (0, 1)
    if size == 1:
        return rank
    for divider in (*samplers_of(loader), loader.dataset):
        for own, count in _NAMES:
            parts = getattr(divider, count, None)
            if type(parts) is int and hasattr(divider, own) and parts > 1:
                return int(getattr(divider, own)) if parts < size else rank
    if loader not in _from_meshes:  # Looking for meshes takes a while.
        _from_meshes[loader] = rank
        with contextlib.suppress(ValueError):  # A mesh does not say which ranks share data.
            _from_meshes[loader] = data_shard().rank
    return _from_meshes[loader]
