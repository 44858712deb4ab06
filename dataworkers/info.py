"""`Info`: where a batch comes from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from dataworkers.core.results import Batch, Origin, Origins


class _Trace:
    """Keeps the lazy fields of `Info` out of `vars(info)`, which programs compare and store."""

    __slots__ = ("_origins", "_total_step")


@dataclass(frozen=True, eq=False)
class Info(_Trace):
    """Where a batch comes from."""

    epoch: int
    step: int
    indices: NDArray[np.int64] | None
    """Each row's position in the source, or -1 for filler. None if rows have none, as from `Chunks`
    or `Shards`. With `Pack` it is indexed [row, segment - 1], and so is `mask`."""
    mask: NDArray[np.bool_]
    """True for real rows."""

    @property
    def total_step(self) -> int:
        """The batches that were delivered before this one, over all epochs."""
        return getattr(self, "_total_step", self.step)

    @property
    def origins(self) -> Origins | None:
        """Each row's `(source, shard, record)`, or None for filler, in lists shaped as `mask` is.

        None if the rows have no numbers, as from a `Fetcher`.
        """
        if callable(origins := getattr(self, "_origins", None)):
            object.__setattr__(self, "_origins", origins := origins())
        return cast("Origins | None", origins)

    def __reduce__(self) -> tuple[object, ...]:
        return _traced, (tuple(vars(self).values()), self.total_step, self.origins)


def _traced(fields: tuple[Any, ...], total_step: int, origins: object) -> Info:
    info = Info(*fields)
    object.__setattr__(info, "_total_step", total_step)
    object.__setattr__(info, "_origins", origins)
    return info


def info_of(origin_of: Callable[[int], Origin], batch: Batch) -> Info:
    find = batch.origins
    if batch.indices is None:
        indices, mask = None, np.arange(batch.slots) < batch.rows
    else:
        indices = np.array(batch.indices, np.int64)
        mask = indices >= 0
        find = find or partial(_origins, origin_of, batch.indices)
    return _traced(
        (batch.epoch, batch.step, indices if batch.has_indices else None, mask),
        batch.total_step,
        find,
    )


def _origins(origin_of: Callable[[int], Origin], indices: object) -> Origins:
    def of_row(row: list[int]) -> list[Origin | None]:
        return [origin_of(index) if index >= 0 else None for index in row]

    array = np.asarray(indices)
    return of_row(array.tolist()) if array.ndim == 1 else list(map(of_row, array.tolist()))
