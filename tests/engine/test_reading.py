"""One pass over a stream or sampler stays on one thread, and keeps its settings to itself."""

import contextlib
import sqlite3
import threading

import numpy as np
import pytest
from support import optional, rows, until, wait_until_idle

import dataworkers as dw

pytestmark = pytest.mark.threads_too


class Table:
    """Notes the threads on which each pass is read and closed."""

    def __init__(self, count=300):
        self.count, self.passes, self.closed = count, [], []

    def read(self):
        threads = set()
        self.passes.append(threads)
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("create table t (n)")
            connection.executemany("insert into t values (?)", [(n,) for n in range(self.count)])
            try:
                for (number,) in connection.execute("select n from t"):
                    threads.add(threading.current_thread())
                    yield number
            finally:
                threads.add(threading.current_thread())
                self.closed.append(threads)


class IterableTable(Table):
    __iter__ = Table.read


WAYS = {
    "function": lambda table, **options: dw.Loader(table.read, 4, **options),
    "iterable": lambda table, **options: dw.Loader(table, 4, **options),
    "sampler": lambda table, **options: dw.Loader(range(300), 4, sampler=table, **options),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"workers": 1}, {"workers": 4}, {"workers": 4, "worker_context": contextlib.nullcontext}],
    ids=["auto", "one", "four", "context"],
)
@pytest.mark.parametrize("way", WAYS)
def test_a_pass_is_read_and_closed_on_one_thread(way, options):
    table = IterableTable()
    loader = WAYS[way](table, map=abs, **options)
    assert rows(loader) == list(range(300))
    next(iter(loader))
    assert rows(loader) == list(range(300))
    until(lambda: len(table.closed) == 3)
    assert [len(threads) for threads in table.passes] == [1, 1, 1]


@pytest.mark.threads
def test_a_dropped_loaders_pass_is_closed_on_its_thread():
    table = Table()
    loader = dw.Loader(table.read, 4, workers=2)
    loader.get()
    wait_until_idle(loader)
    del loader
    until(lambda: table.closed)
    assert len(table.closed[0]) == 1


@pytest.mark.parametrize("shuffle", [False, 5])
def test_a_pass_that_is_tied_to_its_thread_survives_a_stop(shuffle, caplog):
    def stream():
        owner = threading.current_thread()  # SQLite goes by its id, which a new thread may reuse
        for number in range(300):
            if threading.current_thread() is not owner:
                raise sqlite3.ProgrammingError("it can only be used in that same thread")
            yield number

    loader = dw.Loader(stream, 4, shuffle=shuffle, workers=2)
    first = loader.get()
    assert loader.stop()
    assert rows([first, *loader]) == rows(dw.Loader(stream, 4, shuffle=shuffle, workers=0))
    assert not caplog.text


def test_a_stream_reads_with_worker_zeros_resource():
    def stream():
        for number in range(50):
            assert dw.context().resource is threading.current_thread()
            yield number

    def context(worker_id):
        return contextlib.nullcontext(threading.current_thread())

    assert rows(dw.Loader(stream, 4, workers=3, worker_context=context)) == list(range(50))


@pytest.mark.threads
def test_an_abandoned_pass_that_blocks_does_not_hold_up_the_next(gate):
    def stream():
        yield 0
        if not dw.context().epoch:
            gate.hold()
        yield 1

    loader = dw.Loader(stream, workers=2)
    next(iter(loader))
    gate.wait_for()
    assert list(loader) == [0, 1]


def test_a_generator_that_the_user_holds_is_not_closed():
    shared = (number for number in range(1000))
    with dw.Loader(lambda: shared, workers=2) as loader:
        next(iter(loader))
        assert list(loader)[-1] == 999


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("block", ["no_grad", "inference_mode"])
def test_a_generators_grad_mode_is_its_own(block, workers):
    torch = optional("torch")
    weight = torch.ones(1, requires_grad=True)

    def stream():
        with getattr(torch, block)():
            for _ in range(100):
                yield (2 * weight).requires_grad

    loader = dw.Loader(
        stream, 4, map=lambda graph: (graph, torch.is_grad_enabled()), workers=workers
    )
    for step, (graphs, in_map) in enumerate(loader):
        assert not graphs.any()
        assert in_map.all()
        assert torch.is_grad_enabled()
        if step == 1:
            loader.stop(), loader.start()
    next(iter(loader))
    with torch.no_grad():
        loader.stop()
        del loader
        assert not torch.is_grad_enabled()
    assert torch.is_grad_enabled()


def test_a_generators_errstate_is_its_own():
    def stream():
        with np.errstate(over="raise"):
            for _ in range(100):
                yield np.geterr()["over"]

    loader = dw.Loader(stream, map=lambda own: (own, np.geterr()["over"]), workers=1)
    assert set(loader) == {("raise", "warn")}


@pytest.mark.threads
def test_a_connection_from_another_thread_is_explained():
    connection = sqlite3.connect(":memory:")
    with contextlib.closing(connection), pytest.raises(sqlite3.ProgrammingError) as caught:
        list(dw.Loader(lambda: connection.execute("select 1"), 1))
    assert "inside the generator function" in caught.value.__notes__[0]


def test_a_streams_own_epoch_becomes_the_loaders():
    def epochs(loader):
        return [info.epoch for _, info in loader.with_info()]

    stream = optional("datasets").Dataset.from_dict({"n": [1, 2]}).to_iterable_dataset()
    loader = dw.Loader(stream, 2)
    assert epochs(loader) + epochs(loader) == [0, 1]
    stream.set_epoch(3)
    assert (epochs(dw.Loader(stream, 2)), stream.epoch) == ([3], 3)


@pytest.mark.parametrize("error", [FileNotFoundError("threads.db"), KeyError("thread_id")])
def test_data_that_is_named_after_threads_gets_no_advice_on_them(error):
    def stream():
        yield 0
        raise error

    with pytest.raises(type(error)) as caught:
        list(dw.Loader(stream, 1))
    assert "inside the generator function" not in caught.value.__notes__[0]
