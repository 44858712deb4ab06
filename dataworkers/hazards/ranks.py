"""Refuses what is sure to give ranks the same rows, or to lose some, even with no group to ask."""

from __future__ import annotations

import re
from types import FunctionType
from typing import Any

import numpy as np

from dataworkers.assembly.kinds import attributes
from dataworkers.core.callers import is_called_by
from dataworkers.core.libraries import is_kind_of
from dataworkers.environment.launcher import job_size
from dataworkers.hazards.reach import Reach

_SELF_SPLITTING = (
    ("streaming", "StreamingDataset"),
    ("litdata", "StreamingDataset"),
    ("webdataset", "ResampledShards"),
)
_KNOWN_PATH = re.compile(r"(\.(dataset|sampler|batch_sampler)|\.(pipeline|datasets)\[\d+\])*")


def check_shard_is_stated(name: str) -> None:
    """Refuse a loader with no `shard` in a job of several ranks, unless its reader divides it."""
    size = job_size()
    if size > 1 and not is_called_by("accelerate.data_loader", "dataworkers.sources"):
        raise ValueError(
            f"{name} has no shard, so each of this job's {size} ranks would get all of its rows. "
            'Pass shard="auto" to divide them, or shard=(0, 1) if that is meant. Accelerate and '
            "the Hugging Face Trainer divide them after dataworkers.torch.data.integrate"
        )


def check_not_divided_again(name: str) -> None:
    """Refuse to let Accelerate divide a loader that already gives one rank's part."""
    if is_called_by("accelerate.data_loader"):
        raise ValueError(
            f"{name} gives only this rank's rows, and Accelerate would divide those again. Call "
            "dataworkers.torch.data.integrate, and pass the loader itself to prepare or as "
            "train_dataset, with no dataset around it"
        )


def check_same_on_every_rank(given: Any, role: str) -> None:
    """Refuse a stream or sampler that would differ between the ranks that divide it."""
    for path, part, *_ in Reach({"": given}).parts:
        if (fault := _fault(part, path, role)) is not None:
            raise ValueError(fault)


def _fault(part: Any, path: str, role: str) -> str | None:
    # What is divided rightly, such as another loader, may lie within reach and not be read.
    if _KNOWN_PATH.fullmatch(path) and _splits_itself(part):
        name = getattr(part, "__name__", type(part).__name__)
        return (
            f"the {role} already gives each rank its own part ({name}), so shard would split "
            "it again and lose rows; pass shard=(0, 1), or leave out that split"
        )
    if _shuffles_by_clock(part):
        return (
            "this WebDataset shuffles by the clock, so each rank would see another order, and "
            "shard would lose rows; leave out its shuffle and pass shuffle=N here, or give it "
            "a seed"
        )
    if is_kind_of(type(part), "datasets", "IterableDataset") and _is_unseeded(part._ex_iterable):
        return (
            "this Hugging Face stream is shuffled or interleaved without a seed, so shard would "
            "lose rows; pass seed= to its shuffle and to interleave_datasets"
        )
    return None


def _is_unseeded(stage: Any) -> bool:
    """Whether NumPy seeded a stage of a Hugging Face stream, which it does with 128 random bits."""
    state = attributes(stage)
    generator = state.get("generator")
    # Before NumPy 2, a copy of a generator forgets its seed.
    if isinstance(generator, np.random.Generator) and not np.__version__.startswith("1."):
        entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
        if isinstance(entropy, int) and entropy.bit_length() > 96:
            return True
    inner = [state.get("ex_iterable"), *state.get("ex_iterables", ())]
    return any(_is_unseeded(part) for part in inner if part is not None)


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
        type(function) is FunctionType
        and getattr(function, "__name__", None) == name
        and function.__module__.startswith("webdataset.")
    )


def _shuffles_by_clock(stage: Any) -> bool:
    """Whether a stage of a WebDataset is a shuffle with neither a seed nor a generator."""
    if not _is_from_webdataset(attributes(stage).get("f"), "_shuffle"):
        return False
    size = stage.args[0] if stage.args else stage.kw.get("bufsize", 2)
    return size >= 2 and stage.kw.get("rng") is None and stage.kw.get("seed") is None
