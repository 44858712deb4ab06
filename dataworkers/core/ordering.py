"""The order in which the results of fetches are taken up."""

from __future__ import annotations

from dataworkers.core.position import ENDLESS
from dataworkers.core.results import Failure, Fetched, Skip


class ResultQueue:
    """In the order in which the fetches were handed out. Each must get exactly one result."""

    _ends_in_turn = True  # whether an end comes after everything that was asked for before it

    def __init__(self) -> None:
        self.items = self.nbytes = 0  # the room that the results take
        self.ended = False
        self.issued = self.taken = 0
        self._waiting: dict[int, Fetched] = {}

    def issue(self, count: int = 1) -> int:
        """The number of the first of `count` new fetches."""
        self.issued += count
        return self.issued - count

    def put(self, number: int, fetched: Fetched) -> None:
        fetched.items = fetched.items or 1  # even a result with no rows has to wait somewhere
        self._waiting[number] = fetched
        self.items += fetched.items
        self.nbytes += fetched.nbytes

    @property
    def has_next(self) -> bool:
        return self.taken in self._waiting

    def pop(self) -> Fetched | None:
        fetched = self._waiting.pop(self.taken, None)
        if fetched is not None:
            self.taken += 1
            self.items -= fetched.items
            self.nbytes -= fetched.nbytes
            if fetched.ends and self._ends_in_turn:
                self.ended = True  # later fetches only probed past the end
        return fetched


class ArrivalQueue(ResultQueue):
    """As they come."""

    _ends_in_turn = False

    def put(self, number: int, fetched: Fetched) -> None:
        self._waiting[self.taken + len(self._waiting)] = fetched
        self.items += fetched.items
        self.nbytes += fetched.nbytes


class ProbingQueue(ArrivalQueue):
    """Rows as they come, but failures and the end only after every earlier fetch.

    A source of unknown length is asked for chunks past its end, and what they raise means nothing.
    """

    _ends_in_turn = True

    def __init__(self) -> None:
        super().__init__()
        self._settled = 0
        self._end = ENDLESS
        self._last_with_rows = -1
        self._held: dict[int, Fetched | None] = {}

    def put(self, number: int, fetched: Fetched) -> None:
        if fetched.ends or any(type(entry) in (Failure, Skip) for entry in fetched.entries):
            fetched.items = 1
            self.items += 1  # it takes room while it is held, too
            self._end = min(self._end, number) if fetched.ends else self._end
            self._held[number] = fetched
        else:
            if number > self._end:
                super().put(number, Fetched([]))
            else:
                super().put(number, fetched)
                self._last_with_rows = max(self._last_with_rows, number if fetched.rows else -1)
            self._held[number] = None
        while self._settled in self._held:
            if (due := self._held.pop(self._settled)) is not None:
                if due.ends and self._settled < self._last_with_rows:
                    due = Fetched([_rows_after_the_end()], 1)
                self.items -= 1
                super().put(self._settled, due)
            self._settled += 1


def _rows_after_the_end() -> Failure:
    error = ValueError(
        "a chunk raised EndOfData, but a later one has rows, which ordered=False had already let "
        "through; raise it for every chunk past the end, and give a missing chunk no rows instead"
    )
    return Failure.caught(error, "joining rows")
