"""The variables of the user's own modules, which a new process has only as they were imported."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from collections.abc import Container, Iterator
from types import FunctionType, ModuleType
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def own_modules() -> list[str]:
    """Those that are imported and not installed, apart from the script, which goes by value."""
    return [
        name
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] not in ("__main__", "__mp_main__", "dataworkers")
        if isinstance(module, ModuleType) and isinstance(path := vars(module).get("__file__"), str)
        if os.path.isabs(path) and not path.startswith(_LIBRARIES)
    ]


def variables_of(modules: Container[str]) -> Iterator[tuple[str, Any]]:
    """By their full names, with the attributes of the modules' classes."""
    for name, module in sys.modules.copy().items():
        if name in modules:
            for variable, value in _members(name, module):
                if isinstance(value, type) and value.__module__ == name:
                    yield from _members(variable, value)
                elif not isinstance(value, ModuleType):
                    yield variable, value


def _members(prefix: str, owner: object) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if name.isidentifier() and not name.startswith(("__", "_abc_")):
            is_code = isinstance(value, FunctionType | type)  # its name shows if it was replaced
            is_own_class = isinstance(value, type) and value.__module__ == prefix
            yield f"{prefix}.{name}", value.__qualname__ if is_code and not is_own_class else value
