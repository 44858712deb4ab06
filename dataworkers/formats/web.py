"""Reads a file over HTTP, going on from the byte where a connection broke.

It uses aiohttp with the session and the settings of fsspec's file system, but not fsspec's files.
Those report every failure to open as a missing file, time out after five minutes, cannot resume a
stream, and do not notice that a file was replaced between two requests.
"""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from dataworkers.core.libraries import require
from dataworkers.core.reading import with_retries
from dataworkers.formats.filesystems import filesystem_of
from dataworkers.formats.problems import changed, name_of

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

SILENCE_SECONDS = 60.0  # after which a server counts as gone
_BUFFER_BYTES = 2**19
# A URL with escapes, and nothing left that needs one.
_QUOTED_URL = re.compile(r"(?=.*%)([\w.~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+", re.ASCII)

# A forked child must never finalise a response, as that would disturb the parent's connection.
_open_responses: set[ClientResponse] = set()


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


async def _new_session(**options: object) -> ClientSession:
    aiohttp = require("aiohttp", "formats", "Reading over HTTP")
    # Each open shard holds a connection, so under the usual limit the 101st would wait for ever.
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    # A redirect often leads to a signed URL, whose signature covers the way that it is quoted.
    options.setdefault("requote_redirect_url", False)
    session: ClientSession = aiohttp.ClientSession(**options)
    return session


