"""Lets the ranks of a job agree, through the group that its launcher has set up."""

from __future__ import annotations

import sys

import numpy as np

from dataworkers.environment.launcher import group_shard, torch_shard


def check_group(world_size: int) -> None:
    group = group_shard()
    if group is None or group[1] < world_size:
        found = "neither is initialised" if group is None else f"its group has {group[1]}"
        raise ValueError(
            f'with last="even", the {world_size} ranks agree on the end through torch.distributed '
            f"or jax.distributed, but {found}; initialise it before you make the loader"
        )


def on_any_rank(flag: bool) -> bool:
    """Blocks until every rank of the group has asked."""
    if torch_shard() is None:
        from jax.experimental import multihost_utils

        return bool(np.any(multihost_utils.process_allgather(np.int32(flag))))
    torch = sys.modules["torch"]
    backend = str(torch.distributed.get_backend())
    needs_device = "nccl" in backend and "gloo" not in backend
    flags = torch.tensor([int(flag)], device="cuda" if needs_device else "cpu")
    torch.distributed.all_reduce(flags)
    return bool(flags.item())
