"""One pass over a stream, and the stream's own states along the way."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from dataworkers.messages import Bookmark
from dataworkers.position import Position, Unsaved
from dataworkers.sources import Stream, has_state

END = object()


class Cursor:
    """A stream that has a state may go on from wherever it was left, read-ahead included.

    So its state is noted before an epoch's first item and after the last, and it is put back
    there whenever an epoch begins anywhere else.
    """

    def __init__(self, stream: Stream, position: Position, seeks: bool) -> None:
        self.bookmark = position.bookmark
        self._stream = stream
        self._epoch = position.began
        self._opening, self._closing = position.opening, position.closing
        self._seeks = seeks
        self._rewinds = has_state(stream.origin) and not stream.one_shot
        self._iterator: Iterator[Any] | None = None
        self._stateful: Any = None

    def next(self) -> Any:
        """The next item, or `END`."""
        value = self._first() if self._iterator is None else next(self._iterator, END)
        if value is END and self._rewinds:
            self._closing.states[:] = [_state_of(self._stream.origin)]
            self._stream.resting_at = self._closing
        return value

    def mark(self, place: int) -> Bookmark | None:
        if self._stateful is None:
            return None
        state = _state_of(self._stateful)
        if isinstance(state, Unsaved):
            self._stateful = None
        return Bookmark(place, state)

    def _first(self) -> Any:
        stream, bookmark = self._stream, self.bookmark
        rewound = bookmark is None and self._rewinds and self._rewind()
        stream.resting_at = None
        self._iterator, used = stream.open(self._epoch, bookmark and copy.deepcopy(bookmark.state))
        value = next(self._iterator, END)
        if value is END and rewound:
            # It took the state from the end of the epoch before as the place to resume at.
            self._iterator, used = stream.open(self._epoch)
            value = next(self._iterator, END)
        if value is END and used:
            raise stream.exhausted_error()
        if self._seeks:
            self._stateful = next(filter(has_state, (stream.origin, self._iterator)), None)
        return value

    def _rewind(self) -> bool:
        """Bring the stream to the epoch's opening, and say whether that meant loading a state."""
        stream, states = self._stream, self._opening.states
        if not states:
            states.append(_state_of(stream.origin))
            return False
        if stream.resting_at is self._opening or isinstance(states[0], Unsaved):
            return False
        stream.close()
        stream.origin.load_state_dict(copy.deepcopy(states[0]))
        return True


def _state_of(stateful: Any) -> Any:
    try:
        return copy.deepcopy(stateful.state_dict())
    except Exception as error:  # it matters only to a run that saves
        return Unsaved(repr(error))
