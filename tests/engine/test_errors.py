import asyncio
import contextlib
import dataclasses
import itertools
import logging
import signal
import sys
import traceback

import numpy as np
import pytest
from support import KINDS, Items, failing_at, holding_at, lists, rows, source_of, wait_until_idle

import dataworkers as dw
from dataworkers.engine import runner

pytestmark = pytest.mark.threads_too

STAGES = [(kind, stage) for kind in KINDS for stage in ("source", "map", "transform")]
STAGES += [("indexed", "collate"), ("stream", "collate")]


def loader_raising(error, kind, stage, workers):
    def explode(value):
        if 5 in np.ravel(value):
            raise error
        return np.array(value) if stage == "collate" else value

    source = source_of(kind, 100, explode if stage == "source" else int)
    options = {} if stage == "source" else {stage: explode}
    workers = min(workers, 1) if kind == "fetcher" else workers
    return dw.Loader(source, 2, workers=workers, name="feed", **options)


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize(("kind", "stage"), STAGES)
def test_an_error_arrives_as_itself_in_order_and_stays(kind, stage, workers):
    error = ValueError("boom")
    loader = loader_raising(error, kind, stage, workers)
    loop = iter(loader)
    assert lists([next(loop), next(loop)]) == [[0, 1], [2, 3]]
    for read in (loop.__next__, loader.get, loop.__next__):
        with pytest.raises(ValueError, match="boom") as caught:
            read()
        assert caught.value is error
        assert "explode" in "".join(traceback.format_tb(error.__traceback__))
    (note,) = error.__notes__
    assert "'feed'" in note
    assert "epoch 0" in note
    assert kind == "fetcher" or "5" in note


@pytest.mark.parametrize("error", [StopIteration, SystemExit])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("kind", "stage"), STAGES)
def test_a_failure_never_looks_like_the_end(kind, stage, workers, error):
    with pytest.raises(dw.WorkerError, match=error.__name__) as caught:
        list(loader_raising(error(), kind, stage, workers))
    assert isinstance(caught.value.__cause__, error)


def test_end_of_data_from_anything_but_a_chunk_source_is_an_error():
    with pytest.raises(dw.WorkerError, match="only a Fetcher or Chunks"):
        dw.Loader(Items(4, failing_at({0}, dw.EndOfData)), 2).get()


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_that_always_fails_fails_every_loop(kind):
    loader = dw.Loader(source_of(kind, 50, failing_at(range(50))), 4)
    for _ in range(3):
        with pytest.raises(ValueError, match="bad"):
            list(loader)


def test_a_one_shot_iterator_that_failed_keeps_failing():
    loader = dw.Loader(source_of("stream", 9, failing_at({3}))(), 2)
    for _ in range(3):
        with pytest.raises(ValueError, match="bad 3"):
            list(loader)


def test_a_fetcher_goes_on_in_the_next_loop_and_loses_nothing():
    loader = dw.Loader(source_of("fetcher", 10, failing_at({5})), 2, workers=1)
    found = []
    with pytest.raises(ValueError, match="bad 5"):
        found.extend(loader)
    assert loader.epoch == 1
    assert rows([*found, *loader]) == [0, 1, 2, 3, 4, 6, 7, 8, 9]


def test_an_exception_that_is_frozen_still_gets_its_note():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        why: str

    try:
        dw.Loader(Items(1, failing_at({0}, Frozen))).get()
    except Frozen as error:
        notes = error.__notes__
    assert "item 0" in notes[0]


@pytest.mark.threads
@pytest.mark.parametrize(("error", "arrives"), [(OSError, OSError), (SystemExit, dw.WorkerError)])
@pytest.mark.parametrize("workers", [0, 3])
def test_a_failing_worker_context_is_raised_even_if_others_do_the_work(error, arrives, workers):
    broken = True

    def context(worker_id):
        if broken and worker_id == max(workers - 1, 0):
            raise error("no handle")
        return contextlib.nullcontext()

    loader = dw.Loader(range(4), 2, workers=workers, worker_context=context)
    for read in (lambda: list(loader), loader.get, lambda: list(loader)):
        with pytest.raises(arrives, match="no handle"):
            read()
    broken = False
    assert rows(loader) == [0, 1, 2, 3]


@pytest.mark.threads
@pytest.mark.parametrize("kind", KINDS)
def test_a_timeout_halfway_through_a_batch_loses_nothing(kind, gate):
    loader = dw.Loader(source_of(kind, 12, holding_at(6, gate)), 4, workers=1)
    first = loader.get()
    gate.wait_for()
    with pytest.raises(dw.FetchTimeout) as caught:
        loader.get(timeout=0.01)
    assert isinstance(caught.value, TimeoutError)
    assert "in hold" in str(caught.value)  # the worker's stack
    awaited = {"chunks": "fetch of chunk 6", "fetcher": "worker 0"}.get(kind, "fetch of item 6")
    assert awaited in str(caught.value).splitlines()[0]
    gate.open()
    assert rows([first, *loader]) == list(range(12))


