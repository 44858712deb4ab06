"""Loads the states of the threaded DataLoader, which earlier releases had.

Such a state lists the batches of its epoch that were delivered, and holds torch's generators as
they were before the first batch and at the save. See docs/reference/state-format.md.
"""

from __future__ import annotations

import base64
import copy
import itertools
import warnings
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from dataworkers.core import state_format
from dataworkers.core.position import Ranges
from dataworkers.torch.data import generators
from dataworkers.torch.data.generators import Draws, Generators
from dataworkers.torch.data.marks import Mark, Snapshot
from dataworkers.torch.data.position import PassState
from dataworkers.torch.data.ranks import job_rank
from dataworkers.torch.data.sampling import index_sampler, own_generators, samplers_of

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


def is_needed(state: object) -> bool:
    return isinstance(state, Mapping) and state.get("source") == "torch DataLoader"


def load(given: object, loader: DataLoader[Any]) -> PassState:
    """Translate a state, or raise `StateError` if it is damaged or does not fit the loader."""
    state, dataset = state_format.check_intact(given), loader.dataset
    identity = {
        "length": len(dataset) if isinstance(dataset, Sized) else None,
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "generators": len(_stored_generators(loader)) - 1,
    }
    state_format.check_identity(state, identity)
    with state_format.refusing_damage():
        standing = PassState(state["epoch"], state["seed"], state["base_seed"])
        standing.draws = _named(state["latest"], loader, own_generators(loader))
        done = Ranges[int]().plus(state["done"])
    is_iterable = isinstance(dataset, IterableDataset)
    if state["base_seed"] is not None:
        standing.in_pass = True
        standing.delivered = sum(stop - start for start, stop in done.spans())
        (_place_worker if is_iterable else _place_sampler)(standing, state, done, loader)
    elif loader.persistent_workers:
        standing.base_seed = standing.seed
    if is_iterable and loader.num_workers > 1:
        warnings.warn(
            "this state is from a loader that read the iterable dataset once. In each epoch that "
            "begins from now on, every worker reads it, as in torch; unless it divides itself by "
            "get_worker_info(), pass num_workers=1, or its rows will be repeated",
            stacklevel=3,
        )
    return standing


def _stored_generators(loader: DataLoader[Any]) -> list[Any]:
    """List the generators whose states are stored, in the order of those."""
    held = [getattr(part, "generator", None) for part in (loader, *samplers_of(loader))]
    own = dict.fromkeys(each for each in held if isinstance(each, torch.Generator))
    return [torch.default_generator, *own]


def _named(stored: list[str | None], loader: DataLoader[Any], wanted: Generators) -> Draws:
    """Pick out the stored states of torch's global generator and of the `wanted` ones."""
    states = dict(zip(_stored_generators(loader), stored, strict=True))
    return {
        name: state_format.encode(base64.b64decode(text))
        for name, generator in (generators.GLOBALS | wanted).items()
        if (text := states.get(generator))
    }


def _place_sampler(
    standing: PassState, state: Mapping[str, Any], done: Ranges[int], loader: DataLoader[Any]
) -> None:
    """Have the sampler replayed up to the last delivered batch, and the gaps before it fetched."""
    sampler = index_sampler(loader)
    held = generators.held_by({"sampler": sampler})
    opening = _named(state["opening"] or state["latest"], loader, held)
    # A sampler draws its order with its first batch, so once read it is replayed at least so far.
    least = 1 if state["opening"] else 0
    standing.drawn = drawn = max((stop for _, stop in done.spans()), default=least)
    rank, last, digest = state["digest"] or (None, None, None)
    is_comparable = (rank, last) == (job_rank(), drawn - 1)
    standing.sampler = Mark(Snapshot(opening), (drawn,), digest if is_comparable else None)
    missing = [number for gap in done.gaps(0, drawn) for number in range(*gap)]
    count = max(loader.num_workers, 1)
    standing.pending = {number: (number % count, None) for number in missing}
    if held.keys() & opening.keys():
        # The saved run had read its sampler ahead, so the generators are taken back to this batch.
        own = own_generators(loader)
        with generators.preserved(generators.GLOBALS | own):
            generators.write(own, standing.draws)
            generators.write(generators.GLOBALS | held, opening)
            for _ in itertools.islice(sampler, drawn):
                pass
            standing.draws |= generators.read(own)


def _place_worker(
    standing: PassState, state: Mapping[str, Any], done: Ranges[int], loader: DataLoader[Any]
) -> None:
    """Have one worker replay an iterable dataset up to the first batch that was not delivered."""
    first = done.first_gap(0)
    opening = _named(state["opening"] or state["latest"], loader, {})
    standing.workers = {0: Mark(Snapshot(opening), (first,), None)}
    standing.pending = {first + ahead: (0, None) for ahead in range(loader.prefetch_factor or 1)}
    standing.omitted = [number for span in done.spans() if span[0] for number in range(*span)]
    if standing.delivered:
        warnings.warn(
            "this state is from an earlier release, so the batches that it skips cannot be "
            "checked. The rest of the epoch is right if the dataset has the same order as then",
            stacklevel=4,
        )


def with_one_worker(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Copy a loader for the rest of a migrated epoch, whose dataset was read as worker 0 of 1."""
    twin = copy.copy(loader)
    vars(twin).update(num_workers=min(loader.num_workers, 1), persistent_workers=False)
    return twin
