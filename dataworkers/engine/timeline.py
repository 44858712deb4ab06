"""A record of jobs and waits, in the Trace Event Format that Perfetto and Chrome open."""

from __future__ import annotations

import os
import threading
from typing import Any

from dataworkers.engine.buffer import Ticket

_MOST_EVENTS = 1_000_000
_STAGES = ("assemble", "fetch", "read")


class Timeline:
    """The dispatcher's lock guards it."""

    def __init__(self) -> None:
        self._events: list[tuple[str, str, int | None, float, float]] = []
        self._left_out = 0

    def job(self, track: str, ticket: Ticket, began: float, ended: float) -> None:
        name = _STAGES[ticket.stage] if ticket.part is None else "fetch part"
        self._add(track, name, ticket.number, began, ended)

    def wait(self, began: float, ended: float) -> None:
        self._add(f"consumer {threading.current_thread().name}", "wait", None, began, ended)

    def _add(self, track: str, name: str, number: int | None, began: float, ended: float) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append((track, name, number, began, ended))
        else:
            self._left_out += 1

    def as_trace(self, loader: str) -> dict[str, Any]:
        pid, recorded = os.getpid(), self._events[:]  # workers may still be adding to it
        tracks = {track: tid for tid, track in enumerate(sorted({e[0] for e in recorded}), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": loader}}
        ]
        events += [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}}
            for track, tid in tracks.items()
        ]
        events += [
            {
                "ph": "X",
                "name": name,
                "pid": pid,
                "tid": tracks[track],
                "ts": began * 1e6,
                "dur": (ended - began) * 1e6,
                "args": {} if number is None else {"ticket": number},
            }
            for track, name, number, began, ended in recorded
        ]
        return {"traceEvents": events, "otherData": {"events_left_out": self._left_out}}