@pytest.mark.threads
@pytest.mark.parametrize("same_iterator", [True, False])
def test_a_loop_goes_on_after_a_timeout(gate, same_iterator):
    loader = dw.Loader(Items(6, holding_at(0, gate)), 2, timeout=0.01)
    loop = iter(loader)
    with pytest.raises(dw.FetchTimeout):
        next(loop)
    gate.open()
    found = []
    while len(found) < 3:
        with contextlib.suppress(dw.FetchTimeout):
            for batch in loop if same_iterator else loader:
                found.append(batch)
    assert rows(found) == list(range(6))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("nothing", [None, np.zeros(0)])
def test_a_fetcher_that_never_gives_rows_times_out(workers, nothing):
    with pytest.raises(dw.FetchTimeout):
        dw.Loader(dw.Fetcher(lambda *_: nothing), 2, workers=workers).get(0.05)


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_ctrl_c_in_user_code_with_no_workers_loses_nothing(kind):
    once = [KeyboardInterrupt()]

    def make(index):
        if index == 5 and once:
            raise once.pop()
        return index

    loader = dw.Loader(source_of(kind, 10, make), 2, workers=0)
    found = []
    with pytest.raises(KeyboardInterrupt):
        found.extend(loader)
    assert rows([*found, *loader]) == list(range(10))


def test_a_long_wait_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(runner, "PATIENCE", 0.01)
    loader = dw.Loader(dw.Fetcher(lambda *_: np.ones(1) if "None" in caplog.text else None), 1)
    loader.get(20)
    assert "no data for" in caplog.text
    assert "returned None" in caplog.text


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda _: {}, r"not a dict; wrap .* contextlib\.nullcontext"),
        (lambda _: (yield), r"decorate it with contextlib\.contextmanager"),
        (lambda _: asyncio.Lock(), "an async one needs"),
    ],
)
def test_a_worker_context_that_gives_no_context_manager_is_told_the_fix(make, advice):
    with pytest.raises(TypeError, match=advice):
        dw.Loader(range(4), worker_context=make).get()


def test_failing_to_leave_a_worker_context_is_logged(caplog):
    @contextlib.contextmanager
    def context(worker_id):
        yield
        raise OSError("cannot close")

    with dw.Loader(range(2), workers=1, worker_context=context) as loader:
        list(loader)
    assert caplog.records[0].levelno == logging.ERROR
    assert "cannot close" in caplog.text


@pytest.mark.threads
def test_unordered_chunks_ignore_what_probes_past_the_end_raise(gate):
    def chunk(index):
        if index == 5:
            gate.hold()
            raise dw.EndOfData
        return np.array([range(5)[index]])

    with dw.Loader(dw.Chunks(chunk), 1, ordered=False, workers=3) as loader:
        gate.wait_for()
        wait_until_idle(loader, held=1)
        gate.open()
        assert sorted(rows(loader)) == list(range(5))


def test_chunks_are_held_to_the_first_ones_dtype_across_a_restart():
    loader = dw.Loader(dw.Chunks(lambda index: np.ones(2, ["f4", "f8"][index]), 2), 2)
    loader.get()
    loader.stop()
    with pytest.raises(dw.BatchError, match="float64"):
        list(loader)


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_ctrl_c_at_any_call_of_a_read_leaves_the_position_and_the_failure_whole(kind, no_gc):
    def read_interrupted_at(loader, call):
        def profile(frame, event, argument):
            if event == "call" and next(calls) == call:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

        calls = itertools.count()
        sys.setprofile(profile)
        try:
            return loader.get(20).tolist()
        except (KeyboardInterrupt, ValueError):
            return []
        finally:
            sys.setprofile(None)

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for reads, call in itertools.product((1, 2), range(40)):
            loader = dw.Loader(source_of(kind, 9, failing_at({4})), 2, workers=1)
            found = rows(loader.get() for _ in range(reads))
            wait_until_idle(loader)
            found += read_interrupted_at(loader, call)
            resumed = dw.Loader(source_of(kind, 9), 2, workers=0)
            resumed.load_state_dict(loader.state_dict())
            assert rows(resumed) == list(range(len(found), 9))
            with pytest.raises(ValueError, match="bad 4"):
                while True:
                    found += loader.get(20).tolist()
            assert found == [0, 1, 2, 3]
    finally:
        signal.signal(signal.SIGINT, outer)
