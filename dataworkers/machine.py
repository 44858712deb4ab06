"""What the machine and the launcher say about this process."""

from __future__ import annotations

import os
import sys

# torchrun's come first: under srun it is the inner launcher, and Slurm's then count nodes.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def launcher_shard() -> tuple[int, int]:
    """This process's rank and the world size."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, world_size in _LAUNCHERS:
        if rank in os.environ and world_size in os.environ:
            try:
                return int(os.environ[rank]), int(os.environ[world_size])
            except ValueError:
                raise ValueError(
                    f'shard="auto" needs whole numbers in {rank} and {world_size}, not '
                    f"{os.environ[rank]!r} and {os.environ[world_size]!r}"
                ) from None
    raise ValueError(
        'shard="auto" found no launcher: torch.distributed is not initialised, and neither RANK '
        "and WORLD_SIZE nor SLURM_PROCID and SLURM_NTASKS are set; pass shard=(rank, world_size)"
    )
