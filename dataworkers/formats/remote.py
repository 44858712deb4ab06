"""Reads a URL through fsspec, whose files neither resume after a failure nor notice a new file."""

from __future__ import annotations

import importlib
import io
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from dataworkers.core.reading import with_retries
from dataworkers.formats.problems import File, changed, name_of
from dataworkers.formats.web import is_web, plain_errors, web_options

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# Each store has its own name for the version of a file.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "modificationTime")

# A forked child must never finalise these. It would wait for an event loop that has no thread
# there, and take the parent's sockets out of the selector that both share.
_kept_for_forks: dict[int, object] = {}


class _UrlWithOptions(str):
    """A URL that takes its store's options through any reader, even the user's around ours."""

    options: Mapping[str, Any]


def with_options(file: File, storage_options: Mapping[str, Any] | None) -> File:
    """Attach `storage_options` to a URL, for `filesystem_of` to find."""
    if not storage_options or not isinstance(file, str):
        return file
    url = _UrlWithOptions(file)
    url.options = storage_options
    return url


def filesystem_of(url: str, **http_options: object) -> tuple[AbstractFileSystem, str]:
    """Return this process's file system for `url`, and the path in it. No pattern is expanded."""
    import fsspec

    given, url = dict(getattr(url, "options", {})), str(url)
    if is_web(url):  # `url_to_fs` would split it at any "::" in its query.
        options = web_options(url) | given | http_options
        filesystem, path = fsspec.filesystem(url.partition(":")[0], **options), url
    else:
        filesystem, path = fsspec.url_to_fs(url, **given)
    if filesystem.async_impl and filesystem.cachable:
        _kept_for_forks[id(filesystem)] = filesystem
    return filesystem, path


def is_one_of(filesystem: AbstractFileSystem, *protocols: str) -> bool:
    return not {filesystem.protocol, *filesystem.protocol}.isdisjoint(protocols)


def _download_of(url: str) -> tuple[AbstractFileSystem, str]:
    """As `filesystem_of`, but a file in a repository of the Hugging Face Hub is taken over HTTP.

    The Hub's own files would list their folder for each shard, and they show no version.
    """
    filesystem, path = filesystem_of(url)
    if not (url.startswith("hf://") and hasattr(file := filesystem.resolve_path(path), "repo_id")):
        return filesystem, path
    hub = importlib.import_module("huggingface_hub")
    place = {"repo_type": file.repo_type, "revision": file.revision}
    address = hub.hf_hub_url(file.repo_id, file.path_in_repo, endpoint=filesystem.endpoint, **place)
    headers = hub.utils.build_hf_headers(token=filesystem.token)
    # The Hub's client takes its proxy from the environment.
    return filesystem_of(address, headers=headers, client_kwargs={"trust_env": True})


def request(filesystem: AbstractFileSystem, url: str, headers: dict[str, str]) -> Any:
    """Make one GET request, and return fsspec's stream of its body. Its `r` is the response."""
    headers = {**filesystem.kwargs.get("headers", {}), **headers, "Accept-Encoding": "identity"}
    # Any size stops fsspec from asking for it, by a request whose every failure is "not found".
    return filesystem.open(
        url, block_size=0, size=-1, headers=headers, auto_decompress=False, read_bufsize=2**19
    )


def _version_in(details: Mapping[str, object]) -> object:
    return next(filter(None, map(details.get, _VERSION_KEYS)), None)


