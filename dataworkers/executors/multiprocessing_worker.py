"""Worker processes that `multiprocessing` starts, and that have the user's objects from the start.

Such a worker is a fork of the loader's process, or it imports the same main script. So it shares
the loader's classes, and any locks, queues and shared tensors among those objects.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from multiprocessing import reduction
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from dataworkers.core.results import Failure
from dataworkers.environment import descriptors
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.executors import arena, child, wire
from dataworkers.executors.channel import Ends
from dataworkers.executors.payload import PayloadStore
from dataworkers.executors.process import Process, ProcessWorker, near_ends
from dataworkers.executors.remote import Launcher, RemoteWorker, Setup
from dataworkers.options import Options
from dataworkers.work.user_code import UserCode

_EXIT_SECONDS = 1.0  # for the finalisers of multiprocessing, which flush the user's queues
_SET_SIGNAL = 10  # F_SETSIG

# Workers start one at a time, so that no fork inherits the far ends of another.
_starting = threading.RLock()
_workers: weakref.WeakSet[BaseProcess] = weakref.WeakSet()


def _reset_in_child() -> None:
    global _starting
    _starting = threading.RLock()
    # At the child's exit, multiprocessing would kill these, though they are the parent's.
    getattr(multiprocessing.process, "_children", set()).difference_update(_workers)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)


class MultiprocessingLauncher(Launcher):
    """Starts workers on the consumer's thread, where the user's objects are at rest.

    Only a worker that has died is replaced from another thread.
    """

    replaceable = False
    pickler = wire.SharedClassPickler

    def __init__(
        self,
        options: Options,
        store: PayloadStore,
        quiet: Callable[[], AbstractContextManager[None]],
    ) -> None:
        # The options themselves are not kept, as an idle worker must hold no user object.
        self._setup = Setup.of(0, options)
        self._keeps_device = options.automatic or options.process_context is not None
        self._context = options.process_context or multiprocessing.get_context("fork")
        self._store = store
        self._quiet = quiet
        self._unclaimed: dict[int, MultiprocessingWorker] = {}  # by id; whoever pops one owns it
        weakref.finalize(self, _close_all, self._unclaimed, os.getpid()).atexit = False

    def start(self, worker_ids: Iterable[int], code: UserCode) -> None:
        """Start processes for these workers to claim."""
        context, origin = self._context, None
        try:
            with contextlib.ExitStack() as forking:
                if context.get_start_method() == "fork":
                    forking.enter_context(self._quiet())
                    files = descriptors.open_files(self._setup.guarded)
                    origin = _ForkOrigin(files, self._keeps_device)
                for worker_id in worker_ids:
                    with _starting, warnings.catch_warnings():
                        # Python and JAX warn at every fork, whether or not it will deadlock.
                        warnings.filterwarnings("ignore", r".*fork\(\).*deadlock")
                        setup = self._setup._replace(worker_id=worker_id)
                        worker = MultiprocessingWorker(setup, self._store, context, code, origin)
                        self._unclaimed[worker_id] = worker
        except BaseException:
            _close_all(self._unclaimed, os.getpid())
            raise

    def launch(self, setup: Setup, code: UserCode, overdue: Callable[[], bool]) -> RemoteWorker:
        if setup.worker_id not in self._unclaimed:
            self.start([setup.worker_id], code)
        worker = self._unclaimed.pop(setup.worker_id)
        worker.overdue = overdue
        return worker


class _ForkOrigin(NamedTuple):
    """What a fork must know of its parent."""

    files: list[descriptors.OpenFile]
    keeps_device: bool  # torch's default one, as a plain loop and torch's own workers do


def _close_all(workers: dict[int, MultiprocessingWorker], process_id: int) -> None:
    for worker_id in list(workers) if process_id == os.getpid() else ():
        with ctrl_c_deferred():  # Once it is popped, nobody else would close it.
            if (worker := workers.pop(worker_id, None)) is not None:
                worker.close()


class MultiprocessingWorker(ProcessWorker):
    """A worker process that a `multiprocessing` context starts, with the user's objects."""

    def __init__(
        self,
        setup: Setup,
        store: PayloadStore,
        context: BaseContext,
        code: UserCode,
        origin: _ForkOrigin | None,
    ) -> None:
        self._origin = origin
        self._context: Any = context
        self._code: UserCode | None = code
        self._inherited_batches: Iterable[object] = ()
        super().__init__(setup, store, lambda: False)

    def _start(self, ends: Ends, setup: Setup) -> Process:
        code, self._code = self._code, None  # An idle worker must hold no user object.
        lifeline, self._lifeline = socket.socketpair()
        near_ends.add(self._lifeline)
        ends = ends._replace(board=_Descriptor(ends.board), arena=_Descriptor(ends.arena))
        arguments = (ends, lifeline, setup, code, self._origin)
        name = f"dataworkers-{setup.worker_id}"
        process = self._context.Process(target=_main, args=arguments, name=name, daemon=True)
        _workers.add(process)
        with lifeline, arena.sharing_with_child() as batches:
            process.start()
        self._inherited_batches = batches if self._origin else ()
        return _AsPopen(process)

    def exit(self) -> Failure | None:
        failure: Failure | None = super().exit()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
            # `kill` spares the group of a worker that was reaped earlier, whose id may be reused.
            with contextlib.suppress(OSError, AttributeError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return failure

    def close(self) -> None:
        super().close()
        self._lifeline.close()
        self._inherited_batches = ()


class _Descriptor(int):
    """A file descriptor that can be pickled for a new process, or becomes -1 where none can."""

    def __reduce__(self) -> tuple[Any, ...]:
        if self < 0 or os.name != "posix":
            return int, (-1,)
        return _detach, (reduction.DupFd(int(self)),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


class _AsPopen:
    """Gives a process of `multiprocessing` the methods of `subprocess.Popen`."""

    def __init__(self, process: BaseProcess) -> None:
        self._process = process
        self.pid = process.pid or 0

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        # Whoever starts a process also reaps those that have ended, and notes the code after that.
        for _ in range(100 if timeout is None else 1):
            if (code := self._process.exitcode) is not None:
                return code
            time.sleep(0.001)
        if timeout is not None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return 0  # Popen says the same if the program ignores SIGCHLD.

    def kill(self) -> None:
        self._process.kill()

    def send_signal(self, sig: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, sig)


def _main(
    ends: Ends, lifeline: Any, setup: Setup, code: UserCode, origin: _ForkOrigin | None
) -> None:
    gc.freeze()  # A collection would copy the parent's pages, and close its files.
    _detach_from_parent(lifeline)
    # User code may start processes of its own, which end with this one's group.
    multiprocessing.current_process().daemon = False
    if (torch := sys.modules.get("torch")) is not None:
        # The threads of its pool were left behind, and it would wait for them.
        torch.set_num_threads(1)
    dead_end = None
    if origin is not None:
        own = [end.fileno() for end in (ends.connection, ends.stacks, lifeline)]
        dead_end = descriptors.part_from_parent(origin.files, own)
        if torch is not None and not origin.keeps_device:
            torch.set_default_device(None)
        # The copy leaves out what is the loader's own.
        settings, code = code.settings, copy.copy(code)
        if settings is not None:
            settings.forget_devices()
            code.settings = settings
    child.work(ends, (setup.worker_id, setup.seed, setup.rank), code, dead_end)


def _detach_from_parent(lifeline: Any) -> None:
    """Take none of the parent's signals, and end when it does."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the consumer alone.
    if os.name == "posix":
        os.setsid()
    if sys.platform == "linux":  # Elsewhere it ends when it next uses the socket.
        import fcntl

        # The system kills this group when the lifeline's other end closes. Its signal for a
        # parent's death would not do, as that comes when the thread that forked ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, _SET_SIGNAL, int(signal.SIGKILL))
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
