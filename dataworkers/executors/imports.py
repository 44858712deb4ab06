"""Runs code on a worker as soon as a module is imported, without importing it for that."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    """An import hook that calls the callbacks which wait for a module, once that has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, dict[object, Callable[[], None]]] = {}
        self._searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.waiting or self._searching:
            return None
        try:
            self._searching = True
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        # Only a file has a loader of its own, which may be changed.
        if not hasattr(loader, "path"):
            return None
        execute = loader.exec_module

        def execute_and_call(module: Any) -> None:
            del loader.exec_module
            execute(module)
            for callback in self.waiting.pop(name, {}).values():
                callback()

        loader.exec_module = execute_and_call
        return spec


_finder = _Finder()


def when_imported(module: str, purpose: object, callback: Callable[[], None]) -> None:
    """Call `callback` once `module` is imported, or now if it already is.

    It takes the place of a callback that is still waiting for the same `purpose`.
    """
    if module in sys.modules:
        callback()
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.waiting.setdefault(module, {})[purpose] = callback
