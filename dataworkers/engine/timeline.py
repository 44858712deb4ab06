"""A record of tasks and waits, in the Trace Event Format that Perfetto and Chrome open."""

from __future__ import annotations

import os
import threading

from dataworkers.core.state_format import Json

_MOST_EVENTS = 1_000_000


class Timeline:
    """Collects the events of one recording. Any thread may add to it."""

    def __init__(self) -> None:
        self._events: list[tuple[str, str, float, float]] = []
        self._left_out = 0

    def task(self, worker: str, phase: str, began: float, ended: float) -> None:
        self._add(f"worker {worker}" if worker.isdecimal() else worker, phase, began, ended)

    def wait(self, began: float, ended: float) -> None:
        self._add(f"consumer {threading.current_thread().name}", "wait", began, ended)

    def _add(self, track: str, name: str, began: float, ended: float) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append((track, name, began, ended))
        else:
            self._left_out += 1

    def as_trace(self, loader: str) -> Json:
        pid, recorded = os.getpid(), self._events[:]  # Workers may still be adding to it.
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
            }
            for track, name, began, ended in recorded
        ]
        return {"traceEvents": events, "otherData": {"events_left_out": self._left_out}}
