"""What a resume must know of Hugging Face's streams, whose own states have flaws."""

from __future__ import annotations

from typing import Any

from dataworkers.core.libraries import is_kind_of
from dataworkers.hazards.reach import Reach


def _streams_in(dataset: Any) -> list[Any]:
    parts = Reach({"": dataset}, every_attribute=True).values
    return [part for part in parts if is_kind_of(type(part), "datasets", "IterableDataset")]


def _steps_of(dataset: Any) -> list[Any]:
    steps: list[Any] = [getattr(stream, "_ex_iterable", None) for stream in _streams_in(dataset)]
    for step in steps:
        steps += getattr(step, "ex_iterables", ())
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    return steps


def state_loses_rows(dataset: Any) -> bool:
    """Whether a stream has a shuffle buffer, whose rows its own state leaves out."""
    names = {type(step).__name__ for step in _steps_of(dataset)}
    return "BufferShuffledExamplesIterable" in names


def state_repeats_work(dataset: Any) -> bool:
    """Whether a stream has a batched `map`.

    A loaded state runs a batched `map` again, which gives other rows if anything in it draws.
    """
    return any(getattr(step, "batched", False) for step in _steps_of(dataset))


def forget_loaded_state(dataset: Any) -> None:
    """Clear each stream's loaded state, at which every later pass would otherwise begin."""
    for stream in _streams_in(dataset):
        stream.load_state_dict(None)
