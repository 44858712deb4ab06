"""`Lanes`: windows for stateful RNNs, in which each row continues from the batch before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dataworkers.batching.fields import Field, checked_fields
from dataworkers.core.checks import whole_number


class Window(NamedTuple):
    """A batch of `Lanes`. With `batch_axes=1`, sequences and `mask` are [steps, rows, ...]."""

    values: Any
    """In the samples' structure: sequences as [rows, steps, ...], other fields one for each row."""
    mask: Any
    """[rows, steps], true where a value is real."""
    reset: Any
    """[rows], true where a new sequence starts, so the RNN's state must be zeroed."""


@dataclass(frozen=True)
class Lanes:
    """Windows of `steps` from `rows` sequences at once. Row r continues row r of the batch before.

    A sequence starts at a window's start, and is never split across rows. `fields` names the
    sequences, if a sample has other arrays too.
    """

    rows: int
    steps: int
    # States of the first release hold the repr of a subclass, so that has to stay as it was.
    fields: Sequence[Field] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", checked_fields(self.fields))
        for name in ("rows", "steps"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
