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

import numpy as np

from dataworkers.core.position import ENDLESS
from dataworkers.core.scope import Indices, Scope, Stage
from dataworkers.environment.descriptors import DeadEnd
from dataworkers.executors.arena import Lender
from dataworkers.executors.channel import Board, Channel, Ends
from dataworkers.executors.host import Host
from dataworkers.executors.payload import mapped
from dataworkers.work.user_code import UserCode

_SET_PARENT_DEATH_SIGNAL = 1


class PublicScope(Board, Scope):
    """Keeps its stage and item where the loader can see them."""

    @classmethod
    def on(cls, descriptor: int, worker_id: int, seed: int, rank: int) -> PublicScope:
        scope = cls.open(descriptor)
        scope.shared_indices = np.frombuffer(scope.listed_indices, np.int64)
        Scope.__init__(scope, worker_id, seed, rank)
        return scope

    @property
    def stage(self) -> Stage:
        return self.own_stage

    @stage.setter
    def stage(self, stage: Stage) -> None:
        self.own_stage, self.stage_value = stage, stage._value_

    def begin(
        self,
        epoch: int,
        stage: Stage,
        places: Indices,
        indices: Indices,
        noun: str = "item",
        offset: int = 0,
    ) -> None:
        Scope.begin(self, epoch, stage, places, indices, noun, offset)
        if stage is not Stage.FETCH:
            return
        if (count := len(indices)) <= len(self.shared_indices):
            self.shared_indices[:count], self.listed = indices, count
        else:
            self.listed = -1 if count == ENDLESS else 0


def main(connection: int, stacks: int, numbers: int, arena: int, *setup: int) -> None:
    """Run a worker in a new interpreter, given its descriptors and then its id, seed and rank."""
    if sys.platform == "linux":  # Elsewhere it ends when it next uses the socket.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    ends = Ends(socket.socket(fileno=connection), socket.socket(fileno=stacks), numbers, arena)
    work(ends, setup)
    os._exit(0)  # This does not wait for threads that user code left running.


def work(
    ends: Ends, setup: Sequence[int], code: UserCode | None = None, dead_end: DeadEnd | None = None
) -> None:
    """Serve the loader's requests until it ends. Without `code`, the first one must bring that."""
    if os.name == "posix":
        for descriptor in (ends.connection.fileno(), ends.stacks.fileno(), ends.board, ends.arena):
            # A program that user code starts would hide this one's death if it inherited one.
            if descriptor >= 0:
                os.set_inheritable(descriptor, False)
        faulthandler.register(signal.SIGUSR1, ends.stacks.fileno(), all_threads=False)
    lender = Lender(ends.arena if ends.arena >= 0 else None)
    host = Host(PublicScope.on(ends.board, *setup), lender, code, dead_end)
    channel = Channel(ends.connection, lambda: None)
    channel.socket.setblocking(True)
    with contextlib.suppress(ConnectionError):
        channel.send("started")
        while _serve(channel, host, lender):
            pass


def _serve(channel: Channel, host: Host, lender: Lender) -> bool:
    """Answer one request, and say whether another will come."""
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
    """Receive the descriptor of the file that holds a payload's buffers, and map them."""
    # The descriptor is asked for only now, so that no earlier read can swallow it.
    channel.send("ready")
    descriptors = socket.recv_fds(channel.socket, 1, 1)[1]
    if not descriptors:
        raise ConnectionResetError
    try:
        return mapped(descriptors[0], sizes)
    finally:
        os.close(descriptors[0])
