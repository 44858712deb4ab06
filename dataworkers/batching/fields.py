"""What counts as a sequence in a sample, and how sequences are written into one array."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.column import (
    Column,
    as_arrays,
    is_empty_list,
    refuse_sparse,
    widest_dtype,
)
from dataworkers.assembly.memory import aligned_empty
from dataworkers.core.checks import whole_number
from dataworkers.errors import BatchError

TooLong = Literal["error", "alone", "skip", "cut", "split"]
Field = str | int  # a key or a position in a sample

NOT_A_SEQUENCE = (
    "a sequence is an array or a list of numbers; for text, use np.frombuffer(text.encode(), "
    "np.uint8) or a tokeniser"
)

# An array of shape (1, n) is taken for a wrapped sequence only if n is more than these. Tokens are
# integers, and more than the four of a box. Samples of sound are more than an embedding's floats.
_WIDEST_STEP_OF_INTEGERS, _WIDEST_STEP_OF_FLOATS = 4, 4096
_ENOUGH = 32  # A batch must have this many values, as one short row is too little to go by.


def no_sequence(item: int, sample: Any) -> str:
    if sample is None:
        return f"item {item} is None; to filter, write map as a generator that yields nothing"
    return f"item {item}, of type {type(sample).__name__}, holds no sequence; {NOT_A_SEQUENCE}"


def is_sequence(value: Any) -> bool:
    if nest.is_array(value):
        return bool(value.ndim)
    return type(value) is list and nest.holds_numbers(value)


def with_arrays(sample: Any, named: Sequence[Field] | None, owner: str) -> Any:
    """The sample with an array for each series, and a dict of arrays for each data frame.

    If any of its fields are `named`, the others stay as they are.
    """
    structure = nest.structure_of(sample)
    values = list(structure.fields(sample))
    for n in numbers_of(named if structure.kind else None, structure, owner):
        if tables.is_frame(values[n]):
            values[n] = tables.columns_of_frame(values[n])
        elif tables.is_series(values[n]):
            values[n] = tables.exact_array(values[n], structure.paths()[n])
    return traits.build(structure, values, [traits.traits_of(sample)])


class TimeAxisCheck:
    """Refuses sequences that have a batch axis of their own, as a tokeniser's tensors do.

    Such an array looks like one step of a sequence of vectors. So it is refused only if a whole
    batch is like it, and no sequence of more steps is known.
    """

    _has_seen_longer = False

    def note(self, length: int) -> None:
        """Take note that the data has a sequence of this length."""
        if length > 1:
            self._has_seen_longer = True

    def apply(self, samples: Sequence[Any], named: Sequence[Field] | None, owner: str) -> None:
        if self._has_seen_longer:
            return
        by_path = defaultdict(list)
        for sample in (with_arrays(each, named, owner) for each in samples):
            structure = nest.structure_of(sample)
            paths, values = structure.paths(), structure.fields(sample)
            for number in numbers_of(named, structure, owner):
                by_path[paths[number]].append(values[number])
        for path, arrays in by_path.items():
            if all(map(_looks_wrapped, arrays)) and len(arrays) * arrays[0].shape[-1] >= _ENOUGH:
                raise BatchError(
                    f"{nest.name_field(path)} has shape {tuple(arrays[0].shape)}, and axis 0 is "
                    "time, so each sequence would count as one step. If a tokeniser or an audio "
                    "reader added that axis, take [0] in map. If they do have one step, let a "
                    "longer sequence come first, as by shuffling"
                )
            self.note(max(map(len, filter(is_sequence, arrays)), default=0))


def _looks_wrapped(array: Any) -> bool:
    if not nest.is_array(array) or set(array.shape[:-1]) != {1}:
        return False
    widest = _WIDEST_STEP_OF_INTEGERS if "int" in str(array.dtype) else _WIDEST_STEP_OF_FLOATS
    return bool(array.shape[-1] > widest)


def checked_fields(named: Any) -> tuple[Field, ...] | None:
    if named is None:
        return None
    listed = (named,) if isinstance(named, (str, int)) else named
    if not isinstance(listed, (tuple, list)) or not all(isinstance(f, (str, int)) for f in listed):
        raise TypeError(
            f'fields must be keys or positions, such as ("ids", "labels"), not {named!r}'
        )
    if not listed:
        raise ValueError("fields must name at least one sequence, or be None for all of them")
    return tuple(listed)


def numbers_of(named: Sequence[Field] | None, structure: nest.Structure, owner: str) -> list[int]:
    """The numbers of the fields that stand under these keys or positions, or else of all."""
    if not named:
        return list(range(len(structure.paths())))
    if structure.kind is None and tuple(named) == (0,):
        return [0]
    paths, keys, numbers = structure.paths(), structure.keys, []
    for field in named:
        by_position = isinstance(field, int) and -len(keys) <= field < len(keys)
        if field not in keys and not by_position:
            raise BatchError(
                f"{owner} names the field {field!r}, but a sample is {structure.outline()}; name "
                "one of its fields, or none"
            )
        key = field if field in keys else keys[int(field)]
        numbers += [number for number, path in enumerate(paths) if path[0] == key]
    return numbers


def checked_value(value: Any, owner: str) -> Any:
    fills = value.values() if isinstance(value, Mapping) else [value]
    if not all(isinstance(fill, (*nest.NUMBERS, str, bytes)) for fill in fills):
        raise TypeError(
            f"{owner}'s value must be one number, or one for each of some fields, as in "
            f'{{"labels": -100}}, not {value!r}'
        )
    return dict(value) if isinstance(value, Mapping) else value


def fills_of(value: Any, structure: nest.Structure, owner: str) -> list[Any]:
    """What each field is padded with. A dict leaves those that it does not name at 0."""
    fills = [0 if isinstance(value, dict) else value] * len(structure.paths())
    for field, fill in value.items() if isinstance(value, dict) else ():
        for number in numbers_of((field,), structure, f"{owner}'s value"):
            fills[number] = fill
    return fills


def too_long_error(index: int, length: int, limit: int, bound: str, *also: str) -> BatchError:
    choices = ", ".join(f'"{choice}"' for choice in (*also, "cut", "skip"))
    return BatchError(
        f"item {index} has length {length}, but {bound} allows {limit}; raise that, or pass "
        f'too_long={choices} or "alone"'
    )


def checked_edges(edges: Any) -> tuple[int, ...] | None:
    if edges is None:
        return None
    wanted = f"edges must be lengths in rising order, such as (32, 64, 128), not {edges!r}"
    if not isinstance(edges, Iterable):
        raise TypeError(wanted)
    numbers = tuple(whole_number("each of edges", edge, 1) for edge in edges)
    if not numbers or list(numbers) != sorted(set(numbers)):
        raise ValueError(wanted)
    return numbers


def sequences_in(column: Column, padding: Any = 0) -> list[Any] | None:
    """A field's values as arrays that differ only in length, or None if it holds no sequences."""
    values = column.values
    if set(map(type, values)) == {np.ndarray}:  # This is the commonest case.
        forms = {(array.ndim > 0, array.dtype, array.shape[1:]) for array in values}
        if len(forms) == 1 and values[0].ndim:
            return list(values)
    if all(map(is_empty_list, values)):
        # Empty lists have no dtype. The guess is int64, as a list most often holds tokens.
        dtype = np.float64 if type(padding) is float else np.int64
        return [np.zeros(0, dtype)] * len(values)
    if not any(is_sequence(value) and not is_empty_list(value) for value in values):
        return None
    for value in values:
        refuse_sparse(value, column.path)
    arrays = as_arrays(column)
    assert arrays is not None
    model = next(row for row, array in enumerate(arrays) if array.ndim)
    for row, array in enumerate(arrays):
        if not array.ndim or array.shape[1:] != arrays[model].shape[1:]:
            is_wrapped = array.shape[:1] == arrays[model].shape[:1] == (1,)
            column.refuse(
                (model, row),
                f"has shape {tuple(arrays[model].shape)}",
                str(tuple(array.shape)),
                "only axis 0, the time axis, may differ"
                + ". If a tokeniser added that axis, take [0]" * is_wrapped,
            )
    return arrays


