"""Worker processes that `multiprocessing` starts, and that have the user's objects from the start.

Such a worker is related to the loader's process: it is a fork, or it imports the same main script.
So it shares the loader's classes, and any locks, queues and shared tensors among those objects.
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
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from multiprocessing import reduction
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from dataworkers.core.results import Failure
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.executors import arena, child, wire
from dataworkers.executors.channel import Ends
from dataworkers.executors.payload import PayloadStore
from dataworkers.executors.process import Process, ProcessLink, near_ends
from dataworkers.executors.remote import Launcher, Link, Setup
from dataworkers.options import Options
from dataworkers.work.user_code import UserCode

_EXIT_SECONDS = 1.0  # for the finalisers of multiprocessing, which flush the user's queues
_SET_SIGNAL = 10  # F_SETSIG

_starting = threading.RLock()  # so that no fork inherits the far ends of another
_workers: weakref.WeakSet[BaseProcess] = weakref.WeakSet()


def _reset_in_child() -> None:
    global _starting
    _starting = threading.RLock()
    # At the child's exit, multiprocessing would kill these, though they are the parent's.
    getattr(multiprocessing.process, "_children", set()).difference_update(_workers)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)


class RelatedLauncher(Launcher):
    """Starts workers on the consumer's thread, where the user's objects are at rest.

    Only a worker that has died is replaced from another thread.
    """

    replaceable = False
    pickler = wire.RelatedPickler

    def __init__(
        self,
        options: Options,
        store: PayloadStore,
        quiet: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._context = options.process_context or multiprocessing.get_context("fork")
        self._setups = [Setup.of(worker_id, options) for worker_id in range(options.workers)]
        self._store = store
        self._quiet = (
            quiet if self._context.get_start_method() == "fork" else contextlib.nullcontext
        )
        self._unclaimed: dict[int, RelatedLink] = {}  # by worker; whoever pops one owns it
        weakref.finalize(self, _close_all, self._unclaimed, os.getpid()).atexit = False

    def start_all(self, code: UserCode) -> None:
        """Each worker changes to its new process before its next task."""
        _close_all(self._unclaimed, os.getpid())
        self.start_missing(code)

    def start_missing(self, code: UserCode) -> None:
        missing = [setup for setup in self._setups if setup.worker_id not in self._unclaimed]
        try:
            with self._quiet() if missing else contextlib.nullcontext():
                for setup in missing:
                    self._unclaimed[setup.worker_id] = self._new_link(setup, code)
        except BaseException:
            _close_all(self._unclaimed, os.getpid())
            raise

    def _new_link(self, setup: Setup, code: UserCode) -> RelatedLink:
        with _starting:
            return RelatedLink(setup, self._store, self._context, code)

    def launch(self, setup: Setup, code: UserCode, overdue: Callable[[], bool]) -> Link:
        if (link := self._unclaimed.pop(setup.worker_id, None)) is None:
            with self._quiet():
                link = self._new_link(setup, code)
        link.overdue = overdue
        return link

    def has_newer(self, worker_id: int) -> bool:
        return worker_id in self._unclaimed

    def discard(self, worker_id: int) -> None:
        if (link := self._unclaimed.pop(worker_id, None)) is not None:
            link.close()


def _close_all(links: dict[int, RelatedLink], process_id: int) -> None:
    for worker_id in list(links) if process_id == os.getpid() else ():
        with ctrl_c_deferred():  # nobody else would close it
            if (link := links.pop(worker_id, None)) is not None:
                link.close()


class RelatedLink(ProcessLink):
    def __init__(
        self, setup: Setup, store: PayloadStore, context: BaseContext, code: UserCode
    ) -> None:
        self._context: Any = context
        self._code: UserCode | None = code
        self._inherited_batches: Iterable[object] = ()
        super().__init__(setup, store, lambda: False)

    def _start(self, ends: Ends, setup: Setup) -> Process:
        code, self._code = self._code, None  # an idle worker must hold no user object
        forks = self._context.get_start_method() == "fork"
        lifeline, self._lifeline = socket.socketpair()
        near_ends.add(self._lifeline)
        ends = ends._replace(board=_Descriptor(ends.board), arena=_Descriptor(ends.arena))
        arguments = (ends, lifeline, setup, code, forks)
        name = f"dataworkers-{setup.worker_id}"
        process = self._context.Process(target=_main, args=arguments, name=name, daemon=True)
        _workers.add(process)
        with lifeline, arena.sharing_with_child() as batches:
            process.start()
        self._inherited_batches = batches if forks else ()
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
    """Reaches a process that is not a fork, where the system can pass one on."""

    def __reduce__(self) -> tuple[Any, ...]:
        if self < 0 or os.name != "posix":
            return int, (-1,)
        return _detach, (reduction.DupFd(int(self)),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


class _AsPopen:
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
        return 0  # as Popen has it, if the program ignores SIGCHLD

    def kill(self) -> None:
        self._process.kill()

    def send_signal(self, sig: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, sig)


def _main(ends: Ends, lifeline: Any, setup: Setup, code: UserCode, is_fork: bool) -> None:
    gc.freeze()  # a collection would copy the parent's pages, and close its files
    _detach_from_parent(lifeline)
    # User code may start processes of its own, which end with this one's group.
    multiprocessing.current_process().daemon = False
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)  # the threads of its pool were left behind, and it would wait
    if is_fork:
        settings, code = code.settings, copy.copy(code)  # without what is the loader's own
        if settings is not None:
            settings.forget_devices()
            code.settings = settings
    child.work(ends, (setup.worker_id, setup.seed, setup.rank), code)


def _detach_from_parent(lifeline: Any) -> None:
    """Take none of the parent's signals, and end when it does."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the consumer alone
    if os.name == "posix":
        os.setsid()
    if sys.platform == "linux":  # elsewhere it ends when it next uses the socket
        import fcntl

        # The system kills this group when the lifeline's other end closes. Its signal for a
        # parent's death would not do, as that comes when the thread that forked ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, _SET_SIGNAL, int(signal.SIGKILL))
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
