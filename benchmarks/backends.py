"""What each back end costs.

python benchmarks/backends.py step       a torch training step beside one busy worker
python benchmarks/backends.py start      short epochs, beside torch's workers
python benchmarks/backends.py heavy      heavy first tasks on a busy machine
python benchmarks/backends.py threads    scaling on threads; run it on a free-threaded Python
scripts/loopback-only python benchmarks/backends.py ray
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contestants import Plan
from workloads import Large, PurePython, Tiny, Workload

import dataworkers as dw

ROUNDS = 7
WORKERS = ((1, "thread"), (2, "thread"), (2, "process"))


def interleaved(ways: dict[str, Callable[[], float]]) -> dict[str, tuple[float, float]]:
    """Each way's median, and its median ratio to the first way in the same round."""
    rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    first = next(iter(ways))
    return {
        name: (
            statistics.median(own[name] for own in rounds),
            statistics.median(own[name] / own[first] for own in rounds),
        )
        for name in ways
    }


def rate(batches: Iterable[Any], rows: int) -> float:
    began = time.perf_counter()
    assert sum(int(labels.sum()) for _, labels in batches) == rows * (rows - 1) // 2
    return rows / (time.perf_counter() - began)


def rates(workload: Workload, **options: dict[str, Any]) -> dict[str, tuple[float, float]]:
    loaders = {name: dw.Loader(workload, 32, **own) for name, own in options.items()}
    ways = {"plain loop": lambda: rate(map(workload.batch, Plan(workload)), workload.rows)}
    for name, loader in loaders.items():
        loader.get()  # starts its workers
        ways[name] = lambda loader=loader: rate(restarted(loader), workload.rows)
    return interleaved(ways)


def restarted(loader: dw.Loader) -> dw.Loader:
    loader.epoch += 1
    return loader


@contextlib.contextmanager
def busy_program() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: sum(range(99))"]) as stranger:
        try:
            yield
        finally:
            stranger.kill()


def step() -> None:
    import torch

    torch.set_num_threads(1)  # the other core is the worker's
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    inputs, workload = torch.randn(32, 16), PurePython()

    def seconds_per_step() -> float:
        began, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < 1:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            steps += 1
        return seconds / steps

    def beside(backend: Any) -> float:
        workload.rows = 10**9
        with dw.Loader(workload, 32, backend=backend, workers=1, buffer_batches=10**6) as loader:
            loader.get()
            return seconds_per_step()

    def beside_a_stranger() -> float:
        with busy_program():
            return seconds_per_step()

    ways = {
        "alone": seconds_per_step,
        "beside a busy loader": lambda: beside("auto"),
        'the same with `backend="thread"`': lambda: beside("thread"),
        "beside an unrelated busy program": beside_a_stranger,
    }
    print("| a training step | takes | against alone |\n|---|---|---|")
    for name, (seconds, ratio) in interleaved(ways).items():
        print(f"| {name} | {seconds * 1000:.2f} ms | {ratio:.2f}x |")


def start() -> None:
    from torch.utils.data import DataLoader

    small, large = Tiny(), Tiny()
    small.rows, large.rows, small.data = 320, 320, small.data[:320].copy()
    loaders = {
        "torch, 2 workers": DataLoader(small, 32, num_workers=2),
        "ours": dw.Loader(small, 32),
        "ours, with a 13 MB array to watch": dw.Loader(large, 32),
    }

    def seconds(loader: Iterable[Any], whole: bool) -> float:
        times = []
        for _ in range(20):
            began = time.perf_counter()
            arrivals = [time.perf_counter() for _ in loader]
            times.append((time.perf_counter() if whole else arrivals[0]) - began)
        return statistics.mean(times)

    print("| ten cheap batches | takes | against torch |\n|---|---|---|")
    for part, whole in (("first batch", False), ("epoch", True)):
        ways = {name: partial(seconds, loader, whole) for name, loader in loaders.items()}
        for name, (median, ratio) in interleaved(ways).items():
            print(f"| {part}, {name} | {median * 1000:.1f} ms | {ratio:.2f}x |")


def heavy() -> None:
    import datasets

    columns = {f"c{n}": np.arange(16 * 4096) for n in range(20)}
    dataset = datasets.Dataset.from_dict(columns)

    def seconds(workers: int | None, counts: list[int]) -> float:
        began = time.perf_counter()
        with dw.Loader(dataset, 4096, workers=workers) as loader:
            counts += [loader.stats().workers for _ in loader]
        return time.perf_counter() - began

    counts: dict[int | None, list[int]] = {2: [], None: []}
    ways = {f"workers={workers}": partial(seconds, workers, counts[workers]) for workers in counts}
    print("| beside two busy programs | an epoch | against workers=2 | most workers |")
    print("|---|---|---|---|")
    with busy_program(), busy_program():
        results = interleaved(ways)
    for (name, (median, ratio)), seen in zip(results.items(), counts.values(), strict=True):
        print(f"| {name} | {median:.2f} s | {ratio:.2f}x | {max(seen)} |")


def threads() -> None:
    print(f"| Python {sys.version.split()[0]}{sys.abiflags} | rows/s | against a plain loop |")
    print("|---|---|---|")
    options = {f"{n} workers, {b}": {"workers": n, "backend": b} for n, b in WORKERS}
    for name, (median, ratio) in rates(PurePython(), **options).items():
        print(f"| {name} | {median:,.0f} | {ratio:.2f}x |")


def ray() -> None:
    import ray

    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(Path(__file__).parent)}
    if len(Path("/proc/net/dev").read_text().splitlines()) > 3:
        sys.exit("Ray probes the network: run this through scripts/loopback-only")
    ray.init(include_dashboard=False, log_to_driver=False)
    options = {backend: {"backend": backend, "workers": 2} for backend in ("process", "ray")}
    tiny = Tiny()
    tiny.rows = 20_000
    print("| rows/s | plain loop | 2 processes | 2 Ray actors |\n|---|---|---|---|")
    for name, workload in {"pure Python": PurePython(), "tiny": tiny, "large": Large()}.items():
        medians = [f"{median:,.0f}" for median, _ in rates(workload, **options).values()]
        print(f"| {name} samples | {' | '.join(medians)} |", flush=True)
    dw.global_coordinator.stop()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, start, heavy, threads, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
