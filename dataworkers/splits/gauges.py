"""Measures a sample on a worker, so that the splits can mix and batch it by its length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataworkers.assembly import nest
from dataworkers.batching import fields
from dataworkers.batching.buckets import BucketCollator
from dataworkers.batching.measured import MeasuringCollator
from dataworkers.batching.pack import Pack, too_long_to_pack
from dataworkers.core.checks import whole_number
from dataworkers.errors import BatchError

# Given a sample and its index, it gives the sample as its batching takes it, and its length. It
# gives None for one that is left out.
Gauge = Callable[[Any, int], tuple[Any, int] | None]


def measure_sequence(
    collator: MeasuringCollator, pack: Pack | None, sample: Any, index: int
) -> tuple[Any, int] | None:
    sequence = collator.measure(sample, index)
    if pack is not None and sequence.length > pack.length:
        if pack.too_long == "error":
            raise too_long_to_pack(pack, index, sequence.length)
        if pack.too_long == "skip":
            return None
    return sequence, sequence.length


def measure_bucketed(collator: BucketCollator, sample: Any, index: int) -> tuple[Any, int] | None:
    buckets = collator.buckets
    length = whole_number("what Buckets' lengths returns", buckets.lengths(sample), 0)
    if length > collator.limit and buckets.too_long == "error":
        raise collator.too_long_error(index, length)
    if length > collator.limit and buckets.too_long == "skip":
        return None
    return collator.fit(sample, index, length, nest.structure_of(sample)), length


def measure_tokens(is_needed: bool, sample: Any, index: int) -> tuple[Any, int]:
    """Unless the length `is_needed`, a sample with no sequence has the length 0."""
    length = length_of(sample)
    if length is None and is_needed:
        raise BatchError(
            f'by="tokens" counts a sample\'s length, but {fields.no_sequence(index, sample)}'
        )
    return sample, length or 0


def length_of(sample: Any) -> int | None:
    """That of its first sequence that is not empty, or of a sample that is text."""
    if isinstance(sample, (str, bytes)) or fields.is_sequence(sample):
        return len(sample)
    values = nest.structure_of(sample).fields(sample)
    lengths = [len(value) for value in values if fields.is_sequence(value)]
    return next(filter(None, lengths), 0) if lengths else None
