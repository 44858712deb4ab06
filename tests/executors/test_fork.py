"""What is particular to backend="fork". test_conformance.py has what all back ends share."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import threading

import numpy as np
import pytest
from support import (
    ENVIRONMENT,
    in_thread,
    installed,
    is_running,
    rows,
    run_script,
    script_command,
    until,
)

import dataworkers as dw


def forking(source, size=2, **options):
    return dw.Loader(source, size, **{"backend": "fork", "workers": 2, "timeout": 20, **options})


def test_nothing_is_pickled_and_local_classes_come_back_as_themselves():
    lock = threading.Lock()

    @dataclasses.dataclass
    class Pair:
        number: int
        pid: int

        def uses_a_lock(self):
            return lock

    batches = list(forking(range(8), map=lambda n: Pair(n, os.getpid())))
    assert {type(batch) for batch in batches} == {Pair}
    assert rows(batch.number for batch in batches) == list(range(8))
    assert os.getpid() not in rows(batch.pid for batch in batches)


def test_each_epoch_sees_the_source_as_it_is_then(tmp_path):
    @contextlib.contextmanager
    def context(worker_id):
        (tmp_path / str(os.getpid())).touch()
        yield
        (tmp_path / str(os.getpid())).unlink()

    source = list(range(8))
    loader = forking(source, worker_context=context)
    assert loader.dataset is source
    for epoch in range(3):
        source[0] = epoch
        assert rows(loader) == [epoch, *range(1, 8)]
    assert loader.stop()
    assert list(tmp_path.iterdir()) == []


def test_it_is_refused_where_there_is_no_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(ValueError, match="a system that can fork"):
        forking(range(4))


@pytest.mark.threads
@pytest.mark.parametrize("where", ["map", "worker_context"])
def test_a_fork_waits_for_another_loaders_threads_to_leave_their_locks(where):
    lock, inside = threading.Lock(), threading.Event()

    def locked(number):
        with lock:
            return number

    def locked_until_held(number):
        with lock:
            inside.set()
            until(lambda: busy._controller.runner.pool._holds or has_forked)
            return number

    has_forked = False
    code = {
        "map": locked_until_held,
        "worker_context": lambda n: contextlib.nullcontext(locked_until_held(n)),
    }
    busy = dw.Loader(range(4), 2, workers=1, **{where: code[where]})
    with busy:
        assert inside.wait(10)
        with forking(range(8), map=locked, timeout=5) as loader:
            has_forked = True
            assert rows(loader) == list(range(8))
        assert rows(busy) == list(range(4))


def test_workers_outlive_the_thread_that_forked_them():
    loader = forking(range(100))
    assert in_thread(loader.get).result(10).tolist() == [0, 1]
    assert rows(loader.steps(49)) == list(range(2, 100))


def test_a_source_made_of_earlier_batches_stays_whole_when_those_are_dropped():
    first = forking(range(64), 1, map=lambda n: np.full(2**15, n), buffer_batches=2)
    kept = [first.get()]
    with forking(range(64), 1, map=lambda _: kept[0][0, 0], buffer_batches=2) as second:
        kept.clear()
        for _ in first.steps(63):
            assert second.get().tolist() == [0]


def test_a_fork_does_not_wait_for_torchs_threads():
    installed("torch")
    done = run_script("""
        import torch
        torch.set_num_threads(4)
        work = lambda n: float((torch.ones(1000, 1000) + n).mean())
        work(0)
        print(*next(iter(dw.Loader(range(4), 4, map=work, backend="fork", workers=2, timeout=9))))
    """)
    assert done.stdout.split() == ["1.0", "2.0", "3.0", "4.0"], done.stderr


def test_busy_workers_end_with_a_killed_parent():
    code = """
        def stuck(n):
            os.write(1, b"%10d" % os.getpid())
            sum(range(10**12))  # with the GIL held
        loader = dw.Loader(range(2), 1, map=stuck, backend="fork", workers=2)
        threading.Thread(target=loader.get).start()
    """
    with subprocess.Popen(script_command(code), env=ENVIRONMENT, stdout=subprocess.PIPE) as parent:
        workers = [int(parent.stdout.read(10)) for _ in range(2)]
        parent.kill()
    try:
        until(lambda: not any(map(is_running, workers)))
    finally:
        for pid in filter(is_running, workers):
            os.kill(pid, signal.SIGKILL)


def test_a_killed_worker_is_named_with_its_item_or_replaced():
    def fatal(number):
        return os.kill(os.getpid(), signal.SIGKILL) if number == 5 else number

    with pytest.raises(dw.WorkerError, match=r"SIGKILL.* map of item 5"):
        rows(forking(range(8), map=fatal))
    loader = forking(range(8), map=fatal, max_skips=1)
    assert rows(loader) == [0, 1, 2, 3, 4, 6, 7]


def test_a_program_that_closes_its_output_and_forks():
    done = run_script("""
        def noisy(number):
            os.write(1, b"x" * 64)
            return np.zeros(2**17, np.uint8)

        os.close(1)
        with dw.Loader(range(99), 1, map=noisy, backend="fork", workers=1) as loader:
            first = loader.get()
            if not (child := os.fork()):
                sys.exit()
            os.waitpid(child, 0)
            batches = [first, *loader.steps(98)]
            assert not any(batch.any() for batch in batches), "a print went into a batch"
        sys.stderr.write("survived")
    """)
    assert done.stderr.endswith("survived"), done.stderr


def test_writing_to_a_dead_worker_does_not_kill_a_program_that_allows_sigpipe():
    done = run_script("""
        import socket
        from dataworkers.executors.channel import Channel

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        own, workers = socket.socketpair()
        workers.close()
        Channel(own, print).send("a task")
    """)
    assert "BrokenPipeError" in done.stderr


def test_a_fetcher_that_is_a_method_keeps_its_place_across_many_stops():
    result = run_script("""
        class Counter:
            count = 0

            def fetch(self, worker_id, batch_size):
                self.count += 1
                return np.array([self.count]), np.array([Counter().fetch])

        loader = dw.Loader(dw.Fetcher(Counter().fetch), 1, workers=1, backend="fork")
        for step in range(5):
            with loader:
                assert [loader.get()[0].item() for _ in range(20)][0] == 20 * step + 1
    """)
    assert result.returncode == 0, result.stderr
