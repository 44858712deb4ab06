"""A loader's options, checked once and then frozen."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable, Iterable, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from dataworkers.assembly import nest
from dataworkers.batching.buckets import Buckets
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.batching.pad import Pad, pads_by_itself
from dataworkers.core.checks import check_callable, check_flag, seconds, whole_number, word
from dataworkers.device import Mover, mover_for
from dataworkers.environment.launcher import launcher_shard
from dataworkers.environment.machine import usable_cores
from dataworkers.hazards.ranks import check_same_on_every_rank
from dataworkers.sources.iteration import Stream
from dataworkers.sources.kinds import Chunks, Fetcher, Indexed, Source

Last = Literal["keep", "drop", "pad"]
Backend = Literal["thread", "process", "ray"]
MAX_WORKERS = 4096
_TORCH_NAMES = {
    "dataset": "pass it first, as the source",
    "num_workers": "use workers",
    "drop_last": 'use last="drop"',
    "collate_fn": "use collate",
    "batch_sampler": "use batching",
    "pin_memory": 'use device="cuda"',
    "pin_memory_device": "use device",
    "worker_init_fn": "use worker_context",
    "generator": "use seed",
    "prefetch_factor": "use buffer_batches",
    "persistent_workers": "workers always persist",
    "in_order": "use ordered",
    "multiprocessing_context": 'use backend="process"',
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Built by `checked`, which is the only code that sees options as the user gave them."""

    source: Source
    batch_size: int | None
    batch_axes: Any
    last: Last
    last_stated: bool
    batching: Any
    map: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    transform: Callable[[Any], Any] | None
    shuffle: bool
    shuffle_buffer: int
    seed: int
    sampler: Iterable[int] | None
    ordered: bool
    sharded: bool
    rank: int
    world_size: int
    workers: int
    tuned: bool  # then `workers` is only the count to begin with
    backend: Backend
    worker_context: Callable[[int], AbstractContextManager[Any]] | None
    buffer_batches: int | None
    buffer_bytes: int
    timeout: float
    max_skips: int
    prefetch_next_epoch: bool
    mover: Mover | None
    name: str

    @classmethod
    def checked(cls, source: Source, given: dict[str, Any]) -> Options:
        values: dict[str, Any] = {**given, "source": source}
        for name in ("batch_size", "buffer_batches"):
            if values[name] is not None:
                values[name] = whole_number(name, values[name], 1, ", or None")
        for name, least in (("buffer_bytes", 1), ("max_skips", 0)):
            values[name] = whole_number(name, values[name], least)
        for name in ("ordered", "prefetch_next_epoch"):
            check_flag(name, values[name])
        for name, parameter in (
            ("map", "item"),
            ("collate", "samples"),
            ("transform", "batch"),
            ("worker_context", "worker_id"),
        ):
            if values[name] is not None:
                check_callable(name, values[name], parameter)
        for name, kinds, wanted in (
            ("sampler", (), "an iterable of indices"),
            ("batching", (Buckets, Lanes, Pack), "Buckets, Lanes, Pack or lists of indices"),
        ):
            value = values[name]
            if not isinstance(value, (type(None), Iterable, *kinds)) or isinstance(value, str):
                raise TypeError(f"{name} must be {wanted}, or None, not {value!r}")
        if values["collate"] is Pad:
            raise TypeError("collate needs an instance of Pad: write collate=dw.Pad()")
        if not isinstance(values["name"], str) or not values["name"]:
            raise TypeError(f"name must be a string that is not empty, not {values['name']!r}")
        values["seed"] = word("seed", values["seed"])
        values["timeout"] = seconds("timeout", values["timeout"], zero=False)
        values["batch_axes"] = _axes(values["batch_axes"])
        backend = check_backend(values["backend"])
        values["workers"], values["tuned"] = _workers(values["workers"], source, backend)
        values["shuffle"], values["shuffle_buffer"] = _shuffle(values["shuffle"], source)
        shard = values.pop("shard")
        if shard is not None and isinstance(source, Fetcher):
            raise _needs_chunks("shard")
        values["sharded"] = shard is not None
        values["rank"], values["world_size"] = _shard(shard)
        values["mover"] = mover_for(values.pop("device"), values["world_size"])
        if values["world_size"] > 1:
            stream = source.origin if isinstance(source, Stream) else None
            for role, part in (
                ("source", stream),
                *((n, values[n]) for n in ("sampler", "batching")),
            ):
                check_same_on_every_rank(part, role)
        values["last_stated"] = values["last"] is not None
        if values["last"] is None and isinstance(values["batching"], (Buckets, Lanes, Pack)):
            values["last"] = "pad"
        values["last"] = _last(values["last"], shard is not None and values["batch_size"])
        return cls(**values)

    def resized(self, batch_size: int | None) -> Options:
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1, ", or None")
        _last(self.last if self.last_stated else None, self.sharded and batch_size)
        return dataclasses.replace(self, batch_size=batch_size)

    def __post_init__(self) -> None:
        """Refuse combinations, so that no option is silently ignored."""
        self._check_order()
        if self.collate is not None:
            if self.chunked:
                raise ValueError(
                    "collate joins samples, but this source gives chunks; use transform"
                )
            if self.weaves:
                raise ValueError("Lanes and Pack join the samples themselves; use transform")
            if self.batch_axes != 0 and not pads_by_itself(self.collate):
                raise ValueError("your collate lays the batch out, so leave out batch_axes")
        if self.batch_size is None and self.batching is None:
            if self.collate is not None:
                raise ValueError("collate needs batch_size or batching; for single items use map")
            if self.chunked and self.shuffle_buffer:
                raise ValueError("shuffle=N mixes the rows of chunks, so it needs a batch_size")
        if self.batch_size is None and not isinstance(self.batching, Pack):
            # A last step that not all ranks share is short too.
            stepwise = self.sharded and not self.interleaves
            fills = self.last == "pad" and isinstance(self.batching, (Buckets, Lanes))
            if self.last != "keep" and not stepwise and not fills:
                cause = (
                    "needs a batch_size" if self.batching is None else "is not for this batching"
                )
                raise ValueError(f"last={self.last!r} {cause}, as no batch is short; leave it out")
        if self.mover is not None and self.batch_size and isinstance(self.batch_axes, int):
            self._check_mover(self.mover, self.batch_size)
        if self.prefetch_next_epoch and self.reads_once:
            raise ValueError(
                "prefetch_next_epoch needs a source that can be read again from its start, which "
                "a Fetcher or a one-shot iterator cannot; leave it out"
            )

    def _check_mover(self, mover: Mover, batch_size: int) -> None:
        """Refuse now a batch size that the device would only refuse at the end of the epoch."""
        last_rows = None  # of all ranks together
        if self.last != "keep":
            last_rows = 0
        elif isinstance(self.source, Indexed) and not self.closes_gaps:
            order = self.source.dataset if self.sampler is None else self.sampler
            if isinstance(order, Sized):
                last_rows = len(order) % (batch_size * self.world_size)
        keeps_rows = self.transform is None and self.collate is None
        mover.check_rows(batch_size, last_rows, self.batch_axes if keeps_rows else None)

    def _check_order(self) -> None:
        if self.batching is not None and self.batch_size:
            raise ValueError("batching takes the place of batch_size; leave that out")
        if self.weaves and self.chunked:
            raise ValueError(
                "Lanes and Pack take one sequence from each sample, but this source gives chunks; "
                "use an indexed source or a generator function"
            )
        orders = {"sampler": self.sampler, "batching": None if self.weaves else self.batching}
        for name, order in orders.items():
            if order is None:
                continue
            if isinstance(self.source, Fetcher):
                raise _needs_chunks(name)
            if not isinstance(self.source, Indexed):
                raise ValueError(f"{name} gives indices, so it needs a source with __getitem__")
            if self.shuffle and not isinstance(order, Buckets):
                raise ValueError(f"{name} gives the order itself; leave out shuffle")
        if all(order is not None for order in orders.values()):
            raise ValueError("this batching gives the order itself; leave out sampler")

    @property
    def weaves(self) -> bool:
        return isinstance(self.batching, (Lanes, Pack))

    @property
    def interleaves(self) -> bool:
        """Whether each rank takes every `world_size`-th item, rather than a slice of each step."""
        return self.weaves or not isinstance(self.source, Indexed)

    @property
    def per_rank(self) -> bool:
        """Whether a position means something only to the rank that reached it."""
        return self.world_size > 1 and (self.interleaves or not self.ordered)

    @property
    def closes_gaps(self) -> bool:
        """Whether later rows take the place of skipped ones, rather than filler."""
        return self.max_skips > 0 and not self.sharded and self.batching is None

    @property
    def chunked(self) -> bool:
        return isinstance(self.source, (Fetcher, Chunks))

    @property
    def iterates(self) -> bool:
        """Whether planning an epoch means reading an iterator of the user's."""
        orders = (self.sampler, self.batching)
        return isinstance(self.source, Stream) or any(isinstance(o, Iterable) for o in orders)

    @property
    def has_own_reader(self) -> bool:
        """Whether a thread does nothing but read the stream or sampler.

        Otherwise worker 0 reads it, and a slow job of that worker keeps the others short of work.
        It must be worker 0 if the stream may rely on that worker's `worker_context`.
        """
        needs_context = isinstance(self.source, Stream) and self.worker_context is not None
        several = self.tuned or self.workers > 1
        return self.iterates and several and not (needs_context and self.backend == "thread")

    @property
    def reads_once(self) -> bool:
        """Whether what was fetched for an abandoned epoch could never be had again."""
        if isinstance(self.source, Stream):
            return self.source.one_shot
        orders = (self.sampler, self.batching)
        return isinstance(self.source, Fetcher) or any(hasattr(o, "__next__") for o in orders)


