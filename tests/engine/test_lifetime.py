import contextlib
import gc
import os
import queue
import signal
import subprocess
import sys
import sysconfig
import threading
import weakref

import numpy as np
import pytest
from support import (
    ENVIRONMENT,
    KINDS,
    PATIENCE,
    Gate,
    Items,
    failing_at,
    holding_at,
    in_thread,
    rows,
    run_script,
    script_command,
    source_of,
    until,
    wait_until_blocked,
    wait_until_idle,
    worker_threads,
)

import dataworkers as dw
from dataworkers.core.limits import Limits
from dataworkers.environment.wakeup import Wakeup
from dataworkers.rows.cutter import JoinRows
from dataworkers.sources.fetcher import _CallLog, _ChunkReader
from dataworkers.streams.log import StreamLog
from dataworkers.streams.stream import Stream

pytestmark = pytest.mark.threads_too


def hold_first_call(monkeypatch, owner, name, gate):
    """Returns a list, which gets the thread that is held."""
    threads, method = [], getattr(owner, name)

    def held(*arguments):
        if not threads:
            threads.append(threading.current_thread())
            gate.hold()
        return method(*arguments)

    monkeypatch.setattr(owner, name, held)
    return threads


@pytest.mark.threads
@pytest.mark.parametrize(("kind", "log_type"), [("stream", StreamLog), ("fetcher", _CallLog)])
def test_a_dropped_schedule_that_runs_late_does_not_disturb_the_next(kind, log_type, monkeypatch):
    gate = Gate()
    late = hold_first_call(monkeypatch, log_type, "__init__", gate)
    loader = dw.Loader(source_of(kind, 300), 2, workers=1, buffer_batches=1, timeout=PATIENCE)
    loader.start()
    gate.wait_for()
    loader.batch_size = 3
    first = loader.get()
    gate.open()
    late[0].join(PATIENCE)
    assert rows([first, *loader]) == list(range(300))


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["thread", "fork"])
def test_the_reader_of_an_epoch_that_was_left_does_not_end_the_next(kind, monkeypatch):
    gate = Gate()
    late = hold_first_call(monkeypatch, Stream, "open", gate)
    loader = dw.Loader(source_of("stream", 3000), 2, workers=1, backend=kind, buffer_batches=1)
    loader.start()
    gate.wait_for()
    loader.set_epoch(1)
    first = loader.get()
    gate.open()
    late[0].join(PATIENCE)
    assert rows([first, *loader]) == list(range(3000))


@pytest.mark.threads
def test_a_generator_goes_on_after_a_slow_read_during_which_the_work_was_dropped(gate):
    loader = dw.Loader(source_of("stream", 200, holding_at(2, gate)), 2, workers=2)
    loader.start()
    gate.wait_for()
    with np.errstate(all="ignore"):  # Other settings make it begin the work ahead again.
        batches = iter(loader)
        first = next(batches)
        gate.open()
        assert rows([first, *batches]) == list(range(200))


def test_a_generator_that_is_closed_too_early_does_not_pass_for_its_end():
    loader = dw.Loader(source_of("stream", 200), 2, workers=0)
    loader.get()
    loader._controller.pipeline.stream.close()
    with pytest.raises(RuntimeError, match="closed before its end"):
        list(loader)


@pytest.mark.threads
@pytest.mark.parametrize("kind", KINDS)
def test_stop_with_full_queues_and_nobody_reading(kind):
    loader = dw.Loader(source_of(kind, 10**6), 2, workers=4)
    loader.start()
    loader.start()
    assert len(worker_threads()) == 4 + 1 + (kind == "stream")  # for the schedule, and to read
    wait_until_idle(loader)
    assert loader.stop() is True
    assert not worker_threads()
    assert loader.stop() is True
    with pytest.raises(dw.Stopped):
        loader.get()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("restart", [False, True])
def test_stop_from_another_thread_wakes_every_consumer(workers, restart):
    loader = dw.Loader(dw.Fetcher(lambda *_: None), 2, workers=workers)
    consumers = [in_thread(loader.get), in_thread(loader.get)]
    wait_until_blocked(loader, 2)
    assert loader.stop()
    if restart:
        loader.start()
    for consumer in consumers:
        assert isinstance(consumer.exception(20), dw.Stopped)


