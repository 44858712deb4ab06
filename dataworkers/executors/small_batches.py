"""Sends many small batches as one array for each field, since pickling an array is slow."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataworkers.core.results import Batch
from dataworkers.executors.arrays import LARGE
from dataworkers.work.batches import Batches

_FEWEST = 3
_KINDS = (np.ndarray, tuple, list, dict)


def reduce_batches(batches: Batches) -> Any:
    """Pickle batches together if they are alike: arrays, or tuples, lists or dicts of arrays."""
    made = batches.made
    if len(made) < _FEWEST or batches.nbytes > LARGE * len(made):
        return NotImplemented
    first = made[0]
    kind, keys = type(first.value), tuple(first.value) if type(first.value) is dict else ()
    forms = {(type(batch.value), batch.rows, batch.slots, batch.notes is None) for batch in made}
    if kind not in _KINDS or forms != {(kind, first.rows, first.slots, True)}:
        return NotImplemented
    if kind is dict and any(tuple(batch.value) != keys for batch in made):
        return NotImplemented
    values = [batch.value for batch in made]
    try:
        fields = (
            [values]
            if kind is np.ndarray
            else list(zip(*map(dict.values, values) if keys else values, strict=True))
        )
    except ValueError:
        return NotImplemented
    if not fields or not all(map(_are_alike, fields)) or first.indices is None:
        return NotImplemented
    stacked = [np.concatenate(field).reshape(len(made), *field[0].shape) for field in fields]
    indices = np.concatenate([batch.indices for batch in made]).reshape(len(made), -1)
    rest = batches.rows, batches.nbytes, batches.ending, batches.rest
    return _rebuild, (kind, keys, stacked, indices, first.rows, rest)


def _are_alike(arrays: Any) -> bool:
    if set(map(type, arrays)) != {np.ndarray}:
        return False
    forms = {(array.shape, array.dtype, array.flags.c_contiguous) for array in arrays}
    (shape, dtype, is_contiguous), *others = forms
    return bool(shape and dtype.kind in "biufc" and dtype.isnative and is_contiguous and not others)


def _rebuild(kind: Any, keys: Any, stacked: Any, indices: Any, rows: int, rest: Any) -> Batches:
    # Each is copied, or one batch that is kept would hold on to all of them.
    fields = [map(np.ndarray.copy, field) for field in stacked]
    values: Any = fields[0] if kind is np.ndarray else zip(*fields, strict=True)
    if kind is dict:
        values = (dict(zip(keys, own, strict=True)) for own in values)
    elif kind is list:
        values = map(list, values)
    slots = indices.shape[1]
    return Batches(
        [Batch(v, rows, slots, own) for v, own in zip(values, indices, strict=True)], *rest
    )