def time_major(axis: int, path: tuple[Any, ...]) -> bool:
    if axis not in (0, 1):
        raise BatchError(
            f"the batch axis of {nest.name_field(path)}, a sequence, must be 0 (batch-major) or 1 "
            f"(time-major), not {axis}"
        )
    return axis == 1


def lay_out(
    arrays: Sequence[Any],
    starts: Iterable[tuple[int, int]],
    shape: tuple[int, int],
    swapped: bool,
    value: Any,
    path: tuple[Any, ...],
) -> Any:
    """Make an array of `shape` (rows, steps) full of `value`, and write `arrays` into it.

    Each is written from its (row, step) in `starts`. With `swapped`, the result is time-major.
    """
    model = arrays[0]
    full = (*(shape[::-1] if swapped else shape), *model.shape[1:])
    if isinstance(model, np.ndarray):
        out = aligned_empty(full, widest_dtype(arrays))
        out[...] = np.zeros((), out.dtype)
    else:
        out = model.new_zeros(full)
    if value != 0:
        out[...] = _checked_fill(value, out, path)
    by_row = out.swapaxes(0, 1) if swapped else out
    for array, (row, step) in zip(arrays, starts, strict=True):
        by_row[row, step : step + len(array)] = array
    return out


def _checked_fill(value: Any, out: Any, path: tuple[Any, ...]) -> Any:
    probe = np.zeros(1, out.dtype) if isinstance(out, np.ndarray) else out.new_zeros(1)
    try:
        with np.errstate(all="ignore"):
            probe[0] = value
        held = probe.item()
        # A float may be rounded, as any constant is, but not to infinity.
        rounded = isinstance(held, (float, complex)) and np.isfinite(held) == np.isfinite(value)
        if held == value or rounded:
            return value
    except (OverflowError, ValueError, TypeError, RuntimeError):
        pass
    raise BatchError(
        f"{nest.name_field(path)} has dtype {out.dtype}, which cannot hold the padding value "
        f"{value!r}; cast the field, or choose another value"
    )


def oriented(by_row: NDArray[Any], swapped: bool, like: Any) -> Any:
    """An array that goes with the values `like`: laid out as they are, and a tensor if they are."""
    array = np.ascontiguousarray(by_row.T) if swapped else by_row
    if isinstance(like, np.ndarray):
        return array
    import torch

    return torch.from_numpy(array)
