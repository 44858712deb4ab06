"""Memory stays within its bounds, and deadlines hold, whatever the samples are."""

import collections
import itertools
import threading

import numpy as np
import pytest
from support import (
    Items,
    holding_at,
    in_thread,
    installed,
    optional,
    run_script,
    source_of,
    until,
    wait_until_idle,
    worker_threads,
)

import dataworkers as dw
from dataworkers.environment.machine import HAS_GIL

pytestmark = pytest.mark.threads_too

MIB = 2**20


class Holder:
    def __init__(self):
        self.parts = {"frames": [np.empty(MIB, np.uint8) for _ in range(4)]}


class Slotted:
    __slots__ = ("data",)

    def __init__(self):
        self.data = bytes(4 * MIB)


def four_mebibytes(name):
    if name == "image":
        image = optional("PIL.Image")
        return lambda: image.new("RGB", (1024, 1024))
    if name == "sparse":
        sparse = optional("scipy.sparse")
        return lambda: sparse.identity(MIB // 4, format="csr")
    if name == "sparse tensor":
        torch = optional("torch")
        return lambda: torch.ones(MIB // 4, dtype=torch.float64).to_sparse()
    return {"object": Holder, "slots": Slotted}[name]


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("name", ["image", "sparse", "sparse tensor", "object", "slots"])
def test_objects_count_for_what_they_hold(name, kind):
    make, made = four_mebibytes(name), itertools.count()
    source = source_of(kind, 200, lambda _: (next(made), make())[1])
    with dw.Loader(source, workers=2, buffer_batches=100, buffer_bytes=16 * MIB) as loader:
        wait_until_idle(loader)
        assert 4 <= next(made) <= 4 + 2  # one task for each worker


@pytest.mark.threads
def test_what_the_objects_of_a_batch_share_counts_once():
    class View:
        def __init__(self, index, table=np.empty(MIB, np.uint8)):  # noqa: B008
            self.index, self.table = index, table

        def close(self):
            """With this it owns something, and so is not copied."""

    with dw.Loader(Items(8, View), 8, workers=1) as loader:
        wait_until_idle(loader)
        assert MIB <= loader.stats().buffered_bytes < 2 * MIB


@pytest.mark.parametrize("batching", [dw.Pack(2, 8), dw.Lanes(2, 8)])
def test_a_sharded_samplers_indices_do_not_pile_up(batching):
    sampler = itertools.cycle(range(10))
    with dw.Loader([[1] * 8] * 10, batching=batching, sampler=sampler, shard=(1, 8)) as loader:
        for _ in loader.steps(800):
            pass
        assert len(next(loader._controller.pipeline.code.logs.values()).items) < 3000


@pytest.mark.parametrize("workers", [1, "auto"])
@pytest.mark.parametrize("way", ["Pack", "Lanes", "chunks", "skips"])
def test_no_user_code_runs_under_the_lock(way, workers):
    calls, loaders = collections.Counter(), []
    # Without the GIL, what one thread drops is freed by the thread that made it, at any moment.
    decides_when_to_free = HAS_GIL or workers == 1

    def note():
        prefetcher = loaders[0]._controller.epochs.current.prefetcher
        calls[prefetcher is not None and prefetcher._lock._is_owned()] += 1

    class Sample(collections.UserDict):
        def __iter__(self):
            note()
            return super().__iter__()

        def __del__(self):
            if decides_when_to_free:
                note()

    class Slow(Exception):
        def __repr__(self):
            note()
            assert threading.current_thread() is not threading.main_thread()
            return "Slow"

    def make(index):
        if way == "skips":
            raise Slow
        return Sample(dict.fromkeys("ab" if index % 2 else "ba", np.ones(2)))

    options = {
        "Pack": {"batching": dw.Pack(2, 4)},
        "Lanes": {"batching": dw.Lanes(2, 4)},
        "skips": {"batch_size": 2, "max_skips": 3},
    }.get(way, {"batch_size": 3})
    source = dw.Chunks(make, 8) if way == "chunks" else Items(8, make)
    loaders.append(dw.Loader(source, workers=workers, **options))
    if way == "skips":
        with pytest.raises(Slow, match="item 2: Slow"):
            list(loaders[0])
    else:
        list(loaders[0])
    assert list(calls) == [False]


@pytest.mark.threads
def test_a_stop_lists_only_a_few_of_many_stuck_workers(gate, caplog):
    loader = dw.Loader(Items(40, lambda _: gate.hold()), workers=40)
    loader.start()
    gate.wait_for(40)
    assert not loader.stop(0)
    assert caplog.text.count("is in fetch of item") == 8
    assert "and 32 more" in caplog.text


@pytest.mark.threads
def test_a_stop_of_many_workers_does_not_wait_for_a_stuck_one(gate):
    loader = dw.Loader(Items(200, holding_at(0, gate)), workers=100)
    loader.start()
    wait_until_idle(loader, held=1)
    assert in_thread(loader.stop, 0).result(20) is False
    gate.open()
    with pytest.raises(dw.Stopped):
        loader.get()
    assert list(loader) == list(range(200))


@pytest.mark.threads
def test_a_stuck_worker_does_not_keep_idle_ones_from_ending(gate):
    loader = dw.Loader(Items(1, lambda _: gate.hold()), workers=50)
    loader.start()
    gate.wait_for()
    wait_until_idle(loader, held=1)
    loader.stop(0)
    until(lambda: len(worker_threads()) == 1)


@pytest.mark.parametrize("ending", ["pass", "del loader"])
def test_the_exit_is_clean_while_a_worker_is_in_torch(ending):
    installed("torch")
    done = run_script(f"""
        import torch
        inside = threading.Event()

        def multiply(_):
            matrix = torch.ones(300, 300)
            inside.set()
            while True:
                matrix @ matrix

        loader = dw.Loader(range(9), map=multiply, workers=1, backend="thread")
        loader.start()
        inside.wait()
        {ending}
    """)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


def test_a_handler_of_ctrl_c_in_c_is_left_alone():
    done = run_script("""
        import faulthandler
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        # It reads other threads' stacks without a lock, and crashes if one of them is ending.
        faulthandler.register(signal.SIGINT, all_threads=False, chain=True)
        list(dw.Loader(range(9), 2))
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert done.stdout == "interrupted\n"
    assert "most recent call first" in done.stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_time_spent_waiting_belongs_to_a_read_that_waited(workers):
    loader = dw.Loader(range(2), 2, workers=workers)
    loader.get()
    stats = loader.stats()
    assert stats.waits == (stats.wait_seconds > 0)
    assert stats.waits or workers  # A worker may have been quicker than the read.
