"""A worker on a Ray cluster."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import ray

from dataworkers.assembly.memory import Recycler
from dataworkers.core.scope import Scope, Stage
from dataworkers.errors import WorkerError
from dataworkers.executors import wire
from dataworkers.executors.host import Host
from dataworkers.executors.payload import Payload, PayloadStore
from dataworkers.executors.process_settings import environment
from dataworkers.executors.remote import Lost, Setup
from dataworkers.stats import Usage

# This share keeps actors off nodes that offer no CPU, such as a trainer's. It is so small that a
# replacement never has to wait for room.
_CPU_SHARE = 0.01
_LOSSES = (
    ray.exceptions.RayActorError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.OutOfMemoryError,  # Ray's own monitor killed it.
)


class RayActor:
    """The object on the cluster, which passes each request to a `Host`."""

    def __init__(self, setup: Setup, path: list[str], argv: list[str]) -> None:
        sys.argv[:] = argv
        sys.path += [folder for folder in path if folder not in sys.path and os.path.exists(folder)]
        self._host = Host(Scope(setup.worker_id, setup.seed, setup.rank), Recycler())

    def call(self, verb: str, request: tuple[bytes, list[Any]]) -> Any:
        began = time.process_time()
        pickled, buffers = request
        buffers = [buffer.copy() for buffer in buffers]  # Ray's buffers are read-only.
        host = self._host
        pickled, views = host.exit() if verb == "exit" else getattr(host, verb)(pickled, buffers)
        return pickled, _as_arrays(views), time.process_time() - began


def _as_arrays(buffers: list[Any]) -> list[Any]:
    """View buffers as arrays, which Ray moves through its object store without pickling them."""
    return [np.frombuffer(buffer, np.uint8) for buffer in buffers]


def _current_job() -> object:
    """What tells one connection to a cluster from the next, or None if there is none."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _failed_to_start(error: Exception) -> bool:
    in_environment = isinstance(error, ray.exceptions.RuntimeEnvSetupError)
    return in_environment or bool(getattr(error, "actor_init_failed", False))


class RayWorker:
    """The loader's handle on one `RayActor`."""

    def __init__(self, setup: Setup, store: PayloadStore, overdue: Callable[[], bool]) -> None:
        if not ray.is_initialized():
            raise RuntimeError(
                'backend="ray" uses the cluster that you have joined; call ray.init() first, and '
                "ray.shutdown() only once the loader has stopped"
            )
        self.usage = Usage()
        self._store = store
        self._overdue = overdue
        self._memory = Recycler()
        self._job = _current_job()
        self._actor: Any = (
            ray.remote(RayActor)
            .options(
                num_cpus=_CPU_SHARE,
                scheduling_strategy="SPREAD",
                runtime_env={"env_vars": environment(1)},
            )
            .remote(setup, list(map(str, sys.path)), sys.argv)
        )

    def load(self, payload: Payload) -> Any:
        self._check_connected()
        with self._store.lock:  # It is sent once to each node, for all of its workers.
            if payload.reference is None or payload.reference[0] != self._job:
                stored = ray.put((payload.pickled, _as_arrays(payload.buffers)))
                payload.reference = (self._job, stored)
        return self._call("load", payload.reference[1])

    def run(self, pickled: bytes, buffers: list[memoryview]) -> Any:
        return self._call("run", (pickled, _as_arrays(buffers)))

    def exit(self) -> Any:
        return self._call("exit", (b"", []))

    def _check_connected(self) -> None:
        """Raise `Lost` if the cluster has been left.

        After `ray.shutdown()`, almost any call of Ray's would start a new cluster.
        """
        if _current_job() != self._job:
            raise Lost("was lost by ray.shutdown()")

    def _call(self, verb: str, request: Any) -> Any:
        self._check_connected()
        reply = self._actor.call.remote(verb, request)
        while True:
            self._check_connected()
            try:
                pickled, buffers, cpu_seconds = ray.get(reply, timeout=0.5)
                break
            except ray.exceptions.GetTimeoutError:
                if self._overdue():
                    raise Lost("was stopped") from None
            except (*_LOSSES, ray.exceptions.RuntimeEnvSetupError) as error:
                if _failed_to_start(error):
                    raise WorkerError(
                        "a Ray actor could not be set up; every node needs the same Python, "
                        f"dataworkers and your modules. Ray says: {error}"
                    ) from None
                raise Lost(f"was lost with its actor or node ({type(error).__name__})") from None
        self.usage = self.usage.plus(Usage(cpu_seconds if verb == "run" else 0.0))
        copies = [self._memory.empty(buffer.shape, buffer.dtype) for buffer in buffers]
        for copy, buffer in zip(copies, buffers, strict=True):
            copy[:] = buffer
        return wire.loads(pickled, copies)

    def close(self) -> None:
        self.kill()

    def abandon(self, abandoned: bool) -> None:
        """Do nothing, as an actor cannot be told to drop the task in hand."""

    def progress(self) -> tuple[Stage, int | None] | None:
        return None

    def stack(self) -> str:
        return "  (on a Ray actor, or waiting for one; `ray stack` on its node shows where)"

    def kill(self) -> None:
        if _current_job() == self._job:
            ray.kill(self._actor)
