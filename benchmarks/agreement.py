"""Measures what the check among ranks costs a rank in each epoch. The goal is under 50 ms.

    scripts/loopback-only python benchmarks/agreement.py

One process stands in for a rank of the job, and talks to a real TCPStore on loopback. The figure is
the whole wait for an epoch's first batch, of one row, so the check itself costs less.
"""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
import torch.testing._internal.distributed.fake_pg

import dataworkers as dw

ROWS, EPOCHS = 1_000_000, 21


class Files:
    def __init__(self) -> None:
        self.samples = [(f"train/{n % 1000}/{n}.jpg", n % 1000) for n in range(ROWS)]
        self.targets = [label for _, label in self.samples]

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, index: int) -> int:
        return self.targets[index]


def sources() -> Iterator[tuple[str, Any]]:
    files, generator = Files(), np.random.default_rng(0)
    yield "an array of a million rows", np.arange(ROWS)
    yield "a million file names", files
    yield "a random_split of them", torch.utils.data.random_split(files, [0.9, 0.1])[0]
    yield "2,048 images of 224 x 224", generator.integers(256, size=(2048, 224, 224, 3), dtype="B")
    yield "40 columns", dw.Arrays(*(generator.random(10_000) for _ in range(40)))
    yield "100 datasets joined", torch.utils.data.ConcatDataset([files] * 100)
    yield "4,096 shards", dw.Shards([f"part-{n}" for n in range(4096)], lambda name: range(9))
    if importlib.util.find_spec("datasets"):
        import datasets

        table = {"text": [f"row {n} " * 50 for n in range(100_000)], "label": range(100_000)}
        yield "a shuffled Hugging Face dataset", datasets.Dataset.from_dict(table).shuffle(0)


def first_batch_ms(source: Any, world_size: int) -> float:
    loader = dw.Loader(source, 1, shard=(0, world_size), last="keep", workers=0)
    times = []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        next(iter(loader))
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    print("| source | ms on 2 ranks | ms on 1,024 ranks |\n|---|---|---|")
    for name, source in sources():
        figures = []
        for world_size in (2, 1024):
            store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
            distributed.init_process_group("fake", store=store, rank=0, world_size=world_size)
            figures.append(f"{first_batch_ms(source, world_size):.1f}")
            distributed.destroy_process_group()
        print(f"| {name} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
