"""The loop that calls user code for a task's items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from dataworkers.core.results import Abandoned
from dataworkers.core.scope import Scope, Stage


class Items:
    """`source[key]` for each key, once, with `scope` kept at the item in hand.

    A `Stacker` writes the same loop around its own lines, to spare a generator's cost.
    """

    __slots__ = ("keys", "scope", "source")

    def __init__(self, scope: Scope, source: Any, keys: Iterable[Any]) -> None:
        self.scope = scope
        self.source = source
        self.keys = enumerate(keys)

    def __iter__(self) -> Iterator[Any]:
        scope, source = self.scope, self.source
        for scope.row, key in self.keys:
            if scope.abandoned:
                raise Abandoned
            yield source[key]
        scope.stage = Stage.COLLATE

    def first(self) -> Any:
        if self.scope.abandoned:
            raise Abandoned
        return self.source[next(self.keys)[1]]
