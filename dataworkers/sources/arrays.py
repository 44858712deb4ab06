"""`Arrays`: rows of arrays, of which a whole batch is gathered at once."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import axis_per_field, stacking_axis
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import is_dense
from dataworkers.assembly.memory import Recycler
from dataworkers.core.libraries import is_kind_of
from dataworkers.core.results import Batch, Ending
from dataworkers.core.scope import Indices, Scope, Stage
from dataworkers.indexed.fetching import FetchBatches
from dataworkers.options import Options
from dataworkers.rows.schedule import needs_splits
from dataworkers.sources.indexed import indexed_pipeline
from dataworkers.sources.pipeline import Pipeline
from dataworkers.work.user_code import UserCode


class Arrays:
    """The rows, along axis 0, of arrays in memory or mapped from files.

    `Arrays(x, y)` gives tuples, `Arrays(x=x, y=y)` dicts, and `Arrays(x)` bare arrays.
    A data frame alone gives dicts of its columns, or a matrix if they all have one dtype.
    """

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if bool(arrays) == bool(named):
            raise TypeError("give Arrays its arrays either all by position or all by name")
        given = named or (arrays if len(arrays) > 1 else arrays[0])
        if tables.is_frame(given):
            columns = tables.columns_of_frame(given)
            given = given if len({column.dtype for column in columns.values()}) == 1 else columns
        if named or len(arrays) > 1:  # each argument is one array, even if it is a list of lists
            self._structure = nest.structure_of(dict.fromkeys(named) or (None,) * len(arrays))
        else:
            self._structure = nest.structure_of(None if type(given) is list else given)
        self._paths = self._structure.paths()
        self._fields = [
            _as_rows(field, path)
            for field, path in zip(self._structure.fields(given), self._paths, strict=True)
        ]
        self._traits = [traits.traits_of(given)] if type(given) is not list else []
        if not self._fields:
            raise TypeError("Arrays needs at least one array")
        for field, path in zip(self._fields, self._paths, strict=True):
            if len(field) != len(self):
                raise ValueError(
                    f"Arrays: {nest.name_field(path)} has {len(field)} rows but "
                    f"{nest.name_field(self._paths[0])} has {len(self)}; they must agree on axis 0"
                )

    def __len__(self) -> int:
        return len(self._fields[0])

    def __getitem__(self, index: int) -> Any:
        return traits.build(self._structure, [field[index] for field in self._fields], self._traits)

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        user_code = (options.map, options.collate, options.buckets, options.sequences)
        dense = all(isinstance(field, np.ndarray) or is_dense(field) for field in self._fields)
        is_plain = all(code is None for code in user_code) and not needs_splits(options)
        if type(self) is Arrays and dense and is_plain:
            return indexed_pipeline(options, self, task=GatherBatches)
        return indexed_pipeline(options, self)


@dataclass
class GatherBatches(FetchBatches):
    """Gives the batch that stacking the rows would, by one gather for each field."""

    def make(self, code: UserCode, scope: Scope, number: int) -> Batch | Ending:
        arrays, axes, rows = code.source[0], code.collator.axes, len(self.indices) // self.count
        if rows != self.slots:
            return super().make(code, scope, number)
        indices = self.indices[number * rows : (number + 1) * rows]
        scope.begin(self.epoch, Stage.COLLATE, (self.places[number * rows],), indices)
        batch = _gather(arrays, indices, code.memory)
        for field, axis in enumerate(() if axes == 0 else axis_per_field(axes, arrays._structure)):
            values = batch[field]
            axis = stacking_axis(axis, values.ndim - 1, arrays._paths[field])
            if isinstance(values, np.ndarray):
                batch[field] = np.ascontiguousarray(np.moveaxis(values, 0, axis))
            else:
                batch[field] = values.movedim(0, axis).contiguous()
        return Batch(traits.build(arrays._structure, batch, arrays._traits), rows, rows, indices)


def _gather(arrays: Arrays, indices: Indices, memory: Recycler) -> list[Any]:
    rows = np.asarray(indices, np.int64)
    batch = []
    for field in arrays._fields:
        if not isinstance(field, np.ndarray):
            batch.append(field[sys.modules["torch"].tensor(rows)].contiguous())
        elif field.dtype.hasobject:  # its cells may be arrays or lists of the source
            batch.append(snapshot(field[rows]))
        elif field.flags.c_contiguous and field.flags.aligned:
            out = memory.empty((len(rows), *field.shape[1:]), field.dtype)
            # The indices are in range, and any other mode would fill a buffer first.
            batch.append(field.take(rows, 0, out, "clip"))
        else:  # take would first copy the whole field
            batch.append(np.ascontiguousarray(field[rows]))
    return batch


def _as_rows(field: Any, path: tuple[Any, ...]) -> Any:
    name = nest.name_field(path)
    if hasattr(field, "mask") and isinstance(field, np.ndarray):
        raise TypeError(f"Arrays: {name} is a masked array; pass its data and its mask apart")
    if is_kind_of(type(field), "scipy.sparse", "sparray", "spmatrix"):
        raise TypeError(
            f"{name} is a sparse matrix, which has no dense rows; read them by index, as in "
            "dw.Loader(np.arange(m.shape[0]), 32, transform=lambda rows: m[rows].toarray())"
        )
    rows = field if nest.is_tensor(field) else tables.exact_array(field, path)
    if not rows.ndim:
        raise TypeError(f"Arrays: {name} must be an array of rows, not {type(field).__name__}")
    return rows
