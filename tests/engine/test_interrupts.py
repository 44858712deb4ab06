"""Ctrl-C at each call that the library makes, as a loop begins, runs and ends."""

import asyncio
import gc
import itertools
import os
import signal
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import (
    PATIENCE,
    counting_fetcher,
    in_thread,
    rows,
    run_script,
    source_of,
    wait_until_idle,
)

import dataworkers as dw
from dataworkers.engine import lifetime
from dataworkers.executors import multiprocessing_worker

# Python prints and drops what is raised in a generator that it is freeing.
pytestmark = [
    pytest.mark.threads_too,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(autouse=True)
def usual_handler():
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)


def interrupted(action, call, within, moment="call"):
    """Whether it got as far as that call, counting those under a function named `within`."""
    calls, struck = itertools.count(), []

    def profile(frame, event, argument):
        outer = frame
        while outer is not None and outer.f_code.co_qualname != within:
            outer = outer.f_back
        if event == moment and outer is not None and next(calls) == call:
            struck.append(True)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(struck)


def each_call(check):
    assert len(list(itertools.takewhile(check, itertools.count()))) > 5


def add_one_in_place(row):
    row += 1
    return row


SOURCES = {
    "stream": lambda: {"source": lambda: (np.array(n) for n in range(3)), "map": add_one_in_place},
    "iterable": lambda: {"source": {1, 2, 3}},
    "sampler": lambda: {"source": range(5), "sampler": [1, 2, 3]},
    "shards": lambda: {"source": dw.Shards([4], lambda stop: range(1, stop)), "splits": 1},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_with_no_workers_nothing_is_lost_or_mapped_twice(kind):
    stride = 11 if kind == "shards" else 5

    def check(call):
        loader, found = dw.Loader(batch_size=2, workers=0, timeout=PATIENCE, **SOURCES[kind]()), []
        struck = interrupted(
            lambda: found.append(loader.get()), stride * call, "WorkerPool.as_worker"
        )
        if kind == "sampler":  # one that was interrupted asks for this
            loader.load_state_dict(loader.state_dict())
        assert rows([*found, *loader]) == [1, 2, 3]
        return struck

    each_call(check)


def test_with_no_workers_a_fetcher_keeps_the_rows_that_it_has_given():
    def check(call):
        fetcher = dw.Fetcher(counting_fetcher(1, 4))
        loader, found = dw.Loader(fetcher, 2, workers=0, timeout=PATIENCE), []
        struck = interrupted(lambda: found.append(loader.get()), call, "RowCutter._task")
        assert rows([*found, *loader]) == [0, 1, 2, 3]
        return struck

    each_call(check)


def test_with_no_workers_an_iterator_fails_rather_than_lose_rows():
    loader = dw.Loader(iter(np.ones((9, 2))), 2, workers=0)
    loader.get()
    assert interrupted(loader.get, 0, "checksum")
    with pytest.raises(dw.WorkerError, match="Ctrl-C interrupted"):
        loader.get()


def test_with_no_workers_another_thread_can_read_afterwards():
    def check(call):
        loader = dw.Loader(range(4), 2, workers=0, timeout=5)
        assert interrupted(loader.get, call, "WorkerPool.as_worker", "c_return")
        assert in_thread(lambda: rows(loader)).result(PATIENCE) == [0, 1, 2, 3]

    for call in range(6):
        check(call)


@pytest.mark.threads
def test_idle_workers_are_woken_for_a_new_epoch():
    loader = dw.Loader(range(2), 2, workers=1, timeout=5)

    def check(call):
        assert rows(loader) == [0, 1]
        wait_until_idle(loader)
        loader.rewind()
        return interrupted(loader.start, call, "Controller._prefetch")

    each_call(check)


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_workers_that_were_starting_give_every_row_and_then_stop(kind):
    def check(call):
        loader = dw.Loader(source_of(kind, 4), 2, workers=2, timeout=5)
        struck = interrupted(loader.start, call, "Controller._start_workers")
        assert rows(loader) == [0, 1, 2, 3]
        assert loader.stop(PATIENCE)
        return struck

    each_call(check)


def test_workers_that_were_held_for_a_fork_are_let_go(monkeypatch):
    monkeypatch.setattr(lifetime, "_tracked", weakref.WeakKeyDictionary())  # without other tests'
    loader = dw.Loader(range(2), 2, workers=1, timeout=5)

    def hold():
        with lifetime.quiet():
            pass

    def check(call):
        assert rows(loader) == [0, 1]
        return interrupted(hold, call, "ExitStack.__exit__")

    each_call(check)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_a_timeout_that_passes_during_another_signals_handler_still_ends_the_wait():
    done = run_script("""
        from dataworkers.environment.wakeup import Wakeup

        for _ in range(100):  # these pass as the call begins
            Wakeup().sleep(1e-7)
        loader = dw.Loader(range(1), map=lambda _: threading.Event().wait(), workers=1)
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.2))
        loader.start()
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            loader.get(0.1)
        except dw.FetchTimeout:
            os._exit(7)
    """)
    assert done.returncode == 7, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_fork_that_is_being_replaced_leaves_nothing_behind():
    def held():
        gc.collect()
        shared = Path("/proc/self/maps").read_text().count("memfd:dataworkers")
        return shared, len(os.listdir("/proc/self/fd"))

    before = held()
    loader = dw.Loader(range(1), 1, workers=2, backend="fork")
    for call in range(0, 200, 10):
        assert interrupted(lambda: rows(loader), call, "Controller._start_workers")
    assert loader.stop(PATIENCE)
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_a_loop_that_was_beginning_keeps_its_epoch():
    def check(call):
        loader = dw.Loader(range(4), 2, workers=0)
        loop = iter(loader)
        struck = interrupted(lambda: next(loop), call, "Controller.begin_loop", "c_return")
        assert not struck or (loader.epoch, rows(loader), loader.epoch) == (0, [0, 1, 2, 3], 1)
        return struck

    each_call(check)


def test_with_no_workers_an_interrupted_async_call_ends_before_the_next_begins(monkeypatch):
    monkeypatch.setattr("dataworkers.executors.awaiting._CANCEL_SECONDS", PATIENCE)
    began, events = threading.Event(), []

    async def first_is_interrupted(number):
        events.append("began")
        if not began.is_set():
            began.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.to_thread(dw.rng().random)
                events.append("ended")
        return dw.rng().random()

    loader = dw.Loader(range(1), map=first_is_interrupted, workers=0)
    with pytest.raises(KeyboardInterrupt):
        loader.get()
    assert loader.get() == dw.Loader(range(1), map=lambda _: dw.rng().random()).get()
    assert events == ["began", "ended", "began"]


def test_with_no_workers_the_thread_of_an_interrupted_call_takes_no_draw_from_the_next():
    began, retried, has_drawn = (threading.Event() for _ in range(3))

    def draw():
        if began.is_set():
            retried.set()
            assert has_drawn.wait(PATIENCE)
            return dw.rng().random()
        began.set()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert retried.wait(PATIENCE)
        drawn = dw.rng().random()
        has_drawn.set()
        return drawn

    async def on_a_thread(number):
        return await asyncio.to_thread(draw)

    loader = dw.Loader(range(1), map=on_a_thread, workers=0)
    with pytest.raises(KeyboardInterrupt):
        loader.get()
    assert loader.get() == dw.Loader(range(1), map=lambda _: dw.rng().random()).get()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_stack_that_nobody_reads_does_not_block_its_worker(monkeypatch):
    def started_deep(levels):
        return started_deep(levels - 1) if levels else loader.get()

    def interrupt(process, number):
        send_signal(process, number)
        raise KeyboardInterrupt

    loader = dw.Loader(range(99), 1, workers=1, backend="fork", buffer_batches=1)
    started_deep(80)  # the fork's stack then has more lines than its socket holds
    wait_until_idle(loader)
    send_signal = multiprocessing_worker._AsPopen.send_signal
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(multiprocessing_worker._AsPopen, "send_signal", interrupt)
        loader._controller.runner.pool.workers[0].executor._worker.stack()
    assert [loader.get(PATIENCE).item() for _ in range(3)] == [1, 2, 3]
