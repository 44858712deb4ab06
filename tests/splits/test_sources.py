"""Splits on each kind of source, and the workers that read for them."""

import itertools
import os
import signal
import threading

import numpy as np
import pytest
from support import PATIENCE, assert_same, failing_at, rows, through_json, until, wait_until_idle

import dataworkers as dw
from dataworkers.core.limits import Limits
from dataworkers.rows.read_ahead import ShardReader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

HALVES = [sign * number for number in range(1, 20, 2) for sign in (1, -1)]
SOURCES = {
    "indexed": lambda: {"source": range(20)},
    "array": lambda: {"source": np.arange(20)},
    "arrays": lambda: {"source": dw.Arrays(x=np.arange(20))},
    "stream": lambda: {"source": lambda: iter(range(20))},
    "one-shot": lambda: {"source": iter(range(20))},
    "sampler": lambda: {"source": range(19, -1, -1), "sampler": range(19, -1, -1)},
    "shards": lambda: {"source": dw.Shards([20], range)},
}


def halves(sample):
    number = sample["x"] if isinstance(sample, dict) else sample
    if number % 2:
        yield from (number, -number)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_generator_map_filters_and_expands_in_order_across_a_resume(kind, workers):
    options = {"splits": 1} if kind == "shards" else {}
    first, second = (
        dw.Loader(batch_size=3, map=halves, workers=workers, **SOURCES[kind](), **options)
        for _ in range(2)
    )
    with pytest.raises(TypeError):
        len(first)
    before = rows(first.steps(3))
    second.load_state_dict(through_json(first.state_dict()))
    assert before + rows(second) == before + rows(first) == HALVES


@pytest.mark.parametrize("kind", SOURCES)
def test_a_generator_map_loses_nothing_over_a_stop(kind):
    loader = dw.Loader(batch_size=3, map=halves, shuffle=4, workers=2, **SOURCES[kind]())
    before = rows(loader.steps(1))
    assert loader.stop()
    loader.start()
    assert sorted(before + rows(loader)) == sorted(HALVES)


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind != "one-shot"])
def test_a_generator_map_resumes_on_other_ranks(kind):
    def ranks(world):
        options = {"map": halves, "splits": 3, "workers": 1}
        return [dw.Loader(shard=(n, world), **SOURCES[kind](), **options) for n in range(world)]

    two = ranks(2)
    numbers = [number for loader in two for number in loader.steps(3)]
    for loader in ranks(3):
        loader.load_state_dict(dw.merge_states(each.state_dict() for each in two))
        numbers += loader
    assert sorted(numbers) == sorted(HALVES)


def test_a_record_that_fails_halfway_gives_nothing():
    def expand(number):
        yield number
        yield 6 // (number - 1)

    loader = dw.Loader(range(3), map=expand, max_skips=1)
    assert list(loader) == [0, -6, 2, 6]
    assert [skipped.index for skipped in loader.stats().skipped] == [1]
    loop = iter(dw.Loader(range(3), map=expand))
    assert [next(loop), next(loop)] == [0, -6]
    with pytest.raises(ZeroDivisionError):
        next(loop)


def test_a_generator_map_may_reuse_its_array():
    def expand(number):
        row = np.zeros(1, int)
        for row[0] in (number, -number):
            yield row

    assert rows(dw.Loader([1, 2], map=expand)) == [1, -1, 2, -2]


