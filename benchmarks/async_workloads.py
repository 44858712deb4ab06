"""Samples that are awaited, 1,024 at a time: from a timer, and from an HTTP server."""

from __future__ import annotations

import asyncio
import itertools
import logging
import multiprocessing
import resource
import socket
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from contestants import Plan, Ways
from workloads import FarStorage, collate

CALLS = 1024


class AsyncStorage(FarStorage):
    title = "the same with async def"
    own_options: Any = {"workers": CALLS}  # noqa: RUF012

    async def __getitem__(self, index: int) -> tuple[Any, int]:  # type: ignore[override]
        await asyncio.sleep(self.seconds)
        return np.full(16, index, np.float32), index

    def limit(self, bare_rate: float, cores: int) -> float:
        return CALLS / self.seconds


class HttpStorage(AsyncStorage):
    title = "the same over HTTP, with aiohttp"
    _session: Any = None

    def begin_run(self) -> None:
        logging.getLogger("asyncio").disabled = True  # the session ends with the run's process
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        listener = socket.create_server(("127.0.0.1", 0), backlog=4 * CALLS)
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        multiprocessing.Process(target=asyncio.run, args=(_serve(listener),), daemon=True).start()

    async def __getitem__(self, index: int) -> tuple[Any, int]:  # type: ignore[override]
        if self._session is None:  # each library has a loop of its own
            import aiohttp

            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=CALLS))
        async with self._session.get(f"{self._url}/{index}") as response:
            data = np.frombuffer(await response.read(), np.float32)
        return data, int(data[0])


class _Answer(asyncio.Protocol):
    """Answers `GET /N` after the store's delay, with as little CPU as it can."""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, request: bytes) -> None:
        body = np.full(16, int(request.split()[1][1:]), np.float32).tobytes()
        reply = b"HTTP/1.1 200 OK\r\nContent-Length: 64\r\n\r\n" + body
        asyncio.get_running_loop().call_later(FarStorage.seconds, self._transport.write, reply)


async def _serve(listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await (await loop.create_server(_Answer, sock=listener, backlog=4 * CALLS)).serve_forever()


def dataworkers(workload: AsyncStorage) -> Ways:
    import dataworkers as dw

    return {f"workers={CALLS}": lambda: dw.Loader(workload, 32, workers=CALLS).__iter__}


def spdl(workload: AsyncStorage) -> Ways:
    from spdl.pipeline import PipelineBuilder

    def epoch() -> Iterator[Any]:
        builder = PipelineBuilder().add_source(Plan(workload, batched=False))
        builder = builder.pipe(workload.__getitem__, concurrency=CALLS, output_order="input")
        pipeline = builder.aggregate(32).pipe(collate).add_sink(8).build(num_threads=2)
        with pipeline.auto_stop():
            yield from pipeline

    return {f"{CALLS} calls": lambda: epoch}


def plain_loop(workload: AsyncStorage) -> Ways:
    """The event loop runs only while a batch is awaited, which a real step would not allow."""

    def epoch() -> Iterator[Any]:
        loop = asyncio.new_event_loop()
        calls = (loop.create_task(workload[index]) for index in range(workload.rows))
        running = deque(itertools.islice(calls, CALLS))

        async def batch() -> Any:
            samples = []
            for _ in range(32):
                samples.append(await running.popleft())
                running.extend(itertools.islice(calls, 1))
            return collate(samples)

        while running:
            yield loop.run_until_complete(batch())

    return {"one thread": lambda: epoch}


LIBRARIES: Any = {"dataworkers": dataworkers, "SPDL": spdl, "plain loop": plain_loop}
