"""What the integrations share: wrapping a trainer's methods, and fitting a `dw.Loader` to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dataworkers.batching.buckets import Buckets
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.batching.pad import pads_by_itself
from dataworkers.device import ToTorch
from dataworkers.environment.mesh import Shard
from dataworkers.loader import Loader, controller_of, rebuild, stated_shard
from dataworkers.sources.fetcher import Fetcher


def wrap_methods(owner: Any, **wrappers: Callable[..., Any]) -> None:
    """Wrap the named methods, for this object alone. Each wrapper is given its method first."""
    for name, wrapper in wrappers.items():
        setattr(owner, name, partial(wrapper, getattr(owner, name)))


def fit_to_trainer(loader: Loader, shard: Shard, *, in_step: bool = True) -> None:
    """Have a loader give the rows of `shard` as tensors. A later trainer may give another shard.

    With `in_step`, all ranks make as many steps, as the trainer has a collective at each. Without
    it, they do if that needs no filler.
    """
    stated = Shard(0, 1) if isinstance(loader.dataset, Fetcher) else stated_shard(loader)
    part = stated if isinstance(stated, Shard) else shard
    if part[:2] not in ((0, 1), shard[:2]):
        raise ValueError(
            f"{loader.name} has shard={part[:2]}, but this is data-parallel rank {shard.rank} of "
            f"{shard.world_size} to the trainer; leave out shard"
        )
    options = controller_of(loader).options
    changes: dict[str, Any] = {"stated_shard": part}
    if options.mover is None:
        changes["mover"] = ToTorch(torch.device("cpu"))
    if part.world_size > 1:
        changes |= _last_steps(loader, part.world_size, in_step)
    if any(getattr(options, name) != value for name, value in changes.items()):
        rebuild(loader, **changes)


def _last_steps(loader: Loader, ranks: int, in_step: bool) -> dict[str, Any]:
    """Choose the options that decide how the ranks end an epoch.

    No row is repeated or left out, unless the batch shows it or the user has asked for that.
    """
    source = controller_of(loader).pipeline
    options, last = source.options, source.options.stated_last
    is_marked = isinstance(options.batching, (Buckets, Lanes, Pack))
    if source.is_endless or (source.shares_steps and options.last != "keep"):
        return {}
    cause = "its batches are not known until they are read"
    if source.shares_steps and options.batching is None:
        rows = source.length() if options.sampler is None else None
        if rows and rows % ranks and (rows < ranks or (options.batch_size or 1) == 1):
            cause = f"{rows} rows do not give each of {ranks} ranks a last batch"
        elif rows or in_step:
            return {"spreads": True}
    if not in_step:
        return {"stated_last": last or "keep"} if options.batch_size else {}
    if last == "drop":
        return {"ends_together": True}
    if last in ("pad", "even") or is_marked or pads_by_itself(options.collate):
        return {"stated_last": "even"}
    raise ValueError(
        f"{loader.name}: the trainer needs as many steps on every rank, but {cause}. Pass "
        'last="drop" to end when one rank runs out, or last="even" to fill up with repeated rows'
    )
