"""`Buckets`: batches of similar length within a budget of tokens."""

from __future__ import annotations

import copy
import functools
import zlib
from array import array
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes
from dataworkers.assembly.column import is_empty_list
from dataworkers.assembly.memory import Recycler
from dataworkers.batching import fields
from dataworkers.batching.collators import Collator, Sized
from dataworkers.batching.pad import Pad, pad_samples, padded_width, pads_by_itself
from dataworkers.core.checks import check_callable, check_choice, whole_number
from dataworkers.core.permutation import random_words
from dataworkers.core.results import Notes
from dataworkers.core.scope import Indices, Scope
from dataworkers.errors import BatchError

# Each epoch sorts by length times a random factor of 1 to 1 + _JITTER. More jitter mixes batch
# mates more, and pads more. Saved states depend on it.
_JITTER = 0.04
_DEFAULT_POOL = 1000
# Estimates are kept as whole millionths, so that three of 0.1 fit in 0.3.
_MILLION, _LARGEST_ESTIMATE = 10**6, 1e12


class Buckets:
    """Batches of similar length, where rows x padded length never exceeds `max_tokens`.

    `lengths[i]` is the length of sample `i`, after `map`. With `edges` there is one shape for
    each edge, and short batches get filler whose masks are false. A sequence that cannot fit is
    an "error", goes "alone" into a batch over the budget, is left out ("skip") or is "cut".

    `lengths` may also be a function of the sample. Batches then come from a `pool` of samples.

    If the lengths or `max_tokens` are floats, they are estimates in any unit, such as seconds, and
    are not compared with the samples. No batch has more than `max_rows` rows.
    """

    pool: int | None = None  # It is None if the lengths are a table.

    def __init__(
        self,
        lengths: ArrayLike | Callable[[Any], float],
        max_tokens: float,
        edges: Iterable[int] | None = None,
        too_long: fields.TooLong = "error",
        *,
        pool: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        table = np.asarray([] if callable(lengths) else lengths)
        has_floats = table.size > 0 and table.dtype.kind == "f"
        self.estimates = has_floats or isinstance(max_tokens, (float, np.floating))
        self.lengths: Any = lengths if callable(lengths) else _checked_table(table, self.estimates)
        if callable(lengths):
            check_callable("Buckets' lengths", lengths, "sample")
            self.pool = whole_number("pool", _DEFAULT_POOL if pool is None else pool, 1)
        elif pool is not None:
            raise ValueError(
                "pool is for lengths that are a function of the sample; a table is sorted whole, "
                "so leave it out"
            )
        self.max_tokens = max_tokens
        self.budget = _in_units("max_tokens", max_tokens, 1, self.estimates)
        self.max_rows = None if max_rows is None else whole_number("max_rows", max_rows, 1)
        self.edges = fields.checked_edges(edges)
        if self.estimates and (self.edges or too_long == "cut"):
            raise ValueError(
                'edges and too_long="cut" count steps, but floats are only estimates; leave those '
                "out, or give the lengths and max_tokens as whole numbers"
            )
        if self.edges and self.edges[-1] > self.max_tokens:
            raise ValueError(
                f"the edge {self.edges[-1]} is over max_tokens={self.max_tokens}, so not one row "
                "of it would fit; leave it out, or raise max_tokens"
            )
        check_choice("too_long", too_long, "error", "alone", "skip", "cut")
        self.too_long = too_long

    def __repr__(self) -> str:
        lengths = repr(self.lengths) if self.pool else f"<{len(self.lengths)} lengths>"
        pool = f", pool={self.pool}" if self.pool else ""
        rows = f", max_rows={self.max_rows}" if self.max_rows else ""
        return (
            f"Buckets({lengths}, {self.max_tokens}, edges={self.edges}, "
            f"too_long={self.too_long!r}{pool}{rows})"
        )


def _in_units(name: str, length: Any, least: int, estimates: bool) -> int:
    """A length as the whole number in which the budget is kept."""
    if not estimates:
        return whole_number(
            name, length, least, "" if least else ", or a float if max_tokens is one"
        )
    if not (isinstance(length, Real) and least / _MILLION <= float(length) < _LARGEST_ESTIMATE):
        raise ValueError(f"{name} must be a positive number below 1e12, not {length!r}")
    return round(float(length) * _MILLION)


def _checked_table(given: NDArray[Any], estimates: bool) -> NDArray[np.int64]:
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iuf"):
        raise TypeError(
            "lengths must be a list or array with one number for each sample, or a function of "
            f"the sample, not {given.dtype}{list(given.shape)}"
        )
    if len(wrong := np.flatnonzero(~((given >= 0) & (given < _LARGEST_ESTIMATE)))):
        raise ValueError(
            f"lengths[{wrong[0]}] is {given[wrong[0]]}; a length cannot be negative, missing or "
            "above 1e12"
        )
    table = (np.rint(given.astype(np.float64) * _MILLION) if estimates else given).astype(np.int64)
    table.flags.writeable = False
    return table


class BucketCollator(Collator):
    """`Buckets` with one loader's `collate`: how long a row may be, and how rows are joined."""

    def __init__(
        self, buckets: Buckets, collate: Callable[[list[Any]], Any] | None, axes: Axes
    ) -> None:
        super().__init__(axes)
        self.buckets = buckets
        self.time_axis = fields.TimeAxisCheck()
        self.pad = pad = copy.copy(collate) if isinstance(collate, Pad) else Pad()
        own = pad if isinstance(collate, Pad) else collate
        self._collate = None if pads_by_itself(own) else own
        if buckets.edges and pad.edges and buckets.edges != pad.edges:
            raise ValueError("Buckets and Pad have different edges; give them to Buckets alone")
        pad.edges = buckets.edges or pad.edges
        if buckets.estimates:
            self.limit = buckets.budget
        elif pad.edges:
            self.limit = max((e for e in pad.edges if e <= buckets.budget), default=0)
        else:
            self.limit = buckets.budget // pad.multiple * pad.multiple
        if not self.limit:
            raise ValueError(f"{pad!r} pads every row to more than max_tokens={buckets.max_tokens}")

    @functools.cached_property
    def identity(self) -> str:
        buckets, pad = self.buckets, self.pad
        if buckets.pool:
            lengths = f"pool={buckets.pool}"
        else:
            lengths = f"lengths={zlib.crc32(buckets.lengths.astype('<i8').tobytes()):08x}"
        rows = f", max_rows={buckets.max_rows}" if buckets.max_rows else ""
        return (
            f"Buckets({lengths}, max_tokens={buckets.max_tokens}, edges={buckets.edges}, "
            f"too_long={buckets.too_long}, padded_to={pad.edges or pad.multiple}{rows})"
        )

    def width(self, length: int) -> int:
        """What a row of this length takes of the budget."""
        return length if self.buckets.estimates else padded_width(self.pad, length)

    def rows_of_width(self, width: int) -> int:
        """The most rows in a batch whose widest takes `width`."""
        return min(self.buckets.budget // width, self.buckets.max_rows or self.buckets.budget)

    def too_long_error(self, index: int, length: int) -> BatchError:
        if self.buckets.estimates:
            return BatchError(
                f"item {index} has length {length / _MILLION}, but max_tokens allows "
                f'{self.buckets.max_tokens}; raise that, or pass too_long="skip" or "alone"'
            )
        bound = "the last edge" if self.pad.edges else "max_tokens"
        return fields.too_long_error(index, length, self.limit, bound)

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        self.time_axis.apply(samples, self.pad.fields, "Pad")
        if self._collate is not None:
            return self._collate(samples)
        return pad_samples(self.pad, samples, indices, self.axes, strict=False)

    def measure(self, sample: Any, index: int) -> Sized | None:
        given = self.buckets.lengths(sample)
        length = _in_units("what Buckets' lengths returns", given, 0, self.buckets.estimates)
        if length > self.limit and self.buckets.too_long == "error":
            raise self.too_long_error(index, length)
        if length > self.limit and self.buckets.too_long == "skip":
            return None
        return Sized(self.fit(sample, index, length, nest.structure_of(sample)), length)

    def fit(self, sample: Any, index: int, stated: int, structure: nest.Structure) -> Any:
        """Check a sample against its `stated` length, and cut it if need be."""
        if self.buckets.estimates:
            return sample
        try:
            values = list(structure.fields(sample))
        except nest.Mismatch:  # Whether that is allowed is for the collate to say.
            structure = nest.structure_of(sample)
            values = list(structure.fields(sample))
        if self._collate is None and any(map(tables.is_table, values)):
            sample = fields.with_arrays(sample, self.pad.fields, "Pad")
            structure = nest.structure_of(sample)
            values = list(structure.fields(sample))
        self.time_axis.note(stated)
        named = fields.numbers_of(self.pad.fields, structure, "Pad")
        padded = [n for n in named if fields.is_sequence(values[n])]
        cutting = stated > self.limit and self.buckets.too_long == "cut"
        if self._collate is not None and not cutting:
            # The user's collate may measure any field, or text that it has yet to tokenise.
            lengths = [len(values[n]) for n in padded]
            has_text = any(isinstance(value, (str, bytes)) for value in values)
            if self.buckets.pool or not lengths or stated in lengths or has_text:
                return sample
        if not padded:
            raise BatchError(fields.no_sequence(index, sample))
        first = next((n for n in padded if not (stated and is_empty_list(values[n]))), padded[0])
        if len(values[first]) != stated:
            given = "lengths(sample)" if self.buckets.pool else f"lengths[{index}]"
            raise BatchError(
                f"{nest.name_field(structure.paths()[first])} of item {index} has length "
                f"{len(values[first])}, but {given} is {stated}; give Buckets the "
                "lengths after map, along axis 0 of the first field that is padded"
            )
        if not cutting:
            return sample
        for number in padded:  # All are cut, so that targets stay beside their inputs.
            values[number] = values[number][: self.limit]
        return traits.build(structure, values, [traits.traits_of(sample)])


class Bucketing(BucketCollator):
    """A table of lengths as one loader applies it: its batches in any epoch.

    Batches are consecutive stretches of the samples, sorted from long to short. The cuts between
    them are the same in every epoch, so `len` is too.
    """

    def __init__(
        self,
        buckets: Buckets,
        collate: Callable[[list[Any]], Any] | None,
        shuffle: bool,
        axes: Axes,
    ) -> None:
        super().__init__(buckets, collate, axes)
        self._shuffle = shuffle
        self.time_axis.note(0 if buckets.estimates else buckets.lengths.max(initial=0))
        over = np.flatnonzero(buckets.lengths > self.limit)
        if len(over) and buckets.too_long == "error":
            raise self.too_long_error(over[0], buckets.lengths[over[0]])
        self.left_out = len(over) if buckets.too_long == "skip" else 0
        self._alone = len(over) if buckets.too_long == "alone" else 0

    def check_length(self, length: int | None) -> None:
        if length != len(self.buckets.lengths):
            raise ValueError(
                f"Buckets has {len(self.buckets.lengths)} lengths, but the source has {length} "
                "samples; give one length for each"
            )

    def _sizes(self) -> NDArray[np.int64]:
        """What the samples are sorted by. Those that stay too long come before all others."""
        buckets = self.buckets
        sizes: NDArray[np.int64] = np.clip(buckets.lengths, 1, self.limit)
        if buckets.edges:
            sizes = np.array(buckets.edges)[np.searchsorted(buckets.edges, sizes)]
        if buckets.too_long != "cut":
            sizes[buckets.lengths > self.limit] = 2 * self.limit
        return sizes

    @functools.cached_property
    def cuts(self) -> NDArray[np.int64]:
        """Batch `n` is the stretch from `cuts[n]` to `cuts[n + 1]` of an epoch's `arrange`."""
        sizes = -np.sort(-self._sizes())
        edges = self.buckets.edges
        start = self.left_out + self._alone
        cuts = array("q", range(self.left_out, start + 1))
        longest = int(sizes[start:].max(initial=0))
        stretch = 1 + _JITTER if self._shuffle and not edges else 1
        while start < len(sizes):
            # Jitter can bring a longer sample to this place, but none longer than `stretch` says.
            size = int(sizes[start])
            width = self.width(min(int(size * stretch), longest))
            stop = min(start + self.rows_of_width(width), len(sizes))
            if edges and sizes[stop - 1] != size:
                stop = start + int(np.count_nonzero(sizes[start:stop] == size))
            cuts.append(stop)
            start = stop
        return np.array(cuts, np.int64)

    def arrange(self, key: int) -> NDArray[np.int64]:
        """The samples from long to short, for the epoch that has this key."""
        sizes = self._sizes()
        if not self._shuffle:
            return np.argsort(-sizes, kind="stable")
        noise = (random_words(key, 0, len(sizes)) >> np.uint64(11)) * 2.0**-53
        keys = sizes + noise if self.buckets.edges else sizes * (1 + _JITTER * noise)
        return np.argsort(-keys, kind="stable")

    def slots(self, index: int, rows: int) -> int:
        """The rows, with filler, of a batch that has `rows` real ones and among them `index`."""
        buckets, length = self.buckets, int(self.buckets.lengths[index])
        if not buckets.edges or (length > self.limit and buckets.too_long == "alone"):
            return max(rows, 1)
        return self.rows_of_width(self.width(min(length, self.limit)))

    def filler_slots(self, index: int) -> int:
        return self.slots(index, 0)

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        model, lengths = nest.structure_of(samples[0]), self.buckets.lengths
        pairs = zip(samples, scope.indices, strict=True)
        fitted = [self.fit(sample, index, lengths[index], model) for sample, index in pairs]
        return super().join(fitted, scope, memory, indices)

    def notes(self, samples: list[Any], indices: Indices) -> Notes | None:
        if self.buckets.too_long != "cut":
            return None
        lengths = self.buckets.lengths[[index for index in indices if index >= 0]]
        return Notes(cut_tokens=int(np.maximum(lengths - self.limit, 0).sum()))
