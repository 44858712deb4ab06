"""Tells which kind of source a user has passed."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Iterable, Mapping
from functools import partial
from typing import Any

from dataworkers.assembly import nest, tables
from dataworkers.core.checks import check_callable
from dataworkers.core.functions import is_async
from dataworkers.core.libraries import is_kind_of
from dataworkers.sources.arrays import Arrays
from dataworkers.sources.indexed import indexed_pipeline
from dataworkers.sources.pipeline import MakePipeline
from dataworkers.sources.stream import stream_pipeline


class _SeriesByPosition:
    """A pandas series, whose own `[]` goes by label."""

    def __init__(self, series: Any) -> None:
        self.series = series

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: int) -> Any:
        return self.series.iat[index]


def indexed_form(given: Any) -> Any:
    """What gives the samples of `given` by position, or None if it is not an indexed source."""
    kind = type(given)
    if nest.is_array(given) or is_kind_of(kind, "scipy.sparse", "sparray", "spmatrix"):
        return Arrays(given)
    if tables.is_frame(given) and not is_kind_of(kind, "polars", "DataFrame"):
        return Arrays(tables.columns_of_frame(given))  # Its own `[]` gives a column.
    if is_kind_of(kind, "pandas", "Series"):
        return _SeriesByPosition(given)
    if isinstance(given, (Mapping, str, bytes)) or (
        isinstance(given, tuple) and given and all(map(nest.is_array, given))
    ):
        raise TypeError(
            f"a {kind.__name__} is not a source: for arrays that share their rows use "
            "dw.Arrays(x, y) or dw.Arrays(x=x, y=y), and for separate samples use a list"
        )
    if is_kind_of(kind, "torch.utils.data", "IterableDataset"):
        return None
    has_items = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    return given if has_items and not inspect.isclass(given) else None


def recognise(given: Any) -> MakePipeline:
    """Return the function that makes a pipeline of `given`, or refuse it if it is no source.

    The library's own classes have that function as their method `__dataworkers_source__`.
    """
    dataset = given if hasattr(type(given), "__dataworkers_source__") else indexed_form(given)
    if hasattr(type(dataset), "__dataworkers_source__"):
        make: MakePipeline = dataset.__dataworkers_source__
        return make
    if dataset is not None:
        return partial(indexed_pipeline, dataset=dataset)
    if isinstance(given, Iterable):
        return partial(stream_pipeline, origin=given)
    if isinstance(given, AsyncIterable) or (callable(given) and is_async(given)):
        raise TypeError(
            "an async stream is not a source; give an async generator function to "
            "dw.Shards(files, read), or an async fn(index) to dw.Chunks"
        )
    if callable(given) and not inspect.isclass(given):
        try:
            check_callable("a generator function", given)
        except TypeError as error:
            raise TypeError(
                f"{error}; wrap fn(worker_id, batch_size) in dw.Fetcher, or fn(index) in dw.Chunks"
            ) from None
        return partial(stream_pipeline, origin=given)
    raise TypeError(
        f"{given!r} is not a source; pass dw.Arrays, dw.Shards, dw.Chunks, dw.Fetcher, an object "
        "with __len__ and __getitem__, an iterable or a generator function"
    )
