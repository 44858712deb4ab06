"""Recognises streams and samplers whose order differs by rank, or from one run to the next."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np

from dataworkers.assembly.kinds import attributes
from dataworkers.core.libraries import is_kind_of
from dataworkers.hazards.alerts import Alerts
from dataworkers.hazards.reach import Reach

log = logging.getLogger("dataworkers")

_SELF_SPLITTING = (
    ("streaming", "StreamingDataset"),
    ("litdata", "StreamingDataset"),
    ("webdataset", "ResampledShards"),
)
_KNOWN_PATH = re.compile(r"(\.(dataset|sampler|batch_sampler)|\.(pipeline|datasets)\[\d+\])*")


def check_same_on_every_rank(given: Any, role: str) -> None:
    """Refuse what is sure to differ by rank, and warn of what may."""
    for part in _parts(given):
        if (fault := _fault(part, role)) is not None:
            raise ValueError(fault)
    doubts = []
    # A wrapper of the user's may do anything with what it holds, so that is never refused.
    for part in Reach({role: given}, every_attribute=True).values:
        with contextlib.suppress(AttributeError):  # it is not fully made yet
            doubts.append(_fault(part, role) or _doubt(part))
    for doubt in dict.fromkeys(filter(None, doubts)):
        log.warning("%s", doubt)


def warn_if_unsplit_under_accelerate(alerts: Alerts, given: Iterable[Any]) -> None:
    """`accelerator.prepare` shards torch's loaders, and gives any other back as it is."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    count = getattr(state, "_shared_state", {}).get("num_processes", 1)
    if count > 1 and not any(_splits_itself(part) for each in given for part in _parts(each)):
        alerts.warn(
            "accelerate",
            f"each of Accelerate's {count} processes gets all of this loader's rows, as "
            'accelerator.prepare does not shard a dw.Loader. Pass shard="auto"; or if that is '
            "meant, shard=(0, 1)",
        )


def counts_its_own_epochs(given: Any) -> bool:
    """Whether its order depends on how often it has been read, which a new process cannot know."""
    return any(is_kind_of(type(part), "webdataset", "detshuffle") for part in _parts(given))


def _fault(part: Any, role: str) -> str | None:
    if _splits_itself(part):
        name = getattr(part, "__name__", type(part).__name__)
        return (
            f"the {role} already gives each rank its own part ({name}), so shard would split "
            "it again and lose rows; leave out shard, or that split"
        )
    if _shuffles_by_clock(part):
        return (
            "this WebDataset shuffles by the clock, so each rank would see another order, and "
            "shard would lose rows; leave out its shuffle and pass shuffle=N here, or give it "
            "a seed"
        )
    return None


def _doubt(part: Any) -> str | None:
    if is_kind_of(type(part), "datasets", "IterableDataset") and _is_unseeded(part._ex_iterable):
        return (
            "a Hugging Face stream is shuffled or interleaved without a seed, and shard loses rows "
            "if the ranks' draws differ; pass seed= to its shuffle and to interleave_datasets"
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


def _parts(given: Any) -> list[Any]:
    """It, and what it is known to read from."""
    parts = Reach({"": given}, every_attribute=True).parts
    return [part.value for part in parts if _KNOWN_PATH.fullmatch(part.path)]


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
