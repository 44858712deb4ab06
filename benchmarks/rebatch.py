"""Rebatches chunks of 1 to 64 rows to 32, beside Caffe2's own data_workers and a bare loop.

    python benchmarks/rebatch.py [--caffe2 PYTHON]

PYTHON is a Python 3.8 with torch==1.10.2, numpy<1.24, protobuf<3.21, future and six. That
interpreter runs this file too, so it keeps to Python 3.8.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

BATCH_SIZE, WORKERS, BATCHES = 32, 2, 30_000
SPAN = 2**22  # rows for each worker; more than a run fetches


def make_fetcher() -> Callable[[int, int], list[Any]]:
    """Every row carries its own number, so that lost rows can be counted."""
    sizes = np.random.default_rng(0).integers(1, 65, 4096).tolist()
    numbers = np.arange(WORKERS * SPAN)
    features = np.repeat(numbers.astype(np.float32)[:, None], 3, 1)
    cycles = [itertools.cycle(sizes) for _ in range(WORKERS)]
    cursors = [worker * SPAN for worker in range(WORKERS)]

    def fetch(worker_id: int, batch_size: int) -> list[Any]:
        start = cursors[worker_id]
        stop = cursors[worker_id] = start + next(cycles[worker_id])
        return [features[start:stop], numbers[start:stop]]

    return fetch


def bare_loop() -> tuple[Callable[[], Any], Callable[[], Any]]:
    fetch = make_fetcher()
    rest = fetch(0, BATCH_SIZE)

    def read() -> Any:
        nonlocal rest
        while len(rest[0]) < BATCH_SIZE:
            chunk = fetch(0, BATCH_SIZE)
            rest = [np.concatenate((rest[0], chunk[0])), np.concatenate((rest[1], chunk[1]))]
        batch = [field[:BATCH_SIZE].copy() for field in rest]
        rest = [field[BATCH_SIZE:] for field in rest]
        return batch

    return read, lambda: None


def loader() -> tuple[Callable[[], Any], Callable[[], Any]]:
    import dataworkers as dw

    feed = dw.Loader(dw.Fetcher(make_fetcher()), BATCH_SIZE, workers=WORKERS)
    return feed.get, feed.stop


def queue_op() -> tuple[Callable[[], Any], Callable[[], Any]]:
    from dataworkers.caffe2 import data_workers, model_helper, workspace

    return caffe2_program(data_workers, model_helper, workspace)


def caffe2() -> tuple[Callable[[], Any], Callable[[], Any]]:
    from caffe2.python import data_workers, model_helper, workspace

    return caffe2_program(data_workers, model_helper, workspace)


def caffe2_program(
    data_workers: Any, model_helper: Any, workspace: Any
) -> tuple[Callable[[], Any], Callable[[], Any]]:
    model = model_helper.ModelHelper(name="benchmark")
    coordinator = data_workers.init_data_input_workers(
        model, ["data", "label"], make_fetcher(), BATCH_SIZE, WORKERS
    )
    coordinator.start()
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    name = model.net.Proto().name

    def read() -> Any:
        workspace.RunNet(name)
        return workspace.FetchBlob("data"), workspace.FetchBlob("label")

    return read, coordinator.stop


CONTESTANTS = {
    "dw.Loader": loader,
    "dataworkers.caffe2": queue_op,
    "bare loop, one thread": bare_loop,
    "Caffe2": caffe2,
}


def measure(name: str) -> dict[str, float]:
    read, stop = CONTESTANTS[name]()
    labels = [read()[1]]
    began = time.perf_counter()
    labels += [read()[1] for _ in range(BATCHES)]
    seconds = time.perf_counter() - began
    time.sleep(0.5)  # for the queues to fill, so that the stop is of idle workers
    began = time.perf_counter()
    stop()
    stop_seconds = time.perf_counter() - began

    numbers = np.unique(np.concatenate(labels))
    assert len(numbers) == BATCH_SIZE * len(labels), "a row came twice"
    by_worker = [numbers[numbers // SPAN == worker] % SPAN for worker in range(WORKERS)]
    passed = sum(int(own[-1]) + 1 for own in by_worker if len(own))
    return {
        "rate": BATCHES * BATCH_SIZE / seconds,
        "stop": stop_seconds * 1000,
        "lost": 1 - len(numbers) / passed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--caffe2", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure(arguments.one)))
        return

    pythons = dict.fromkeys(CONTESTANTS, sys.executable) | {"Caffe2": arguments.caffe2}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in pythons if pythons[name]}
    for _, name in itertools.product(range(arguments.rounds), runs):
        done = subprocess.run(
            [pythons[name], __file__, "--one", name], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr}")
        runs[name].append(json.loads(done.stdout.splitlines()[-1]))

    def median(name: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[name])

    base = "Caffe2" if "Caffe2" in runs else "bare loop, one thread"
    print(f"| | rows/s (range) | against {base} | rows lost | stop |\n|---|---|---|---|---|")
    for name, own in runs.items():
        rates = [run["rate"] for run in own]
        print(
            f"| {name} | {median(name, 'rate'):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) "
            f"| {median(name, 'rate') / median(base, 'rate'):.2f}x | {median(name, 'lost'):.1%} "
            f"| {median(name, 'stop'):.1f} ms |"
        )


if __name__ == "__main__":
    main()
