"""`peek` gives the batch that a loop would, and leaves the loader as it is."""

import itertools
import random

import numpy as np
import pytest
from support import Items, assert_same, counting_fetcher, lists, rows

import dataworkers as dw


def numbers_of(shard):
    return range(10 * shard, 10 * shard + 7)


def sequence(index):
    return np.full(index % 5 + 1, index)


def scheduled_mix():
    stages = [(0, {"a": 1, "b": 1}), (3, {"a": 1, "b": 3}), (9, {"a": 2, "b": 1})]
    return dw.Mix({"a": range(12), "b": range(100, 112)}, stages, until="all")


LOADERS = {
    "indexed": lambda: dw.Loader(range(23), 4, shuffle=True),
    "dropped": lambda: dw.Loader(range(23), 4, shuffle=True, last="drop"),
    "a rank": lambda: dw.Loader(range(23), 4, shuffle=True, shard=(1, 2), last="keep"),
    "a padded rank": lambda: dw.Loader(range(17), 4, shard=(1, 2), last="pad"),
    "mix": lambda: dw.Loader(scheduled_mix(), 4, shuffle=True),
    "buckets": lambda: dw.Loader(
        list(map(sequence, range(12))),
        batching=dw.Buckets([n % 5 + 1 for n in range(12)], 10),
        shuffle=True,
    ),
    "packed": lambda: dw.Loader(list(map(sequence, range(20))), batching=dw.Pack(2, 6)),
    "shards": lambda: dw.Loader(dw.Shards([0, 1, 2], numbers_of), 4, shuffle=5, backend="thread"),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("now", [0, 8])
def test_any_step_is_the_loops(name, now):
    expected, loader = list(LOADERS[name]().steps(16, info=True)), LOADERS[name]()
    list(loader.steps(now))
    state, batches = loader.state_dict(), loader.stats().batches
    for step in [None, *range(16)]:
        (batch, info), (wanted, its_info) = (
            loader.peek(step),
            expected[now if step is None else step],
        )
        assert_same(batch, wanted)
        assert (info.epoch, info.step, info.total_step) == (
            its_info.epoch,
            its_info.step,
            its_info.total_step,
        )
        assert info.origins == its_info.origins
    assert (loader.state_dict(), loader.stats().batches) == (state, batches)
    assert_same(next(loader.steps()), expected[now][0])


def test_an_indexed_source_fetches_only_that_batch():
    source = Items(10**9)
    batch, info = dw.Loader(source, 8, shuffle=True).peek(300_000_000)
    assert source.asked == batch.tolist()
    assert (info.epoch, info.step) == (2, 50_000_000)


def test_draws_are_those_of_the_worker_processes():
    random.seed(3)
    loader = dw.Loader(range(12), 4, map=lambda _: random.random() + dw.rng().random())
    peeked, _ = loader.peek(1)
    assert peeked.tolist() == lists(loader)[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: dw.Loader(iter(range(10)), 4),
        lambda: dw.Loader(range(10), 4, sampler=range(10)),
        lambda: dw.Loader(dw.Fetcher(counting_fetcher(3, 10)), 4, workers=1),
    ],
)
def test_a_stream_shows_its_next_batch_and_still_delivers_it(make):
    loader = make()
    loader.peek()[0][:] = -1
    batches = iter(loader)
    first = next(batches)
    assert loader.peek(1)[0].tolist() == [4, 5, 6, 7]
    assert rows([first, *batches]) == list(range(10))
    with pytest.raises(ValueError, match="only the next"):
        loader.peek(0)


def test_a_peek_at_the_end_of_a_loop_shows_the_next_epoch():
    loader = dw.Loader(lambda: itertools.repeat(dw.context().epoch, 2), 1)
    seen = [(batch.item(), loader.peek()[0].item()) for _ in range(2) for batch in loader]
    assert seen == [(0, 0), (0, 1), (1, 1), (1, 2)]


def test_a_step_before_an_epoch_that_was_left_is_refused():
    loader = dw.Loader(range(20), 4, shuffle=True)
    next(iter(loader))
    next(iter(loader))
    with pytest.raises(ValueError, match="did not all run whole"):
        loader.peek(0)


def test_loops_have_a_length_for_progress_bars():
    loader = dw.Loader(range(10), 4)
    assert (len(loader.with_info()), len(loader.steps(7)), len(loader.steps(7, info=True))) == (
        3,
        7,
        7,
    )
    with pytest.raises(TypeError, match="no len"):
        len(loader.steps())
    assert len(list(dw.Loader(iter(range(10)), 4).with_info())) == 3


@pytest.mark.parametrize("name", ["indexed", "shards"])
@pytest.mark.parametrize("change", ["break", "batch_size"])
def test_steps_since_a_change_are_found_and_earlier_ones_refused(name, change):
    loader = LOADERS[name]()
    list(itertools.islice(loader, 2))
    if change == "break":
        loader.set_epoch(1)
    else:
        loader.batch_size = 3
    found = lists(loader.steps(10))
    assert [loader.peek(step)[0].tolist() for step in range(2, 12)] == found
    with pytest.raises(ValueError, match="batch size has changed"):
        loader.peek(1)


def test_a_step_before_a_state_of_another_batch_size_is_refused():
    loader, resumed = dw.Loader(range(40), 4), dw.Loader(range(40), 2)
    list(loader.steps(2))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="batch size has changed"):
        resumed.peek(1)
