"""`backend="auto"` moves to processes only where they give what threads would."""

import importlib
import os
import random
import sys
import threading
import time

import cloudpickle
import numpy as np
import pytest
from support import PATIENCE, assert_same, rows, source_of

import dataworkers as dw
from dataworkers.environment.machine import HAS_GIL, usable_cores
from dataworkers.options import Options
from dataworkers.stats import Counters
from dataworkers.tuning.monitor import Monitor

# As a script is, so that workers do not import `support`, whose variables differ in each process.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(Monitor, "processes_would_help", lambda *_: True)


class Items:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def interpreting(index):
    return sum(number * number % 7 for number in range(30_000)) + index


@pytest.mark.skipif(not HAS_GIL or usable_cores() < 2, reason="processes would not help")
def test_python_code_is_moved():
    deadline = time.monotonic() + PATIENCE
    with dw.Loader(Items(10**9, interpreting), 4, backend="auto") as loader:
        found = []
        while loader.stats().backend == "thread" or loader.stats().workers != usable_cores():
            assert time.monotonic() < deadline
            found.append(loader.get())
        found += loader.steps(12)
        assert loader.stats().backend == "process"
    assert np.diff(rows(found)).tolist() == [1] * (4 * len(found) - 1)


@pytest.mark.skipif(not HAS_GIL, reason="this Python has no GIL")
@pytest.mark.parametrize(("late", "probes", "grows"), [(4, 5, False), (0, 5, True), (19, 20, True)])
def test_threads_that_get_little_cpu_are_not_multiplied_while_the_gil_is_suspected(
    late, probes, grows, monkeypatch
):
    monkeypatch.setattr("time.process_time", lambda: 0.0)
    monitor = Monitor(Options(name="loader", workers=2, tuned=True, backend="auto"))
    monitor._clock, monitor._late_probes, monitor._probes = (1.0, None), late, probes
    starved = Counters(wait_seconds=1.0, running_seconds=2.0, running_tasks=2)
    assert (monitor.check(0.0, 0.0, starved, "thread") > 2) == grows


def test_cheap_and_waiting_code_stays_on_threads():
    for make in (int, lambda index: time.sleep(0.001) or index):
        with dw.Loader(Items(10**9, make), 4, backend="auto") as loader:
            while loader.stats().seconds < 0.4:
                loader.get()
            assert loader.stats().backend == "thread"


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream", "shards"])
def test_moving_changes_no_batch(at_once, kind, tmp_path):
    def note(value):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.001)  # quick batches are made in groups, which stay on threads
        return value + dw.rng().random()

    def make(**options):
        source = {"shards": dw.Shards([20, 40], range), "indexed": range(60)}.get(
            kind
        ) or source_of(kind, 60)
        return dw.Loader(source, 4, map=note, transform=np.negative, workers=1, **options)

    plain, moved = make(), make(backend="auto")
    for _ in range(2):
        assert_same(list(moved), list(plain))
    assert moved.stats().backend == "process"
    assert len(list(tmp_path.iterdir())) == 2


def stays(caplog, source, **options):
    loader = dw.Loader(source, 2, backend="auto", workers=2, buffer_batches=1, **options)
    with loader:
        found = list(loader)
    assert loader.stats().backend == "thread"
    assert caplog.text.count("stays on threads") == 1
    return found


def test_code_that_cannot_be_pickled_stays(at_once, caplog):
    lock = threading.Lock()
    assert rows(stays(caplog, Items(40, lambda n: n + lock.locked()))) == list(range(40))
    assert "lock" in caplog.text


def test_a_module_that_differs_in_a_process_stays(at_once, caplog, monkeypatch):
    monkeypatch.setattr(np, "offset", 5, raising=False)
    found = stays(caplog, Items(40, lambda n: n + getattr(np, "offset", 0)))
    assert rows(found) == list(range(5, 45))
    assert "a process gave other values" in caplog.text


@pytest.mark.parametrize("change", ["", "LABELS[39] = -1", "Rare.index = 39", "label = abs"])
def test_a_variable_that_only_a_rare_item_needs_is_seen(
    at_once, caplog, tmp_path, monkeypatch, change
):
    (tmp_path / "labels.py").write_text(
        "LABELS = dict(enumerate(range(40)))\n"
        "class Rare: index = None\n"
        "def label(n): return n\n"
        "def make(n): return -1 if n == Rare.index else label(LABELS[n])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "labels", raising=False)
    labels = importlib.import_module("labels")
    exec(change, vars(labels))
    with dw.Loader(
        range(40), 2, map=labels.make, backend="auto", workers=1, buffer_batches=1
    ) as loader:
        assert rows(loader) == list(map(labels.make, range(40)))
    assert loader.stats().backend == ("thread" if change else "process")
    assert ("has changed since it was imported" in caplog.text) == bool(change)


def test_a_generator_that_is_rarely_drawn_from_stays(at_once, caplog):
    own = random.Random(0)
    stays(caplog, Items(40, lambda n: own.random() if n == 39 else 0.0))
    assert "variable own is a random generator" in caplog.text


def test_global_draws_stay(at_once, caplog):
    stays(caplog, Items(40, lambda _: random.random()))
    assert "global random generator" in caplog.text


def test_an_item_that_fails_only_in_a_process_is_not_skipped(at_once, caplog):
    parent = os.getpid()

    def make(index):
        if index == 7 or (index == 31 and os.getpid() != parent):
            raise ValueError(index)
        return index

    found = stays(caplog, Items(40, make), max_skips=5)
    assert rows(found) == [number for number in range(40) if number != 7]
    assert "item 31 failed only in a process" in caplog.text


def test_each_epoch_is_checked_again(at_once, monkeypatch):
    source = Items(20, lambda n: n + getattr(np, "offset", 0))
    with dw.Loader(source, 2, backend="auto", workers=1, buffer_batches=1) as loader:
        assert (rows(loader), loader.stats().backend) == (list(range(20)), "process")
        monkeypatch.setattr(np, "offset", 5, raising=False)
        assert (rows(loader), loader.stats().backend) == (list(range(5, 25)), "thread")


def test_a_fetcher_never_moves(at_once):
    loader = dw.Loader(source_of("fetcher", 20), 2, backend="auto", workers=1)
    assert (rows(loader), loader.stats().backend) == (list(range(20)), "thread")
