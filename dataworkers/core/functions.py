"""What can be told of a user's function without calling it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

CACHED_FUNCTION = type(cache(len))


def is_async(code: Any) -> bool:
    """Whether a function, or a dataset's `__getitem__`, is written with `async def`."""
    kind = type(code)
    if hasattr(kind, "__dataworkers_wrapped__"):  # one of ours, which gives what that gives
        return is_async(code.__dataworkers_wrapped__)
    if hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
        # An ordinary `__getitems__` takes its place, and does its own awaiting.
        together = getitems_of(code) if hasattr(kind, "__getitems__") else None
        code = together if together and not is_async(together) else code.__getitem__
    return _is_written_as(code, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


def getitems_of(dataset: Any) -> Callable[[list[int]], Any] | None:
    """Return a dataset's `__getitems__`, unless that would bypass its `__getitem__`.

    It would if `__getattr__` forwards it, or if a subclass overrides only `__getitem__`.
    """
    for owner in (dataset, *type(dataset).__mro__):
        names = getattr(owner, "__dict__", ())
        if "__getitems__" in names:
            return getattr(dataset, "__getitems__", None)
        if "__getitem__" in names:
            break
    return None


def yields(function: Any) -> bool:
    """Whether a `map` gives any number of samples for a record."""
    if hasattr(type(function), "__dataworkers_expands__"):
        return True
    return _is_written_as(function, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


def _is_written_as(function: Any, *tests: Callable[[Any], bool]) -> bool:
    while isinstance(function, partial):
        function = function.func
    candidates = (function, type(function).__call__)
    return callable(function) and any(test(own) for test in tests for own in candidates)
