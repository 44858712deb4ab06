"""Sees what NumPy's protocols do not: random draws, and conversions such as `np.asarray`."""

from __future__ import annotations

import contextlib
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

from dataworkers import scope
from dataworkers.tracing import numpy_api
from dataworkers.tracing.recorder import Recorder, is_users, users_line
from dataworkers.tracing.tracer import Tracer

RANDOM = "a random draw would be fixed for good; draw outside the net, and pass that as an input"

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# The second is where an unseeded NumPy generator gets its seed.
_DRAWS = (scope.rng.__code__, random.SystemRandom.getrandbits.__code__)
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
            elif value is not None and not isinstance(value, (Tracer, np.ndarray, np.ufunc)):
                values += [inspect.getattr_static(value, name, None) for name in names]
                values.append(
                    value.__self__
                    if inspect.isroutine(value) and hasattr(value, "__self__")
                    else None
                )


class Watch:
    """Follows the user's code line by line, as a debugger does."""

    def __init__(self, recorder: Recorder) -> None:
        self.draw: str | None = None  # the line during which a generator first moved
        self._recorder = recorder
        self._states: dict[Any, Any] = {}
        self._lines: dict[FrameType, int] = {}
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

    def _patch(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        """The stand-ins behave as the originals for anything but a tracer, so on other threads."""
        for name in names:
            if (converter := _CONVERTERS.get(id(namespace.get(name)))) is not None:
                self._patched.append((namespace, name, namespace[name]))
                namespace[name] = converter

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code in _DRAWS:
            self._recorder.refuse(RANDOM)
        if not is_users(frame):
            return None
        names = frame.f_code.co_names
        self._patch(frame.f_globals, names)
        self._compare(frame.f_back)
        for found in _within_reach(
            [*frame.f_locals.values(), *map(frame.f_globals.get, names)], names
        ):
            if isinstance(found, _GENERATORS) and not isinstance(found, random.SystemRandom):
                self._states.setdefault(found, _state(found))
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._compare(frame, self._lines.get(frame))
        self._lines[frame] = frame.f_lineno
        return self._on_line

    def _compare(self, frame: FrameType | None, line: int | None = None) -> None:
        if self.draw is None and any(_state(g) != state for g, state in self._states.items()):
            self.draw = users_line(frame, line)
