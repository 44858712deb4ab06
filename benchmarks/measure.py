"""One run of one loader, in a process of its own."""

from __future__ import annotations

import gc
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from catalogue import WORKLOADS
from contestants import Ways
from workloads import Workload

_CONTEXT = multiprocessing.get_context("forkserver")
SETTLING_SECONDS = 2.0


class Run(NamedTuple):
    rate: float  # rows a second
    cpu: float  # seconds a row, with worker processes
    memory: float  # bytes at the peak, beyond the dataset
    first: float  # seconds from making the loader to its first batch


def preload(modules: list[str]) -> None:
    """Every run starts with the same modules loaded, and none pays to import them."""
    _CONTEXT.set_forkserver_preload(modules)


def call_apart(function: Callable[..., Any], *arguments: Any) -> Any:
    receiver, sender = _CONTEXT.Pipe(False)
    process = _CONTEXT.Process(target=_report, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.join()


def _report(sender: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    warnings.simplefilter("ignore")  # torch warns of more workers than cores
    multiprocessing.set_start_method("fork", force=True)  # and not the one that started this
    sender.send(function(*arguments))


def run_apart(name: str, ways: Callable[[Workload], Ways], way: str, warm_up: float = 0) -> Run:
    return call_apart(_run, name, ways, way, warm_up)


def _run(name: str, ways: Any, way: str, warm_up: float) -> Run:
    # One full collection of the preloaded libraries takes a third of a run, whoever sets it off.
    gc.freeze()
    workload = WORKLOADS[name]()
    workload.begin_run()
    make = ways(workload)[way]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status(os.getpid(), "VmRSS")
    made = time.perf_counter()
    epoch, workers = make(), [0]

    def noting_memory(batches: Iterable[Any]) -> Iterable[Any]:
        """Some workers last only for an epoch."""
        for number, batch in enumerate(batches):
            yield batch
            if number == workload.rows // workload.batch_size // 2:
                workers.append(_bytes_of_workers())

    if workload.wave:
        stretch = _Stretches(workload, epoch())
        first = stretch.read_until(made + SETTLING_SECONDS) - made
        consume, least = stretch.read_wave, 3
    else:
        first = _consume(workload, noting_memory(epoch()), workload.has_numbered_rows) - made
        consume, least = lambda: _consume(workload, epoch()), workload.least_seconds
    while time.perf_counter() - made < warm_up:
        consume()
    began, cpu, rows = time.perf_counter(), _cpu_seconds(), 0
    while (seconds := time.perf_counter() - began) < least:
        consume()
        rows += workload.wave or workload.rows
    memory = _status(os.getpid(), "VmHWM") - before + max(*workers, _bytes_of_workers())
    return Run(rows / seconds, (_cpu_seconds() - cpu) / rows, memory, first)


class _Stretches:
    """Reads parts of one long epoch, and checks that its rows come in order."""

    def __init__(self, workload: Workload, batches: Iterable[Any]) -> None:
        self._workload, self._batches, self._rows = workload, iter(batches), 0

    def _read(self) -> None:
        data, labels = next(self._batches)
        assert labels[0] == data[0, 0] == self._rows, "rows are missing or out of order"
        self._rows += len(labels)

    def read_until(self, deadline: float) -> float:
        """Says when the first batch came."""
        self._read()
        first = time.perf_counter()
        while time.perf_counter() < deadline:
            self._read()
        return first

    def read_wave(self) -> None:
        for _ in range(self._workload.wave // self._workload.batch_size):
            self._read()


def _consume(workload: Workload, batches: Iterable[Any], check_data: bool = False) -> float:
    """Check that the epoch holds every row once, and say when its first batch came."""
    labels, first = [], 0.0
    for data, own in batches:
        first = first or time.perf_counter()
        labels.append(own if type(own) is np.ndarray else np.array(own.numpy()))
        if check_data and data is not None and len(labels) % 16 == 1:
            assert np.array_equal(data[-1], workload[int(own[-1])][0]), "data and labels differ"
    found = np.concatenate(labels)
    found = np.sort(found) if workload.shuffle else found
    assert np.array_equal(found, workload.sorted_labels()), "rows are missing or out of order"
    return first


def children() -> list[int]:
    return [child.pid for child in psutil.Process().children()]


def _bytes_of_workers() -> int:
    """Only what they do not share with this process."""
    return sum(_mapped_bytes(pid, "Private_Dirty") for pid in children())


def _cpu_seconds() -> float:
    ids = children()
    try:
        fields = [Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split() for pid in ids]
    except (ProcessLookupError, FileNotFoundError):
        return _cpu_seconds()
    ticks = sum(int(own[11]) + int(own[12]) for own in fields)
    times = os.times()
    if children() != ids:  # one has ended meanwhile, and would count twice
        return _cpu_seconds()
    ended = times.children_user + times.children_system
    return time.process_time() + ended + ticks / os.sysconf("SC_CLK_TCK")


def _status(pid: int, key: str, file: str = "status") -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def _mapped_bytes(pid: int, *keys: str) -> int:
    try:
        return sum(_status(pid, key, "smaps_rollup") for key in keys)
    except (ProcessLookupError, FileNotFoundError):  # a helper that has just ended
        return 0


def proportional_bytes(pid: int) -> int:
    """Its PSS, without shared memory, which holds the batches in flight."""
    return _mapped_bytes(pid, "Pss_Anon", "Pss_File")
