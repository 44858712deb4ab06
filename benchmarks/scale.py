"""Time per row and peak memory as the rows, the workers and the epochs grow, on threads (Linux)."""

from __future__ import annotations

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import dataworkers as dw

CASES = {  # rows, workers, epochs
    "1 million rows, 2 workers": (10**6, 2, 1),
    "10 million rows": (10**7, 2, 1),
    "64 workers": (10**6, 64, 1),
    "1,000 epochs of 1,000 rows": (1000, 2, 1000),
}


class Made:
    """Holds no rows, so that all the memory is the loader's."""

    def __init__(self, rows: int) -> None:
        self.rows, self.sample = rows, np.zeros(16, np.float32)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.sample, index


def measure(rows: int, workers: int, epochs: int) -> tuple[float, float]:
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    loader = dw.Loader(Made(rows), 32, shuffle=True, workers=workers, backend="thread")
    for _ in range(epochs):
        assert sum(sum(labels.tolist()) for _, labels in loader) == rows * (rows - 1) // 2
    seconds = time.perf_counter() - began
    return seconds / rows / epochs, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rounds = [[pool.submit(measure, *c).result() for c in CASES.values()] for _ in range(5)]
    print("| | time per row | peak memory |\n|---|---|---|")
    for name, runs in zip(CASES, zip(*rounds, strict=True), strict=True):
        seconds, kibibytes = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {seconds * 1e6:.2f} µs | {kibibytes / 1024:.1f} MiB |")


if __name__ == "__main__":
    main()
