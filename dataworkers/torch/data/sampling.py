"""A DataLoader's sampler, read on the consumer's thread as torch reads it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler

from dataworkers.torch import keys
from dataworkers.torch.base import index_sampler
from dataworkers.torch.data import generators
from dataworkers.torch.data.generators import Generators
from dataworkers.torch.data.marks import END, Passes, Snapshotter

if TYPE_CHECKING:
    from dataworkers.torch.data.loader import DataLoader


def own_generators(loader: DataLoader[Any]) -> Generators:
    return generators.held_by({"generator": loader.generator, "sampler": index_sampler(loader)})


class Sampling(Passes):
    """Its batches are pairs of the keys and, if they are whole numbers, those."""

    differs = (
        "the sampler gave other indices than when the state was saved. Call its set_epoch as you "
        "did then, and have it draw from a generator of its own, or from a global one only before "
        "its first batch; or give it state_dict() and load_state_dict()"
    )

    def __init__(self, loader: DataLoader[Any]) -> None:
        sampler = index_sampler(loader)
        self._batched = loader.batch_sampler is not None
        # Another batch sampler may read ahead of the sampler within it, whose state would be late.
        is_stock = type(sampler) is BatchSampler
        self._full_size = sampler.batch_size if is_stock else 0
        stateful = sampler.sampler if is_stock else sampler
        super().__init__(
            sampler, Snapshotter({"sampler": sampler}, [stateful], generators.GLOBALS), 1
        )

    def take(self, iterator: Iterator[Any]) -> tuple[Any, bool]:
        given: Any = next(iterator, END)
        if given is END:
            return END, True
        is_short = bool(self._full_size) and len(given) < self._full_size
        return keys.own_keys(given, self._batched), is_short

    def digest(self, batch: Any, earlier: int) -> int:
        return keys.digest_of(batch[0], batch[1], earlier)
