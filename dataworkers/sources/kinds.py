"""The five kinds of source, and telling which one a user passed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import axis_per_field, stacking_axis
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import is_dense, is_kind_of
from dataworkers.assembly.memory import Recycler
from dataworkers.core.checks import check_callable, check_flag, whole_number
from dataworkers.sources.iteration import Stream


@dataclass(frozen=True)
class Fetcher:
    """Chunks from `fn(worker_id, batch_size)`, which every worker calls in a loop.

    `batch_size` is only a hint: return any number of rows, or None for "nothing yet". A worker
    retires by raising `EndOfData`, and the data ends when all have. Each worker's chunks keep
    their order. `copy=False` promises that `fn` never changes an array that it has returned.
    """

    fn: Callable[[int, Any], Any]
    _: KW_ONLY
    copy: bool = True

    def __post_init__(self) -> None:
        check_callable("Fetcher's fn", self.fn, "worker_id", "batch_size")
        check_flag("copy", self.copy)


@dataclass(frozen=True)
class Chunks:
    """Numbered chunks from `fn(index)`, such as files, row groups or pages.

    The data ends after `count` chunks, or at the first index for which `fn` raises `EndOfData`.
    `copy=False` promises that `fn` never changes an array that it has returned.
    """

    fn: Callable[[int], Any]
    count: int | None = None
    _: KW_ONLY
    copy: bool = True

    def __post_init__(self) -> None:
        check_callable("Chunks' fn", self.fn, "index")
        check_flag("copy", self.copy)
        if self.count is not None:
            object.__setattr__(self, "count", whole_number("count", self.count, 0, ", or None"))


class Arrays:
    """The rows, along axis 0, of arrays in memory or mapped from files.

    `Arrays(x, y)` gives tuples, `Arrays(x=x, y=y)` dicts, and `Arrays(x)` bare arrays.
    A data frame alone gives dicts of its columns, or a matrix if they all have one dtype.
    """

    # For those that the first release pickled.
    _traits: Sequence[traits.Traits] = ()
    _gathers = True

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if bool(arrays) == bool(named):
            raise TypeError("give Arrays its arrays either all by position or all by name")
        given = named or (arrays if len(arrays) > 1 else arrays[0])
        if tables.is_frame(given) and not tables.has_one_dtype(given):
            given = tables.columns_of_frame(given)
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
        self._gathers = all(
            isinstance(field, np.ndarray) or is_dense(field) for field in self._fields
        )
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

    def _gather(self, indices: NDArray[np.int64], axes: Any, memory: Recycler) -> Any:
        """The batch that stacking these rows would give, by one gather for each field."""
        batch = []
        for field in self._fields:
            if not isinstance(field, np.ndarray):
                batch.append(field[sys.modules["torch"].tensor(indices)].contiguous())
            elif field.dtype.hasobject:  # its cells may be arrays or lists of the source
                batch.append(snapshot(field[indices]))
            elif field.flags.c_contiguous and field.flags.aligned:
                out = memory.empty((len(indices), *field.shape[1:]), field.dtype)
                # The indices are in range, and any other mode would fill a buffer first.
                batch.append(field.take(indices, 0, out, "clip"))
            else:  # take would first copy the whole field
                batch.append(np.ascontiguousarray(field[indices]))
        if axes != 0:
            for number, axis in enumerate(axis_per_field(axes, self._structure)):
                rows = batch[number]
                axis = stacking_axis(axis, rows.ndim - 1, self._paths[number])
                if isinstance(rows, np.ndarray):
                    batch[number] = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
                else:
                    batch[number] = rows.movedim(0, axis).contiguous()
        return traits.build(self._structure, batch, self._traits)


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


class ByPosition:
    """A pandas series, whose own `[]` goes by label."""

    def __init__(self, series: Any) -> None:
        self.series = series

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: int) -> Any:
        return self.series.iat[index]


class Indexed:
    """Samples by index: `Arrays`, or any object with `__len__` and `__getitem__`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.getitems: Callable[[list[int]], Any] | None = getattr(dataset, "__getitems__", None)


Source = Fetcher | Chunks | Indexed | Stream


def kind_of(source: Source) -> str:
    """Its name in a state, which is the same for a user's subclass."""
    names = {Fetcher: "fetcher", Chunks: "chunks", Indexed: "indexed", Stream: "stream"}
    return next(name for kind, name in names.items() if isinstance(source, kind))


def classify(source: Any) -> Source:
    if isinstance(source, (Fetcher, Chunks)):
        return source
    if nest.is_array(source) or is_kind_of(type(source), "scipy.sparse", "sparray", "spmatrix"):
        return Indexed(Arrays(source))
    if tables.is_frame(source) and not is_kind_of(type(source), "polars", "DataFrame"):
        return Indexed(Arrays(tables.columns_of_frame(source)))  # its own `[]` gives a column
    if is_kind_of(type(source), "pandas", "Series"):
        return Indexed(ByPosition(source))
    if isinstance(source, (Mapping, str, bytes)) or (
        isinstance(source, tuple) and source and all(map(nest.is_array, source))
    ):
        raise TypeError(
            f"a {type(source).__name__} is not a source: for arrays that share their rows use "
            "dw.Arrays(x, y) or dw.Arrays(x=x, y=y), and for separate samples use a list"
        )
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is not None and isinstance(source, torch_data.IterableDataset):
        return Stream(source)
    if (
        hasattr(source, "__len__")
        and hasattr(source, "__getitem__")
        and not inspect.isclass(source)
    ):
        return Indexed(source)
    if isinstance(source, Iterable):
        return Stream(source)
    if callable(source) and not inspect.isclass(source) and not inspect.isasyncgenfunction(source):
        try:
            check_callable("a generator function", source)
        except TypeError as error:
            raise TypeError(
                f"{error}; wrap fn(worker_id, batch_size) in dw.Fetcher, or fn(index) in dw.Chunks"
            ) from None
        return Stream(source)
    raise TypeError(
        f"{source!r} is not a source; pass dw.Arrays, dw.Chunks, dw.Fetcher, an object with "
        "__len__ and __getitem__, an iterable or a generator function"
    )