class RemoteFile(io.RawIOBase):
    """A file at a URL. After a failure it is opened again at the same byte, if it is unchanged.

    If `streaming`, it is fetched ahead of the reads. Otherwise each read fetches only its bytes.
    """

    def __init__(self, url: str, streaming: bool) -> None:
        self._name, self._streaming = name_of(url), streaming
        self._pid = os.getpid()
        self._file: Any = None
        self._position = 0
        self._size: int | None = None
        self._version: object = None
        # The error is kept, as pyarrow may change its type.
        self.failure: BaseException | None = None
        # This may ask the store, as for a chain such as "zip://a::https://host/all.zip".
        self._filesystem, self._path = with_retries(plain_errors(url)(lambda: _download_of(url)))
        is_cached = "::" in url.partition("://")[0]
        self._is_web = is_web(self._path) and not is_cached
        self._url = self._path if self._is_web else url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to another byte. The end of the file is known only after the first read."""
        position = offset + (0, self._position, self._size or 0)[whence]
        if position != self._position and self._is_web:
            self._hang_up()
        elif position != self._position and self._file is not None:
            self._file.seek(position)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._size and self._position >= self._size:
            return 0
        try:
            data = with_retries(lambda: self._read(len(buffer)))
        except BaseException as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _read(self, count: int) -> bytes:
        # Servers hang up on a slow reader, so that costs none of the retries. It cannot go on for
        # ever, because a file that is still open has brought new bytes.
        if self._file is not None:
            with suppress(ConnectionError):
                return self._read_once(count)
        return self._read_once(count)

    def _read_once(self, count: int) -> bytes:
        try:
            with plain_errors(self._url):
                if self._file is None and self._is_web:
                    self._open_on_web(count)
                elif self._file is None:
                    self._open_in_store()
                data: bytes = self._file.read(count)
            if not data and self._position < (self._size or 0):
                raise ConnectionError(f"{self._name} stopped short, at byte {self._position}")
        except BaseException:
            self._hang_up()
            raise
        return data

    def _open_on_web(self, count: int) -> None:
        start, last = self._position, "" if self._streaming else self._position + count - 1
        is_whole = self._streaming and not start  # An empty file has no range to ask for.
        wanted = {} if is_whole else {"Range": f"bytes={start}-{last}"}
        self._file = request(self._filesystem, self._url, wanted)
        _kept_for_forks[id(self._file)] = self._file
        response, headers = self._file.r, self._file.r.headers
        span = re.fullmatch(rf"bytes {start}-\d+/(\d+)", headers.get("Content-Range", ""))
        if not span and not (response.status == 200 and self._streaming):
            raise ValueError(
                f"the server of {self._name} does not send the range of bytes that is asked for. "
                "Put simplecache:: before the URL, to read a downloaded copy"
            )
        size = int(span[1]) if span else response.content_length
        self._check_unchanged(size, headers.get("ETag", headers.get("Last-Modified")))
        # A server that ignores ranges sends again what has been read already.
        while not span and self._file.loc < start:
            if not self._file.read(min(start - self._file.loc, 2**20)):
                raise changed(self._name)

    def _open_in_store(self) -> None:
        from fsspec.implementations.cached import WholeFileCacheFileSystem

        filesystem, path = self._filesystem, self._path
        # A file is read only up to the size that a cached listing gives, which may be out of date.
        filesystem.invalidate_cache(path)
        self._file = filesystem.open(path, **({} if self._streaming else {"cache_type": "none"}))
        version = _version_in(getattr(self._file, "details", {}))
        size = getattr(self._file, "size", None)
        # "simplecache::" takes a broken or unfinished download for the whole file.
        if isinstance(filesystem, WholeFileCacheFileSystem) and not filesystem.compression:
            size = os.fstat(self._file.fileno()).st_size
            if size < (filesystem.fs.size(path) or 0):
                raise OSError(
                    f"the cached copy of {self._name} is incomplete. Delete {self._file.name}, "
                    "unless another process is still writing it"
                )
        if not isinstance(size, int):
            size = None if self._streaming else filesystem.size(path)
        self._check_unchanged(size, version)
        # The files of S3 and Google's store ask for their own version with each range.
        cache = getattr(self._file, "cache", None)
        if cache is not None and not is_one_of(filesystem, "s3", "gs") and version is not None:
            cache.fetcher = partial(self._fetch_unchanged, cache.fetcher)
        if self._position:
            self._file.seek(self._position)

    def _fetch_unchanged(self, fetch: Callable[[int, int], bytes], start: int, end: int) -> bytes:
        """Fetch a range, and refuse it unless the store still has the version that was opened."""
        data = fetch(start, end)
        self._filesystem.invalidate_cache(self._path)
        self._check_unchanged(None, _version_in(self._filesystem.info(self._path)))
        return data

    def _check_unchanged(self, size: int | None, version: object) -> None:
        for old, new in ((self._size, size), (self._version, version)):
            if old is not None and new is not None and old != new:
                raise changed(self._name)
        self._size, self._version = size or self._size, version or self._version

    def _hang_up(self) -> None:
        file, self._file = self._file, None
        if file is not None and self._pid == os.getpid():
            _kept_for_forks.pop(id(file), None)
            with suppress(OSError):  # A broken connection may fail again, and nothing is lost.
                file.close()
