"""The order in which finished fetches are taken up."""

from __future__ import annotations

from dataclasses import replace

from dataworkers.core.position import ENDLESS
from dataworkers.core.results import Failure, Fetched, Skip


class Line:
    """By ticket number. The next to take is `waiting[served]`."""

    ends_in_turn = True  # an end comes after everything that was asked for before it

    def __init__(self) -> None:
        self.issued = self.served = 0
        self.waiting: dict[int, Fetched] = {}

    def put(self, number: int, fetched: Fetched) -> None:
        fetched.items = fetched.items or 1  # even an outcome with no rows has to wait somewhere
        self.waiting[number] = fetched


class ArrivalLine(Line):
    """As they come."""

    ends_in_turn = False

    def put(self, number: int, fetched: Fetched) -> None:
        self.waiting[self.served + len(self.waiting)] = fetched


class ProbingLine(ArrivalLine):
    """Rows as they come, but failures and the end only after every earlier ticket.

    A source of unknown length is asked for chunks past its end, and what they raise means nothing.
    """

    ends_in_turn = True

    def __init__(self) -> None:
        super().__init__()
        self._settled = 0
        self._end = ENDLESS
        self._last_with_rows = -1
        self._held: dict[int, Fetched | None] = {}

    def put(self, number: int, fetched: Fetched) -> None:
        if fetched.ends or any(type(entry) in (Failure, Skip) for entry in fetched.entries):
            fetched.items = 1
            self._end = min(self._end, number) if fetched.ends else self._end
            self._held[number] = fetched
        else:
            if number > self._end:
                super().put(number, replace(fetched, entries=[]))  # this only frees its room
            else:
                super().put(number, fetched)
                self._last_with_rows = max(self._last_with_rows, number if fetched.rows else -1)
            self._held[number] = None
        while self._settled in self._held:
            if (due := self._held.pop(self._settled)) is not None:
                if due.ends and self._settled < self._last_with_rows:
                    due = Fetched([_rows_after_the_end()], 1)
                super().put(self._settled, due)
            self._settled += 1


def _rows_after_the_end() -> Failure:
    error = ValueError(
        "a chunk raised EndOfData, but a later one has rows, which ordered=False had already let "
        "through; raise it for every chunk past the end, and give a missing chunk no rows instead"
    )
    return Failure.caught(error, "joining rows")
