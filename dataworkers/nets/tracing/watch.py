"""Follows a traced function with `sys.settrace`, to find random draws, which no tracer would see.

A draw shows as a change in the state of a generator. So the watch finds the generators that the
function can reach, notes their states, and compares them later.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from dataworkers.core import scope
from dataworkers.environment.generators import global_generators, is_generator, state_of
from dataworkers.hazards.reach import Reach
from dataworkers.nets.tracing.numpy_patches import UNDISPATCHED, patch
from dataworkers.nets.tracing.recorder import Recorder, is_users, users_line

RANDOM = "a random draw would be fixed for good; draw outside the net, and pass that as an input"

# A call of either is a draw in itself. The second gives an unseeded NumPy generator its seed.
_DRAWS = (scope.rng.__code__, random.SystemRandom.getrandbits.__code__)
# Code that uses one of these may put a generator back where it was, which would hide a draw from a
# comparison at the end of the run.
_STATE_SETTERS = frozenset(
    ("seed", "manual_seed", "state", "setstate", "set_state", "__setstate__", "advance")
)

_FIRST_FEW = 4  # A line is checked this often before it counts as a repeat.
_MOST_FOLLOWED = 256  # Later calls of a function that may set a state are not followed.

# NumPy's functions are patched for the whole process, so threads take turns to trace.
_patching = threading.RLock()

TraceHook = Callable[[FrameType, str, object], "TraceHook | None"]


def starts_import(code: CodeType) -> bool:
    return code.co_name == "_find_and_load" and "importlib" in code.co_filename


def _state(generator: Any) -> bytes:
    """The generator's state in a form that `==` can compare."""
    return pickle.dumps(state_of(generator))


class Detail(enum.Enum):
    """How often the generators are compared. One comparison costs as much as a thousand lines."""

    # At the end, and in code that may set a state. This shows only whether a generator moved.
    RUN = enum.auto()
    # Around each line, the first few times that it runs.
    NEW_LINES = enum.auto()
    EVERY_LINE = enum.auto()


class Watch:
    """Follows the user's code as a debugger does, to see whether and where it draws."""

    def __init__(self, fn: Callable[..., Any], recorder: Recorder, detail: Detail) -> None:
        self.moved = False  # Whether the state of any generator changed.
        self.draw: str | None = None  # The line during which one first changed, if that is known.
        self._fn = fn
        self._recorder = recorder
        self._follows_lines = detail is not Detail.RUN
        self._skips_repeats = detail is not Detail.EVERY_LINE
        self._states: dict[object, bytes] = {}
        self._calls: collections.Counter[tuple[CodeType, str]] = collections.Counter()
        self._visits: collections.Counter[tuple[int, int]] = collections.Counter()
        self._lines: dict[FrameType, int] = {}
        self._checking_line = True  # Whether the line that is running is compared at both ends.
        self._patches = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._watch_generators([self._fn, *global_generators()])
        with _patching, self._patches:
            outer = sys.gettrace()
            try:
                patch(vars(np), UNDISPATCHED, self._patches)
                sys.settrace(self._on_call)
                yield
            finally:
                sys.settrace(outer)
        self.moved = self.moved or self._any_moved()

    def _watch_generators(self, roots: list[Any]) -> None:
        """Note the state of each generator that these lead to."""
        reach = Reach({str(id(root)): root for root in roots}, every_attribute=True)
        for found in filter(is_generator, reach.values):
            self._states.setdefault(found, _state(found))

    def _on_call(self, frame: FrameType, event: str, argument: object) -> TraceHook | None:
        code = frame.f_code
        if code in _DRAWS:
            self._recorder.refuse(RANDOM)
        if starts_import(code):
            # An import runs a great deal of code, and only once, so a draw in it is not the
            # function's. Some hook must stay set, or this frame's return would go unreported.
            sys.settrace(lambda frame, event, argument: None)
            return self._on_import_event
        if not is_users(frame):
            return None
        self._calls[code, code.co_filename] = calls = self._calls[code, code.co_filename] + 1
        if calls == 1:
            # `from numpy import asarray` binds the original function in the user's module.
            patch(frame.f_globals, code.co_names, self._patches)
            # The function may import these modules itself, which no variable would lead to.
            modules = [sys.modules[name] for name in code.co_names if name in sys.modules]
            self._watch_generators([vars(m).get(name) for m in modules for name in code.co_names])
        may_set_state = calls <= _MOST_FOLLOWED and not _STATE_SETTERS.isdisjoint(code.co_names)
        if self._follows_lines or may_set_state:
            return self._on_line(frame, event, argument)
        return None

    def _on_import_event(self, frame: FrameType, event: str, argument: object) -> TraceHook | None:
        if event == "return":  # An exception gives this event too.
            sys.settrace(self._on_call)
        return self._on_import_event

    def _on_line(self, frame: FrameType, event: str, argument: object) -> TraceHook | None:
        """Compare the generators between two stretches of code, to find the line that draws."""
        if self.moved:
            frame.f_trace_lines = False
            return None
        place = (id(frame.f_code), frame.f_lasti)
        self._visits[place] = visits = self._visits[place] + 1
        checks_next = visits <= _FIRST_FEW or not self._skips_repeats
        if (self._checking_line or checks_next) and self._any_moved():
            self.moved = True
            if self._checking_line and self._follows_lines:
                last = frame.f_back if event == "call" else frame
                self.draw = users_line(last, None if event == "call" else self._lines.get(frame))
        self._checking_line = checks_next
        if event == "return":
            self._lines.pop(frame, None)
        else:
            self._lines[frame] = frame.f_lineno
        return self._on_line

    def _any_moved(self) -> bool:
        return any(_state(generator) != state for generator, state in self._states.items())
