"""Finds files and opens them, wherever they lie and however they are compressed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, Protocol

from dataworkers.formats.compression import MAGIC_BYTES, compression_of, decompress
from dataworkers.formats.filesystems import StoredBytes
from dataworkers.formats.problems import File, name_of
from dataworkers.formats.store_listing import find_in_store
from dataworkers.formats.web import WebBytes, is_web
from dataworkers.formats.web_listing import find_on_web

_READ_BYTES = 2**18


class ByteSource(Protocol):
    def read(self, position: int, count: int) -> bytes:
        """Up to `count` bytes, and none only at the end of the file."""

    def size(self) -> int | None:
        """None if the file can only be read in order. Ask after the first read."""

    def close(self) -> None: ...


class LocalBytes:
    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._position = 0

    def read(self, position: int, count: int) -> bytes:
        if position != self._position:  # a pipe cannot seek, even to where it is
            self._file.seek(position)
        data = self._file.read(count)
        self._position = position + len(data)
        return data

    def size(self) -> int | None:
        return os.fstat(self._file.fileno()).st_size if self._file.seekable() else None

    def close(self) -> None:
        self._file.close()


class Content(NamedTuple):
    name: str  # for messages
    chunks: Iterator[bytes]  # decompressed, and none of them empty
    is_compressed: bool


def open_bytes(file: File, *, streaming: bool) -> ByteSource:
    """The stored bytes. `streaming` says that they will be read in order."""
    location = os.fspath(file)
    if is_web(location):
        return WebBytes(location, streaming=streaming)
    if "://" in location:
        return StoredBytes(location)
    return LocalBytes(os.path.expanduser(location))


@contextmanager
def open_content(file: File) -> Iterator[Content]:
    with closing(open_bytes(file, streaming=True)) as source:
        name, head = name_of(file), read_fully(source, 0, MAGIC_BYTES)
        chunks = read_on(source, head)
        if compression := compression_of(name, head):
            chunks = decompress(name, compression, chunks)
        yield Content(name, chunks, compression is not None)


def read_fully(source: ByteSource, position: int, count: int) -> bytes:
    """Fewer than `count` bytes only if the file ends."""
    parts, end = [], position + count
    while position < end and (data := source.read(position, end - position)):
        parts.append(data)
        position += len(data)
    return b"".join(parts)


def read_on(source: ByteSource, head: bytes) -> Iterator[bytes]:
    """The whole file in chunks, given the `head` that has been read from it."""
    position, data = 0, head
    while data:
        yield data
        position += len(data)
        data = source.read(position, _READ_BYTES)


def expand(pattern: str) -> list[str]:
    """The sorted URLs of the files that a URL means, be it one file, a folder or a glob.

    A folder means the files directly in it, apart from hidden ones. A listing that fails
    is an error, and never a shorter list.
    """
    return sorted(set(find_on_web(pattern) if is_web(pattern) else find_in_store(pattern)))
