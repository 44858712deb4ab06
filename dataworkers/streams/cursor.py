"""One pass over a stream, and the stream's own states along the way."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from typing import Any

from dataworkers.assembly import tables
from dataworkers.core.position import Bookmark, Unsaved
from dataworkers.environment.settings import Isolation
from dataworkers.streams.stream import END, Iteration, Stream, has_state

# A stream's state may be large, and never be saved. So taking it gets this much time at first, and
# then this share of the pass's time. A resume reads on from the last one that was taken.
_FREE_SECONDS, _SHARE_OF_TIME = 0.002, 0.01


class Cursor:
    """Reads one epoch of a stream, and takes its states.

    A stream that has a state may go on from wherever it was left, read-ahead included.

    So its state is noted before an epoch's first item and after the last, and it is put back
    there whenever an epoch begins anywhere else.
    """

    def __init__(
        self,
        stream: Stream,
        run: int,
        epoch: int,
        opening: list[Any],
        closing: list[Any],
        isolation: Isolation,
        start: Bookmark | None,
    ) -> None:
        """`opening` and `closing` are the states of the epoch's two edges."""
        self._stream = stream
        self._run, self._epoch = run, epoch
        self._opening, self._closing = opening, closing
        self._isolation = isolation
        self._start = start
        self._rewinds = stream.role == "source" and has_state(stream.origin) and not stream.one_shot
        self._iteration: Iteration | None = None
        self._rows: Iterator[Any] = iter(())  # what is left of the table in hand
        self._stateful: Any = None
        self._opening_marks: list[Bookmark] = []
        self._began = time.monotonic()
        self._seconds_on_states = 0.0

    def next(self) -> Any:
        """The next sample, or `END`."""
        while (row := next(self._rows, END)) is END:
            iteration = self._iteration
            value = self._first() if iteration is None else next(iteration.iterator, END)
            if value is END and self._rewinds:
                self._closing[:] = [self._state_of(self._stream.origin)]
                self._stream.resting_at = self._closing
            if not (tables.is_frame(value) and self._stream.gives_rows(value)):
                row = value
                break
            self._rows = tables.rows_of_frame(value)
        if self._iteration is not None and self._iteration.check is not None:
            self._iteration.note(row)
        return row

    def take_opening_mark(self) -> list[Bookmark]:
        marks, self._opening_marks = self._opening_marks, []
        return marks

    def mark(self, place: int, checksum: int | None) -> Bookmark | None:
        if self._stateful is None:
            return None
        allowed = _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began)
        if self._seconds_on_states > allowed:
            return None
        state = self._state_of(self._stateful)
        if isinstance(state, Unsaved):
            self._stateful = None
        return Bookmark(place, state, checksum)

    def _first(self) -> Any:
        stream, start = self._stream, self._start
        rewound = start is None and self._rewinds and self._rewind()
        stream.resting_at = None
        value, used = self._open(start and copy.deepcopy(start.state))
        if value is END and rewound:
            # It took the state from the end of the epoch before as the place to resume at.
            value, used = self._open(None)
        if value is END and used:
            raise stream.exhausted_error()
        return value

    def _open(self, state: Any) -> tuple[Any, bool]:
        self._iteration, used = self._stream.open(self._run, self._epoch, self._isolation, state)
        iterator = self._iteration.iterator
        self._stateful = next(filter(has_state, (self._stream.origin, iterator)), None)
        if self._stream.one_shot and state is None and self._stateful is not None:
            # It cannot be replayed, so until another is confirmed a resume needs this one.
            opening = self._state_of(self._stateful)
            self._opening_marks = [] if isinstance(opening, Unsaved) else [Bookmark(0, opening, 0)]
        return next(iterator, END), used

    def _rewind(self) -> bool:
        """Bring the stream to the epoch's opening, and say whether that meant loading a state."""
        stream, states = self._stream, self._opening
        if not states:
            states.append(self._state_of(stream.origin))
            return False
        if stream.resting_at is self._opening or isinstance(states[0], Unsaved):
            return False
        stream.close()
        stream.origin.load_state_dict(copy.deepcopy(states[0]))
        return True

    def _state_of(self, stateful: Any) -> Any:
        began = time.thread_time()
        try:
            return copy.deepcopy(stateful.state_dict())
        except Exception as error:  # It matters only to a run that saves.
            return Unsaved(repr(error))
        finally:
            self._seconds_on_states += time.thread_time() - began
