"""What a loader and a worker process say to each other: a socket, and a few shared numbers."""

from __future__ import annotations

import ctypes
import mmap
import pickle
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

_MOST_INDICES = 2**16
NO_STAGE = -100

_LENGTH = struct.Struct("<Q")
_MOST_AT_ONCE = 2**30  # bytes, as macOS refuses a call with 2 GiB
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # The program may have let SIGPIPE kill it.


class Ends(NamedTuple):
    """What a worker process is given. A descriptor is -1 where the system cannot share one."""

    connection: socket.socket
    stacks: socket.socket
    board: int
    arena: int


class Board(ctypes.Structure):
    """A worker's stage and row, in memory that it shares with its loader.

    The loader can read it while the worker is stuck, and after it is killed. A worker's scope is
    its board, so the loop over items does nothing more to publish its row.
    """

    _fields_ = (
        ("row", ctypes.c_int64),
        ("abandoned", ctypes.c_bool),
        ("is_fetching", ctypes.c_bool),
        ("earlier_calls", ctypes.c_int64),
        ("stage_value", ctypes.c_int64),
        # How many of `listed_indices` hold, or -1 if a row is its index.
        ("listed", ctypes.c_int64),
        ("listed_indices", ctypes.c_int64 * _MOST_INDICES),
    )

    @classmethod
    def open(cls, descriptor: int) -> Self:
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))


class Channel:
    """Messages over a socket.

    Each side sends one message, and then waits for the other's. A closed one raises OSError.
    """

    def __init__(self, connection: socket.socket, waiting: Callable[[], None]) -> None:
        """Wrap a socket, and call `waiting` whenever its timeout passes."""
        self.socket = connection
        self._waiting = waiting
        self._start = memoryview(bytearray(2**14))

    def send(self, message: Any, buffers: Sequence[Any] = ()) -> None:
        head = pickle.dumps((message, [len(buffer) for buffer in buffers]), 5)
        for data in (_LENGTH.pack(len(head)) + head, *buffers):
            self._transfer(lambda part: self.socket.send(part, _NO_SIGPIPE), memoryview(data))

    def receive(self) -> tuple[Any, list[Any]]:
        # One call, and so one wait for the GIL, gets most messages whole.
        count = self._transfer(self.socket.recv_into, self._start, _LENGTH.size)
        spare = self._start[_LENGTH.size : count]

        def read(size: int) -> Any:
            nonlocal spare
            data = np.empty(size, np.uint8)
            known = min(size, len(spare))
            data.data[:known], spare = spare[:known], spare[known:]
            self._transfer(self.socket.recv_into, data.data[known:])
            return data

        message, sizes = pickle.loads(read(_LENGTH.unpack_from(self._start)[0]))
        return message, [read(size) for size in sizes]

    def _transfer(
        self, move: Callable[[Any], int], data: memoryview, least: int | None = None
    ) -> int:
        done = 0
        while done < (len(data) if least is None else least):
            try:
                count = move(data[done : done + _MOST_AT_ONCE])
            except TimeoutError:
                self._waiting()
                continue
            if not count:
                raise ConnectionResetError
            done += count
        return done
