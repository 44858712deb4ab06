"""A record of tasks and waits, in the Trace Event Format that Perfetto and Chrome open."""

from __future__ import annotations

import os
import threading

from dataworkers.core.protocols import Assignment, Role
from dataworkers.core.state_format import Json

_MOST_EVENTS = 1_000_000
_PHASES = ("assemble", "fetch", "read")


class Timeline:
    """The scheduler's lock guards it."""

    def __init__(self) -> None:
        self._events: list[tuple[str, str, Json, float, float]] = []
        self._left_out = 0

    def task(self, role: Role, done: Assignment, began: float, ended: float) -> None:
        track = f"worker {role.worker_id}" if role.works else "reader"
        name = _PHASES[done.phase] if done.part is None else "fetch part"
        arguments = {"ticket": done.number} | ({"batches": done.count} if done.count > 1 else {})
        self._add(track, name, arguments, began, ended)

    def wait(self, began: float, ended: float) -> None:
        self._add(f"consumer {threading.current_thread().name}", "wait", {}, began, ended)

    def _add(self, track: str, name: str, arguments: Json, began: float, ended: float) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append((track, name, arguments, began, ended))
        else:
            self._left_out += 1

    def as_trace(self, loader: str) -> Json:
        pid, recorded = os.getpid(), self._events[:]  # workers may still be adding to it
        tracks = {track: tid for tid, track in enumerate(sorted({e[0] for e in recorded}), 1)}
        events: list[Json] = [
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
                "args": arguments,
            }
            for track, name, arguments, began, ended in recorded
        ]
        return {"traceEvents": events, "otherData": {"events_left_out": self._left_out}}
