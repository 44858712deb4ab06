"""Recognises streams and samplers that differ by rank, of which `shard` would lose rows."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from types import MethodType
from typing import Any

from dataworkers.assembly.kinds import attributes, is_kind_of

log = logging.getLogger("dataworkers")

_SELF_SPLITTING = (
    ("streaming", "StreamingDataset"),
    ("litdata", "StreamingDataset"),
    ("webdataset", "ResampledShards"),
)


def check_same_on_every_rank(given: Any, role: str) -> None:
    for part in _parts(given):
        if _splits_itself(part):
            name = getattr(part, "__name__", type(part).__name__)
            raise ValueError(
                f"the {role} already gives each rank its own part ({name}), so shard would split "
                "it again and lose rows; leave out shard, or that split"
            )
        if is_kind_of(type(part), "webdataset", "DataPipeline"):
            _check_webdataset_shuffles(part)


def _parts(value: Any, depth: int = 4) -> Iterator[Any]:
    """It, and what it is known to read from."""
    yield value
    if isinstance(value, MethodType):
        inner = [value.__self__]
    elif isinstance(value, functools.partial):
        inner = [value.func]
    else:
        state = attributes(value)
        inner = [state.get(name) for name in ("dataset", "sampler", "batch_sampler")]
        for name in ("pipeline", "datasets"):
            inner += state[name][:64] if type(state.get(name)) is list else []
    for part in inner:
        if part is not None and depth:
            yield from _parts(part, depth - 1)


def _splits_itself(part: Any) -> bool:
    kind = type(part)
    if is_kind_of(kind, "torch.utils.data", "DistributedSampler"):
        return bool(part.num_replicas > 1)
    if is_kind_of(kind, "datasets", "IterableDataset"):  # after split_dataset_by_node
        return bool(getattr(getattr(part, "_distributed", None), "world_size", 1) > 1)
    if is_kind_of(kind, "dataworkers", "Loader"):
        return bool(part.__dataworkers_world_size__ > 1)
    return _is_from_webdataset(part, "split_by_node") or any(
        is_kind_of(kind, *names) for names in _SELF_SPLITTING
    )


def _is_from_webdataset(function: Any, name: str) -> bool:
    return (
        callable(function)
        and getattr(function, "__name__", None) == name
        and function.__module__.startswith("webdataset.")
    )


def _check_webdataset_shuffles(dataset: Any) -> None:
    for stage in dataset.pipeline:
        if not _is_from_webdataset(getattr(stage, "f", None), "_shuffle"):
            continue
        if (stage.args[0] if stage.args else stage.kw.get("bufsize", 2)) < 2:
            continue
        if stage.kw.get("seed") is None and stage.kw.get("rng") is None:
            raise ValueError(
                "this WebDataset shuffles by the clock, so each rank would see another order, and "
                "shard would lose rows; leave out its shuffle and pass shuffle=N here, or give it "
                "a seed"
            )
        if stage.kw.get("seed") is getattr(dataset, "seed", dataset):
            log.warning(
                "a WebDataset shuffles its shards by a seed that each process draws for itself, "
                "unless you pass seed= to it; shard loses rows if the ranks' seeds differ"
            )
