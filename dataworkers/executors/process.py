"""A worker process on this machine.

By default it is a new interpreter, so it is safe to start from a process that has threads. It does
not import the main script, so that needs no guard.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from dataworkers.core.scope import Stage
from dataworkers.environment import memory_file, processes
from dataworkers.executors import wire
from dataworkers.executors.arena import Borrower
from dataworkers.executors.channel import NO_STAGE, Board, Channel, Ends
from dataworkers.executors.payload import Payload, PayloadStore
from dataworkers.executors.process_settings import environment
from dataworkers.executors.remote import Deadlocked, Lost, Setup
from dataworkers.stats import Usage

_LOOKS_AT_DEADLOCK = 4  # half a second apart
_PROGRAM = """\
import sys
*numbers, folders = map(int, sys.argv[1].split())
sys.path[:], sys.argv[:] = sys.argv[2 : 2 + folders], sys.argv[2 + folders :]
from dataworkers.executors.child import main
main(*numbers)"""


class Process(Protocol):
    """The part of `subprocess.Popen` that a `ProcessWorker` needs."""

    @property
    def pid(self) -> int: ...

    @property
    def returncode(self) -> int | None: ...

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...

    def kill(self) -> None: ...

    def send_signal(self, sig: int) -> None: ...


# A forked child closes these, or a worker would not notice that its loader has gone.
near_ends: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_near_ends() -> None:
    for end in list(near_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_near_ends)


class ProcessWorker:
    """The loader's handle on one worker process, with its sockets and shared memory."""

    def __init__(self, setup: Setup, store: PayloadStore, overdue: Callable[[], bool]) -> None:
        self._cpu_reported = self._cpu_of_loading = 0.0
        self._in_a_task = False
        self._store = store
        self.overdue = overdue
        self._guarded = setup.guarded
        self._deadlocks: deque[object] = deque(maxlen=_LOOKS_AT_DEADLOCK)
        self._started = False
        self._stack_is_read_until = 0.0
        self._arena: Borrower | None = None
        with contextlib.ExitStack() as passed, contextlib.ExitStack() as kept:
            try:
                self._arena = Borrower()
                passed.callback(os.close, self._arena.descriptor)
                kept.callback(self._arena.close)
            except OSError as error:
                store.warn_of_pipes(str(error))
            near, far = socket.socketpair()
            stacks, far_stacks = socket.socketpair()
            self._stacks = kept.enter_context(stacks)
            kept.enter_context(near).settimeout(0.5)
            numbers = passed.enter_context(_small_file())
            self._board = Board.open(numbers.fileno())
            near_ends.update((near, stacks))
            ends = Ends(
                passed.enter_context(far),
                passed.enter_context(far_stacks),
                numbers.fileno(),
                -1 if self._arena is None else self._arena.descriptor,
            )
            self._process = self._start(ends, setup)
            kept.pop_all()
        self._channel = Channel(near, self._check)

    def _start(self, ends: Ends, setup: Setup) -> Process:
        descriptors = [ends.connection.fileno(), ends.stacks.fileno(), ends.board, ends.arena]
        given = (*descriptors, setup.worker_id, setup.seed, setup.rank, len(sys.path))
        arguments = map(str, (" ".join(map(str, given)), *sys.path, *sys.argv))
        return subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor for descriptor in descriptors if descriptor >= 0],
            env=os.environ | environment(setup.threads),
            start_new_session=True,  # Ctrl-C is for the consumer alone.
        )

    def _check(self) -> None:
        """Raise if the process has died or is deadlocked. It is called during a long wait."""
        if self.overdue():
            self.kill()
        if 0 < self._stack_is_read_until < time.monotonic():
            self._discard_stack()
        if self._process.poll() is not None:  # A fork of it may be holding the socket open.
            raise ConnectionResetError
        if self._guarded:
            self._deadlocks.append(latest := processes.deadlock_of(self._process.pid))
            if latest is not None and self._deadlocks.count(latest) == _LOOKS_AT_DEADLOCK:
                raise Deadlocked("waits for a lock or a thread that a fork does not have")

    @contextlib.contextmanager
    def _talking(self) -> Iterator[Channel]:
        try:
            if not self._started:
                self._channel.receive()
                self._started = True
            yield self._channel
        except ConnectionError:
            raise Lost(self._cause_of_death()) from None

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        code, name = self._process.wait(), f"(process {self._process.pid})"
        if code >= 0:
            return f"{name} exited with code {code}"
        names = {number.value: number.name for number in signal.Signals}
        hint = ", which often means too little memory," if names.get(-code) == "SIGKILL" else ""
        return f"{name} was killed by {names.get(-code, f'signal {-code}')}{hint}"

    def load(self, payload: Payload) -> Any:
        with self._talking() as channel:
            shared = payload.descriptor is not None
            channel.send(("load", payload.pickled, shared and payload.sizes), payload.buffers)
            if payload.descriptor is not None:
                channel.receive()
                socket.send_fds(channel.socket, [b"."], [payload.descriptor])
            reply = channel.receive()
        before = self._cpu_reported
        outcome = self._opened(*reply)
        self._cpu_of_loading += self._cpu_reported - before
        return outcome

    def run(self, pickled: bytes, buffers: list[memoryview]) -> Any:
        self._board.stage_value, self._in_a_task = NO_STAGE, True
        self._deadlocks.clear()
        with self._talking() as channel:
            channel.send(("run", pickled, self._arena.released() if self._arena else []), buffers)
            reply = channel.receive()
        return self._opened(*reply)

    def exit(self) -> Any:
        with self._talking() as channel:
            channel.send(("exit", b"", None))
            reply = channel.receive()
        return self._opened(*reply)

    def _opened(self, message: Any, piped: list[Any]) -> Any:
        """Unpickle a reply, whose buffers are in the arena or came through the socket."""
        pickled, places, trouble, self._cpu_reported = message
        self._in_a_task = False
        if trouble is not None:
            self._store.warn_of_pipes(trouble)
        arena, rest = self._arena, iter(piped)
        buffers = [arena.borrow(place) if arena and place else next(rest) for place in places]
        return wire.loads(pickled, buffers)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._channel.socket.close()
        self._stacks.close()
        if self._arena is not None:
            self._arena.close()
        del self._channel  # It refers to this worker, and so would make a cycle.

    @property
    def usage(self) -> Usage:
        seconds = self._cpu_reported
        if self._in_a_task and sys.platform == "linux":
            # This is the id that clock_getcpuclockid would give.
            with contextlib.suppress(OSError):
                seconds = time.clock_gettime(~self._process.pid << 3 | 2)
        board = self._board
        calls = board.earlier_calls + (board.row + 1) * board.is_fetching
        return Usage(seconds - self._cpu_of_loading, calls, (self._process.pid,))

    def abandon(self, abandoned: bool) -> None:
        self._board.abandoned = abandoned

    def progress(self) -> tuple[Stage, int | None] | None:
        board = self._board
        number, row, listed = board.stage_value, board.row, board.listed
        if number == NO_STAGE:
            return None
        index = board.listed_indices[row] if row < listed else row if listed < 0 else None
        return Stage(number), index if Stage(number) in (Stage.FETCH, Stage.MAP) else None

    def stack(self) -> str:
        if not self._started:
            return "  (its process is still starting)"
        if os.name != "posix":
            return "  (this system cannot show the stack of another process)"
        text, self._stack_is_read_until = b"", time.monotonic() + 1
        self._discard_stack()
        with contextlib.suppress(OSError):
            self._process.send_signal(signal.SIGUSR1)
            self._stacks.settimeout(0.25)
            while more := self._stacks.recv(2**16):
                text += more
                if text.endswith(b"in <module>\n"):
                    self._stacks.settimeout(0.01)
        return text.decode(errors="replace").rstrip()

    def _discard_stack(self) -> None:
        """Read away a stack that nobody waits for, which could fill the socket and block it."""
        with contextlib.suppress(OSError):
            self._stacks.settimeout(0.01)
            while self._stacks.recv(2**16):
                pass

    def kill(self) -> None:
        """Kill it and the programs that it started.

        Nothing is done once it is reaped, as its id may then be another's.
        """
        if self._process.returncode is None:
            try:
                os.killpg(self._process.pid, signal.SIGKILL)
            except (OSError, AttributeError):  # It has no group yet, or the system has none.
                self._process.kill()


def _small_file() -> Any:
    try:
        file = open(memory_file.create("dataworkers-board"), "r+b", 0)  # noqa: SIM115
    except OSError:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.truncate(ctypes.sizeof(Board))
    return file
