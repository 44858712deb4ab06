"""What a file format can ask of the loader that is reading it as a shard.

A generator that raises is finished, and so is any of the user's around it. So a format deals with
a bad record or a broken connection through these, and goes on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from dataworkers.core.retries import retrying
from dataworkers.core.scope import Reading, Scope, current

T = TypeVar("T")

OWN_RETRIES = 6  # where no loader's `retries` apply


def skip_or_raise(error: Exception) -> None:
    """Count a bad record under the loader's `max_skips`, or raise if that is not allowed."""
    reading = None if current.scope is None else current.scope.reading
    if reading is None:
        raise error
    reading.skip(error)


@contextmanager
def reading_alone() -> Iterator[list[None]]:
    """Let a file be read outside a loader. The list gets an entry for each bad record."""
    bad: list[None] = []
    outer, current.scope = current.scope, Scope(0, 0, 0)
    current.scope.reading = Reading(OWN_RETRIES, lambda _: bad.append(None))
    try:
        yield bad
    finally:
        current.scope = outer


def with_retries(call: Callable[[], T]) -> T:
    """Make a call that can safely be repeated, under the loader's `retries`."""
    scope = current.scope
    if scope is None or scope.reading is None:
        return call()
    return retrying(scope, scope.reading.retries, call)
