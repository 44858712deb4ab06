"""The main program of a worker process."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

from dataworkers.core.scope import Scope, Stage
from dataworkers.environment.descriptors import DeadEnd
from dataworkers.executors import channel as board
from dataworkers.executors.arena import Lender
from dataworkers.executors.channel import Channel, Ends
from dataworkers.executors.host import Host
from dataworkers.executors.payload import mapped
from dataworkers.work.user_code import UserCode

_SET_PARENT_DEATH_SIGNAL = 1


class PublicScope(Scope):
    """Keeps its stage and item where the loader can see them."""

    __slots__ = ("_board", "_row", "_stage")

    def __init__(self, numbers: memoryview, worker_id: int, seed: int, rank: int) -> None:
        self._board = numbers
        super().__init__(worker_id, seed, rank)

    @property
    def stage(self) -> Stage:
        return self._stage

    @stage.setter
    def stage(self, stage: Stage) -> None:
        self._stage = stage
        self._board[board.STAGE] = stage._value_

    @property
    def row(self) -> int:
        return self._row

    @row.setter
    def row(self, row: int) -> None:
        self._row, indices = row, self.indices
        self._board[board.INDEX] = indices[row] if row < len(indices) else board.NO_INDEX
        self._board[board.CALLS] = self.calls

    @property
    def abandoned(self) -> bool:
        return bool(self._board[board.ABANDONED])

    @abandoned.setter
    def abandoned(self, value: bool) -> None:
        """Only the loader decides."""


def main(connection: int, stacks: int, numbers: int, arena: int, *setup: int) -> None:
    """Where a worker that is a new interpreter begins."""
    if sys.platform == "linux":  # elsewhere it ends when it next uses the socket
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    ends = Ends(socket.socket(fileno=connection), socket.socket(fileno=stacks), numbers, arena)
    work(ends, setup)
    os._exit(0)  # without waiting for threads that user code left running


def work(
    ends: Ends, setup: Sequence[int], code: UserCode | None = None, dead_end: DeadEnd | None = None
) -> None:
    """Serve the loader until it has no more to ask. Without `code`, it sends that first."""
    if os.name == "posix":
        for descriptor in (ends.connection.fileno(), ends.stacks.fileno(), ends.board, ends.arena):
            if descriptor >= 0:  # or a program that user code starts would hide this one's death
                os.set_inheritable(descriptor, False)
        faulthandler.register(signal.SIGUSR1, ends.stacks.fileno(), all_threads=False)
    lender = Lender(ends.arena if ends.arena >= 0 else None)
    host = Host(PublicScope(board.open_board(ends.board), *setup), lender, code, dead_end)
    channel = Channel(ends.connection, lambda: None)
    channel.socket.setblocking(True)
    with contextlib.suppress(ConnectionError):
        channel.send("started")
        while _serve(channel, host, lender):
            pass


def _serve(channel: Channel, host: Host, lender: Lender) -> bool:
    (verb, pickled, detail), buffers = channel.receive()
    if verb == "run":
        lender.take_back(detail)
        pickled, outgoing = host.run(pickled, buffers)
    elif verb == "load":
        pickled, outgoing = host.load(pickled, _shared(channel, detail) if detail else buffers)
    else:
        pickled, outgoing = host.exit()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    places = [lender.lend(buffer) for buffer in outgoing]
    piped = [buffer for buffer, place in zip(outgoing, places, strict=True) if place is None]
    channel.send((pickled, places, lender.trouble, time.process_time()), piped)
    return bool(verb != "exit")


def _shared(channel: Channel, sizes: list[int]) -> list[Any]:
    channel.send("ready")  # only now, so that no earlier read can swallow the descriptor
    descriptors = socket.recv_fds(channel.socket, 1, 1)[1]
    if not descriptors:
        raise ConnectionResetError
    try:
        return mapped(descriptors[0], sizes)
    finally:
        os.close(descriptors[0])
