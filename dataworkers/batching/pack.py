"""`Pack`: several whole sequences in each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from dataworkers.batching import fields
from dataworkers.batching.fields import Field, TooLong
from dataworkers.core.checks import check_choice, check_flag, whole_number


class Packed(NamedTuple):
    """A batch of `Pack`. With `batch_axes=1`, [rows, length] becomes [length, rows]."""

    values: Any
    """In the samples' structure: sequences as [rows, length, ...]. Any other field is indexed
    [row][segment - 1], as `info.indices` is."""
    segments: Any
    """[rows, length]: which sequence of its row a cell belongs to, from 1. 0 is padding."""
    positions: Any
    """[rows, length]: a cell's step within its sequence."""


@dataclass(frozen=True)
class Pack:
    """Batches of `rows` rows of `length` steps, each filled with whole sequences.

    A sequence that cannot fit is an "error", goes "alone" into a batch of one longer row, is left
    out ("skip"), is "cut", or is "split" across rows. `value` pads the rows, and may be a dict by
    field. `fields` names the sequences, if a sample has other arrays too.

    With `concat`, sequences are joined end to end and cut into full rows, so none is too long.
    """

    rows: int
    length: int
    too_long: TooLong = "error"
    concat: bool = field(default=False, kw_only=True, repr=False)
    # States of the first release hold the repr of a subclass, so that has to stay as it was.
    value: Any = field(default=0, kw_only=True, repr=False, hash=False)
    fields: Sequence[Field] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name in ("rows", "length"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        check_choice("too_long", self.too_long, *get_args(TooLong))
        check_flag("concat", self.concat)
        if self.concat:
            if self.too_long not in ("error", "split"):
                raise ValueError("concat=True splits every sequence as needed; leave out too_long")
            object.__setattr__(self, "too_long", "split")
        object.__setattr__(self, "value", fields.checked_value(self.value, "Pack"))
        object.__setattr__(self, "fields", fields.checked_fields(self.fields))
