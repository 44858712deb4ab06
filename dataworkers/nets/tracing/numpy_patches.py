"""Replaces, for the length of a trace, the NumPy functions that would not tell a tracer of a call.

NumPy hands most calls to `Tracer.__array_function__`. It does not do so for the functions that
convert their argument to an array, or for the indices of `take`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from dataworkers.nets.tracing.numpy_api import HANDLERS
from dataworkers.nets.tracing.tracer import Tracer

UNDISPATCHED = ("array", "asarray", "asanyarray", "ascontiguousarray", "take")


def _dispatching(function: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper that differs from `function` only for tracers, so other threads may call it too."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args[:2], kwargs.get("indices")):
            if isinstance(argument, Tracer):
                return HANDLERS[function](argument, *args, **kwargs)
        return function(*args, **kwargs)

    return convert


# The key is the original's id, because the globals that are looked up here may be unhashable.
_WRAPPERS = {id(vars(np)[name]): _dispatching(vars(np)[name]) for name in UNDISPATCHED}


def patch(namespace: dict[str, Any], names: Iterable[str], undo: ExitStack) -> None:
    """Wrap those of `names` that hold such a function, until `undo` is closed.

    Only one trace may have any wrapped at a time.
    """
    for name in names:
        if (wrapper := _WRAPPERS.get(id(namespace.get(name)))) is not None:
            undo.callback(namespace.__setitem__, name, namespace[name])
            namespace[name] = wrapper
