"""What the machine and the launcher say about this process."""

from __future__ import annotations

import functools
import math
import os
import sys
from pathlib import Path

# torchrun's come first: under srun it is the inner launcher, and Slurm's then count nodes.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, cpu_quota())))


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest cgroup limit, in cores, from this process's own group up."""
    groups = {line.split(":", 2)[-1].lstrip("/") for line in _read(root / "proc/self/cgroup")}
    quota = math.inf
    for group in map(Path, {"", *groups}):
        for folder in (group, *group.parents):
            modern, legacy = root / "sys/fs/cgroup" / folder, root / "sys/fs/cgroup/cpu" / folder
            for words in (
                _read(modern / "cpu.max"),
                _read(legacy / "cpu.cfs_quota_us") + _read(legacy / "cpu.cfs_period_us"),
            ):
                if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                    quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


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
