"""Follows a traced function with `sys.settrace`, to find random draws, which no tracer would see.

A draw shows as a change in the state of a generator. So the watch finds the generators that each
call can reach, notes their states, and compares them later.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import inspect
import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from dataworkers.core import scope
from dataworkers.nets.tracing import numpy_patches
from dataworkers.nets.tracing.recorder import Recorder, is_users, users_line
from dataworkers.nets.tracing.tracer import Tracer

RANDOM = "a random draw would be fixed for good; draw outside the net, and pass that as an input"

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# A call of either is a draw in itself. The second gives an unseeded NumPy generator its seed.
_DRAWS = (scope.rng.__code__, random.SystemRandom.getrandbits.__code__)
_GENERATOR_METHODS = frozenset(name for kind in _GENERATORS for name in dir(kind) if name[0] != "_")
# Code that uses one of these may put a generator back where it was, which would hide a draw from a
# comparison at the end of the run.
_STATE_SETTERS = frozenset(
    ("seed", "manual_seed", "state", "setstate", "set_state", "__setstate__", "advance")
)
_LEAVES = frozenset((type(None), bool, int, float, complex, str, bytes, np.ndarray, Tracer))

_FIRST_FEW = 4  # A line or a call is checked in full this often before it counts as a repeat.
_MOST_SEARCHES = 256  # Later calls are searched only if the function names a generator's method.
_MOST_REMEMBERED = 64  # This many searched values are kept alive for each function.

# NumPy's functions are patched for the whole process, so threads take turns to trace.
_patching = threading.RLock()

TraceHook = Callable[[FrameType, str, object], "TraceHook | None"]


def starts_import(code: CodeType) -> bool:
    return code.co_name == "_find_and_load" and "importlib" in code.co_filename


def generator_state(generator: Any) -> object:
    """A state that `==` can compare. `random` and `np.random` stand for their global generators."""
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return generator.get_state().numpy().tobytes()  # It is torch's.


def within_reach(values: list[Any], names: tuple[str, ...]) -> Iterator[Any]:
    """`values`, and what code that uses the attributes `names` can get from them in three steps."""
    seen: dict[int, Any] = {}
    for _ in range(4):
        fresh = {id(value): value for value in values if id(value) not in seen}
        seen |= fresh
        values = []
        for value in fresh.values():
            yield value
            if type(value) in (list, tuple, dict):
                values += itertools.islice(value.values() if type(value) is dict else value, 64)
            elif type(value) not in _LEAVES and not isinstance(value, (np.ndarray, np.ufunc)):
                values += [inspect.getattr_static(value, name, None) for name in names]
                if inspect.isroutine(value):
                    values.append(getattr(value, "__self__", None))


class Detail(enum.Enum):
    """How often the generators are compared. One comparison costs as much as a thousand lines."""

    # At the end, and in code that may set a state. This shows only whether a generator moved.
    RUN = enum.auto()
    # Around each line, the first few times that it runs.
    NEW_LINES = enum.auto()
    EVERY_LINE = enum.auto()


class _WatchedCode:
    """What a watch knows about one code object, so that a repeated call costs little."""

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code
        self.is_users = is_users(frame)
        self.is_draw = code in _DRAWS
        self.is_import = starts_import(code)
        self.may_draw = not _GENERATOR_METHODS.isdisjoint(code.co_names)
        self.may_set_state = not _STATE_SETTERS.isdisjoint(code.co_names)
        self.calls = 0
        self.searched: dict[int, object] = {}  # Holding a value keeps its id from being reused.


class Watch:
    """Follows the user's code as a debugger does, to see whether and where it draws."""

    def __init__(self, recorder: Recorder, detail: Detail) -> None:
        self.moved = False  # Whether the state of any generator changed.
        self.draw: str | None = None  # The line during which one first changed, if that is known.
        self._recorder = recorder
        self._follows_lines = detail is not Detail.RUN
        self._skips_repeats = detail is not Detail.EVERY_LINE
        self._states: dict[object, object] = {}
        self._functions: dict[int, _WatchedCode] = {}  # By id, as hashing a code object is slow.
        self._visits: collections.Counter[tuple[int, int]] = collections.Counter()
        self._lines: dict[FrameType, int] = {}
        self._checking_line = True  # Whether the line that is running is compared at both ends.
        self._patches = numpy_patches.NumpyPatches()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        generators: list[object] = [random, np.random]
        if torch := sys.modules.get("torch"):
            generators.append(torch.default_generator)
        self._states = {generator: generator_state(generator) for generator in generators}
        with _patching:
            outer = sys.gettrace()
            try:
                self._patches.install()
                sys.settrace(self._on_call)
                yield
            finally:
                sys.settrace(outer)
                self._patches.remove()
        self.moved = self.moved or self._any_moved()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> TraceHook | None:
        function = self._functions.get(id(frame.f_code))
        if function is None:
            function = self._functions[id(frame.f_code)] = _WatchedCode(frame)
        if function.is_draw:
            self._recorder.refuse(RANDOM)
        if function.is_import:
            # An import runs a great deal of code, and only once, so a draw in it is not the
            # function's. Some hook must stay set, or this frame's return would go unreported.
            sys.settrace(lambda frame, event, argument: None)
            return self._on_import_event
        if not function.is_users:
            return None
        function.calls += 1
        searches = function.calls <= _MOST_SEARCHES or function.may_draw or not self._skips_repeats
        if searches:
            self._patches.install_in(frame.f_globals, function.code.co_names)
            self._search(frame, function)
        if self._follows_lines or (searches and function.may_set_state):
            return self._on_line(frame, event, argument)
        return None

    def _on_import_event(self, frame: FrameType, event: str, argument: object) -> TraceHook | None:
        if event == "return":  # An exception gives this event too.
            sys.settrace(self._on_call)
        return self._on_import_event

    def _search(self, frame: FrameType, function: _WatchedCode) -> None:
        """Note the state of each generator that this call could reach."""
        names, searched = function.code.co_names, function.searched
        repeat = self._skips_repeats and function.calls > _FIRST_FEW
        if not repeat or len(searched) > _MOST_REMEMBERED + len(names):
            searched.clear()
        values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
        if not repeat:
            values += map(sys.modules.get, names)  # The function may import these itself.
        values = [v for v in values if type(v) not in _LEAVES and id(v) not in searched]
        if not values:
            return
        searched.update((id(value), value) for value in values)
        for found in within_reach(values, names):
            if isinstance(found, random.SystemRandom):  # It has no state.
                continue
            if isinstance(found, _GENERATORS) and found not in self._states:
                self._states[found] = generator_state(found)

    def _on_line(self, frame: FrameType, event: str, argument: object) -> TraceHook | None:
        """Every event ends one stretch of code and begins the next."""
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
        return any(generator_state(generator) != state for generator, state in self._states.items())