@pytest.mark.parametrize("saved", range(5))
def test_a_resume_counts_each_skip_once(saved):
    def make():
        shards = dw.Shards([(1, 0, 2, 0), (0, 3, 0, 0, 4, 0)], iter)
        return dw.Loader(shards, map=lambda n: 12 // n, max_skips=6, splits=2, workers=0)

    first, second = make(), make()
    before = list(first.steps(saved))
    second.load_state_dict(first.state_dict())
    assert before + list(second) == [12, 4, 6, 3]
    assert len(first.stats().skipped + second.stats().skipped) == 6


SEQUENCES = [np.arange(10 * n, 10 * n + 1 + n % 7) for n in range(30)]


@pytest.mark.parametrize(
    ("source", "options", "real"),
    [
        (dw.Chunks(SEQUENCES.__getitem__, 30), {}, lambda batch: batch),
        (dw.Chunks(SEQUENCES.__getitem__, 30), {"batch_size": 3, "last": "keep"}, lambda b: b),
        (SEQUENCES, {"batching": dw.Pack(2, 8)}, lambda batch: batch.values[batch.segments > 0]),
        (SEQUENCES, {"batching": dw.Lanes(2, 2)}, lambda batch: batch.values[batch.mask]),
    ],
    ids=["chunks", "rows of chunks", "pack", "lanes"],
)
def test_stating_splits_lets_a_source_resume_on_other_ranks(source, options, real):
    def ranks(world, state=None):
        for rank in range(world):
            loader = dw.Loader(source, shuffle=True, shard=(rank, world), splits=4, **options)
            if state:
                loader.load_state_dict(state)
            yield loader

    two = list(ranks(2))
    batches = [batch for loader in two for batch in loader.steps(2)]
    merged = through_json(dw.merge_states(loader.state_dict() for loader in two))
    batches += itertools.chain(*ranks(3, merged))
    assert sorted(rows(map(real, batches))) == rows(SEQUENCES)
    assert_same(list(map(list, ranks(2, merged))), list(map(list, two)))


def test_a_sequence_that_moves_to_another_lane_is_reset():
    def make(rank, world):
        sequences = np.arange(12).reshape(2, 6)
        return dw.Loader(list(sequences), batching=dw.Lanes(2, 2), shard=(rank, world), splits=2)

    first, second = make(0, 1), make(1, 2)
    first.get()
    second.load_state_dict(dw.merge_states([first.state_dict()]))
    windows = [(w.values[0].tolist(), w.reset[0]) for w in second]
    assert windows == [([8, 9], True), ([10, 11], False)]


def test_a_split_that_falls_far_behind_in_a_shared_shard_loses_nothing():
    def sparse_if_odd(number):
        if not number % 2 or number > 990:
            yield number

    shards, options = dw.Shards([1000], range), {"map": sparse_if_odd, "splits": 2}
    numbers = list(dw.Loader(shards, buffer_bytes=200, workers=2, **options))
    assert numbers == list(dw.Loader(shards, workers=0, **options))
    assert sorted(numbers) == sorted({*range(0, 1000, 2), *range(991, 1000)})


def test_a_split_is_not_left_behind_past_a_failure(monkeypatch):
    monkeypatch.setattr(ShardReader, "_most_lag", lambda _: 5)
    monkeypatch.setattr(Limits, "units_in_task", lambda *_: 50)
    loader = dw.Loader(dw.Shards([99], range), map=failing_at({21}), splits=2, workers=0)
    with pytest.raises(ValueError, match="bad 21"):
        list(loader)


# Reading


def test_an_error_in_read_names_the_shard_and_is_never_skipped():
    def read(file):
        yield from range(3)
        raise ValueError("broken")

    loop = iter(dw.Loader(dw.Shards(["part-7"], read), max_skips=9, splits=1))
    assert list(itertools.islice(loop, 3)) == [0, 1, 2]
    with pytest.raises(ValueError, match="part-7"):
        next(loop)


@pytest.mark.threads
@pytest.mark.parametrize("count", [1, 6, 100])
@pytest.mark.parametrize("as_shard", [True, False])
def test_a_read_that_blocks_does_not_withhold_earlier_rows(gate, as_shard, count):
    def read(file=None):
        yield from range(count)
        gate.hold()
        yield count

    source = dw.Shards(["a"], read) if as_shard else read
    loader = dw.Loader(source, map=int, splits=1, workers=2, timeout=PATIENCE)
    assert list(loader.steps(count)) == list(range(count))
    gate.open()
    assert loader.get() == count


class Files:
    """Endless shards that note which threads open and close them."""

    def __init__(self):
        self.opened, self.closed, self.closed_by_opener = {}, {}, []

    def read(self, file):
        self.opened[file] = opener = threading.current_thread()
        try:
            yield from itertools.repeat(file)
        finally:
            self.closed[file] = threading.current_thread()
            if threading.current_thread() is opener:
                self.closed_by_opener.append(file)


@pytest.mark.threads
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("end", ["stop", "drop", "set_epoch"])
def test_open_shards_are_closed_by_the_thread_that_opened_them(end, workers, no_gc):
    files = Files()
    loader = dw.Loader(dw.Shards(range(4), files.read), 4, splits=4, workers=workers)
    assert loader.get().tolist() == [0, 1, 2, 3]
    opened = dict(files.opened)
    if end == "stop":
        assert loader.stop()
        assert len(files.closed) == 4
    elif end == "drop":
        if workers:
            wait_until_idle(loader)
        del loader
    else:  # a worker closes an old epoch's shards when it next reads, or else as it ends
        loader.set_epoch(1)
        assert loader.get().tolist() == [0, 1, 2, 3]
        assert workers > 1 or len(files.closed) == 4
        assert loader.stop()
        assert sorted(files.closed_by_opener) == [0, 0, 1, 1, 2, 2, 3, 3]
        return
    until(lambda: len(files.closed) == 4)
    assert files.closed == opened


def test_every_back_end_gives_the_same_batches(backend):
    def expand(number):
        yield np.full(number, dw.rng().integers(1000))

    mix = dw.Mix({"a": dw.Shards([9, 0, 20], range), "b": range(5)})
    options = {"map": expand, "shuffle": 40, "batching": dw.Pack(2, 8, "split")}
    with dw.Loader(mix, backend=backend, workers=2, **options) as loader:
        assert_same(list(loader), list(dw.Loader(mix, workers=0, **options)))


def test_a_worker_that_is_killed_in_read_ends_the_epoch_with_an_error():
    def read(file):
        yield from range(3)
        os.kill(os.getpid(), signal.SIGKILL)

    loader = dw.Loader(dw.Shards(["part-7"], read), backend="fork", workers=1, max_skips=9)
    with loader, pytest.raises(dw.WorkerError, match=r"(?s)SIGKILL.*part-7|part-7.*SIGKILL"):
        list(loader)


@pytest.mark.parametrize("source", [range(40), dw.Shards([40], range)], ids=["indexed", "shards"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_record_whose_map_kills_its_worker_can_be_skipped(source, workers):
    def expand(number):
        if number == 20:
            os.kill(os.getpid(), signal.SIGKILL)
        yield number

    with dw.Loader(source, map=expand, backend="fork", workers=workers, max_skips=1) as loader:
        assert sorted(loader) == [number for number in range(40) if number != 20]
