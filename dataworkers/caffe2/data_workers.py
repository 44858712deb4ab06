"""Caffe2's `data_workers`, on the global coordinator."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dataworkers.coordination import coordinator, data_input
from dataworkers.core.checks import check_callable
from dataworkers.loader import Loader

__all__ = ["global_coordinator", "init_data_input_workers"]

log = logging.getLogger("dataworkers")


@dataclass(frozen=True)
class _Source:
    """Answers to `_state._inputs`, which Caffe2 programs read to see the queue fill."""

    _loader: Loader

    @property
    def _state(self) -> _Source:
        return self

    @property
    def _inputs(self) -> int:
        return self._loader.stats().fetched_rows


class _Caffe2Coordinator(coordinator.GlobalCoordinator):
    """`dw.global_coordinator`, with the private names that Caffe2 programs read."""

    def __init__(self) -> None:
        self.__dict__ = coordinator.global_coordinator.__dict__

    def stop_coordinator(self, name: str, timeout: float | None = 5.0) -> bool:
        try:
            return super().stop_coordinator(name, timeout)
        except KeyError as unknown:  # Caffe2 lets this pass, and clean-up code relies on that.
            log.warning("%s", unknown.args[0])
            return True

    @property
    def _fetcher_id_seq(self) -> int:
        return data_input.worker_ids.next

    @property
    def _coordinators(self) -> list[_Source]:
        return [_Source(member.loader) for member in self._owned() if member.loader]


global_coordinator = _Caffe2Coordinator()


@dataclass(frozen=True)
class _InitFun:
    """Calls an `init_fun` with this layer's coordinator.

    Two of these are equal if their function is, so that it runs only once.
    """

    function: Callable[[Any, Any], object]

    def __call__(self, data_coordinator: Any, _: Any) -> None:
        self.function(data_coordinator, global_coordinator)


@functools.wraps(data_input.init_data_input_workers, assigned=("__doc__",))
def init_data_input_workers(*args: Any, **kwargs: Any) -> _Caffe2Coordinator:
    call = inspect.signature(data_input.init_data_input_workers).bind(*args, **kwargs)
    init_fun: Any = call.arguments.get("init_fun")
    if init_fun is not None:
        check_callable("init_fun", init_fun, "data_coordinator", "global_coordinator")
        call.arguments["init_fun"] = _InitFun(init_fun)
    data_input.init_data_input_workers(*call.args, **call.kwargs)
    return global_coordinator