class WebBytes:
    """If `streaming`, one request serves all the reads that follow on from each other.

    The coroutines run on fsspec's thread while the caller waits, so nothing needs a lock.
    """

    def __init__(self, url: str, *, streaming: bool) -> None:
        self._aiohttp = require("aiohttp", "formats", "Reading over HTTP")
        self._sync = require("fsspec.asyn", "formats", "Reading a URL").sync
        # Only the scheme is given, since fsspec would split a URL at any "::" in it.
        scheme = url.partition("://")[0]
        self._filesystem, _ = filesystem_of(f"{scheme}://", get_client=_new_session)
        self._url, self._name, self._streaming = url, name_of(url), streaming
        self._pid = os.getpid()
        self._response: ClientResponse | None = None
        self._position = 0  # in the file, of the response's next byte
        self._end: int | None = None  # of the response, if it is a range
        self._has_delivered = False  # the response has given bytes that were wanted
        self._size: int | None = None
        self._tag: str | None = None
        self._takes_ranges = False
        self.media_type = ""  # known after the first read
        self.final_url = url  # after redirects

    def size(self) -> int | None:
        """Known after the first read. None if the server can only send the file from its start."""
        return self._size if self._takes_ranges else None

    def read(self, position: int, count: int) -> bytes:
        if self._size is not None and position >= self._size:
            return b""
        loop = self._filesystem.loop
        data: bytes = with_retries(lambda: self._sync(loop, self._read, position, count))
        return data

    def close(self) -> None:
        """It never waits, as the collector may call it on any thread, even the event loop's."""
        response, self._response = self._response, None
        if response is not None and self._pid == os.getpid():
            self._filesystem.loop.call_soon_threadsafe(response.close)
            _open_responses.discard(response)

    async def _read(self, position: int, count: int) -> bytes:
        aiohttp = self._aiohttp
        while True:
            try:
                return await self._read_once(position, count)
            except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
                was_working = self._response is not None and self._has_delivered
                self.close()
                # Servers hang up on a slow reader, so that costs none of the retries. It cannot
                # go on for ever, because each such connection has brought new bytes.
                if not was_working:
                    raise self._translated(error, position) from None

    async def _read_once(self, position: int, count: int) -> bytes:
        if self._position != position or self._position == self._end:
            self.close()
        response = self._response or await self._request(position, count)
        if response.status == 416:
            return b""
        # A server that ignores ranges sends again what has been read already.
        while self._position < position:
            if not await self._receive(response, min(position - self._position, _BUFFER_BYTES)):
                raise ConnectionError("the file is shorter than it was")
        data = await self._receive(response, count)
        self._has_delivered = True
        return data

    async def _receive(self, response: ClientResponse, count: int) -> bytes:
        data = await response.content.read(count)
        if not data and self._position < (self._size or self._end or 0):
            raise ConnectionError("the body was cut short")
        self._position += len(data)
        return data

    async def _request(self, position: int, count: int) -> ClientResponse:
        options = dict(self._filesystem.kwargs)
        last = "" if self._streaming else position + count - 1
        options["headers"] = {
            **options.get("headers", {}),
            "Range": f"bytes={position}-{last}",
            "Accept-Encoding": "identity",
        }
        silence = self._aiohttp.ClientTimeout(
            sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS
        )
        options.setdefault("timeout", self._filesystem.client_kwargs.get("timeout", silence))
        # Positions count stored bytes, so a Content-Encoding is undone later, like a ".gz".
        options.update(auto_decompress=False, raise_for_status=False, read_bufsize=_BUFFER_BYTES)
        session = await self._filesystem.set_session()
        # Quoting it afresh would undo some escapes, and so spoil a signature.
        is_quoted = self._filesystem.encoded or bool(_QUOTED_URL.fullmatch(self._url))
        url = require("yarl", "formats", "Reading over HTTP").URL(self._url, encoded=is_quoted)
        response: ClientResponse = await session.get(url, **options)
        self._response, self._has_delivered = response, False
        _open_responses.add(response)
        try:
            self._accept(response, position)
        except BaseException:
            self.close()
            raise
        return response

    def _accept(self, response: ClientResponse, position: int) -> None:
        """Learn which bytes the response holds, and check that they are of the same file."""
        size: int | None
        span = re.fullmatch(
            r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", "")
        )
        if response.status == 200:
            self._position, self._end, size = 0, None, response.content_length
        elif response.status == 206 and span and int(span[1]) <= position:
            self._position, self._end = int(span[1]), int(span[2]) + 1
            size = None if span[3] == "*" else int(span[3])
        elif response.status == 416:  # the file ends at or before the position
            self._position, self._end, size = position, None, position
        else:
            raise _error_for_status(self._name, response.status, response.reason)
        headers = response.headers
        tag = None if response.status == 416 else headers.get("ETag", headers.get("Last-Modified"))
        for old, new in ((self._size, size), (self._tag, tag)):
            if old is not None and new is not None and old != new:
                raise changed(self._name)
        self._size = self._size if size is None else size
        self._tag = tag or self._tag
        self._takes_ranges = response.status == 206
        self.media_type, self.final_url = response.content_type, str(response.url)

    def _translated(self, error: Exception, position: int) -> Exception:
        """A built-in error that tells `retries` whether the failure may pass."""
        aiohttp, kind = self._aiohttp, type(error).__name__
        if isinstance(error, (aiohttp.InvalidURL, aiohttp.TooManyRedirects)):
            return ValueError(f"{self._name} cannot be fetched ({kind}); check the URL")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return PermissionError(
                f"{self._name} cannot be fetched: {error}. If you trust the certificate's issuer, "
                "name its file in SSL_CERT_FILE before Python starts"
            )
        if isinstance(error, TimeoutError):  # which fsspec would replace by one with no message
            return ConnectionError(f"the server of {self._name} fell silent at byte {position}")
        detail = re.sub(r"https?://\S+", lambda url: name_of(url[0]), str(error))
        return ConnectionError(f"reading {self._name} failed at byte {position}: {detail or kind}")


def _error_for_status(name: str, status: int, reason: str | None) -> Exception:
    message = f"the server answered {status} {reason} for {name}"
    if status in (404, 410):
        return FileNotFoundError(message)
    if status in (401, 403, 407):
        return PermissionError(message)
    if status in (408, 429) or status >= 500:
        return OSError(message)
    return ValueError(message)
