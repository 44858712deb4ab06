"""What the soak does to a loader from outside, and its count of all that happened."""

from __future__ import annotations

import collections
import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import dataworkers as dw

_PACKAGE = os.path.dirname(dw.__file__)
# Python would swallow an exception in these.
_FINALISERS = ("__del__", "returned", "remove", "__call__")


def children() -> list[int]:
    """This process's own, including any that have ended and were not reaped."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


def choose_workers(rng: random.Random, backend: str) -> Any:
    others = {"thread": [0, 3, 8, "auto"], "auto": [1, 2, 3, 0, "auto"]}
    return rng.choice([1, 2, *others.get(backend, ())])


class Troubles:
    def __init__(self, ray: bool) -> None:
        self.ray = ray
        self.totals: collections.Counter[str] = collections.Counter()
        self.struck_a_wait = False  # of the latest Ctrl-C
        self.struck_in: list[str] = []  # each Ctrl-C's calls, for the report of a failure
        self._armed = False
        signal.signal(signal.SIGINT, self._strike)
        signal.signal(signal.SIGALRM, lambda *call: signal.getsignal(signal.SIGINT)(*call))

    def choose_backend(self, rng: random.Random) -> str:
        shares = {"auto": 50, "thread": 35, "fork": 14.7, "process": 0.3, "ray": 0.3 * self.ray}
        return rng.choices(list(shares), list(shares.values()))[0]

    @contextlib.contextmanager
    def ctrl_c(self, delay: float | None) -> Iterator[None]:
        """It comes after `delay`, if the library is running then. If not, it is only a signal."""
        try:
            if delay is not None:
                self._armed = True
                signal.setitimer(signal.ITIMER_REAL, delay)
            yield
        finally:
            self._armed = False

    def _strike(self, number: int, frame: FrameType | None) -> None:
        calls = []
        while frame is not None:
            calls.append(frame.f_code)
            frame = frame.f_back
        in_library = any(call.co_filename.startswith(_PACKAGE) for call in calls)
        finalising = any(call.co_qualname.endswith(_FINALISERS) for call in calls)
        if self._armed and in_library and not finalising:
            self._armed, self.struck_a_wait = False, calls[0].co_qualname == "Wakeup.sleep"
            self.totals["Ctrl-Cs"] += 1
            self.struck_in.append(" < ".join(call.co_qualname for call in calls[:12]))
            raise KeyboardInterrupt

    def note_timeout(self, timeout: dw.FetchTimeout, waiting_since: float) -> None:
        assert time.monotonic() - waiting_since < 30, timeout
        self.totals["timeouts"] += 1

    def signal_a_worker(self, rng: random.Random, may_kill: bool) -> bool:
        """At whatever it is doing. True if that killed it, and otherwise it was only paused."""
        if self.ray or not (workers := children()):  # Ray's own processes are children too
            return False
        worker = rng.choice(workers)
        with contextlib.suppress(ProcessLookupError):
            if may_kill:
                os.kill(worker, rng.choice([signal.SIGKILL, signal.SIGTERM]))
                self.totals["workers killed from outside"] += 1
                return True
            os.kill(worker, signal.SIGSTOP)
            time.sleep(rng.uniform(0, 0.003))
            os.kill(worker, signal.SIGCONT)
            self.totals["workers paused"] += 1
        return False
