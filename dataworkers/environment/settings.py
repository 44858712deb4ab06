"""The caller's settings, which go with its code to the workers.

Python, NumPy, torch and JAX keep some settings for each thread, so a worker would not have those
that surround the user's loop. A worker process would lack those of the whole process too.
"""

from __future__ import annotations

import contextlib
import contextvars
import decimal
import operator
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dataworkers.environment.seeding import OwnDraws

T = TypeVar("T")
Values = dict[str, Any]


class Setting(NamedTuple):
    """How to get and set one setting of a library."""

    module: str  # the setting exists once this is imported; `get` and `set` are given it
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


_entered = threading.local()


def _by_context_manager(module: str, getter: Callable[[Any], Any], name: str) -> Setting:
    """A setting that has no setter, and so is held by entering `module.name(value)`."""

    def set_to(library: Any, value: Any) -> None:
        stack = vars(_entered).setdefault(name, contextlib.ExitStack())
        stack.close()
        if getter(library) != value:
            stack.enter_context(getattr(library, name)(value))

    return Setting(module, getter, set_to)


def _autocast(device: str) -> Setting:
    def get(torch: Any) -> Any:
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def set_to(torch: Any, dtype: Any) -> None:
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, dtype)
            # Only leaving `torch.autocast` empties the cache, which would then hold old weights.
            torch.set_autocast_cache_enabled(False)

    return Setting("torch", get, set_to)


def _attribute(module: str, name: str) -> Setting:
    return Setting(module, operator.attrgetter(name), lambda m, value: setattr(m, name, value))


def _functions(module: str, getter: str, setter: str) -> Setting:
    return Setting(module, operator.methodcaller(getter), lambda m, v: getattr(m, setter)(v))


def _get_fsspec(config: Any) -> dict[str, bytes | None]:
    """Return fsspec's options for each protocol, pickled, or None for those that cannot be."""
    pickled: dict[str, bytes | None] = dict.fromkeys(config.conf)
    for protocol in pickled:
        with contextlib.suppress(Exception):
            pickled[protocol] = pickle.dumps(config.conf[protocol])
    return pickled


def _set_fsspec(config: Any, pickled: dict[str, bytes | None]) -> None:
    """Set fsspec's options. A fork keeps its own copy of those that could not be pickled."""
    for protocol in config.conf.keys() - pickled.keys():
        del config.conf[protocol]
    config.conf.update({protocol: pickle.loads(data) for protocol, data in pickled.items() if data})


# Inference mode comes first, as it also changes the others.
_AUTOGRAD = {
    "inference mode": _by_context_manager(
        "torch", operator.methodcaller("is_inference_mode_enabled"), "inference_mode"
    ),
    "grad mode": _functions("torch", "is_grad_enabled", "set_grad_enabled"),
}
_TORCH_MODES = {**_AUTOGRAD, "CPU autocast": _autocast("cpu"), "CUDA autocast": _autocast("cuda")}
_ERRSTATE = {"errstate": Setting("numpy", lambda _: np.geterr(), lambda _, v: np.seterr(**v))}
# From NumPy 2 on it is a context variable, and goes to other threads with the rest of those.
_THREAD_ERRSTATE = {} if int(np.__version__.split(".")[0]) > 1 else _ERRSTATE
_X64 = {"x64": _by_context_manager("jax", lambda jax: jax.config.jax_enable_x64, "enable_x64")}

