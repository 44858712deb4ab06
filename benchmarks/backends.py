"""What each back end does for samples that are pure Python.

python benchmarks/backends.py step       a torch training step beside one busy worker
python benchmarks/backends.py threads    scaling on threads; run it on a free-threaded Python
scripts/loopback-only python benchmarks/backends.py ray
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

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
        with subprocess.Popen([sys.executable, "-c", "while True: sum(range(99))"]) as stranger:
            try:
                return seconds_per_step()
            finally:
                stranger.kill()

    ways = {
        "alone": seconds_per_step,
        "beside a busy thread": lambda: beside("thread"),
        "beside a busy process": lambda: beside("process"),
        "beside an unrelated busy program": beside_a_stranger,
    }
    print("| a training step | takes | against alone |\n|---|---|---|")
    for name, (seconds, ratio) in interleaved(ways).items():
        print(f"| {name} | {seconds * 1000:.2f} ms | {ratio:.2f}x |")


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
    parts = {part.__name__: part for part in (step, threads, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
