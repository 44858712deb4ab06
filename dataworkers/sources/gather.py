"""The task that makes a batch of one of our own sources at once, and not sample by sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.axes import Axes, axis_per_field, stacking_axis
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.nest import Structure
from dataworkers.core.results import Batch, Ending
from dataworkers.core.scope import Scope, Stage
from dataworkers.indexed.fetching import FetchBatches
from dataworkers.options import Options
from dataworkers.rows.schedule import needs_splits
from dataworkers.sources.indexed import indexed_pipeline
from dataworkers.sources.pipeline import Pipeline
from dataworkers.work.user_code import UserCode


class Gatherable(Protocol):
    """A source that can make a whole batch from the indices of its samples."""

    @property
    def __dataworkers_gathers__(self) -> bool:
        """Whether a gather gives what its `__getitem__` does, which a subclass may replace."""

    def __dataworkers_locate__(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where each of these samples lies. It is asked once for several batches."""

    def __dataworkers_gather__(self, rows: NDArray[np.int64], axes: Axes, memory: Recycler) -> Any:
        """The batch that stacking the samples which lie there would give."""


def gathering_pipeline(options: Options, source: Gatherable) -> Pipeline:
    """Make an indexed pipeline, which gathers whole batches if no option needs single samples."""
    user_code = (options.map, options.collate, options.buckets, options.sequences)
    is_plain = all(code is None for code in user_code) and not needs_splits(options)
    gathers = is_plain and source.__dataworkers_gathers__
    return indexed_pipeline(options, source, task=GatherBatches if gathers else FetchBatches)


@dataclass
class GatherBatches(FetchBatches):
    located: NDArray[np.int64] | None = None

    def make(self, code: UserCode, scope: Scope, number: int) -> Batch | Ending:
        source, rows = code.source[0], len(self.indices) // self.count
        if rows != self.slots:
            return super().make(code, scope, number)
        own = slice(number * rows, (number + 1) * rows)
        indices = self.indices[own]
        scope.begin(self.epoch, Stage.COLLATE, (self.places[own.start],), indices)
        if self.located is None:
            self.located = source.__dataworkers_locate__(self.indices)
        value = source.__dataworkers_gather__(self.located[own], code.collator.axes, code.memory)
        return Batch(value, rows, rows, indices)


def on_batch_axes(fields: list[Any], structure: Structure, axes: Axes) -> list[Any]:
    """Move the rows of each field from axis 0 to its batch axis."""
    if axes == 0:
        return fields
    moved = []
    triples = zip(fields, axis_per_field(axes, structure), structure.paths(), strict=True)
    for values, axis, path in triples:
        axis = stacking_axis(axis, values.ndim - 1, path)
        if isinstance(values, np.ndarray):
            moved.append(np.ascontiguousarray(np.moveaxis(values, 0, axis)))
        else:
            moved.append(values.movedim(0, axis).contiguous())
    return moved
