"""What the launcher of a distributed job says about this process."""

from __future__ import annotations

import os
import re
import sys

# Inner launchers come first: under srun or mpirun, the outer one's variables count nodes.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def torch_shard() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def group_shard() -> tuple[int, int] | None:
    """The rank and world size of an initialised torch or JAX group."""
    if (shard := torch_shard()) is not None:
        return shard
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    return None


def launcher_shard() -> tuple[int, int]:
    """This process's rank and the world size."""
    if (shard := group_shard()) is not None:
        return shard
    for names in _VARIABLES:
        if (shard := _read_pair(*names)) is not None:
            return shard
    shard = _read_pair("SLURM_PROCID", "SLURM_NTASKS")
    if shard is None:
        raise ValueError(
            'shard="auto" found no launcher: neither torch.distributed nor jax.distributed is '
            "initialised, and the variables of torchrun, mpirun and srun are not set; pass "
            "shard=(rank, world_size)"
        )
    # A batch script runs once, as task 0 of however many it asked for, and has no step.
    if shard[0] == 0 and shard[1] > 1 and not {"SLURM_STEP_ID", "SLURM_STEPID"} & set(os.environ):
        raise ValueError(
            f'shard="auto" found no launcher: this Slurm job has {shard[1]} tasks, but srun did '
            "not start this process, so no other would read the rest of the data; start it with "
            "srun, or leave out shard"
        )
    return shard


def _read_pair(rank: str, world_size: str) -> tuple[int, int] | None:
    if rank not in os.environ or world_size not in os.environ:
        return None
    try:
        return int(os.environ[rank]), int(os.environ[world_size])
    except ValueError:
        raise ValueError(
            f'shard="auto" needs whole numbers in {rank} and {world_size}, not '
            f"{os.environ[rank]!r} and {os.environ[world_size]!r}"
        ) from None


def local_ranks() -> int:
    """How many of the job's processes run on this machine."""
    for name in _LOCAL_COUNTS:
        if os.environ.get(name, "").isdecimal():
            return max(int(os.environ[name]), 1)
    # Such as "4(x2),3": four tasks on each of the first two nodes, and three on the third.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return max([1, *(counts[int(node) : int(node) + 1] if node.isdecimal() else counts)])
