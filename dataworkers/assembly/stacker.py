"""The fast way to stack samples: a loop written for their exact structure.

It gives the same batch as `stack_samples`, but copies each array before the next sample is asked
for. So a source may refill its buffer, and a large sample is still in the cache when it is copied.
"""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.axes import Axes, axis_per_field, stacking_axis
from dataworkers.assembly.column import Column, stack
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import is_dense
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.samples import stack_samples
from dataworkers.assembly.sizes import size_of
from dataworkers.assembly.traits import traits_of
from dataworkers.core.items import Items
from dataworkers.core.results import Abandoned
from dataworkers.core.scope import Stage

_SMALL_ARRAY = 1024  # Up to this many bytes, joining bytes is faster than assigning rows.
_NUMBER_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}

# How a field is collected, and the code that does it after the name of the field's sink.
_BYTES, _ROWS, _NUMBER, _OTHER = range(4)
_STORES = (".append({}.tobytes())", "[row] = {}", ".append({})", ".append(snapshot({}))")
_NO_BYTES, _COLLATE = bytearray(), Stage.COLLATE


class _Field(NamedTuple):
    how: int
    kind: type
    shape: tuple[int, ...]
    dtype: Any
    axis: int


class Stacker:
    """Stacks samples that are like `model`. It does not change, so workers may share it."""

    def __init__(self, model: Any, axes: Axes) -> None:
        self._axes = axes
        self._structure = structure = nest.structure_of(model)
        self._paths = structure.paths()
        field_axes = axis_per_field(axes, structure)
        self._fields = list(map(_describe, structure.fields(model), field_axes, self._paths))
        self.exact = all(field.how != _OTHER for field in self._fields)
        self._has_traits = bool(traits_of(model))
        self._loop = _write_loop(structure, self._fields)

    def stack(self, first: Any, rest: Items, memory: Recycler) -> tuple[Any, int] | None:
        """Stack `first` and the `rest`, and return the batch with its size in bytes.

        If `first` is unlike the model, None is returned and `rest` is left untouched.
        """
        if self._has_traits:  # The rows' traits must be compared, which the loop does not do.
            return self._stack_generally([], first, rest)
        if not self.exact and nest.structure_of(first) != self._structure:
            return None
        scope = rest.scope
        count = len(scope.indices)
        sinks: list[Any] = []
        for field in self._fields:
            sinks.append(_new_rows(field, count, memory) if field.how == _ROWS else [])
        if (odd := self._loop(first, scope, rest.source, rest.keys, sinks)) is not None:
            row, sample = odd
            return self._stack_generally(self._rows_in(sinks, row), sample, rest) if row else None
        scope.stage = _COLLATE
        nbytes = 0
        for number, (how, _, shape, dtype, axis) in enumerate(self._fields):
            values = sinks[number]
            if how == _BYTES:
                values = np.ndarray((count, *shape), dtype, _NO_BYTES.join(values))
            elif how == _ROWS:
                values = values if not axis else _moved(values, 0, axis)
            elif how == _NUMBER:
                try:
                    values = np.array(values, dtype)
                except OverflowError:
                    values = stack(Column(self._paths[number], values, scope.indices), axis)
            else:
                values = stack(Column(self._paths[number], values, scope.indices), axis)
            nbytes += size_of(values) if how == _OTHER else values.nbytes
            sinks[number] = values
        return self._structure.build(sinks), nbytes

    def _rows_in(self, sinks: list[Any], count: int) -> list[Any]:
        """The samples that the loop has collected."""
        columns: list[Any] = [
            [np.frombuffer(data, dtype).reshape(shape) for data in sink] if how == _BYTES else sink
            for sink, (how, _, shape, dtype, _) in zip(sinks, self._fields, strict=True)
        ]
        # With an ellipsis, a row of no dimensions stays an array.
        return [
            self._structure.build([c[n] if type(c) is list else c[n, ...] for c in columns])
            for n in range(count)
        ]

    def _stack_generally(self, earlier: list[Any], odd: Any, rest: Items) -> tuple[Any, int]:
        """Finish by `stack_samples`, which joins the odd sample or words the error."""
        samples = [*earlier, snapshot(odd), *map(snapshot, rest)]
        batch = stack_samples(samples, rest.scope.indices, self._axes)
        return batch, size_of(batch)


def _new_rows(field: _Field, count: int, memory: Recycler) -> Any:
    """An empty batch of this field, seen with its batch axis first."""
    _, _, shape, dtype, axis = field
    full = (*shape[:axis], count, *shape[axis:])
    out = memory.empty(full, dtype) if isinstance(dtype, np.dtype) else _tensor(full, dtype, memory)
    return out if not axis else _moved(out, axis, 0)


