"""Reads a URL through the file system that fsspec has for it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from dataworkers.core.libraries import require
from dataworkers.core.reading import with_retries
from dataworkers.core.retries import retrying
from dataworkers.core.scope import Scope
from dataworkers.formats.problems import changed, name_of

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

_LISTING_RETRIES = 6
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime")  # each store has its own

# fsspec drops its file systems in a forked child. Their finalisers would then wait for an event
# loop that has no thread there, and take the parent's sockets out of the selector that both share.
_kept_for_forks: dict[int, AbstractFileSystem] = {}


def filesystem_of(url: str, **options: object) -> tuple[AbstractFileSystem, str]:
    """This process's file system for `url`, and the path in it. No pattern is expanded."""
    filesystem, path = require("fsspec", "formats", "Reading a URL").core.url_to_fs(url, **options)
    if filesystem.async_impl and filesystem.cachable:
        _kept_for_forks[id(filesystem)] = filesystem
    return filesystem, path


def retry_listing(call: Callable[[], T]) -> T:
    """Files are listed before there is a loader whose `retries` could apply."""
    return retrying(Scope(0, 0, 0), _LISTING_RETRIES, call)


class StoredBytes:
    """A file in a store such as S3. After a failure it is opened again at the same byte."""

    def __init__(self, url: str) -> None:
        self._name = name_of(url)
        self._filesystem, self._path = filesystem_of(url)
        self._file: BinaryIO | None = None
        self._version: list[object] | None = None
        self._pid = os.getpid()

    def size(self) -> int | None:
        size: int | None = with_retries(lambda: self._filesystem.size(self._path))
        return size

    def read(self, position: int, count: int) -> bytes:
        return with_retries(lambda: self._read_once(position, count))

    def _read_once(self, position: int, count: int) -> bytes:
        try:
            if self._file is None:
                self._file = self._open()
            if self._file.tell() != position:
                self._file.seek(position)
            data = self._file.read(count)
            if not data and position < (getattr(self._file, "size", None) or 0):
                raise ConnectionError(f"{self._name} stopped short, at byte {position}")
        except OSError:
            self.close()
            raise
        return data

    def _open(self) -> BinaryIO:
        # A file is read only up to the size that a cached listing gives, which may be out of date.
        self._filesystem.invalidate_cache(self._path)
        file: BinaryIO = self._filesystem.open(self._path, "rb")
        with ExitStack() as on_failure:
            on_failure.callback(file.close)
            self._check_version(file)
            self._check_cached_copy(file)
            on_failure.pop_all()
        return file

    def _check_version(self, file: BinaryIO) -> None:
        details = getattr(file, "details", {})
        version = [details.get(key) for key in _VERSION_KEYS]
        if self._version not in (None, version):
            raise changed(self._name)
        self._version = version

    def _check_cached_copy(self, file: BinaryIO) -> None:
        """With "simplecache::", fsspec takes a broken or unfinished download for the whole file."""
        cache = require(
            "fsspec.implementations.cached", "formats", "Reading a URL"
        ).WholeFileCacheFileSystem
        if isinstance(self._filesystem, cache) and not self._filesystem.compression:
            size = self._filesystem.fs.size(self._path) or 0
            if os.fstat(file.fileno()).st_size < size:
                raise OSError(
                    f"the cached copy of {self._name} is incomplete. Delete {file.name}, unless "
                    "another process is still writing it"
                )

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None and self._pid == os.getpid():
            with suppress(OSError):  # a broken connection may fail again, and nothing is lost
                file.close()
