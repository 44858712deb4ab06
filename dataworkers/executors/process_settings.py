"""What a worker process takes over from the loader's: options, settings and variables."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import re
import sys
import warnings
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

from dataworkers.core.libraries import is_users_module
from dataworkers.environment import settings
from dataworkers.executors import variables, wire
from dataworkers.executors.imports import when_imported
from dataworkers.hazards.alerts import Alerts

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def environment(threads: int) -> dict[str, str]:
    """The environment variables to set for a worker that may use this many threads."""
    chosen = {}
    # The user's limit may only be lowered, as it was meant for one process.
    for name in _THREAD_LIMITS:
        given = os.environ.get(name, "")
        chosen[name] = str(min(int(given), threads) if given.isdigit() and int(given) else threads)
    # With a salt of its own, each worker would give a word another hash().
    salt = os.environ.get("PYTHONHASHSEED", "")
    chosen["PYTHONHASHSEED"] = salt if salt.isdigit() else "0"
    chosen["PYTHONOPTIMIZE"] = str(sys.flags.optimize)
    chosen["PYTHONINTMAXSTRDIGITS"] = str(sys.get_int_max_str_digits())
    flags = {
        "PYTHONUTF8": sys.flags.utf8_mode,
        "PYTHONDEVMODE": sys.flags.dev_mode,
        "PYTHONDONTWRITEBYTECODE": sys.dont_write_bytecode,
    }
    return chosen | {name: "1" for name, is_on in flags.items() if is_on}


Pickled = tuple[bytes, list[bytes]]
Filter = tuple[str, Pickled]  # the module of its category, and the arguments of `filterwarnings`


class ProcessSettings(NamedTuple):
    """The consumer's settings, context variables and warning filters, for a worker process.

    Each value is pickled apart, so that a worker imports no library merely to set it up.
    """

    values: dict[str, bytes]
    variables: dict[variables.Address, Pickled]
    filters: list[Filter]

    @classmethod
    def of_this_thread(cls, given: settings.Settings, alerts: Alerts) -> ProcessSettings:
        values = {n: pickle.dumps(v) for n, v in settings.read(settings.FOR_PROCESSES).items()}
        found = {}
        for variable, value in given.variables.items():
            address = variables.address_of(variable)
            if address.module is None and variable not in variables.pickled:
                continue
            if address.name == "_warnings_context":  # It holds the filters, which are sent below.
                continue
            try:
                found[address] = _pickled(value)
            except Exception as error:
                if is_users_module(address.module or "__main__"):
                    alerts.warn(
                        f"variable {variable.name}",
                        f"the context variable {variable.name!r} cannot be pickled ({error}), so "
                        "it is not set on the workers; set it in worker_context, or use "
                        'backend="thread"',
                    )
        filters = []
        for entry in _warning_filters():
            # No code that reaches a worker can raise a category that cannot be pickled.
            with contextlib.suppress(Exception):
                filters += [_filter(*entry)] if isinstance(entry[2], type) else []
        return cls(values, found, filters)


def _warning_filters() -> list[Any]:
    """Return the warning filters that are in force.

    From Python 3.14 on, `catch_warnings` may leave `warnings.filters` as it is.
    """
    return list(getattr(warnings, "_get_filters", lambda: warnings.filters)())


def _pickled(value: Any) -> Pickled:
    payload, buffers = wire.dumps(value, wire.CodePickler)
    return payload, list(map(bytes, buffers))


def _filter(action: str, message: Any, category: Any, module: Any, line: int) -> Filter:
    def pattern(given: Any) -> str:
        if isinstance(given, str):
            return re.escape(given) + r"\Z"
        return given.pattern if given else ""

    arguments = action, pattern(message), category, pattern(module), line
    return category.__module__, _pickled(arguments)


class SettingsAdopter:
    """Applies `ProcessSettings` in a worker.

    It leaves what has not changed, as `worker_context` may have set it.
    """

    def __init__(self) -> None:
        self._known = ProcessSettings({}, {}, [])
        self._tokens: dict[variables.Address, Token[Any]] = {}

    def adopt(self, given: ProcessSettings, afresh: bool) -> None:
        known, self._known = ProcessSettings({}, {}, []) if afresh else self._known, given
        for name, value in given.values.items():
            if known.values.get(name) != value:
                setting = settings.FOR_PROCESSES[name]
                when_imported(setting.module, name, functools.partial(_write, name, value))
        for address in dict.fromkeys([*self._tokens, *given.variables]):
            if afresh or known.variables.get(address) != given.variables.get(address):
                has_counterpart = variables.find(address) is not None
                module = "sys" if has_counterpart else address.module or "sys"
                when_imported(module, address, functools.partial(self._set, address))
        if known.filters != given.filters:
            _set_filters(given.filters)

    def _set(self, address: variables.Address) -> None:
        variable: ContextVar[Any] | None = variables.find(address)
        if (token := self._tokens.pop(address, None)) is not None:
            with contextlib.suppress(ValueError):  # It was set within another context.
                token.var.reset(token)
        if variable is not None and address in self._known.variables:
            value = wire.loads(*self._known.variables[address], on_worker=True)
            self._tokens[address] = variable.set(value)


def _write(name: str, value: bytes) -> None:
    settings.write(settings.FOR_PROCESSES, {name: pickle.loads(value)})


def _set_filters(filters: list[Filter]) -> None:
    warnings.resetwarnings()
    for module, arguments in filters:
        if module in sys.modules:
            warnings.filterwarnings(*wire.loads(*arguments, on_worker=True), append=True)  # type: ignore[misc]