def _describe(value: Any, axis: int, path: nest.Path) -> _Field:
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind in "biufc":
        axis = stacking_axis(axis, value.ndim, path)
        small = not axis and 0 < value.nbytes <= _SMALL_ARRAY
        return _Field(_BYTES if small else _ROWS, kind, value.shape, value.dtype, axis)
    if nest.is_tensor(value) and _is_plain(value):
        return _Field(_ROWS, kind, value.shape, value.dtype, stacking_axis(axis, value.ndim, path))
    if kind in _NUMBER_DTYPES or (isinstance(value, np.number) and value.dtype.kind in "iuf"):
        stacking_axis(axis, 0, path)
        return _Field(_NUMBER, kind, (), _NUMBER_DTYPES.get(kind) or value.dtype, axis)
    return _Field(_OTHER, kind, (), None, axis)


def _is_plain(tensor: Any) -> bool:
    unusual = tensor.requires_grad or tensor.is_quantized or not is_dense(tensor)
    return bool(type(tensor).__name__ == "Tensor" and tensor.is_cpu and not unusual)


def _tensor(shape: tuple[int, ...], dtype: Any, memory: Recycler) -> Any:
    """An empty tensor. One in shared memory cannot be resized, but saves a copy."""
    import torch

    if memory.is_shared and (nbytes := math.prod(shape) * dtype.itemsize):
        return torch.from_numpy(memory.empty((nbytes,), np.dtype(np.uint8))).view(dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def _moved(array: Any, source: int, target: int) -> Any:
    if isinstance(array, np.ndarray):
        return np.moveaxis(array, source, target)
    return array.movedim(source, target)


def _write_loop(structure: nest.Structure, fields: list[_Field]) -> Callable[..., Any]:
    """Compile a function that collects samples of this structure into a sink for each field.

    At the first sample that is unlike the model, the function returns its row and that sample.
    Nothing of the user's goes into its text: types, keys and shapes are passed in as constants.
    """
    constants: list[Any] = []
    checks: list[str] = []
    stores: list[str] = []

    def constant(value: Any) -> str:
        constants.append(value)
        return f"c{len(constants) - 1}"

    def collect(name: str) -> None:
        how, kind, shape, dtype, _ = fields[len(stores)]
        odd = f"type({name}) is not {constant(kind)}"
        if how in (_BYTES, _ROWS):
            own = constant(dtype)
            odd += "" if kind is np.ndarray else f" or not _is_plain({name})"
            odd += f" or {name}.shape != {constant(shape)}"
            odd += f" or ({name}.dtype is not {own} and {name}.dtype != {own})"
        if how != _OTHER:
            checks.append(f"if {odd}: return row, sample")
        stores.append(f"s{len(stores)}{_STORES[how].format(name)}")

    def take_apart(part: nest.Structure, name: str) -> None:
        if part.kind is None:
            collect(name)
            return
        odd, members = f"type({name}) is not {constant(part.kind)}", f"nest.members({name})[1]"
        if issubclass(part.kind, (tuple, list)):
            odd, members = f"{odd} or len({name}) != {len(part.keys)}", name
        elif issubclass(part.kind, Mapping):
            odd, members = f"{odd} or tuple({name}) != {constant(part.keys)}", f"{name}.values()"
        names = [f"{name}_{number}" for number in range(len(part.keys))]
        checks.extend([f"if {odd}: return row, sample", f"[{', '.join(names)}] = {members}"])
        for child, inner in zip(part.children, names, strict=True):
            take_apart(child, inner)

    take_apart(structure, "sample")
    body = "\n".join(checks + stores)
    text = f"""
def make({", ".join(f"c{n}" for n in range(len(constants)))}):
    def loop(sample, scope, source, keys, sinks):
        [{", ".join(f"s{n}" for n in range(len(fields)))}] = sinks
        row = 0
{textwrap.indent(body, " " * 8)}
        for row, key in keys:
            scope.row = row
            if scope.abandoned: raise Abandoned
            sample = source[key]
{textwrap.indent(body, " " * 12)}
    return loop
"""
    return _compiled(text)(*constants)


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> Callable[..., Callable[..., Any]]:
    names: dict[str, Any] = dict(globals(), Abandoned=Abandoned)  # what the loop may use
    exec(compile(text, "<dataworkers stacker>", "exec"), names)
    return names["make"]  # type: ignore[no-any-return]
