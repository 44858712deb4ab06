"""Wherever the loader forks again or goes on in the loop's thread, the batches are unchanged."""

import functools
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PATIENCE, assert_same, examples, in_thread, rows, through_json

import dataworkers as dw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is about forks")
N = 48
KINDS = ["indexed", "sampler", "stream", "iterator", "buffer", "chunks", "shards", "pack"]
LOOP = os.getpid()
# Rows of the others, and those after a skip, are mapped ahead of their batch with no workers too.
MAPPED_WITH_THEIR_BATCH = {"indexed", "sampler", "stream", "iterator"}


class Code:
    """It draws, and at certain items it changes itself, fails in a worker, or is bad."""

    def __init__(self, changes, fails, bad):
        self.changes, self.fails, self.bad = changes, fails, bad
        self.rng, self.noted, self.scale, self.unused = np.random.default_rng(0), set(), 1, 0

    def __call__(self, value):
        items = set(np.ravel(value).tolist())
        if items & self.fails and os.getpid() != LOOP:
            raise OSError("only in a worker")
        if items & self.bad:
            raise ValueError("bad")
        self.noted |= items & self.changes
        noise = (random.random() + self.rng.random() + dw.rng().random()) / 4 + 0 * self.unused
        value += 0  # an array is changed in place
        return np.atleast_1d(value + 1000 * self.scale + noise)


class Shuffled:
    def __iter__(self):
        return iter(np.random.permutation(N).tolist())


def stream():
    return (np.array(n) for n in np.random.permutation(N))


def read_shard(name):
    yield from range(int(name), N, 3)


def source_and_options(kind, size):
    batches = {"batch_size": size}
    return {
        "indexed": (range(N), {**batches, "shuffle": True}),
        "sampler": (range(N), {**batches, "sampler": Shuffled()}),
        "stream": (stream, batches),
        "iterator": (iter(range(3 * N)), batches),
        "buffer": (stream, {**batches, "shuffle": 7}),
        "chunks": (dw.Chunks(lambda n: np.arange(6 * n, 6 * n + 6), N // 6), batches),
        "shards": (dw.Shards(["0", "1", "2"], read_shard), {**batches, "shuffle": 8}),
        "pack": (range(N), {"batching": dw.Pack(2, size), "shuffle": True}),
    }[kind]


def run(kind, size, troubles, script, **workers):
    code, made = Code(*troubles), []

    def make():
        source, options = source_and_options(kind, size)
        return dw.Loader(source, map=code, seed=1, max_skips=N, **options, **workers)

    loader = make()
    for action, count in script:
        made += loader.steps(count)
        if action == "change" and kind in MAPPED_WITH_THEIR_BATCH and not code.bad:
            code.scale += 1
        elif action == "change":
            code.unused += 1
        elif action == "stop":
            loader.stop()
        elif action == "resume":
            state, _ = through_json(loader.state_dict()), loader.stop()
            loader = make()
            loader.load_state_dict(state)
    made += loader
    loader.stop()
    return made


items = st.sets(st.integers(0, N - 1), max_size=3)
actions = st.tuples(st.sampled_from(["change", "stop", "resume", "none"]), st.integers(1, 5))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=examples(24))
@given(st.integers(2, 5), st.tuples(items, items, items), st.lists(actions, max_size=4))
def test_the_bytes_are_those_of_no_workers(kind, size, troubles, script):
    expected = run(kind, size, troubles, script, workers=0)
    assert_same(run(kind, size, troubles, script), expected)
    if kind in ("indexed", "sampler", "stream", "buffer", "shards"):
        good = sorted(set(range(N)) - troubles[2])
        delivered = np.concatenate(expected).ravel().astype(int) % 1000
        assert sorted(delivered[: len(good)]) == good


@pytest.mark.parametrize("troubles", [(set(), {39}, set()), (set(), set(), {39})])
def test_a_failure_in_the_last_row_of_a_split_is_tried_again_in_its_turn(troubles):
    source, options = source_and_options("shards", 2)
    loader = dw.Loader(source, map=Code(*troubles), seed=1, max_skips=N, **options)
    assert_same(list(loader), run("shards", 2, troubles, [], workers=0))
    assert not troubles[2] or loader.stats().backend == "fork"


def failing_at_50(n):
    return n if n != 50 else int("bad")


def test_an_epoch_that_begins_while_a_failure_is_tried_again_loses_nothing():
    loader = dw.Loader(lambda: iter(range(200)), 4, map=failing_at_50)
    for _ in range(2):
        delivered = []
        with pytest.raises(ValueError, match="bad"):
            delivered.extend(loader)
        assert rows(delivered) == list(range(48))


@pytest.mark.slow
def test_a_stream_that_is_one_of_our_own_readers(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f"{n}\n" for n in range(2000)))
    source = functools.partial(dw.formats.jsonl, tmp_path / "a.jsonl")
    loader = dw.Loader(source, 8, map=failing_at_50, max_skips=1)
    assert rows(loader) == [n for n in range(2000) if n != 50]


def test_a_read_of_another_consumer_that_a_change_overtakes():
    settings, delivered = {"unused": 0}, []
    loader = dw.Loader(lambda: iter(range(200)), 4, map=lambda n: n + 0 * settings["unused"])
    is_reading, may_read = threading.Event(), threading.Event()

    def pause(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "StreamLog.read_on" and delivered:
            is_reading.set()
            assert may_read.wait(PATIENCE)

    def read_all():
        sys.setprofile(pause)
        with pytest.raises(dw.EndOfData):
            while True:
                delivered.append(loader.get())

    reader = in_thread(read_all)
    assert is_reading.wait(PATIENCE)
    settings["unused"] = 1
    loader._controller.begin_steps()
    may_read.set()
    reader.result(PATIENCE)
    assert rows(delivered) == list(range(200))


@pytest.mark.parametrize("role", ["source", "sampler"])
@pytest.mark.parametrize("epoch", [0, 1])
def test_ctrl_c_while_the_loops_thread_reads_ahead(role, epoch):
    strikes = [(epoch, 22)]

    class Numbers:
        def __iter__(self):
            for n in range(40):
                if (dw.context().epoch, n) in strikes:
                    strikes.clear()
                    signal.raise_signal(signal.SIGINT)
                yield n

    given = {"source": range(40), role: Numbers()}
    loader = dw.Loader(**given, batch_size=4, map=lambda n: n, prefetch_next_epoch=True)
    delivered, outer = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            delivered.extend(loader.steps(20))
    finally:
        signal.signal(signal.SIGINT, outer)
    delivered.extend(loader.steps(20 - len(delivered)))
    assert rows(delivered) == 2 * list(range(40))


@pytest.mark.parametrize("skips", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_a_counter_counts_each_item_once(kind, skips):
    def batches(**workers):
        seen = []

        def numbered(value):
            seen.append(None)
            return np.atleast_1d(value + 1000 * len(seen))

        source, options = source_and_options(kind, 4)
        return list(dw.Loader(source, map=numbered, seed=1, max_skips=skips, **options, **workers))

    if kind == "shards":  # their blocks are mapped in an order that depends on timing
        assert sorted(np.concatenate(batches()).ravel() // 1000) == list(range(1, N + 1))
    else:
        assert_same(batches(), batches(workers=0))
