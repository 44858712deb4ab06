import tracemalloc

import numpy as np
import pytest
from support import run_script, source_of

import dataworkers as dw
from dataworkers.core import state_format
from dataworkers.rows.queue import RowQueue


def nested(depth):
    return (nested(depth - 1),) if depth else 1


def containing_itself():
    sample = {"name": "loop"}
    sample["left"] = sample["right"] = sample
    return sample


def test_too_many_workers():
    with pytest.raises(ValueError, match="at most 4096"):
        dw.Loader(range(3), workers=4097)
    with pytest.raises(ValueError, match='at most 256; pass backend="thread"'):
        dw.Loader(range(3), map=lambda n: n, workers=257)


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("sample", [nested(65), containing_itself()], ids=["deep", "cyclic"])
@pytest.mark.parametrize("kind", ["indexed", "stream", "chunks"])
def test_a_sample_that_is_too_deep_or_contains_itself(kind, sample, batch_size):
    source = (
        source_of(kind, 2, lambda _: sample) if kind != "chunks" else dw.Chunks(lambda _: sample, 2)
    )
    with pytest.raises(dw.BatchError, match="more than 64 deep, or contains itself"):
        dw.Loader(source, batch_size).get()


def test_the_deepest_sample_that_is_allowed():
    batch = dw.Loader([nested(64)] * 2, 2).get()
    for _ in range(64):
        (batch,) = batch
    assert batch.tolist() == [1, 1]


class Stateful:
    def __init__(self, state):
        self.state = state

    def __iter__(self):
        return iter(range(9))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (lambda: "x" * state_format.MOST_BYTES, "over the limit of 64 MiB"),
        (containing_itself, "contains itself"),
    ],
)
def test_a_state_that_is_too_large_or_contains_itself(own, cause):
    loader = dw.Loader(Stateful(own()), 2, workers=0)
    loader.get()
    with pytest.raises(dw.StateError, match=cause):
        loader.state_dict()
    with pytest.raises(dw.StateError, match=cause):
        loader.load_state_dict({"format": 1, "stream": own()})
    assert loader.get().tolist() == [2, 3]


@pytest.mark.parametrize("kind", [str, bytes, np.array])
def test_a_state_far_over_the_limit_is_refused_before_it_is_written_out(kind, monkeypatch):
    monkeypatch.setattr(state_format, "MOST_BYTES", 2**20)
    piece = kind(bytearray(2**18))
    loader = dw.Loader(Stateful([piece] * 400), 2, workers=0)
    loader.get()
    tracemalloc.start()
    try:
        with pytest.raises(dw.StateError, match="over the limit"):
            loader.state_dict()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize(
    "source",
    [
        range(500),
        lambda: (yield from range(500)),
        dw.Shards([range(n, 500, 50) for n in range(50)], iter),
        dw.Shards([range(n, 500, 7) for n in range(7)], iter),
    ],
    ids=["indexed", "stream", "shards", "shared shards"],
)
def test_more_splits_than_are_scanned_give_the_same_batches(source, workers, monkeypatch):
    def batches(loader):
        return [batch.tolist() for batch in loader]

    expected = batches(dw.Loader(source, 8, splits=20, workers=0))
    assert batches(dw.Loader(source, 8, splits=20, workers=workers)) == expected


def test_the_work_for_each_split_does_not_grow_with_their_number(monkeypatch):
    fill, calls = RowQueue.fill, []
    monkeypatch.setattr(RowQueue, "fill", lambda *given: calls.append(1) or fill(*given))
    assert sum(map(len, dw.Loader(range(2000), 100, splits=1000, workers=0))) == 2000
    assert len(calls) < 10_000


def test_nothing_that_only_linux_has_is_needed_to_import_or_to_use_threads():
    done = run_script("""
        import importlib, mmap, pkgutil
        for name in [name for name in sys.modules if name.startswith("dataworkers")]:
            del sys.modules[name]
        import concurrent.futures, logging, random, subprocess, tempfile, numpy.random
        sys.modules.update(fcntl=None, resource=None)
        for module, names in {
            os: "fork register_at_fork sched_getaffinity memfd_create posix_fallocate killpg pread",
            signal: "SIGKILL SIGUSR1 SIGALRM pthread_kill setitimer",
            mmap: "MADV_REMOVE MAP_PRIVATE PROT_READ",
            time: "clock_gettime",
        }.items():
            for name in names.split():
                vars(module).pop(name, None)
        import dataworkers
        for found in pkgutil.walk_packages(dataworkers.__path__, "dataworkers.", lambda _: None):
            if not {"torch", "keras", "actor"} & set(found.name.split(".")):
                importlib.import_module(found.name)
        print(dataworkers.Loader(range(3), 3).get())
    """)
    assert done.stdout == "[0 1 2]\n", done.stderr
