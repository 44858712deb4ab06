"""One epoch on one rank, read by `get`, with changes of batch size and failures that end it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import time
from typing import Any

import numpy as np

import dataworkers as dw
from lifecycles.troubles import Troubles, choose_workers


class Damaged(Exception):
    pass


class Data:
    """Row i is the number i. Items are rows, or chunks of rows."""

    def __init__(self, rng: random.Random, kind: str, backend: str) -> None:
        self.kind, self.seed = kind, rng.getrandbits(32)
        large = kind in ("arrays", "windows", "chunks", "fetcher") and rng.random() < 0.1
        self.scale = 500 if large else 1
        items = rng.randrange(kind == "windows", 60)
        sizes = [rng.randrange(8 * self.scale) for _ in range(items)]
        chunked = kind in ("chunks", "fetcher")
        self.edges = np.cumsum([0, *sizes]) if chunked else np.arange(items * self.scale + 1)
        troubled = kind not in ("arrays", "windows") and rng.random() < 0.3
        self.bad = set(rng.sample(range(items), min(items, 3))) if troubled else set()
        self.kills = backend in ("process", "fork") and kind != "fetcher" and rng.random() < 0.5
        self.slow = rng.random() < 0.3
        self.calls: collections.Counter[int] = collections.Counter()
        self.workers = 1

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> Any:
        if self.slow and (delay := hash((self.seed, index)) % 64) < 8:
            time.sleep(delay / 10_000)
        if index in self.bad:
            if self.kills:
                os.kill(os.getpid(), signal.SIGKILL)
            raise Damaged(index)
        chunked = self.kind in ("chunks", "fetcher")
        return np.arange(*self.edges[index : index + 2]) if chunked else index

    def fetch(self, worker_id: int, batch_size: int) -> Any:
        index = self.calls[worker_id] * self.workers + worker_id
        self.calls[worker_id] += 1
        if index >= len(self):
            raise dw.EndOfData
        return self[index]

    def source(self) -> tuple[Any, Any]:
        """With its `map`."""
        if self.kind == "windows":  # Window i of these two series begins with i.
            edges = itertools.pairwise([0, self.seed % len(self), len(self)])
            return dw.SlidingWindows([np.arange(low, high + 2) for low, high in edges], 3), None
        return {
            "arrays": (np.arange(len(self)), None),
            "indexed": (self, None),
            "chunks": (dw.Chunks(self.__getitem__, len(self)), None),
            "stream": (lambda: iter(range(len(self))), self.__getitem__),
            "fetcher": (dw.Fetcher(self.fetch), None),
        }[self.kind]

    def good_rows(self, items: Any) -> Any:
        if self.kind not in ("chunks", "fetcher"):
            return items[~np.isin(items, list(self.bad))] if self.bad else items
        parts = [np.arange(*self.edges[n : n + 2]) for n in items if n not in self.bad]
        return np.concatenate([np.zeros(0, int), *parts])


class Lifecycle:
    def __init__(self, rng: random.Random, troubles: Troubles) -> None:
        self.rng, self.troubles, self.totals = rng, troubles, troubles.totals
        kind = rng.choice(["arrays", "windows", "indexed", "chunks", "stream", "fetcher"])
        self.backend = troubles.choose_backend(rng)
        self.data = data = Data(rng, kind, self.backend)
        self.size = rng.randint(1, 9) * data.scale
        self.fatal = bool(data.bad) and rng.random() < 0.3
        shuffle = kind != "fetcher" and rng.random() < 0.5
        self.options: dict[str, Any] = {
            "shuffle": 5 if shuffle and kind == "stream" else shuffle,
            "seed": rng.getrandbits(32),
            "ordered": rng.random() < 0.7,
            "buffer_batches": rng.choice([None, 1, 3]),
            "buffer_bytes": rng.choice([2**30, 64]),
            "max_skips": 0 if self.fatal else len(data.bad),
        }
        self.loader = self.build()
        self.found: list[Any] = []
        self.spare = 0  # the most rows that Ctrl-C caught between the loader and this program
        self.short = False

    def build(self) -> dw.Loader:
        workers = choose_workers(self.rng, self.backend)
        self.workers = workers = 2 if workers == "auto" and self.data.kind == "fetcher" else workers
        self.data.workers = workers or 1
        source, mapper = self.data.source()
        return dw.Loader(
            source, self.size, map=mapper, workers=workers, backend=self.backend, **self.options
        )

    def run(self) -> None:
        ended = failed = False
        try:
            while self.rng.random() > 0.005:  # or else it is dropped where it stands
                self.disturb()
                self.read()
        except dw.EndOfData:
            ended = True
            assert not self.fatal, "a failure passed for the end"
        except (Damaged, dw.WorkerError) as error:
            if not self.fatal or isinstance(error, dw.WorkerError) != self.data.kills:
                raise
            with contextlib.suppress(type(error)):
                self.loader.get(30)
                raise AssertionError("a failure was raised only once") from None
            failed = True
            self.totals["errors raised"] += 1
        self.check(ended, failed)

    def disturb(self) -> None:
        if self.loader._controller.epochs.current.failure:
            return  # Ctrl-C came first, and the next read raises it
        chance = self.rng.random() * (1 if self.backend == "thread" else 3)
        if chance < 0.03:
            assert self.loader.stop(30)
            self.loader.start()
            self.totals["restarts"] += 1
        elif chance < 0.06:
            self.loader.batch_size = self.size = self.rng.randint(1, 9) * self.data.scale
        elif chance < 0.09 and self.data.kind != "fetcher":
            state = json.loads(json.dumps(self.loader.state_dict()))
            self.loader = self.build()
            self.loader.load_state_dict(state)
            self.totals["resumes"] += 1

    def read(self) -> None:
        # With no workers, Ctrl-C strikes user code, which a Fetcher cannot undo.
        safe = self.workers != 0 or self.data.kind != "fetcher"
        run = self.loader._controller.epochs.current
        step = run.position.step
        delay = self.rng.uniform(1e-6, 3e-4) if safe and self.rng.random() < 0.05 else None
        try:
            with self.troubles.ctrl_c(delay):
                self.found.append(self.loader.get(self.rng.choice([0, 1e-4, 30, 30, 30, 30])))
            assert not (self.short and self.options["ordered"]), "a short batch was not the last"
            assert len(self.found[-1]) <= self.size
            self.short = len(self.found[-1]) < self.size
        except dw.FetchTimeout as timeout:
            assert "within 30 s" not in str(timeout), timeout
            self.totals["timeouts"] += 1
        except KeyboardInterrupt:
            if self.loader.epoch and not self.fatal:  # it struck after the end was taken
                raise dw.EndOfData from None
            if run.position.step != step:
                assert not self.troubles.struck_a_wait, "Ctrl-C during the wait lost a batch"
                self.totals["Ctrl-Cs after a batch was taken"] += 1
                self.spare += self.size

    def check(self, ended: bool, failed: bool) -> None:
        data, found = self.data, np.concatenate([np.zeros(0, int), *map(_numbers, self.found)])
        items = np.arange(len(data))
        order = {name: self.options[name] for name in ("shuffle", "seed")}
        if order["shuffle"] and len(data):
            source = (lambda: iter(range(len(data)))) if data.kind == "stream" else items
            items = dw.Loader(source, len(data), workers=0, **order).get()
        expected = data.good_rows(items)
        if is_mixed := order["shuffle"] and data.kind == "chunks" and len(expected):
            source = dw.Chunks(lambda index: data.good_rows([index]), len(data))
            expected = dw.Loader(source, len(expected), workers=0, **order).get()
        places = np.full(data.edges[-1], -1)
        places[expected] = np.arange(len(expected))
        places = places[found]
        assert (places >= 0).all() and np.bincount(places).max(initial=1) == 1, "a row came twice"
        assert not ended or len(found) + self.spare >= len(expected), "a row was lost"
        if data.kind == "fetcher":
            owners = (np.searchsorted(data.edges, found, "right") - 1) % data.workers
            assert all((np.diff(found[owners == n]) > 0).all() for n in range(data.workers)), (
                "order"
            )
        elif self.options["ordered"]:
            assert (np.diff(places) > 0).all(), "rows came out of order"
            assert places.max(initial=-1) < len(found) + self.spare, "a row was passed"
            # A killed worker takes its whole task with it, and a failure its window of a shuffle.
            if failed and not data.kills and not is_mixed:
                before = data.good_rows(items[: np.isin(items, list(data.bad)).argmax()])
                missing = len(before) - len(found)
                assert 0 <= missing < self.size + self.spare, "a failure came out of turn"
        self.totals["rows"] += len(found)
        self.totals["with items that kill"] += bool(data.kills and data.bad)


def _numbers(batch: Any) -> Any:
    if batch.ndim == 1:
        return batch
    assert (np.diff(batch) == 1).all(), "a window has steps of another"
    return batch[:, 0]


def run(rng: random.Random, troubles: Troubles) -> str:
    lifecycle = Lifecycle(rng, troubles)
    lifecycle.run()
    return lifecycle.loader.stats().backend
