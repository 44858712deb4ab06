"""`batched`: a `map` that takes several records at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dataworkers.core.checks import check_callable
from dataworkers.core.functions import is_async
from dataworkers.errors import BatchError

GROUP = 64  # records in one call


def list_from(index: int) -> int:
    """The key in `Scope.fatal` of the list that begins with this item. No item has that key."""
    return -1 - index


@dataclass(frozen=True)
class Batched:
    fn: Callable[[list[Any]], Iterable[Any]]
    __dataworkers_expands__ = True

    @property
    def __dataworkers_wrapped__(self) -> object:
        return self.fn

    def __call__(self, records: list[Any]) -> list[Any]:
        count, result = len(records), self.fn(records)
        if isinstance(result, (Mapping, str, bytes)) or not isinstance(result, Iterable):
            found = f"a {type(result).__name__}"
        elif len(samples := list(result)) != count:
            found = f"{len(samples)} samples"
        else:
            return samples
        raise BatchError(
            f"the function of dw.batched returned {found} for {count} records; return a list with "
            'a sample or None for each, as tokenizer(texts)["input_ids"] is'
        )


def batched(fn: Callable[[list[Any]], Iterable[Any]]) -> Batched:
    """A `map` whose `fn` gets a list of records, and returns a sample for each, or None to drop it.

    A list has up to 64 records, and the same ones for any workers and after a resume.
    """
    check_callable("batched's fn", fn, "records")
    if is_async(fn):
        raise TypeError("batched's fn cannot be async; give an async function to map itself")
    return Batched(fn)
