"""A DataLoader's sampler, read on the consumer's thread as torch reads it."""

from __future__ import annotations

import itertools
import operator
import zlib
from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import BatchSampler

from dataworkers.assembly import nest
from dataworkers.assembly.kinds import is_dense
from dataworkers.streams.stream import has_state
from dataworkers.torch.data import generators
from dataworkers.torch.data.generators import Generators
from dataworkers.torch.data.marks import END, Passes, Snapshotter

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler whose values torch hands to its workers."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def own_generators(loader: DataLoader[Any]) -> Generators:
    return generators.held_by({"generator": loader.generator, "sampler": index_sampler(loader)})


class Sampling(Passes):
    """Reads a loader's sampler.

    Its batches are pairs of the keys and, if they are whole numbers, those.
    """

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
        # torch's BatchSampler calls `iter` for each batch, which may reset such a sampler.
        self._batches_itself = is_stock and isinstance(stateful, Iterator) and has_state(stateful)
        self._least_size = self._full_size if is_stock and sampler.drop_last else 1
        snapshotter = Snapshotter({"sampler": sampler}, [stateful], generators.GLOBALS)
        super().__init__(stateful if self._batches_itself else sampler, snapshotter, 1)

    def take(self, iterator: Iterator[Any]) -> tuple[Any, bool]:
        given: Any
        if self._batches_itself:
            given = list(map(next, itertools.repeat(iterator, self._full_size)))
            given = given if len(given) >= self._least_size else END
        else:
            given = next(iterator, END)
        if given is END:
            return END, True
        is_short = bool(self._full_size) and len(given) < self._full_size
        return own_keys(given, self._batched), is_short

    def digest(self, batch: Any, earlier: int) -> int:
        keys, indices = batch
        return zlib.crc32(array("q", indices) if indices else _fingerprint(keys), earlier)


def own_keys(keys: Any, batched: bool) -> tuple[Any, list[int] | None]:
    """Copy what a sampler gave, as some refill their list. Also give it as numbers, if it is."""
    if batched and (type(keys) is list or not hasattr(keys, "__len__")):
        keys = list(keys)
    try:
        indices = list(map(operator.index, keys if batched else (keys,)))
    except TypeError:
        return keys, None
    fits = min(indices, default=0) >= -(2**63) and max(indices, default=0) < 2**63
    return keys, indices if fits else None


def _fingerprint(value: Any, depth: int = 3) -> Any:
    """Return a few bytes of a key, which are the same in any process."""
    if nest.is_tensor(value) and value.is_cpu and is_dense(value):
        return repr(value.flatten()[:8].tolist()).encode()
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return value.flat[:8].tobytes()
    if isinstance(value, (str, bytes, int, float)):
        short = value[:64] if isinstance(value, (str, bytes)) else value
        return repr(short).encode(errors="replace")
    inside = value if isinstance(value, (list, tuple)) else (nest.members(value) or ((), ()))[1]
    return b"".join(_fingerprint(member, depth - 1) for member in inside[:8]) if depth else b""
