"""A slow object store. Each worker connects on first use, and more are added while they help."""

import functools
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import dataworkers as dw


class SlowStore(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        time.sleep(0.02)
        body = np.full(3, int(self.path[1:])).tobytes()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


def download(connection: HTTPConnection, key: int) -> np.ndarray:
    connection.request("GET", f"/{key}")
    response = connection.getresponse()
    body = response.read()  # even an error's, or the connection could not be used again
    if response.status != 200:
        raise OSError(f"the store answered {response.status} {response.reason} for key {key}")
    return np.frombuffer(body, np.int64)


def main() -> None:
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowStore) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        connection = HTTPConnection("127.0.0.1", server.server_port, timeout=10)
        fetch = functools.partial(download, connection)
        with dw.Loader(range(1000), 10, map=fetch, shuffle=True) as loader:
            rows = np.stack(list(loader))
        print(f"{rows.shape}: {len(np.unique(rows))} different rows\n{loader.stats()}")
        server.shutdown()


if __name__ == "__main__":
    main()
