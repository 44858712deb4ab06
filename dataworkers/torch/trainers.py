"""Fits a `dw.Loader` to a trainer, which knows the ranks and takes tensors."""

from __future__ import annotations

from typing import Any

import torch

from dataworkers.batching.buckets import Buckets
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.batching.pad import pads_by_itself
from dataworkers.device import ToTorch
from dataworkers.environment.mesh import Shard
from dataworkers.loader import Loader, controller_of, rebuild, stated_shard


def fit_to_trainer(loader: Loader, shard: Shard, *, in_step: bool = True) -> None:
    """Have it give the rows of `shard` as tensors. It is harmless to do this twice.

    With `in_step`, all ranks make as many steps, as the trainer has a collective at each.
    """
    stated = stated_shard(loader)
    if stated is not None and stated[:2] not in ((0, 1), shard[:2]):
        raise ValueError(
            f"{loader.name} has shard={stated[:2]}, but this is data-parallel rank {shard.rank} of "
            f"{shard.world_size} to the trainer; leave out shard"
        )
    options, part = controller_of(loader).options, stated or shard
    changes: dict[str, Any] = {"stated_shard": part}
    if options.mover is None:
        changes["mover"] = ToTorch(torch.device("cpu"))
    if part.world_size > 1:
        changes |= _equal_steps(loader, part) if in_step else _own_steps(loader)
    if any(getattr(options, name) != value for name, value in changes.items()):
        rebuild(loader, **changes)


def _own_steps(loader: Loader) -> dict[str, Any]:
    options = controller_of(loader).options
    return {"stated_last": options.stated_last or "keep"} if options.batch_size else {}


def _equal_steps(loader: Loader, shard: Shard) -> dict[str, Any]:
    """No row is repeated or left out, unless the batch shows it or the user has asked for that."""
    source = controller_of(loader).pipeline
    options, last = source.options, source.options.stated_last
    is_marked = isinstance(options.batching, (Buckets, Lanes, Pack))
    if source.is_endless or (source.shares_steps and options.last != "keep"):
        return {}
    if source.shares_steps and options.batching is None:
        rows = source.length() if options.sampler is None else None
        if rows and rows % shard.world_size and (options.batch_size or 1) == 1:
            raise _no_equal_steps(loader, f"{rows} rows do not divide into batches of one")
        return {"spreads": True}
    if last == "drop":
        return {"ends_together": True}
    if last in ("pad", "even") or is_marked or pads_by_itself(options.collate):
        return {"stated_last": "even"}
    raise _no_equal_steps(loader, "its batches are not known until they are read")


def _no_equal_steps(loader: Loader, cause: str) -> ValueError:
    return ValueError(
        f"{loader.name}: the trainer needs as many steps on every rank, but {cause}. Pass "
        'last="drop" to end when one rank runs out, or last="even" to fill up with repeated rows'
    )
