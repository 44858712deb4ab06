"""Epochs of the drop-in, which must give the bytes of torch's own loader whatever happens to it."""

from __future__ import annotations

import io
import random
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

import dataworkers as dw
from dataworkers.torch.data import DataLoader
from lifecycles.troubles import Troubles

_EPOCHS = 2


class Noisy(data.Dataset):
    def __init__(self, length: int, bad: int | None, width: int) -> None:
        self.length, self.bad, self.width = length, bad, width

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if index == self.bad:
            raise KeyError(index)
        return torch.rand(self.width) + index, random.random(), np.random.rand()


class Stream(data.IterableDataset):
    def __init__(self, samples: Noisy) -> None:
        self.samples = samples

    def own(self) -> range:
        info = data.get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return range(first, len(self.samples), step)

    def __iter__(self) -> Iterator[Any]:
        return map(self.samples.__getitem__, self.own())


class StatefulStream(Stream):
    given = 0

    def __iter__(self) -> Iterator[Any]:
        for index in self.own()[self.given :]:
            self.given += 1
            yield self.samples[index]
        self.given = 0

    def state_dict(self) -> dict[str, int]:
        return {"given": self.given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.given = state["given"]


class Lifecycle:
    def __init__(self, rng: random.Random, troubles: Troubles) -> None:
        self.rng, self.troubles, self.totals = rng, troubles, troubles.totals
        self.kind = rng.choice(["shuffled", "distributed", Stream, StatefulStream])
        length = rng.randint(1, 30)
        bad = rng.randrange(2 * length) if isinstance(self.kind, str) else None
        self.samples = Noisy(length, bad, rng.choice([2, 2, 10_000]))  # the last is shared memory
        self.rank, self.seed = rng.randrange(2), rng.getrandbits(32)
        self.workers = workers = rng.choice([0, 1, 2, 2])
        self.options = {
            "batch_size": rng.randint(1, 4),
            "drop_last": rng.random() < 0.3,
            "num_workers": workers,
            "persistent_workers": workers > 0 and rng.random() < 0.5,
            "prefetch_factor": rng.choice([1, 2]) if workers else None,
            "multiprocessing_context": "fork" if workers else None,
        }
        self.has_killed = False

    def build(self, kind: type, seed: int, **options: Any) -> Any:
        for library in (random, np.random):
            library.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.kind == "distributed":
            options["sampler"] = data.DistributedSampler(self.samples, 2, self.rank)
        dataset = self.samples if isinstance(self.kind, str) else self.kind(self.samples)
        return kind(dataset, shuffle=self.kind == "shuffled" or None, **self.options, **options)

    def begin(self, loader: Any, epoch: int) -> Iterator[Any]:
        if self.kind == "distributed":
            loader.sampler.set_epoch(epoch)
        return iter(loader)

    def of_torch(self) -> list[Any]:
        loader, found = self.build(data.DataLoader, self.seed), []
        for epoch in range(_EPOCHS):
            batches = self.begin(loader, epoch)
            while not found or found[-1] != ("end", epoch):
                found.append(_outcome(batches, epoch))
        return found

    def of_ours(self) -> list[Any]:
        self.loader, self.delivered_at, found = self.new_loader(self.seed), time.monotonic(), []
        for epoch in range(_EPOCHS):
            self.batches = self.begin(self.loader, epoch)
            while not found or found[-1] != ("end", epoch):
                self.disturb(epoch)
                if outcomes := self.read(epoch):
                    found, self.delivered_at = found + outcomes, time.monotonic()
        return found

    def new_loader(self, seed: int) -> DataLoader:
        self.totals["loaders"] += 1
        timeout = self.rng.choice([30, 30, 1e-3]) if self.workers else 0
        return self.build(DataLoader, seed, timeout=timeout)

    def resume(self, state: Any, epoch: int) -> None:
        torch.save(state, file := io.BytesIO())
        self.loader = self.new_loader(self.rng.getrandbits(32))
        self.loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        self.batches = self.begin(self.loader, epoch)

    def disturb(self, epoch: int) -> None:
        if (chance := self.rng.random()) < 0.05:
            self.resume(self.loader.state_dict(), epoch)
            self.totals["resumes"] += 1
        elif chance < 0.09:
            self.has_killed |= self.troubles.signal_a_worker(self.rng, self.rng.random() < 0.7)

    def read(self, epoch: int) -> list[Any]:
        delay = 10 ** self.rng.uniform(-5.5, -2) if self.rng.random() < 0.05 else None
        before = delay and self.loader.state_dict()
        try:
            with self.troubles.ctrl_c(delay):
                return [_outcome(self.batches, epoch)]
        except dw.FetchTimeout as timeout:
            self.troubles.note_timeout(timeout, self.delivered_at)
        except KeyboardInterrupt:
            now = self.loader.state_dict()
            if any(now[key] != before[key] for key in ("epoch", "delivered")):
                assert not self.troubles.struck_a_wait, "Ctrl-C during the wait lost a batch"
                self.totals["Ctrl-Cs after a batch was taken"] += 1
                self.resume(before, epoch)
        except dw.WorkerError as error:
            if not self.has_killed or "killed by" not in str(error):
                raise
            self.totals["errors raised"] += 1
            self.resume(self.loader.state_dict(), epoch)
        return []


def _outcome(batches: Iterator[Any], epoch: int) -> Any:
    try:
        return [field.numpy().tobytes() for field in next(batches)]
    except KeyError as error:
        # torch's error is in a cycle with its iterator, which a forked worker would then finalise.
        traceback.clear_frames(error.__traceback__)
        return "error"
    except StopIteration:
        return "end", epoch


def run(rng: random.Random, troubles: Troubles) -> str:
    lifecycle = Lifecycle(rng, troubles)
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            expected, found = lifecycle.of_torch(), lifecycle.of_ours()
        assert found == expected, "the batches are not torch's"
    except BaseException as error:
        error.add_note(f"the job was {lifecycle.kind}, {lifecycle.options}")
        raise
    troubles.totals["with the drop-in"] += 1
    return "fork" if lifecycle.workers else "thread"