@pytest.mark.threads
def test_stop_names_the_workers_that_are_stuck(gate, caplog):
    loader = dw.Loader(dw.Fetcher(lambda *_: gate.hold()), 2, workers=8, name="stuck")
    loader.start()
    gate.wait_for(8)
    assert loader.stop(timeout=0.05) is False
    assert all(f"dataworkers-stuck-{number} is in fetch" in caplog.text for number in range(8))
    gate.open()
    assert loader.stop() is True


@pytest.mark.threads
def test_a_worker_may_stop_its_own_loader():
    loader = dw.Loader(Items(4, lambda _: loader.stop()), 2, workers=1)
    with pytest.raises(dw.Stopped):
        loader.get()


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("patience", [0, 5])
def test_stopping_after_every_batch_loses_nothing(kind, workers, patience):
    loader = dw.Loader(source_of(kind, 90), 3, workers=workers)
    found = []
    for batch in loader:
        found += batch.tolist()
        loader.stop(patience)
        loader.start()
    in_order = kind != "fetcher" or workers < 2
    assert (found if in_order else sorted(found)) == list(range(90))


@pytest.mark.threads
def test_a_late_worker_cannot_pollute_the_next_run(gate):
    first = [True]

    def make(index):
        if first and first.pop():
            gate.hold()
            return -1
        return index

    loader = dw.Loader(Items(6, make), 1, workers=1)
    loader.start()
    gate.wait_for()
    assert not loader.stop(0)
    loader.start()
    found = [loader.get()]
    gate.open()
    assert rows([*found, *loader]) == list(range(6))


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["stream", "fetcher"])
def test_rows_of_a_call_that_outlasts_a_stop_keep_their_place(kind, gate):
    loader = dw.Loader(source_of(kind, 6, holding_at(2, gate)), 1, workers=1)
    loader.start()
    gate.wait_for()
    assert not loader.stop(0)
    loader.start()
    wait_until_idle(loader, held=kind == "stream")  # whose new reader waits for the old one
    gate.open()
    assert rows(loader) == list(range(6))


@pytest.mark.threads
@pytest.mark.parametrize("workers", [0, 3])
def test_a_worker_context_is_entered_and_left_on_its_worker(workers):
    events = []

    @contextlib.contextmanager
    def context(worker_id):
        events.append(("enter", worker_id, threading.get_ident()))
        yield worker_id, threading.get_ident()
        events.append(("exit", worker_id, threading.get_ident()))

    def check(index):
        return dw.context().resource == (dw.context().worker_id, threading.get_ident())

    with dw.Loader(Items(20, check), 2, workers=workers, worker_context=context) as loader:
        assert all(rows(loader) + rows(loader))
    entered = sorted(event[1:] for event in events if event[0] == "enter")
    assert [worker_id for worker_id, _ in entered] == list(range(max(workers, 1)))
    assert sorted(event[1:] for event in events if event[0] == "exit") == entered


@pytest.mark.threads
@pytest.mark.slow
def test_breaking_and_dropping_500_loaders_leaks_nothing(no_gc):
    closed, alive = [], weakref.WeakSet()

    class Row:
        pass

    def endless():
        try:
            while True:
                alive.add(row := Row())
                yield row
        finally:
            closed.append(True)

    for _ in range(500):
        loader = dw.Loader(endless, 2, workers=2)
        for batch in loader:  # noqa: B007
            wait_until_idle(loader)
            break
        del loader, batch
    until(lambda: not worker_threads() and len(closed) == 500 and not alive)


def test_a_loader_that_failed_leaves_no_workers():
    error = ValueError()
    loader = dw.Loader(Items(100, failing_at({3}, lambda _: error)), 2)
    with pytest.raises(ValueError):
        list(loader)
    until(lambda: not worker_threads())


def test_a_loop_keeps_its_loader_running():
    loop = iter(dw.Loader(range(100), 1))
    assert not worker_threads()
    assert rows(loop) == list(range(100))


