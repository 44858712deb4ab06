"""The names of arrays, and the scopes that prefix them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class _NamePrefix(threading.local):
    prefix = ""


_scope = _NamePrefix()


def current_prefix() -> str:
    return _scope.prefix


def as_prefix(scope: str | None) -> str:
    return f"{scope.rstrip('/')}/" if scope else ""


@contextmanager
def name_scope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Put `prefix/` before the names that this thread gives to ops inside the block.

    Scopes nest, unless `reset` is set.
    """
    if not isinstance(prefix, str):
        raise TypeError(f"a name scope's prefix must be a string, not {prefix!r}")
    outer = _scope.prefix
    _scope.prefix = ("" if reset else outer) + as_prefix(prefix)
    try:
        yield
    finally:
        _scope.prefix = outer


def checked_names(role: str, names: str | Iterable[str], distinct: bool = True) -> tuple[str, ...]:
    """Check one name or several, and return them as a tuple."""
    listed = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not all(isinstance(name, str) and name for name in listed):
        raise TypeError(f"{role} must be a name or a list of names, not {names!r}")
    if distinct and len(set(listed)) < len(listed):
        raise ValueError(f"{role} must not repeat a name, but is {list(listed)}")
    return listed


def scoped(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(_scope.prefix + name for name in names)
