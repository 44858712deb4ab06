"""Sees what NumPy's protocols do not: random draws, and conversions such as `np.asarray`."""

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
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from dataworkers.core import scope
from dataworkers.nets.tracing import numpy_api
from dataworkers.nets.tracing.recorder import Recorder, is_users, users_line
from dataworkers.nets.tracing.tracer import Tracer

RANDOM = "a random draw would be fixed for good; draw outside the net, and pass that as an input"

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# The second is where an unseeded NumPy generator gets its seed.
_DRAWS = (scope.rng.__code__, random.SystemRandom.getrandbits.__code__)
_GENERATOR_METHODS = frozenset(name for kind in _GENERATORS for name in dir(kind) if name[0] != "_")
# Code that uses one of these may put a generator back where it was, which would hide a draw from a
# comparison at the end of the run.
_STATE_SETTERS = frozenset(
    ("seed", "manual_seed", "state", "setstate", "set_state", "__setstate__", "advance")
)
_LEAVES = frozenset((type(None), bool, int, float, complex, str, bytes, np.ndarray, Tracer))

_FIRST_FEW = 4  # how often a line or a call is checked in full before it counts as a repeat
_MOST_SEARCHES = 256  # calls of a function that are searched, if it names no generator's method
_MOST_REMEMBERED = 64  # searched values that are kept alive for each function

_patching = threading.RLock()


def _dispatching(function: Any) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args[:2], kwargs.get("indices")):
            if isinstance(argument, Tracer):
                return numpy_api.HANDLERS[function](argument, *args, **kwargs)
        return function(*args, **kwargs)

    return convert


_UNDISPATCHED = ("array", "asarray", "asanyarray", "ascontiguousarray", "take")  # on its indices
_CONVERTERS = {id(vars(np)[name]): _dispatching(vars(np)[name]) for name in _UNDISPATCHED}


def _state(generator: Any) -> Any:
    if isinstance(generator, (random.Random, ModuleType)):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return generator.get_state().numpy().tobytes()


def _within_reach(values: list[Any], names: tuple[str, ...]) -> Iterator[Any]:
    """These, and what code that uses `names` as attributes could get from them in three steps."""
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
                values.append(
                    value.__self__
                    if inspect.isroutine(value) and hasattr(value, "__self__")
                    else None
                )


class Detail(enum.Enum):
    """How often the generators are compared. One comparison costs as much as a thousand lines."""

    RUN = enum.auto()  # at the end, and in code that may set a state; shows only whether one moved
    NEW_LINES = enum.auto()  # around each line, the first few times that it runs
    EVERY_LINE = enum.auto()


class _WatchedCode:
    """What a watch knows about one code object, so that a repeated call costs little."""

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code
        self.is_users = is_users(frame)
        self.is_draw = code in _DRAWS
        self.is_import = code.co_name == "_find_and_load" and "importlib" in code.co_filename
        self.may_draw = not _GENERATOR_METHODS.isdisjoint(code.co_names)
        self.may_set_state = not _STATE_SETTERS.isdisjoint(code.co_names)
        self.calls = 0
        self.searched: dict[int, Any] = {}  # by id; holding a value keeps its id from being reused


class Watch:
    """Follows the user's code as a debugger does, to see whether and where it draws."""

    def __init__(self, recorder: Recorder, detail: Detail) -> None:
        self.moved = False  # whether any generator did
        self.draw: str | None = None  # the line during which one first moved, if that is known
        self._recorder = recorder
        self._follows_lines = detail is not Detail.RUN
        self._skips_repeats = detail is not Detail.EVERY_LINE
        self._states: dict[Any, Any] = {}
        self._functions: dict[int, _WatchedCode] = {}  # by id, as hashing a code object is slow
        self._visits: collections.Counter[tuple[int, int]] = collections.Counter()
        self._lines: dict[FrameType, int] = {}
        self._checking_line = True  # whether the line that is running is compared at both ends
        self._patched: list[tuple[dict[str, Any], str, Any]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        torch = sys.modules.get("torch")
        for generator in (
            random,
            np.random.mtrand._rand,
            *([torch.default_generator] if torch else ()),
        ):
            self._states[generator] = _state(generator)
        with _patching:
            outer = sys.gettrace()
            try:
                self._patch(vars(np), _UNDISPATCHED)
                sys.settrace(self._on_call)
                yield
            finally:
                sys.settrace(outer)
                for namespace, name, original in reversed(self._patched):
                    namespace[name] = original
        self.moved = self.moved or self._any_moved()

    def _patch(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        """The stand-ins behave as the originals for anything but a tracer, so on other threads."""
        for name in names:
            if (converter := _CONVERTERS.get(id(namespace.get(name)))) is not None:
                self._patched.append((namespace, name, namespace[name]))
                namespace[name] = converter

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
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
            self._patch(frame.f_globals, function.code.co_names)
            self._search(frame, function)
        if self._follows_lines or (searches and function.may_set_state):
            return self._on_line(frame, event, argument)
        return None

    def _on_import_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":  # an exception gives this event too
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
            values += map(sys.modules.get, names)  # those that the function may import itself
        values = [v for v in values if type(v) not in _LEAVES and id(v) not in searched]
        if not values:
            return
        searched.update((id(value), value) for value in values)
        for found in _within_reach(values, names):
            has_state = isinstance(found, _GENERATORS) and not isinstance(
                found, random.SystemRandom
            )
            if has_state and found not in self._states:
                self._states[found] = _state(found)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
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
        return any(_state(generator) != state for generator, state in self._states.items())