@pytest.mark.threads
@pytest.mark.parametrize("kind", KINDS)
def test_idle_workers_sleep_with_no_timer(kind):
    def pauses():
        frames = sys._current_frames()
        return [frames[thread.ident].f_locals.get("seconds", 0) for thread in worker_threads()]

    with dw.Loader(source_of(kind, 1000), 2, workers=3) as loader:
        wait_until_idle(loader)
        # A worker says that it is idle a moment before it sleeps.
        until(lambda: pauses() == [None] * (3 + 1 + (kind == "stream")))


@pytest.mark.parametrize("ending", ["print(loader.stop(timeout=0.1))", "print(False)"])
def test_the_interpreter_exits_although_workers_are_stuck(ending):
    result = run_script(f"""
        stuck = threading.Semaphore(0)
        fetch = lambda *_: (stuck.release(), threading.Event().wait())
        loader = dw.Loader(dw.Fetcher(fetch), 2, workers=8)
        loader.start()
        for _ in range(8):
            stuck.acquire()
        {ending}
    """)
    assert (result.returncode, result.stdout) == (0, "False\n")


def test_worker_contexts_are_left_at_exit():
    result = run_script("""
        import contextlib
        @contextlib.contextmanager
        def context(worker_id):
            yield
            print("left")
        loader = dw.Loader(range(99), workers=1, worker_context=context)
        loader.get()
    """)
    assert (result.stdout, result.stderr) == ("left\n", "")


