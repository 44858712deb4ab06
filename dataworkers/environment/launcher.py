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


def job_size() -> int:
    """How many processes the job has, as far as its group or its launcher says."""
    try:
        return launcher_shard()[1]
    except ValueError:
        return _announced_size() or 1


def launcher_shard() -> tuple[int, int]:
    """This process's rank and the world size."""
    if (shard := group_shard()) is not None:
        return shard
    shard = next(filter(None, (_read_pair(*names) for names in _VARIABLES)), None) or _slurm_shard()
    announced = _announced_size() or 1
    if announced > 1 and (shard is None or shard[1] != announced):
        raise ValueError(
            f'shard="auto" found WORLD_SIZE={announced} but no RANK, as Lightning has it before it '
            "starts. Leave out shard for its Trainer, which divides the data itself; otherwise "
            "initialise torch.distributed first"
        )
    if shard is None:
        raise ValueError(
            'shard="auto" found no launcher: neither torch.distributed nor jax.distributed is '
            "initialised, and the variables of torchrun, mpirun and srun are not set; pass "
            "shard=(rank, world_size), or leave it out for a trainer that divides the data"
        )
    return shard


def _announced_size() -> int | None:
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else None


def _slurm_shard() -> tuple[int, int] | None:
    """Return the rank and world size that Slurm gives, or refuse them if srun did not start this.

    A batch script, or a command typed into srun's shell, runs once, as task 0 of many.
    """
    variables, shard = os.environ, _read_pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    has_step = shard is not None or "SLURM_STEP_ID" in variables or "SLURM_STEPID" in variables
    shard = shard or _read_pair("SLURM_PROCID", "SLURM_NTASKS")
    is_typed = "SLURM_PTY_PORT" in variables and variables.get("SLURM_TASK_PID") != str(os.getpid())
    if shard is not None and shard[0] == 0 and shard[1] > 1 and (is_typed or not has_step):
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
    if "LOCAL_RANK" in os.environ and "RANK" not in os.environ and (size := _announced_size()):
        # Lightning's launcher does not count its nodes, but it starts one process for each GPU.
        torch = sys.modules.get("torch")
        return min(size, (torch and torch.cuda.device_count()) or size)
    # In "4(x2),3", each of the first two nodes has four tasks, and the third has three.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return max([1, *(counts[int(node) : int(node) + 1] if node.isdecimal() else counts)])
