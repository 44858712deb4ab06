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
from typing import Any

from dataworkers.core.scope import Scope, Stage
from dataworkers.executors import channel as board
from dataworkers.executors.arena import Lender
from dataworkers.executors.channel import Channel
from dataworkers.executors.host import Host
from dataworkers.executors.payload import mapped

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

    @property
    def abandoned(self) -> bool:
        return bool(self._board[board.ABANDONED])

    @abandoned.setter
    def abandoned(self, value: bool) -> None:
        """Only the loader decides."""


def main(connection: int, numbers: int, stacks: int, arena: int, *setup: int) -> None:
    if sys.platform == "linux":  # elsewhere it ends when it next uses the socket
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    for descriptor in (connection, numbers, stacks, arena):
        if descriptor >= 0:  # or a program that user code starts would hide this one's death
            os.set_inheritable(descriptor, False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    lender = Lender(arena if arena >= 0 else None)
    host = Host(PublicScope(board.open_board(numbers), *setup), lender)
    channel = Channel(socket.socket(fileno=connection), lambda: None)
    channel.socket.setblocking(True)
    with contextlib.suppress(ConnectionError):
        channel.send("started")
        while _serve(channel, host, lender):
            pass
    os._exit(0)  # without waiting for threads that user code left running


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
