"""The file behind `Cached`, to which any thread or process appends.

Writers take turns by a lock on the file. Readers take none: a record never changes, and counts only
once the file is long enough to hold it. docs/reference/state-format.md has its layout.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import struct
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zlib import crc32

import numpy as np

from dataworkers.environment import memory_file

# A record's item, its contents' size, its writer, the contents' CRC and the CRC of those four. The
# contents' CRC is 0 in a file that ends with the process.
_HEADER = struct.Struct("<qQQII")
_ALIGNMENT = 16
_QUICK_CRC = 2048  # bytes; their CRC takes no longer than asking for the file's time
_CLOCK_TICK_NS = 50_000_000  # two changes that are this close may give a file the same time


class Stored(NamedTuple):
    parts: list[memoryview]
    writer: int | None  # unless it is this object, or a worker's copy of it


class CacheFile:
    def __init__(self, path: Path | None, max_bytes: int) -> None:
        """Open or create the file at `path`, or a file in memory if that is None."""
        self._max_bytes, self._is_lasting = max_bytes, path is not None
        self._writer = secrets.randbits(64)
        self._path = "" if path is None else str(path.absolute())
        self._open()

    def __getstate__(self) -> tuple[int, bool, int, str]:
        return self._max_bytes, self._is_lasting, self._writer, self._path

    def __setstate__(self, state: tuple[int, bool, int, str]) -> None:
        self._max_bytes, self._is_lasting, self._writer, self._path = state
        self._open()

    def _open(self) -> None:
        # Threads update these without a lock. At worst they read a header, or check a CRC, twice.
        self._places: dict[int, tuple[int, int]] = {}  # each item's offset and size
        self._checked: dict[int, int] = {}  # by offset, the file's time when its CRC last agreed
        self._end = 0
        label = f"dataworkers-cache-{self._writer:x}"
        if self._is_lasting:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        elif os.path.exists(self._path) and label in os.path.realpath(self._path):
            self._descriptor = os.open(self._path, os.O_RDWR)
        else:  # it is new, or its maker has ended or is on another machine
            self._descriptor, self._path = self._create(label)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def _create(self, label: str) -> tuple[int, str]:
        with contextlib.suppress(OSError):
            descriptor = memory_file.create(label)
            return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"
        descriptor, path = tempfile.mkstemp(prefix=label)
        weakref.finalize(self, _remove, path, os.getpid())
        return descriptor, path

    @property
    def name(self) -> str:
        return self._path if self._is_lasting else "the cache"

    def items(self) -> list[int]:
        self.refresh()
        return list(self._places)

    def read(self, item: int) -> Stored | None:
        """Copy an item out of the file, or give None if it is absent or damaged."""
        if item not in self._places:
            self._catch_up()
        if (place := self._places.get(item)) is None:
            return None
        offset, size = place
        data = np.empty(_HEADER.size + size, np.uint8).data
        is_whole = self._read_into(data, offset)
        found, found_size, writer, crc, _ = _HEADER.unpack_from(data)
        if not is_whole or found != item or found_size != size:  # the file was cut or rewritten
            self._places, self._end = {}, 0
            return None
        contents = data[_HEADER.size :]
        if self._is_lasting and not self._is_intact(contents, crc, offset):
            self._places.pop(item, None)  # it is fetched again, and a later record stands for it
            return None
        return Stored(_split(contents), None if writer == self._writer else writer)

    def _is_intact(self, contents: memoryview, crc: int, offset: int) -> bool:
        """Check the CRC, unless the file is unchanged since it last agreed."""
        if len(contents) <= _QUICK_CRC:
            return crc32(contents) == crc
        changed = os.fstat(self._descriptor).st_ctime_ns
        if self._checked.get(offset) == changed:
            return True
        is_settled = time.time_ns() - changed > _CLOCK_TICK_NS
        if (agrees := crc32(contents) == crc) and is_settled:
            self._checked[offset] = changed
        return agrees

    def _read_into(self, data: memoryview, offset: int) -> bool:
        while data and (count := os.preadv(self._descriptor, [data], offset)):
            data, offset = data[count:], offset + count
        return not data

    def refresh(self) -> int:
        """Catch up with the file, from its start if it does not end where its records do."""
        if (end := self._catch_up()) == os.fstat(self._descriptor).st_size:
            return end
        self._places, self._end = {}, 0
        return self._catch_up()

    def cut(self, size: int) -> None:
        """Drop what was added since `refresh` gave that size."""
        with contextlib.suppress(OSError), self._locked() as file:
            file.truncate(min(size, self.refresh()))

    def _catch_up(self) -> int:
        """Note the records that others have added, and say where the last whole one ends."""
        end, file_size, found = self._end, os.fstat(self._descriptor).st_size, {}
        while end + _HEADER.size <= file_size:
            # Another process may have cut the file since its size was taken.
            header = os.pread(self._descriptor, _HEADER.size, end).ljust(_HEADER.size)
            item, size, _, _, crc = _HEADER.unpack(header)
            if crc != crc32(header[:-4]) or end + _HEADER.size + size > file_size:
                break
            found[item] = (end, size)
            end += _HEADER.size + size
        self._places.update(found)  # In one step, no thread sees a record that was replaced.
        self._end = end
        return end

    def add(self, item: int, parts: Sequence[bytes | memoryview]) -> bool:
        """Append an item unless it is there already. Return False if it does not fit."""
        contents = _joined(parts)
        crc = crc32(contents) if self._is_lasting else 0
        fields = _HEADER.pack(item, len(contents), self._writer, crc, 0)[:-4]
        header = fields + crc32(fields).to_bytes(4, "little")
        with self._locked() as file:
            end = self.refresh()
            if item in self._places:
                return True
            if end + len(header) + len(contents) > self._max_bytes:
                return False
            file.truncate(end)  # a writer that was killed may have left half a record
            file.seek(end)
            file.writelines((header, contents))
            file.flush()
        return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """Open the file anew and lock it, as threads and forks would share an open file's lock."""
        import fcntl

        is_in_memory = self._path.startswith("/proc/")
        path = f"/proc/self/fd/{self._descriptor}" if is_in_memory else self._path
        with open(path, "r+b") as file:
            if not os.path.sameopenfile(file.fileno(), self._descriptor):
                raise FileNotFoundError(f"{path} has been replaced")
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, after a fork


def _joined(parts: Sequence[bytes | memoryview]) -> bytes:
    sizes = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    padded = ((part, bytes(-len(part) % _ALIGNMENT)) for part in (sizes, *parts))
    return b"".join(piece for pair in padded for piece in pair)


def _split(contents: memoryview) -> list[memoryview]:
    (count,) = struct.unpack_from("<Q", contents)
    start, parts = 8 * (count + 1), []
    for size in struct.unpack_from(f"<{count}Q", contents, 8):
        start += -start % _ALIGNMENT
        parts.append(contents[start : start + size])
        start += size
    return parts


def _remove(path: str, process_id: int) -> None:
    if process_id == os.getpid():
        with contextlib.suppress(OSError):
            os.remove(path)
