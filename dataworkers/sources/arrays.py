"""`Arrays`: rows of arrays, of which a whole batch is gathered at once."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes, axis_per_field, stacking_axis
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import is_dense
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.sizes import size_of
from dataworkers.core.libraries import is_kind_of
from dataworkers.core.results import Batch, Fetched
from dataworkers.core.scope import Indices, Scope, Stage
from dataworkers.options import Options
from dataworkers.sources.indexed import IndexedSource
from dataworkers.sources.source import Source
from dataworkers.work.collators import Collator
from dataworkers.work.samples import FetchBatch
from dataworkers.work.tasks import TaskGroup, drain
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

    def __dataworkers_source__(self, options: Options) -> Source:
        user_code = (options.map, options.collate, options.buckets, options.sequences)
        dense = all(isinstance(field, np.ndarray) or is_dense(field) for field in self._fields)
        if type(self) is Arrays and dense and all(code is None for code in user_code):
            return ArraySource(options, self)
        return IndexedSource(options, self)


class ArraySource(IndexedSource):
    may_fail = False

    def __init__(self, options: Options, arrays: Arrays) -> None:
        super().__init__(options, arrays, GatheringCollator(arrays, options.batch_axes))
        # Views of one tensor would share a version counter, which autograd checks.
        plain = all(isinstance(f, np.ndarray) for f in arrays._fields) and not any(arrays._traits)
        if plain and options.transform is None and options.batch_axes == 0:
            self.make_group = GatherGroup


class GatheringCollator(Collator):
    """Gives the batch that stacking the rows would, by one gather for each field."""

    def __init__(self, arrays: Arrays, axes: Axes) -> None:
        super().__init__(axes)
        self._arrays = arrays

    def fetch_and_join(self, code: UserCode, scope: Scope) -> tuple[Any, int]:
        scope.stage = Stage.COLLATE
        batch = self.join([], scope, code.memory, scope.indices)
        return batch, size_of(batch)

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        arrays = self._arrays
        batch = _gather(arrays, scope.indices, memory)
        if self.axes != 0:
            for number, axis in enumerate(axis_per_field(self.axes, arrays._structure)):
                rows = batch[number]
                axis = stacking_axis(axis, rows.ndim - 1, arrays._paths[number])
                if isinstance(rows, np.ndarray):
                    batch[number] = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
                else:
                    batch[number] = rows.movedim(0, axis).contiguous()
        return traits.build(arrays._structure, batch, arrays._traits)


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


class GatherGroup(TaskGroup):
    """Several whole batches by one gather, as views of it that do not overlap."""

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        whole: list[tuple[int, FetchBatch]] = []
        for number, task in drain(self.waiting):
            if type(task) is not FetchBatch or len(task.indices) != task.slots:
                self.waiting.appendleft((number, task))
                break
            whole.append((number, task))
        try:
            if whole:
                self._gather(code, scope, whole)
        except Exception:  # each is then fetched by itself, which raises in its own turn
            self.waiting.extendleft(reversed(whole))
        return super().run(code, scope)

    def _gather(self, code: UserCode, scope: Scope, tasks: list[tuple[int, FetchBatch]]) -> None:
        indices = np.concatenate([task.indices for _, task in tasks])
        scope.begin(tasks[0][1].epoch, Stage.COLLATE, tasks[0][1].places, indices)
        fields = _gather(code.source, indices, code.memory)
        row_bytes, start = size_of(fields) / len(indices), 0
        results = []
        for number, task in tasks:
            rows = len(task.indices)
            value = code.source._structure.build([field[start : start + rows] for field in fields])
            batch = Batch(value, rows, rows, task.indices, task.coverage, int(rows * row_bytes))
            results.append((number, Fetched([batch], 1, rows, int(rows * row_bytes))))
            start += rows
        for number, fetched in results:
            self.add_result(code, number, fetched)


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