def check_backend(backend: Any) -> str:
    if not isinstance(backend, str) or backend not in ("thread", "process", "ray"):
        raise ValueError(f'backend must be "thread", "process" or "ray", not {backend!r}')
    return backend


def refuse_keywords(unknown: Iterable[str], known: Iterable[str]) -> None:
    for name in unknown:
        if name in _TORCH_NAMES:
            raise TypeError(
                f"{name} is an argument of torch's DataLoader; here, {_TORCH_NAMES[name]}. "
                "dataworkers.torch.DataLoader takes torch's arguments"
            )
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
        raise TypeError(f"Loader has no option {name}; {hint}")


def _needs_chunks(option: str) -> ValueError:
    return ValueError(
        f"a Fetcher's chunks have no fixed order, so {option} cannot apply; number them and use "
        "dw.Chunks(fn, count)"
    )


def _axes(axes: Any) -> Any:
    if hasattr(axes, "__index__") and not isinstance(axes, bool):
        return int(axes)
    if isinstance(axes, (tuple, list)) and axes:
        return tuple(map(_axes, axes))
    inside = nest.members(axes)
    if inside is not None and inside[0]:
        return {key: _axes(inner) for key, inner in zip(*inside, strict=True)}
    raise TypeError(f"batch_axes must be an int, or one per field such as (1, 1, 0), not {axes!r}")


