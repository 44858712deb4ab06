"""`Buckets`: batches of similar length within a budget of tokens."""

from __future__ import annotations

import copy
import functools
import zlib
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dataworkers.assembly import nest, traits
from dataworkers.assembly.axes import Axes
from dataworkers.assembly.column import is_empty_list
from dataworkers.assembly.memory import Recycler
from dataworkers.batching import fields
from dataworkers.batching.pad import Pad, named_fields, pad_samples, padded_width, pads_by_itself
from dataworkers.core.checks import whole_number
from dataworkers.core.permutation import random_words
from dataworkers.core.scope import Scope
from dataworkers.errors import BatchError
from dataworkers.work.collators import Collator

# Each epoch sorts by length times a random factor of 1 to 1 + _JITTER. More jitter mixes batch
# mates more, and pads more. Saved states depend on it.
_JITTER = 0.04


class Buckets:
    """Batches of similar length, where rows x padded length never exceeds `max_tokens`.

    `lengths[i]` is the length of sample `i`, after `map`. With `edges` there is one shape for
    each edge, and short batches get filler that `info.mask` marks. A sequence that cannot fit is
    an "error", goes "alone" into a batch over the budget, is left out ("skip") or is "cut".
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int,
        edges: Iterable[int] | None = None,
        too_long: fields.TooLong = "error",
    ) -> None:
        table = np.asarray(lengths)
        if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
            raise TypeError(
                "lengths must be a list or array with one whole number for each sample, not "
                f"{type(lengths).__name__} of {table.dtype}{list(table.shape)}"
            )
        self.lengths: NDArray[np.int64] = table.astype(np.int64)
        self.lengths.flags.writeable = False
        if self.lengths.min(initial=0) < 0:
            index = self.lengths.argmin()
            raise ValueError(f"lengths[{index}] is {table[index]}; a length cannot be negative")
        self.max_tokens = whole_number("max_tokens", max_tokens, 1)
        self.edges = fields.checked_edges(edges)
        if self.edges and self.edges[-1] > self.max_tokens:
            raise ValueError(
                f"the edge {self.edges[-1]} is over max_tokens={self.max_tokens}, so not one row "
                "of it would fit; leave it out, or raise max_tokens"
            )
        fields.check_too_long(too_long)
        self.too_long = too_long

    def __repr__(self) -> str:
        return (
            f"Buckets(<{len(self.lengths)} lengths>, {self.max_tokens}, edges={self.edges}, "
            f"too_long={self.too_long!r})"
        )


class Bucketing(Collator):
    """`Buckets` as one loader applies them: its batches in any epoch, and their `collate`.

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
        super().__init__(axes)
        self.buckets = buckets
        self._shuffle = shuffle
        self._pad = pad = copy.copy(collate) if isinstance(collate, Pad) else Pad()
        own = pad if isinstance(collate, Pad) else collate
        self._collate = None if pads_by_itself(own) else own
        if buckets.edges and pad.edges and buckets.edges != pad.edges:
            raise ValueError("Buckets and Pad have different edges; give them to Buckets alone")
        pad.edges = buckets.edges or pad.edges
        if pad.edges:
            self._limit = max((e for e in pad.edges if e <= buckets.max_tokens), default=0)
        else:
            self._limit = buckets.max_tokens // pad.multiple * pad.multiple
        if not self._limit:
            raise ValueError(f"{pad!r} pads every row to more than max_tokens={buckets.max_tokens}")
        over = np.flatnonzero(buckets.lengths > self._limit)
        if len(over) and buckets.too_long == "error":
            bound = "the last edge" if pad.edges else "max_tokens"
            raise fields.too_long_error(over[0], buckets.lengths[over[0]], self._limit, bound)
        self.left_out = len(over) if buckets.too_long == "skip" else 0
        self._alone = len(over) if buckets.too_long == "alone" else 0

    def check_length(self, length: int | None) -> None:
        if length != len(self.buckets.lengths):
            raise ValueError(
                f"Buckets has {len(self.buckets.lengths)} lengths, but the source has {length} "
                "samples; give one length for each"
            )

    @functools.cached_property
    def identity(self) -> str:
        buckets, pad = self.buckets, self._pad
        table = zlib.crc32(buckets.lengths.astype("<i8").tobytes())
        return (
            f"Buckets(lengths={table:08x}, max_tokens={buckets.max_tokens}, edges={buckets.edges}, "
            f"too_long={buckets.too_long}, padded_to={pad.edges or pad.multiple})"
        )

    def _sizes(self) -> NDArray[np.int64]:
        """What the samples are sorted by. Those that stay too long come before all others."""
        buckets = self.buckets
        sizes = np.clip(buckets.lengths, 1, self._limit)
        if buckets.edges:
            sizes = np.array(buckets.edges)[np.searchsorted(buckets.edges, sizes)]
        if buckets.too_long != "cut":
            sizes[buckets.lengths > self._limit] = 2 * self._limit
        return sizes

    @functools.cached_property
    def cuts(self) -> NDArray[np.int64]:
        """Batch `n` is the stretch from `cuts[n]` to `cuts[n + 1]` of an epoch's `arrange`."""
        sizes = -np.sort(-self._sizes())
        budget, edges = self.buckets.max_tokens, self.buckets.edges
        start = self.left_out + self._alone
        cuts = array("q", range(self.left_out, start + 1))
        longest = int(sizes[start:].max(initial=0))
        stretch = 1 + _JITTER if self._shuffle and not edges else 1
        while start < len(sizes):
            # Jitter can bring a longer sample to this place, but none longer than `stretch` says.
            size = int(sizes[start])
            stop = min(
                start + budget // padded_width(self._pad, min(int(size * stretch), longest)),
                len(sizes),
            )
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
        if not buckets.edges or (length > self._limit and buckets.too_long == "alone"):
            return max(rows, 1)
        return buckets.max_tokens // padded_width(self._pad, min(length, self._limit))

    def filler_slots(self, index: int) -> int:
        return self.slots(index, 0)

    def join(self, samples: list[Any], scope: Scope, memory: Recycler) -> Any:
        model, indices = nest.structure_of(samples[0]), scope.indices
        samples = [self._fit(*pair, model) for pair in zip(samples, indices, strict=True)]
        if self._collate is not None:
            return self._collate(samples)
        return pad_samples(self._pad, samples, indices, self.axes, strict=False)

    def _fit(self, sample: Any, index: int, structure: nest.Structure) -> Any:
        """Check a sample against the table, and cut it if need be."""
        try:
            values = list(structure.fields(sample))
        except nest.Mismatch:  # whether that is allowed is for the collate to say
            structure = nest.structure_of(sample)
            values = list(structure.fields(sample))
        padded = [n for n in named_fields(self._pad, structure) if fields.is_sequence(values[n])]
        stated = self.buckets.lengths[index]
        cutting = stated > self._limit and self.buckets.too_long == "cut"
        if self._collate is not None and not cutting:
            # It may measure any field, or text that it has yet to tokenise.
            lengths = [len(values[n]) for n in padded]
            if not lengths or stated in lengths or any(isinstance(v, (str, bytes)) for v in values):
                return sample
        if not padded:
            raise BatchError(f"item {index} holds no sequence; {fields.NOT_A_SEQUENCE}")
        first = next((n for n in padded if not (stated and is_empty_list(values[n]))), padded[0])
        if len(values[first]) != stated:
            raise BatchError(
                f"{nest.name_field(structure.paths()[first])} of item {index} has length "
                f"{len(values[first])}, but lengths[{index}] is {stated}; give Buckets the "
                "lengths after map, of the first field that is padded"
            )
        if not cutting:
            return sample
        for number in padded:  # all of them, so that targets stay beside their inputs
            values[number] = values[number][: self._limit]
        return traits.build(structure, values, [traits.traits_of(sample)])