def test_ctrl_c_during_the_wait_is_prompt_and_loses_nothing():
    code = """
        go = threading.Event()
        def chunk(index):
            if index == 3:
                while not loader._controller.runner.consumers or len(found) < 2:
                    time.sleep(0.001)
                print("waiting", flush=True)
                go.wait()
            return np.array([index])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loader, found = dw.Loader(dw.Chunks(chunk, 6), 2, workers=1, backend="thread"), []
        try:
            for batch in loader:
                found += batch.tolist()
        except KeyboardInterrupt:
            go.set()
        print(found + [row for batch in loader for row in batch.tolist()])
    """
    with subprocess.Popen(
        script_command(code), env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "waiting\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=20)[0] == "[0, 1, 2, 3, 4, 5]\n"
        finally:
            child.kill()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_works_afresh_or_refuses():
    result = run_script("""
        loaders = [
            dw.Loader(range(6), 2),
            dw.Loader(range(6), 2, sampler=[5, 4, 3, 2, 1, 0]),
            dw.Loader(lambda: iter(range(6)), 2),
            dw.Loader(dw.Fetcher(lambda *_: np.ones(2, int)), 2),
            dw.Loader(iter(range(6)), 2),
        ]
        for loader in loaders:
            loader.get()
        held, done = threading.Event(), threading.Event()
        def hold():
            with loaders[0]._controller.epochs.current.prefetcher._lock:
                held.set()
                done.wait()
        threading.Thread(target=hold).start()
        held.wait()
        if not os.fork():
            for loader in loaders:
                try:
                    print(loader.get(10).tolist(), flush=True)
                except RuntimeError as error:
                    print("forked" in str(error), flush=True)
            os._exit(not dw.global_coordinator.stop())
        done.set()
        print(os.wait()[1], loaders[0].get().tolist(), loaders[4].get().tolist())
    """)
    assert result.stdout == "[2, 3]\n[3, 2]\n[2, 3]\n[1, 1]\nTrue\n0 [2, 3] [2, 3]\n"


def test_importing_starts_no_thread_and_imports_no_framework():
    result = run_script("""
        from dataworkers.caffe2 import data_workers, parallel_workers, timeout_guard, workspace
        print(threading.active_count(), {"torch", "jax", "ray"} & set(sys.modules))
    """)
    assert result.stdout == "1 set()\n"


def test_a_loader_whose_functions_refer_to_it_is_collected():
    class Owner:
        def __init__(self):
            self.loader = dw.Loader(self.numbers, 2, map=self.double, workers=2)

        def numbers(self):
            yield from range(1000)

        def double(self, number):
            return 2 * number

    Owner().loader.get()
    until(lambda: gc.collect() >= 0 and not worker_threads())


def test_ctrl_c_while_a_thread_starts_comes_after_it_and_loses_nothing():
    done = run_script("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        start = threading.Thread.start
        def interrupted(thread):
            threading.Thread.start = start
            signal.raise_signal(signal.SIGINT)
            start(thread)
            print("started")
        threading.Thread.start = interrupted
        loader = dw.Loader(range(3), 3, workers=2)
        try:
            loader.get()
        except KeyboardInterrupt:
            print(loader.get())
    """)
    assert done.stdout == "started\n[0 1 2]\n", done.stderr


def test_a_lock_that_ctrl_c_left_held_is_given_back():
    loader = dw.Loader(range(100), 1, workers=2)
    loader.get()
    loader._controller.epochs.current.prefetcher._lock.acquire()
    assert len([loader.get(20) for _ in range(99)]) == 99


@pytest.mark.threads
def test_a_stop_wakes_the_consumer_rather_than_leave_it_to_its_timer(gate, monkeypatch):
    sleep = Wakeup.sleep
    monkeypatch.setattr(Wakeup, "sleep", lambda wakeup, seconds: sleep(wakeup, None))
    loader = dw.Loader(Items(2, holding_at(0, gate)), workers=1)
    read = in_thread(loader.get)
    gate.wait_for()
    wait_until_blocked(loader)
    loader.stop(0)
    assert isinstance(read.exception(10), dw.Stopped)


def test_a_thread_that_cannot_be_added_leaves_the_loader_able_to_go_on(monkeypatch):
    loader = dw.Loader(range(100), 1, workers=1)
    first = loader.get()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loader._controller.set_workers(2)
    assert [*first, *(loader.get(5)[0] for _ in range(99))] == list(range(100))


@pytest.mark.threads
@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="without the GIL, the thread that made an object frees it when Python chooses",
)
def test_an_abandoned_epoch_is_not_freed_under_the_lock():
    class Noting:
        def __del__(self):
            locked.append(lock._is_owned())

    locked = []
    loader = dw.Loader(range(4), 1, transform=lambda _: Noting(), prefetch_next_epoch=True)
    loader.start()
    lock = loader._controller.epochs.current.prefetcher._lock
    next(iter(loader))
    wait_until_idle(loader)
    list(loader)
    until(lambda: len(locked) >= 8)
    assert not any(locked)


def test_the_exit_is_silent_when_it_interrupts_a_finaliser():
    done = run_script("""
        freeing = threading.Event()

        class Slow:
            def __del__(self):
                freeing.set()
                while True:
                    sum(range(1000))

        def chunk(index):
            Slow()
            return np.zeros(1)

        loader = dw.Loader(dw.Chunks(chunk, 1), 1, workers=1, backend="thread")
        loader.start()
        freeing.wait()
    """)
    assert done.returncode == 0
    assert "Traceback" not in done.stderr


def test_a_busy_thread_of_the_users_does_not_hold_up_the_exit():
    done = run_script("""
        import atexit, sys, threading, time
        from dataworkers.engine import lifetime
        from dataworkers.environment import threads

        def compute():
            while True:
                sum(range(1000))

        arrived, looks, join_by = threading.Event(), [], threads.join_by
        threads.join_by = lambda *given: looks.append(1) or join_by(*given)
        threading.Thread(target=compute, daemon=True).start()
        wait = lambda _: arrived.set() or time.sleep(100)
        loader = dw.Loader(range(1), map=wait, workers=1, backend="thread")
        loader.start()
        arrived.wait()
        lifetime._stop_at_exit()
        print(len(looks) < 5 or sys.platform != "linux")
    """)
    assert done.stdout == "True\n"


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["stream", "shards", "mix", "pack", "buckets", "fetcher"])
def test_rows_that_were_read_ahead_are_freed_without_the_collector(kind, no_gc):
    alive = weakref.WeakSet()

    def sample(*_):
        alive.add(row := threading.Event())  # A library's object is not copied.
        return {"tokens": np.arange(3), "row": row}

    shards = dw.Shards(range(9), lambda _: map(sample, range(999)))
    loader = {
        "stream": lambda: dw.Loader(lambda: map(sample, range(999)), 2, shuffle=9),
        "shards": lambda: dw.Loader(shards, 2, shuffle=99),
        "mix": lambda: dw.Loader(dw.Mix({"a": shards, "b": shards}), 2),
        "pack": lambda: dw.Loader(shards, batching=dw.Pack(2, 8)),
        "buckets": lambda: dw.Loader(shards, batching=dw.Buckets(lambda _: 3, 8, pool=9)),
        "fetcher": lambda: dw.Loader(dw.Fetcher(sample)),
    }[kind]()
    loader.get()
    wait_until_idle(loader)
    assert alive
    del loader
    until(lambda: not alive)


@pytest.mark.threads
def test_a_fetchers_last_worker_may_retire_as_the_schedule_looks_for_the_end(monkeypatch):
    has_looked, has_retired = threading.Event(), threading.Event()

    class Retired(set):
        def issuperset(self, workers):
            answer = super().issuperset(workers)
            if self == {0}:
                has_looked.set()
                assert has_retired.wait(PATIENCE)
            return answer

    class Log(_CallLog):
        def __init__(self):
            super().__init__()
            self.retired = Retired()

        def accept(self, worker, future):
            super().accept(worker, future)
            if worker == 1:
                has_retired.set()

    def fetch(worker_id, batch_size):
        assert worker_id == 0 or has_looked.wait(PATIENCE)
        raise dw.EndOfData

    monkeypatch.setattr("dataworkers.sources.fetcher._CallLog", Log)
    with dw.Loader(dw.Fetcher(fetch), 8) as loader, pytest.raises(dw.EndOfData):
        loader.get(PATIENCE)
    assert has_looked.is_set()


def waiting_fetcher(chunks, calls):
    def fetch(worker_id, batch_size):
        calls.append(worker_id)
        if (chunk := chunks.get()) is None:
            raise dw.EndOfData
        return chunk

    return dw.Fetcher(fetch)


@pytest.mark.threads
def test_rows_that_come_as_a_fetcher_is_asked_leave_its_worker_free_to_transform(monkeypatch):
    chunks, calls, ask = queue.SimpleQueue(), [], _ChunkReader._ask

    def late(reader, *arguments, **options):
        log = reader._log
        if not threading.current_thread().name.endswith("schedule") or log.count == 2:
            return ask(reader, *arguments, **options)
        if not log.count:
            ask(reader, *arguments, **options)
            chunks.put(np.arange(4))
            return until(lambda: len(calls) == 2)
        chunks.put(np.arange(4, 8))
        until(lambda: reader._has_news)
        ask(reader, *arguments, **options)
        return until(lambda: not log.calling or len(calls) == 3)

    monkeypatch.setattr(_ChunkReader, "_ask", late)
    source = waiting_fetcher(chunks, calls)
    with dw.Loader(source, 8, workers=1, transform=np.negative, buffer_batches=1) as loader:
        try:
            assert loader.get(PATIENCE).tolist() == [-row for row in range(8)]
        finally:
            chunks.put(None)


@pytest.mark.threads
def test_a_slow_join_does_not_wait_for_a_fetcher_that_is_blocked(monkeypatch):
    monkeypatch.setattr("dataworkers.work.batches._MOST_SECONDS", -1)
    monkeypatch.setattr(Limits, "batches_in_task", 4)
    chunks, calls, make = queue.SimpleQueue(), [], JoinRows.make

    def once_blocked(*arguments):
        until(lambda: len(calls) == 3)
        return make(*arguments)

    monkeypatch.setattr(JoinRows, "make", once_blocked)
    monkeypatch.setattr(Limits, "demand", 4)
    chunks.put(np.arange(32))
    with dw.Loader(waiting_fetcher(chunks, calls), 8) as loader:
        try:
            assert rows([loader.get(PATIENCE) for _ in range(4)]) == list(range(32))
        finally:
            chunks.put(None)
            chunks.put(None)


@pytest.mark.threads
@pytest.mark.parametrize("action", ["get", "stop"])
def test_ctrl_c_in_a_look_at_a_thread_does_not_make_its_worker_pass_for_ended(action, gate):
    loader = dw.Loader(source_of("indexed", 8, holding_at(0, gate)), 2, workers=1)
    loader.start()
    gate.wait_for()
    thread = loader._controller.runner.pool.workers[0].thread

    def strike(frame, event, argument):
        if event == "c_return" and frame.f_locals.get("self") is thread:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(strike)
        try:
            getattr(loader, action)(0.01)
        finally:
            sys.setprofile(None)
    assert not loader.stop(0.01)
    gate.open()
    assert loader.stop(PATIENCE)