FOR_THREADS = {
    **_TORCH_MODES,
    **_THREAD_ERRSTATE,
    **_X64,
    "default device": Setting(
        "torch",
        operator.methodcaller("get_default_device"),
        lambda torch, device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "CUDA device": Setting(
        "torch",
        lambda torch: torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        lambda torch, index: index is None or torch.cuda.set_device(index),
    ),
    "JAX device": _by_context_manager(
        "jax", lambda jax: jax.config.jax_default_device, "default_device"
    ),
}
# Devices are left out, or every worker process would claim memory on the accelerator.
FOR_PROCESSES = {
    **_TORCH_MODES,
    **_ERRSTATE,
    **_X64,
    "default dtype": _functions("torch", "get_default_dtype", "set_default_dtype"),
    "determinism": _functions(
        "torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"
    ),
    "truncated images": _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    "largest image": _attribute("PIL.Image", "MAX_IMAGE_PIXELS"),
    "fsspec's configuration": Setting("fsspec.config", _get_fsspec, _set_fsspec),
    "decimal context": _functions("decimal", "getcontext", "setcontext"),
    "recursion limit": _functions("sys", "getrecursionlimit", "setrecursionlimit"),
}
_DECIMAL = ("current_context", "decimal_context")  # its variable in C, and in pure Python
_LEFT_BY_GENERATORS = {**_TORCH_MODES, **_THREAD_ERRSTATE}


def read(table: Mapping[str, Setting]) -> Values:
    """What this thread has, for the libraries that are imported."""
    values = {}
    for name, (module, get, _) in table.items():
        if (library := sys.modules.get(module)) is not None:
            try:
                values[name] = get(library)
            except AttributeError:  # It is still being imported, or is too old to have this.
                continue
    return values


def write(table: Mapping[str, Setting], values: Values) -> None:
    for name, (module, get, set_to) in table.items():
        library = sys.modules.get(module)
        if name in values and library is not None and get(library) != values[name]:
            set_to(library, values[name])


def changed(before: Values, after: Values) -> Values:
    """Return the settings in `after` that had another value in `before`."""
    return {name: value for name, value in after.items() if before.get(name, value) != value}


class Settings:
    """The settings and context variables of the thread that makes it, at that moment."""

    def __init__(self) -> None:
        self.values = read(FOR_THREADS)
        self.variables = contextvars.copy_context()
        self.thread = threading.get_ident()
        modes = (self.values.get("grad mode"), self.values.get("inference mode"))
        self._autograd = None if None in modes else modes
        self._has_decimal_context = any(var.name in _DECIMAL for var in self.variables)

    def variables_for_thread(self) -> contextvars.Context:
        """Copy the context variables for another thread.

        Code changes the `decimal` context in place, so each thread gets one of its own.
        """
        variables = self.variables.copy()
        if self._has_decimal_context:
            variables.run(lambda: decimal.setcontext(decimal.getcontext().copy()))
        return variables

    def forget_devices(self) -> None:
        """Drop the settings of devices, since a fork cannot use its parent's accelerator."""
        self.values = {name: value for name, value in self.values.items() if name in FOR_PROCESSES}

    def differs_from(self, other: Settings) -> bool:
        # A library that was imported since then has had its defaults on the workers.
        newly_off = "grad mode" not in other.values and self.values.get("grad mode") is False
        return bool(
            newly_off
            or changed(other.values, self.values)
            or changed_variables(other.variables, self.variables)
            or changed_variables(self.variables, other.variables)
        )

    def autograd_has_changed(self) -> bool:
        """Whether the thread that made it has another grad mode now. This is cheap."""
        if self._autograd is None or threading.get_ident() != self.thread:
            return False
        torch = sys.modules["torch"]
        return (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) != self._autograd


def changed_variables(
    before: contextvars.Context, after: contextvars.Context
) -> list[tuple[contextvars.ContextVar[Any], Any]]:
    """List the variables that are new in `after`, or have another value.

    Values are compared by identity, since a user's `==` may run any code.
    """
    return [
        (var, value)
        for var, value in after.items()
        if var not in before or before[var] is not value
    ]


def set_variables(variables: Iterable[tuple[contextvars.ContextVar[Any], Any]]) -> None:
    for variable, value in variables:
        variable.set(value)


class Isolation:
    """Keeps a generator's own settings to itself.

    One that yields inside `torch.no_grad()` leaves that in force for whatever its thread does next.
    """

    def __init__(self, own_variables: bool, draws: OwnDraws | None = None) -> None:
        """Pass `own_variables` to give the generator its own copy of the context variables.

        Without that, it sees the caller's as they are at each step, as in a plain loop.
        """
        self.draws = draws
        self.own_variables = own_variables
        self._variables: contextvars.Context | None = None
        self._own: Values = {}
        self._entered = False

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._entered:
            return function(*arguments)
        if self.own_variables and self._variables is None:
            self._variables = contextvars.copy_context()
        outer = read(_LEFT_BY_GENERATORS)
        try:
            self._entered = True
            if self._own:
                write(_LEFT_BY_GENERATORS, self._own)
            with self.draws or contextlib.nullcontext():
                if self._variables is None:
                    return function(*arguments)
                return self._variables.run(function, *arguments)
        finally:
            self._entered = False
            inner = read(_LEFT_BY_GENERATORS)
            self._own = {} if inner == outer else changed(outer, inner)
            if self._own:
                write(_LEFT_BY_GENERATORS, outer)
