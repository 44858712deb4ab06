"""Which part of the data a process reads, when some ranks of its job share a model."""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from dataworkers.environment.launcher import launcher_shard, torch_shard

# Frameworks name the dimensions of a mesh by these words, alone or before an underscore.
_OF_DATA = re.compile(r"(dp|ddp|fsdp|hsdp|data|batch|replicate|replica|shard)(_|$)")
_OF_MODEL = re.compile(r"(tp|cp|sp|pp|mp|tensor|context|sequence|pipeline|model)(_|$)")


class Shard(NamedTuple):
    """One of `world_size` parts of the data."""

    rank: int
    world_size: int
    members: Sequence[int] | None = None  # the job's ranks that take those parts, if that is known


def shard_of_mesh(mesh: Any) -> Shard:
    if mesh.ndim != 1:
        raise ValueError(
            f"shard takes a mesh of one dimension, but this has {mesh.ndim}; pass that of the "
            'data, as in mesh["dp"]'
        )
    return Shard(mesh.get_local_rank(), mesh.size(), tuple(mesh.mesh.tolist()))


def data_shard() -> Shard:
    """The data-parallel rank if a framework knows it, and otherwise the launcher's rank."""
    whole = Shard(*launcher_shard())
    if whole.world_size == 1 or torch_shard() is None:
        return whole
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is not None and megatron.is_initialized():
        return Shard(megatron.get_data_parallel_rank(), megatron.get_data_parallel_world_size())
    meshes = [mesh for mesh in _live_meshes() if mesh.size() == whole.world_size]
    if shards := [shard for mesh in meshes if (shard := _along_data(mesh, whole.rank))]:
        # Another view of the same ranks may count a context-parallel dimension as data.
        return min(shards, key=lambda shard: shard.world_size)
    if unclear := [mesh for mesh in meshes if mesh.ndim > 1]:
        raise ValueError(
            f'shard="auto" cannot tell which dimensions of {unclear[0]} divide the data; pass '
            "that dimension's mesh as shard, or (rank, world_size)"
        )
    return whole


def _live_meshes() -> list[Any]:
    """Return the device meshes of Accelerate, or else all that exist.

    torch keeps no list of its meshes, but the collector knows the instances of a class.
    """
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    known = getattr(state, "_shared_state", {})
    meshes = [known.get(name) for name in ("ds_device_mesh", "device_mesh")]
    if meshes := [mesh for mesh in meshes if mesh is not None]:
        return meshes
    kind = sys.modules["torch.distributed.device_mesh"].DeviceMesh
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


def _along_data(mesh: Any, rank: int) -> Shard | None:
    """Return this rank's part of the data, or None if a dimension's purpose is not known."""
    names = [name.lower() for name in mesh.mesh_dim_names or ()]
    if not names or not all(_OF_DATA.match(name) or _OF_MODEL.match(name) for name in names):
        return None
    place = zip(names, mesh.get_coordinate(), strict=True)
    ranks = mesh.mesh[tuple(slice(None) if _OF_DATA.match(name) else at for name, at in place)]
    members = tuple(ranks.flatten().tolist())
    return Shard(members.index(rank), len(members), members)
