"""Tells which kind of source a user has passed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from dataworkers.assembly import nest, tables
from dataworkers.assembly.kinds import is_kind_of
from dataworkers.core.checks import check_callable
from dataworkers.sources.arrays import Arrays
from dataworkers.sources.indexed import IndexedSource
from dataworkers.sources.source import MakeSource
from dataworkers.sources.stream import StreamSource


class _SeriesByPosition:
    """A pandas series, whose own `[]` goes by label."""

    def __init__(self, series: Any) -> None:
        self.series = series

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: int) -> Any:
        return self.series.iat[index]


def recognise(given: Any) -> MakeSource:
    """The library's own classes say what they are, by a method `__dataworkers_source__`."""
    kind = type(given)
    if hasattr(kind, "__dataworkers_source__"):
        make: MakeSource = given.__dataworkers_source__
        return make
    if nest.is_array(given) or is_kind_of(kind, "scipy.sparse", "sparray", "spmatrix"):
        return recognise(Arrays(given))
    if tables.is_frame(given) and not is_kind_of(kind, "polars", "DataFrame"):
        return recognise(Arrays(tables.columns_of_frame(given)))  # its own `[]` gives a column
    if is_kind_of(kind, "pandas", "Series"):
        return partial(IndexedSource, dataset=_SeriesByPosition(given))
    if isinstance(given, (Mapping, str, bytes)) or (
        isinstance(given, tuple) and given and all(map(nest.is_array, given))
    ):
        raise TypeError(
            f"a {kind.__name__} is not a source: for arrays that share their rows use "
            "dw.Arrays(x, y) or dw.Arrays(x=x, y=y), and for separate samples use a list"
        )
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is not None and isinstance(given, torch_data.IterableDataset):
        return partial(StreamSource, origin=given)
    if hasattr(given, "__len__") and hasattr(given, "__getitem__") and not inspect.isclass(given):
        return partial(IndexedSource, dataset=given)
    if isinstance(given, Iterable):
        return partial(StreamSource, origin=given)
    if callable(given) and not inspect.isclass(given) and not inspect.isasyncgenfunction(given):
        try:
            check_callable("a generator function", given)
        except TypeError as error:
            raise TypeError(
                f"{error}; wrap fn(worker_id, batch_size) in dw.Fetcher, or fn(index) in dw.Chunks"
            ) from None
        return partial(StreamSource, origin=given)
    raise TypeError(
        f"{given!r} is not a source; pass dw.Arrays, dw.Chunks, dw.Fetcher, an object with "
        "__len__ and __getitem__, an iterable or a generator function"
    )
