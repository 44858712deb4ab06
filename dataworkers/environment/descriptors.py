"""Parts a fork from the files and connections that it would share with its parent, on Linux."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import weakref
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

_LISTING = "/proc/self/fd"


class OpenFile(NamedTuple):
    descriptor: int
    status: os.stat_result
    flags: int
    offset: int


def open_files(guarded: bool) -> list[OpenFile]:
    """List the files that a fork must not share. Call it in the parent, before the fork.

    A file that is only added to stays shared, so that the workers' lines do not overwrite.
    A `guarded` fork may not write into any other, as a library keeps its own idea of what that
    holds. Nor may it keep a pipe to another program, which would then never see its end.
    """
    files, pipes = [], []
    for descriptor, status in _descriptors():
        import fcntl

        with contextlib.suppress(OSError):  # Another thread may have closed it.
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
                flags &= ~os.O_ACCMODE if guarded and not flags & os.O_APPEND else flags
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                files.append(OpenFile(descriptor, status, flags, offset))
            elif stat.S_ISFIFO(status.st_mode) and guarded:
                pipes.append(OpenFile(descriptor, status, flags & os.O_ACCMODE, 0))
    ends = Counter(inode for inode, _ in {(pipe.status.st_ino, pipe.flags) for pipe in pipes})
    return files + [pipe for pipe in pipes if ends[pipe.status.st_ino] == 1]


def _descriptors() -> Iterator[tuple[int, os.stat_result]]:
    """Yield the open descriptors, but for the standard three and their copies."""
    standard = []
    for descriptor in map(int, os.listdir(_LISTING) if os.path.isdir(_LISTING) else ()):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            status = os.fstat(descriptor)
            if descriptor <= 2:
                standard.append(status)
            elif not any(os.path.samestat(status, each) for each in standard):
                yield descriptor, status


class DeadEnd:
    """Takes the place of a fork's inherited connections, and shows whether code has used one.

    It holds one byte and then ends. A pool of connections takes that for a hang-up and connects
    anew, while any other code reads the byte or writes.
    """

    def __init__(self) -> None:
        self._near, self._far = socket.socketpair()
        for end in (self._near, self._far):
            end.setblocking(False)
            weakref.finalize(self, end.close)
        self._far.send(b"\0")
        self._far.shutdown(socket.SHUT_WR)

    def replace(self, descriptor: int) -> None:
        os.dup2(self._near.fileno(), descriptor, inheritable=False)

    def forget_writes(self) -> None:
        """Ignore what was written so far, as setting a worker up may close a connection."""
        with contextlib.suppress(OSError):
            self._far.recv(2**20)

    @property
    def was_used(self) -> bool:
        return _has_bytes(self._far) or not _has_bytes(self._near)


def _has_bytes(end: socket.socket) -> bool:
    try:
        return bool(end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError:
        return False


def part_from_parent(files: list[OpenFile], kept: Container[int]) -> DeadEnd | None:
    """In a new fork: open each file anew at its offset, and cut each connection that is not `kept`.

    Returns what stands in their place, if any were cut.
    """
    cut = [
        descriptor
        for descriptor, status in _descriptors()
        if stat.S_ISSOCK(status.st_mode) and descriptor not in kept and _is_connection(descriptor)
    ]
    cut += [file.descriptor for file in files if not _reopen(file)]
    if not cut:
        return None
    dead_end = DeadEnd()
    for descriptor in cut:
        dead_end.replace(descriptor)
    return dead_end


def _is_connection(descriptor: int) -> bool:
    """Whether a socket is no datagram socket, which any number of senders can share."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # Otherwise the parent's socket would be made non-blocking.
    opened = socket.socket(fileno=descriptor)
    socket.setdefaulttimeout(timeout)
    opened.detach()
    return opened.type != socket.SOCK_DGRAM


def _reopen(file: OpenFile) -> bool:
    """Open a file anew under the same descriptor. Return False if it is still shared."""
    try:
        if not os.path.samestat(os.fstat(file.descriptor), file.status):
            return True
    except OSError:  # A hook of the fork has closed it.
        return True
    if stat.S_ISFIFO(file.status.st_mode):
        return False
    try:
        kept_flags = file.flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT | os.O_SYNC)
        own = os.open(f"{_LISTING}/{file.descriptor}", kept_flags)
    except OSError:
        return False
    os.lseek(own, file.offset, os.SEEK_SET)
    os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
    os.close(own)
    return True
