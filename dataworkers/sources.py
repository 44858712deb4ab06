"""The five kinds of source, and telling which one a user passed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest
from dataworkers.assembly.axes import axis_per_field, stacking_axis
from dataworkers.assembly.memory import Recycler
from dataworkers.checks import check_callable, check_flag, whole_number
from dataworkers.errors import StateError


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
    """

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if bool(arrays) == bool(named):
            raise TypeError("give Arrays its arrays either all by position or all by name")
        given = named or (arrays if len(arrays) > 1 else arrays[0])
        if named or len(arrays) > 1:  # each argument is one array, even if it is a list of lists
            self._structure = nest.structure_of(dict.fromkeys(named) or (None,) * len(arrays))
        else:
            self._structure = nest.structure_of(None if type(given) is list else given)
        self._paths = self._structure.paths()
        self._fields = [
            _as_rows(field, path)
            for field, path in zip(self._structure.fields(given), self._paths, strict=True)
        ]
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
        return self._structure.build([field[index] for field in self._fields])

    def _gather(self, indices: NDArray[np.int64], axes: Any, memory: Recycler) -> Any:
        """The batch that stacking these rows would give, by one gather for each field."""
        batch = []
        for field in self._fields:
            if not isinstance(field, np.ndarray):
                batch.append(field[sys.modules["torch"].tensor(indices)].contiguous())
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
        return self._structure.build(batch)


def _as_rows(field: Any, path: tuple[Any, ...]) -> Any:
    name = nest.name_field(path)
    if hasattr(field, "mask") and isinstance(field, np.ndarray):
        raise TypeError(f"Arrays: {name} is a masked array; pass its data and its mask apart")
    try:
        rows = field if nest.is_tensor(field) else np.asarray(field)
    except ValueError as error:
        raise ValueError(
            f"Arrays: the rows of {name} differ in shape; pass a list of samples as the source, "
            "with collate=dw.Pad()"
        ) from error
    if not rows.ndim:
        raise TypeError(f"Arrays: {name} must be an array of rows, not {type(field).__name__}")
    return rows


class Indexed:
    """Samples by index: `Arrays`, or any object with `__len__` and `__getitem__`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.getitems: Callable[[list[int]], Any] | None = getattr(dataset, "__getitems__", None)


class Stream:
    """Something to iterate once an epoch: a source of samples, a sampler or a `batching`."""

    def __init__(self, origin: Any, role: str = "source") -> None:
        self.origin = origin
        self.role = role
        self.is_function = not hasattr(origin, "__iter__") and callable(origin)
        self.one_shot = isinstance(origin, Iterator)
        self.used_up = False  # whether it can no longer be read from its start
        self.resting_at: object = None  # the edge between epochs that it was last read up to
        self._latest: Iterator[Any] | None = None

    def close(self) -> None:
        """End an abandoned pass, whose clean-up may touch the object that is about to be reused."""
        latest = self._latest
        if inspect.isgenerator(latest) and latest is not self.origin and not self.is_function:
            latest.close()

    def open(self, epoch: int, state: Any = None) -> tuple[Iterator[Any], bool]:
        """An iterator for `epoch`, moved to `state` if given, and whether it is a used one."""
        origin = self.origin
        previous = self._latest
        self.close()
        if hasattr(origin, "set_epoch"):
            origin.set_epoch(epoch)
        if state is not None and has_state(origin):
            origin.load_state_dict(state)
        made = origin() if self.is_function else origin
        if not isinstance(made, Iterable) and not hasattr(made, "__getitem__"):
            raise TypeError(
                f"the {self.role} function returned {type(made).__name__}, which is not iterable; "
                "yield the samples, or wrap a function that returns chunks in dw.Fetcher"
            )
        iterator = iter(made)
        if state is not None and not has_state(origin):
            if not has_state(iterator):
                raise StateError(
                    "the state was saved from a stream with its own state_dict and "
                    "load_state_dict, and this one has none; resume from the same kind of stream"
                )
            iterator.load_state_dict(state)
        self._latest = iterator
        spent = (
            inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == "GEN_CLOSED"
        )
        return iterator, spent or (iterator is previous and state is None)

    def exhausted_error(self) -> RuntimeError:
        fix = "a generator function" if self.role == "source" else "a list or other re-iterable"
        return RuntimeError(
            f"the {self.role} is an iterator that an earlier epoch used up; to read it again, "
            f"pass {fix} in its place"
        )


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


Source = Fetcher | Chunks | Indexed | Stream


def classify(source: Any) -> Source:
    if isinstance(source, (Fetcher, Chunks)):
        return source
    if nest.is_array(source):
        return Indexed(Arrays(source))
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
