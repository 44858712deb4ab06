"""The ways in which samples are joined into a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.axes import Axes
from dataworkers.assembly.kinds import IMMUTABLE
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.samples import stack_samples
from dataworkers.assembly.stacker import Stacker
from dataworkers.batching import fields
from dataworkers.core.items import Items
from dataworkers.core.results import Notes
from dataworkers.core.scope import Indices, Scope


class Sized(NamedTuple):
    """A sample in the form that its batching takes, and its length."""

    value: Any
    length: int | None  # None if it holds no sequence


class Collator:
    """Joins samples into a batch. This base class stacks each field along its batch axis."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        """Join samples that nobody else holds into a batch. Filler has -1 in `indices`."""
        return stack_samples(samples, scope.indices, self.axes)

    def measure(self, sample: Any, index: int) -> Sized | None:
        """Prepare a sample for a stage that goes by its length. None leaves it out."""
        return Sized(sample, length_of(sample))

    def notes(self, samples: list[Any], indices: Indices) -> Notes | None:
        """What the stats should count of a batch of these samples. Filler has the index -1."""
        return None

    def filler_slots(self, index: int) -> int | None:
        """The rows of a batch that holds only copies of this item, if they depend on the item."""
        return None


def length_of(sample: Any) -> int | None:
    """Return the length of a sample's first sequence that is not empty, or of its text."""
    if isinstance(sample, (str, bytes)):
        return len(sample)
    if (lengths := plain_lengths(sample)) is None:
        if fields.is_sequence(sample):
            return len(sample)
        values = nest.structure_of(sample).fields(sample)
        lengths = [len(value) for value in values if fields.is_sequence(value)]
    return next(filter(None, lengths), 0) if lengths else None


def plain_lengths(sample: Any) -> list[int] | None:
    """Quickly list the lengths of a flat sample's arrays. None if it holds other objects."""
    kind, lengths = type(sample), []
    for value in sample.values() if kind is dict else sample if kind is tuple else [sample]:
        if type(value) is np.ndarray and value.ndim:
            lengths.append(len(value))
        elif type(value) not in IMMUTABLE:
            return None
    return lengths


class UserCollator(Collator):
    """Joins samples with the user's `collate`."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        super().__init__(0)
        self._collate = collate

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        return self._collate(samples)


class StackingCollator(Collator):
    """Copies each sample into its batch as it comes."""

    # This is only a guess that saves checks, so workers may overwrite each other's.
    _likely_stacker: Stacker | None = None

    def __getstate__(self) -> dict[str, Axes]:
        return {"axes": self.axes}

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        if self._likely_stacker is not None and not self._likely_stacker.exact:
            return super().join(samples, scope, memory, indices)  # A stacker would copy once more.
        return self.stack(Items(scope, samples, range(len(samples))), memory)[0]

    def stack(self, items: Items, memory: Recycler) -> tuple[Any, int]:
        """The batch of these items, and its bytes."""
        first, stacker = items.first(), self._likely_stacker
        made = stacker.stack(first, items, memory) if stacker else None
        if made is None:
            stacker = self._likely_stacker = Stacker(first, self.axes)
            made = stacker.stack(first, items, memory)
            assert made is not None
        return made
