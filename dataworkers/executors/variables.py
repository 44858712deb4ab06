"""Finds a context variable's counterpart in a worker process, since none can be pickled."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from contextvars import Context, ContextVar
from types import ModuleType
from typing import Any, NamedTuple

pickled: set[ContextVar[Any]] = set()  # those that the user's objects refer to
_copies: dict[int, ContextVar[Any]] = {}  # on a worker, of those that have no module there


class Address(NamedTuple):
    number: int  # its id in the loader's process
    module: str | None  # of which it is a global
    name: str


@functools.lru_cache(maxsize=1024)
def address_of(variable: ContextVar[Any]) -> Address:
    for module_name, module in list(sys.modules.items()):
        if module_name not in ("__main__", "__mp_main__") and type(module) is ModuleType:
            for name, value in list(vars(module).items()):
                if value is variable:
                    return Address(id(variable), module_name, name)
    return Address(id(variable), None, variable.name)


def reduce(variable: ContextVar[Any]) -> Any:
    pickled.add(variable)
    try:
        default = {"default": Context().run(variable.get)}
    except LookupError:
        default = {}
    return _rebuild, (address_of(variable), default)


def _rebuild(address: Address, default: dict[str, Any]) -> ContextVar[Any]:
    if address.module is not None:
        with contextlib.suppress(ImportError):
            importlib.import_module(address.module)
    return find(address) or _copies.setdefault(address.number, ContextVar(address.name, **default))


def find(address: Address) -> ContextVar[Any] | None:
    found = getattr(sys.modules.get(address.module or ""), address.name, None)
    return found if isinstance(found, ContextVar) else _copies.get(address.number)
