"""`SlidingWindows`: the windows of many series, as an indexed source."""

from __future__ import annotations

import copy
import itertools
import operator
import os
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dataworkers.assembly import nest, tables
from dataworkers.assembly.axes import Axes
from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.memory import Recycler
from dataworkers.core.checks import whole_number
from dataworkers.core.results import Origin
from dataworkers.formats.files import extension_of
from dataworkers.formats.listing import expand_listed, list_files
from dataworkers.formats.partitions import find_partitions
from dataworkers.formats.problems import File, name_of
from dataworkers.formats.tables import READERS
from dataworkers.options import Options
from dataworkers.sources.gather import gathering_pipeline, on_batch_axes
from dataworkers.sources.pipeline import Pipeline
from dataworkers.sources.series import (
    MAPPED_EXTENSIONS,
    JoinedSeries,
    Numbers,
    SeparateSeries,
    mapped_file,
    series_of_arrays,
)
from dataworkers.sources.series_tables import Names, series_of_tables, tables_of_shards
from dataworkers.sources.shards import Shards
from dataworkers.sources.split import assign_parts, cuts_of, numbered

_GUESSES_PER_SERIES = 8


class SlidingWindows:
    """The whole windows of `length` steps in each series, one every `stride` steps.

    With a `horizon`, a sample is `(past, future)`, whose `future` is so many further steps.

    Args:
        series: An array with time on axis 0, a data frame, a list of either, or files: tables,
            `.npy`, or raw numbers. The last two are mapped. Without `by`, each is one series.
            Give tables as `dw.Shards` to choose how they are read.
        by: The column, or columns, with the id of each row's series.
        time: The column by which each series is sorted.
        columns: Those in a window, by default all but `by` and `time`. A window is a dict of
            them, or a bare array if this is one name.
        dtype: That of raw files, and of the windows. It makes the columns one array.
    """

    __dataworkers_short_series__ = 0
    __dataworkers_digest__ = 0  # of its windows, wherever their files are

    def __init__(
        self,
        series: Any,
        length: int,
        *,
        horizon: int = 0,
        stride: int = 1,
        by: Names = None,
        time: str | None = None,
        columns: Names = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._length = whole_number("length", length, 1)
        self._horizon = whole_number("horizon", horizon, 0)
        self._stride = whole_number("stride", stride, 1)
        self._by = by
        kind = None if dtype is None else np.dtype(dtype)
        self._series, keys = _read(series, by, time, columns, kind)
        window = keys and dict.fromkeys(keys)
        self._window = nest.structure_of(window)
        self._sample = nest.structure_of((window, window) if horizon else window)
        lengths = self._series.lengths
        self._select(np.arange(len(lengths)), np.zeros_like(lengths), lengths)
        if not self._count:
            raise ValueError(
                f"a window has {length + horizon} steps, but the longest of the {len(lengths)} "
                f"series has {lengths.max()}; shorten it, or check that time is on axis 0"
            )

    def _select(self, numbers: Numbers, starts: Numbers, stops: Numbers) -> None:
        """Keep the windows of these series that predict only steps from `starts` to `stops`.

        A window predicts its future, or with no horizon all its steps.
        """
        stride, lookback = self._stride, self._length if self._horizon else 0
        firsts = -(-np.maximum(starts - lookback, 0) // stride) * stride
        counts = (stops - self._length - self._horizon - firsts) // stride + 1
        kept = counts > 0
        self.__dataworkers_short_series__ += int((~kept).sum())
        self._numbers, self._starts, self._stops = numbers[kept], starts[kept], stops[kept]
        self._ends, self._count = np.cumsum(counts[kept]), int(counts[kept].sum())
        # Window `index` of the source begins at step `base + index * stride` of its series.
        self._bases = firsts[kept] - (self._ends - counts[kept]) * stride
        # A binary search for each window would cost as much as its copy, so this guesses first.
        self._shift = (self._count // (_GUESSES_PER_SERIES * len(numbers) + 1)).bit_length()
        self._guesses = self._ends.searchsorted(
            np.arange(0, self._count, 1 << self._shift), "right"
        )
        layout = (self._length, self._horizon, stride, self._numbers, self._ends, self._bases)
        self.__dataworkers_digest__ = checksum(layout, self._series.digest)

    def __len__(self) -> int:
        return self._count

    def _find(self, index: int) -> tuple[int, int]:
        """The number of a window's series, and its offset in that."""
        if not -self._count <= (index := operator.index(index)) < self._count:
            raise IndexError(f"there is no window {index} among {self._count}")
        index %= self._count
        slot = self._ends.searchsorted(index, "right")
        return self._numbers.item(slot), self._bases.item(slot) + index * self._stride

    def __getitem__(self, index: int) -> Any:
        number, start = self._find(index)
        now = start + self._length
        fields = self._series.steps(number, start, now)
        if self._horizon:
            fields += self._series.steps(number, now, now + self._horizon)
        return self._sample.build(fields)

    def values(self) -> Any:
        """Its series end to end in the form of one window, for statistics.

        A part of a split has only its own steps. This loads mapped files.
        """
        stretches = map(self._series.steps, self._numbers, self._starts, self._stops)
        return self._window.build(list(map(np.concatenate, zip(*stretches, strict=True))))

    # For a loader

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        return gathering_pipeline(options, self)

    @property
    def __dataworkers_gathers__(self) -> bool:
        return type(self) is SlidingWindows

    def __dataworkers_locate__(self, indices: Numbers) -> Numbers:
        slots = self._guesses[indices >> self._shift]
        wrong = (indices >= self._ends[slots]).nonzero()
        slots[wrong] = self._ends.searchsorted(indices[wrong], "right")
        offsets = self._bases[slots] + indices * self._stride
        return self._series.locate(self._numbers[slots], offsets)

    def __dataworkers_gather__(self, rows: Numbers, axes: Axes, memory: Recycler) -> Any:
        fields = self._series.gather(rows, 0, self._length, memory)
        if self._horizon:
            fields += self._series.gather(rows, self._length, self._horizon, memory)
        return self._sample.build(on_batch_axes(fields, self._sample, axes))

    def __dataworkers_origins__(self) -> Callable[[int], Origin]:
        def origin_of(index: int) -> Origin:
            number, offset = self._find(index)
            return Origin(None, self._series.names[number], offset)

        return origin_of

    # For `split`

    def __dataworkers_split__(
        self, fractions: list[float], *, seed: int, shuffle: bool, by: Any
    ) -> list[SlidingWindows]:
        """Divide the windows by whole series, or else in time, because neighbours overlap."""
        numbers, starts, stops = self._numbers, self._starts, self._stops
        if shuffle or by is not None:
            counts = np.diff(self._ends, prepend=0)
            homes = assign_parts(self._groups(by), fractions, seed, shuffle, weights=counts)
            masks = [homes == part for part in range(len(fractions))]
            shares = [(numbers[own], starts[own], stops[own]) for own in masks]
            fix = "these parts are of whole series; to split in time, pass shuffle=False and no by"
        else:
            cuts = starts + cuts_of(fractions, stops - starts)
            shares = [(numbers, *pair) for pair in itertools.pairwise(cuts)]
            fix = "raise its fraction, or shorten the windows"
        parts = [copy.copy(self) for _ in shares]
        for part, share, fraction in zip(parts, shares, fractions, strict=True):
            part._select(*share)
            if not part._count:
                raise ValueError(
                    f"a part of {fraction} would get no window of the {len(numbers)} series; {fix}"
                )
        return parts

    def _groups(self, by: Any) -> Numbers:
        """Number the series, with one number for those that must stay in the same part."""
        if callable(by):
            return numbered(by(self._series.names[number]) for number in self._numbers)
        if by is not None and not np.array_equal(np.asarray(by), np.asarray(self._by)):
            raise ValueError(
                f"windows are split by their series, whose id is {self._by!r}, not {by!r}; to "
                "keep several series together, let by be a function of a series' name"
            )
        return np.arange(len(self._numbers))


def _read(
    series: Any, by: Names, time: str | None, columns: Names, dtype: np.dtype[Any] | None
) -> tuple[JoinedSeries | SeparateSeries, list[str] | None]:
    """The series, and the keys of their fields if a window is a dict."""
    if isinstance(series, Shards):
        read = tables_of_shards(series)
        return series_of_tables(series.files, read, {}, by, time, columns, dtype)
    given: File = ""
    if isinstance(series, (str, os.PathLike)):
        given, series = series, list_files(series)
    elif isinstance(series, (list, tuple)) and series and isinstance(series[0], (str, os.PathLike)):
        series = expand_listed(series)
    if not isinstance(series, (list, tuple)) or (series and isinstance(series[0], Number)):
        series = [series]
    if not series:
        raise ValueError("series is empty; SlidingWindows needs at least one")
    are_files = all(isinstance(each, (str, os.PathLike)) for each in series)
    names = series if are_files else range(len(series))
    is_table = list(map(_is_table, series))
    if all(is_table):
        partitions = find_partitions(series, given) if are_files else {}
        return series_of_tables(names, series, partitions, by, time, columns, dtype)
    if any(is_table):
        other, array = names[is_table.index(True)], names[is_table.index(False)]
        raise ValueError(
            f"series {array!r} is an array, but {other!r} is not; give only one kind, as by a "
            "narrower glob"
        )
    if not (by is None and time is None and columns is None):
        raise ValueError("by, time and columns are for tables, but these series are arrays")
    if are_files:
        return series_of_arrays(names, [mapped_file(file, dtype) for file in series], dtype), None
    arrays = [tables.exact_array(each, (n,)) for n, each in enumerate(series)]
    return series_of_arrays(names, arrays, dtype), None


def _is_table(given: Any) -> bool:
    if not isinstance(given, (str, os.PathLike)):
        return tables.is_frame(given)
    if name_of(given).lower().endswith(MAPPED_EXTENSIONS):
        return False
    if extension_of(given) not in READERS:
        raise ValueError(
            f"{name_of(given)} ends in none of {', '.join(MAPPED_EXTENSIONS)}, and in no extension "
            "of a table; leave it out by a glob, or pass an array, such as its np.memmap"
        )
    return True
