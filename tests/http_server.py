"""A web server on loopback that serves a folder, and misbehaves when it is told to."""

import re
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socket import SHUT_RDWR
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit


class Fault(NamedTuple):
    """What goes wrong with one request."""

    status: int | None = None  # to answer with, in place of the file
    hang_up: bool = False  # with no answer at all
    cut_after: int | None = None  # so many bytes of the body
    stall: bool = False  # at the cut, keep the connection open and say nothing
    delay: float = 0.0
    headers: tuple = ()  # pairs to send with `status`
    body: bytes = b""  # to send with `status`


class Request(NamedTuple):
    path: str
    range: str | None
    headers: dict
    target: str  # as it was sent, with its query


def in_turn(*faults):
    """These faults for the first requests for each path, and none afterwards."""
    return lambda path, number: faults[number] if number < len(faults) else None


def flaky(path, number):
    """Slow, busy and dropping connections for ever, but never failing 5 times in a row."""
    return [
        Fault(status=503),
        Fault(cut_after=700 * (number + 1), delay=0.002),
        Fault(hang_up=True),
        Fault(status=429),
        Fault(delay=0.002),
    ][number % 5]


class FileServer:
    """`faults(path, number)` gives the `Fault`, or None, for each path's requests from 0 on.

    Use it in a `with` block. Without `ranges`, it sends whole files, as `http.server` does.
    """

    def __init__(self, folder, faults=None, *, ranges=True):
        self.folder = Path(folder)
        self.faults = faults or in_turn()
        self.ranges = ranges
        self.version_header = "ETag"
        self.requests = []
        self.bytes_sent = 0
        self.connections = set()
        self._counts = Counter()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self

    def url(self, name=""):
        return f"http://127.0.0.1:{self._server.server_port}/{name}"

    def drop_connections(self):
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(SHUT_RDWR)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self.drop_connections()
        self._server.server_close()

    def _fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            self._counts[request.path] += 1
            return self.faults(request.path, self._counts[request.path] - 1) or Fault()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.owner.connections.add(self.connection)
        with suppress(OSError):  # the client may go at any time
            super().handle()
        self.server.owner.connections.discard(self.connection)

    def do_GET(self):
        owner, name = self.server.owner, unquote(urlsplit(self.path).path)[1:]
        request = Request(name, self.headers["Range"], dict(self.headers), self.path)
        fault = owner._fault_for(request)
        time.sleep(fault.delay)
        if fault.hang_up:
            self.close_connection = True
            return
        instead = fault.status, dict(fault.headers), fault.body
        status, headers, body = instead if fault.status else self._answer(name)
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        sent = body[: fault.cut_after]
        with owner._lock:
            owner.bytes_sent += len(sent)
        self.wfile.write(sent)
        if len(sent) < len(body):
            self.close_connection = True
            if fault.stall:
                owner._closing.wait()

    def _answer(self, name):
        path = self.server.owner.folder / name
        if path.is_dir():
            if name and not name.endswith("/"):
                return 301, {"Location": f"/{quote(name)}/"}, b""
            links = ["../", *(quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir())]
            page = "".join(f'<a href="{link}">{link}</a>\n' for link in links)
            return 200, {"Content-Type": "text/html; charset=utf-8"}, page.encode()
        if not path.is_file():
            return 404, {}, b""
        body = memoryview(path.read_bytes())
        headers = {self.server.owner.version_header: f'"{path.stat().st_mtime_ns}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not (wanted and self.server.owner.ranges):
            return 200, headers, body
        first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
        if first >= len(body):
            return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
        headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
        return 206, headers, body[first : last + 1]