def _workers(workers: Any, source: Source, backend: str) -> tuple[int, bool]:
    """The count, and whether it is tuned as the loader runs."""
    if workers is None and isinstance(source, Fetcher):
        return 2, False
    if workers is None or (isinstance(workers, str) and workers == "auto"):
        # Each worker of a Fetcher may have rows of its own, so none can be parked.
        tuned = backend == "thread" and not isinstance(source, Fetcher)
        return min(usable_cores(), 8) if tuned else usable_cores(), tuned
    count = whole_number("workers", workers, 0, ', or "auto"')
    if count > MAX_WORKERS:
        raise ValueError(f"workers must be at most {MAX_WORKERS}, not {count}")
    return count, False


def _shuffle(shuffle: Any, source: Source) -> tuple[bool, int]:
    """Whether to shuffle, and through a buffer of what size."""
    try:
        check_flag("shuffle", shuffle)
        buffer = 0
    except TypeError:
        buffer = whole_number("shuffle", shuffle, 1, " (a buffer's size), or True or False")
    if not shuffle:
        return False, 0
    if isinstance(source, Fetcher):
        raise _needs_chunks("shuffle")
    if isinstance(source, Stream) and not buffer:
        raise ValueError("a stream is shuffled through a buffer: give its size, as in shuffle=1000")
    if isinstance(source, Chunks) and source.count is None:
        raise ValueError(
            "shuffle needs to know how many chunks there are: use dw.Chunks(fn, count)"
        )
    if isinstance(source, Indexed) and buffer:
        raise ValueError("an indexed source is shuffled whole, with no buffer: use shuffle=True")
    return True, buffer


def _shard(shard: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if isinstance(shard, str) and shard == "auto":
        shard = launcher_shard()
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise TypeError(f'shard must be (rank, world_size), "auto" or None, not {shard!r}')
    rank = whole_number("shard's rank", shard[0], 0)
    world_size = whole_number("shard's world_size", shard[1], 1)
    if rank >= world_size:
        raise ValueError(f"shard's rank must be below its world_size, not {rank} of {world_size}")
    return rank, world_size


def _last(last: Any, must_state: Any) -> Any:
    if last is None and must_state:
        raise ValueError(
            'with shard and batch_size, say what the short final batch becomes: last="pad" (every '
            'row; use info.mask), "drop" or "keep". The first two give all ranks equal steps on an '
            "indexed source; on Chunks and streams, steps may always differ"
        )
    if last is not None and (not isinstance(last, str) or last not in ("keep", "drop", "pad")):
        raise ValueError(f'last must be "keep", "drop" or "pad", not {last!r}')
    return last or "keep"
