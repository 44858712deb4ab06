"""`Arrays`: rows of arrays, of which a whole batch is gathered at once."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import is_dense
from dataworkers.assembly.memory import Recycler
from dataworkers.core.libraries import is_kind_of
from dataworkers.options import Options
from dataworkers.sources.gather import gathering_pipeline, on_batch_axes
from dataworkers.sources.pipeline import Pipeline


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
        if named or len(arrays) > 1:  # Each argument is one array, even if it is a list of lists.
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
        return gathering_pipeline(options, self)

    @property
    def __dataworkers_gathers__(self) -> bool:
        dense = all(isinstance(field, np.ndarray) or is_dense(field) for field in self._fields)
        return type(self) is Arrays and dense

    def __dataworkers_locate__(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return indices

    def __dataworkers_gather__(self, rows: NDArray[np.int64], axes: Axes, memory: Recycler) -> Any:
        fields = on_batch_axes(_gather(self._fields, rows, memory), self._structure, axes)
        return traits.build(self._structure, fields, self._traits)

    def __dataworkers_column__(self, key: str | int) -> Any:
        """The array that holds `sample[key]` of every sample, or None if there is no such one."""
        fields = dict(zip(self._paths, self._fields, strict=True))
        return fields.get((key,)) if type(self) is Arrays else None


def _gather(fields: list[Any], rows: NDArray[np.int64], memory: Recycler) -> list[Any]:
    batch = []
    for field in fields:
        if not isinstance(field, np.ndarray):
            batch.append(field[sys.modules["torch"].tensor(rows)].contiguous())
        elif field.dtype.hasobject:  # Its cells may be arrays or lists of the source.
            batch.append(snapshot(field[rows]))
        elif field.flags.c_contiguous and field.flags.aligned:
            out = memory.empty((len(rows), *field.shape[1:]), field.dtype)
            # The indices are in range, and any other mode would fill a buffer first.
            batch.append(field.take(rows, 0, out, "clip"))
        else:  # `take` would first copy the whole field.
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
