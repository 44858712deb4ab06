import json
import random
from pathlib import Path

import numpy as np
import pytest
from support import (
    Items,
    assert_same,
    failing_at,
    lists,
    rows,
    source_of,
    through_json,
    wait_until_idle,
)

import dataworkers as dw
from dataworkers.core.position import Ranges

pytestmark = pytest.mark.threads_too

FIXTURES = Path(__file__).parent.parent / "fixtures"


def tens(index):
    return np.arange(10 * index, 10 * index + 10)


class Counter:
    """A stream that can seek."""

    def __init__(self, extra=None):
        self.at, self.read, self.extra = 0, [], extra

    def __iter__(self):
        while self.at < 20:
            self.at += 1
            self.read.append(self.at - 1)
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at, "extra": self.extra}

    def load_state_dict(self, state):
        self.at, self.extra = state["at"], state["extra"]


LENGTHS = [n * 37 % 50 for n in range(200)]
SEQUENCES = [np.arange(n, n + length) for n, length in enumerate(LENGTHS)]

# Never change an entry: its fixture is what a user of an earlier release has on disk.
STORED = {
    "indexed": lambda: dw.Loader(range(30), 4, shuffle=True, seed=3),
    "large": lambda: dw.Loader(range(10**10), 4, shuffle=True, seed=3),
    "sharded": lambda: dw.Loader(range(30), 2, shuffle=True, shard=(1, 3), last="pad"),
    "unordered": lambda: dw.Loader(
        range(30), 2, shard=(1, 2), last="pad", ordered=False, workers=0
    ),
    "sampler": lambda: dw.Loader(range(30), 4, sampler=range(29, 0, -1)),
    "batching": lambda: dw.Loader(range(30), batching=[[n, n + 1] for n in range(0, 30, 3)]),
    "skips": lambda: dw.Loader(Items(30, failing_at({2, 20})), 4, max_skips=2),
    "chunks": lambda: dw.Loader(dw.Chunks(tens, 5), 4, shuffle=True),
    "mixed_chunks": lambda: dw.Loader(dw.Chunks(tens, 5), 4, shuffle=25, shard=(0, 2), last="keep"),
    "stream": lambda: dw.Loader(lambda: iter(range(30)), 4, shuffle=8),
    "buckets": lambda: dw.Loader(
        SEQUENCES, batching=dw.Buckets(LENGTHS, 150), shuffle=True, transform=lambda b: b.lengths
    ),
    "edges": lambda: dw.Loader(
        SEQUENCES,
        batching=dw.Buckets(LENGTHS, 150, [20, 50]),
        shuffle=True,
        transform=lambda b: b.lengths,
    ),
    "lanes": lambda: dw.Loader(
        SEQUENCES, batching=dw.Lanes(3, 4), shuffle=True, transform=lambda w: w.values
    ),
    "pack": lambda: dw.Loader(SEQUENCES, batching=dw.Pack(1, 50), transform=lambda p: p.values),
    "seekable": lambda: dw.Loader(Counter((b"x", {1: np.ones(2)})), 4),
}


@pytest.mark.parametrize("kind", STORED)
def test_states_of_format_1_still_resume(kind):
    stored = json.loads((FIXTURES / "states-1.json").read_text())[kind]
    loader = STORED[kind]()
    loader.load_state_dict(stored["state"])
    if kind in ("chunks", "stream"):  # Their rows are now shuffled in another order.
        rest = rows(loader)
        assert len(set(rest)) == len(rest) > 0
        assert set(rest) >= {row for batch in stored["next"] for row in batch}
    elif kind == "pack":  # Its rows are now filled in another way.
        assert set(np.ravel(stored["next"])) <= set(np.ravel(lists(loader)))
    else:
        assert lists(loader.get() for _ in stored["next"]) == stored["next"]


def resumed(make, steps):
    loader = make()
    before = [loader.get() for _ in range(steps)]
    after = make()
    after.load_state_dict(through_json(loader.state_dict()))
    return before, after


@pytest.mark.parametrize(("world", "size"), [(2, 4), (3, 5), (1, 7)])
@pytest.mark.parametrize("saver", [0, 3])
def test_any_ranks_state_finishes_the_epoch_in_another_world(world, size, saver):
    def ranks(world, size):
        return [
            dw.Loader(range(101), size, shuffle=True, shard=(r, world), last="pad")
            for r in range(world)
        ]

    old, new = ranks(4, 3), ranks(world, size)
    found = rows(loader.get() for loader in old for _ in range(3))
    steps = set()
    for loader in new:
        loader.load_state_dict(old[saver].state_dict())
        rest = [batch[info.mask] for batch, info in loader.with_info()]
        found += rows(rest)
        steps.add(len(rest))
    assert sorted(found) == list(range(101))
    assert len(steps) == 1


def test_a_state_at_an_epochs_edges():
    loader = dw.Loader(range(4), 2)
    states = [loader.state_dict()] + [loader.state_dict() for _ in loader] + [loader.state_dict()]
    found = []
    for state in states:
        loader.load_state_dict(state)
        loader.set_epoch(loader.epoch)
        found.append((loader.epoch, rows(loader), loader.epoch))
    assert found == [(0, [0, 1, 2, 3], 1), (0, [2, 3], 1), (0, [], 1), (1, [0, 1, 2, 3], 2)]


def test_a_state_saved_after_a_break_is_mid_epoch():
    loader = dw.Loader(range(4), 2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert (loader.epoch, rows(loader)) == (0, [2, 3])


def test_a_state_saved_after_a_failure_tries_again():
    bad = {5}
    loader = dw.Loader(Items(8, failing_at(bad)), 2)
    with pytest.raises(ValueError, match="bad 5"):
        list(loader)
    bad.clear()
    loader.load_state_dict(loader.state_dict())
    assert rows(loader) == [4, 5, 6, 7]


@pytest.mark.threads
def test_nothing_that_was_delivered_is_fetched_again():
    fresh = Items(20)
    sources = [fresh, Items(20)]
    list(resumed(lambda: dw.Loader(sources.pop(), 4), 3)[1])
    assert sorted(fresh.asked) == list(range(12, 20))

    chunks = Items(5, tens)
    state = resumed(lambda: dw.Loader(dw.Chunks(tens, 5), 4), 6)[1].state_dict()
    loader = dw.Loader(dw.Chunks(chunks.__getitem__, 5), 4)
    loader.load_state_dict(state)
    assert rows(loader) == list(range(24, 50))
    assert sorted(chunks.asked) == [2, 3, 4]


@pytest.fixture
def _a_state_every_batch(monkeypatch):
    monkeypatch.setattr("dataworkers.streams.cursor._FREE_SECONDS", float("inf"))


@pytest.mark.threads
@pytest.mark.usefixtures("_a_state_every_batch")
def test_a_stream_resumes_through_its_own_state_which_comes_back_unchanged():
    extra = [
        random.Random(0).getstate()[1][:3],
        b"\xff",
        {1: np.ones((1, 2), "f4")},
        np.int8(3),
        float("inf"),
    ]
    loader = dw.Loader(Counter(extra), 4)
    loader.get(), loader.get()
    wait_until_idle(loader)  # a state is used once the samples that check it have been read
    stream = Counter()
    after = dw.Loader(stream, 4)
    after.load_state_dict(through_json(loader.state_dict()))
    assert rows(after) == stream.read == list(range(8, 20))
    assert_same(stream.extra, extra)


@pytest.mark.usefixtures("_a_state_every_batch")
@pytest.mark.parametrize("steps", range(1, 5))
def test_a_stream_that_was_not_read_ahead_reads_eight_samples_again(steps):
    loader = dw.Loader(Counter(), 4, workers=0)
    for _ in range(steps):
        loader.get()
    stream = Counter()
    after = dw.Loader(stream, 4)
    after.load_state_dict(through_json(loader.state_dict()))
    assert rows(after) == list(range(4 * steps, 20))
    assert stream.read == list(range(max(4 * steps - 8, 0), 20))


def test_the_state_stays_small_for_a_huge_source():
    before, loader = resumed(lambda: dw.Loader(range(10**10), 64, shuffle=True), 50)
    assert len(json.dumps(loader.state_dict())) < 1000
    assert not set(rows(before)) & set(loader.get().tolist())


def edited(state, **changes):
    return {key: value for key, value in {**state, **changes}.items() if value is not ...}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: None, "not a loader's state"),
        (lambda state: json.dumps(state), "not a loader's state"),
        (lambda state: {"model": state}, "not a loader's state"),
        (lambda state: edited(state, format=99), "newer"),
        (lambda state: edited(state, done=...), "damaged"),
        (lambda state: edited(state, step=2), "damaged"),
        (lambda state: edited(state, done=object()), "damaged"),
        (lambda _: dw.Loader(range(9), 2).state_dict(), "length=9"),
        (lambda _: dw.Loader(range(8), 2, seed=1).state_dict(), "seed=1"),
        (lambda _: dw.Loader(range(8), 2, shuffle=True).state_dict(), "shuffle=True"),
        (lambda _: dw.Loader(range(8), batching=[[0]]).state_dict(), "batching"),
        (lambda _: dw.Loader(dw.Chunks(tens, 8), 2).state_dict(), "source='splits'"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(spoil, message):
    loader = dw.Loader(range(8), 2)
    loop = iter(loader)
    next(loop)
    with pytest.raises(dw.StateError, match=message):
        loader.load_state_dict(spoil(loader.state_dict()))
    assert rows(loop) == list(range(2, 8))


def test_what_cannot_be_exact_is_refused():
    with pytest.raises(dw.StateError, match=r"dw\.Chunks"):
        dw.Loader(source_of("fetcher", 4), 2).state_dict()

    loader = dw.Loader(Counter(extra=object()), 2)
    loader.get()
    with pytest.raises(dw.StateError, match="holds a object"):
        loader.state_dict()

    loader = dw.Loader(iter(range(9)), 2)
    loader.get()
    with pytest.raises(dw.StateError, match="fresh iterator"):
        loader.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("kind", ["chunks", "stream"])
@pytest.mark.parametrize("other", [(1, 2), (0, 3), None])
def test_a_per_rank_state_fits_only_its_rank_until_the_epoch_ends(kind, other):
    loader, stranger = (
        dw.Loader(source_of(kind, 9), 2, shard=s, last="keep") for s in ((0, 2), other)
    )
    loader.get()
    with pytest.raises(dw.StateError, match="rank 0 of 2"):
        stranger.load_state_dict(loader.state_dict())
    list(loader)
    stranger.load_state_dict(loader.state_dict())
    assert stranger.epoch == 1


def test_replaying_a_sampler_that_gives_other_indices_is_refused():
    class Fickle:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 1000))

    with pytest.raises(dw.StateError, match="other indices"):
        resumed(lambda: dw.Loader(range(1000), 10, sampler=Fickle()), 2)[1].get()
    orders = [[[1], [0]], [[0], [1]]]
    with pytest.raises(dw.StateError, match="other indices"):
        resumed(lambda: dw.Loader(range(2), batching=orders.pop()), 1)[1].get()


def test_data_that_changed_under_a_state_is_noticed():
    state = resumed(lambda: dw.Loader(dw.Chunks(tens, 5), 4), 1)[1].state_dict()
    loader = dw.Loader(dw.Chunks(lambda _: np.arange(7), 5), 4)
    loader.load_state_dict(state)
    with pytest.raises(dw.StateError, match="had 10 rows"):
        loader.get()
    lengths = [3, 20]
    with pytest.raises(dw.StateError, match="ended after 3"):
        resumed(lambda: dw.Loader(iter(range(lengths.pop())), 4), 2)[1].get()


def test_ranges_agree_with_a_set():
    generator = random.Random(0)
    for _ in range(300):
        ranges, members = Ranges(), set()
        for _ in range(8):
            start = generator.randrange(30)
            stop = start + generator.randrange(5)
            ranges = ranges.plus([(start, stop)])
            members.update(range(start, stop))
        assert [n for span in ranges.spans() for n in range(*span)] == sorted(members)
        assert [n for gap in ranges.gaps(0, 40) for n in range(*gap)] == sorted(
            set(range(40)) - members
        )
        assert ranges.first_gap(0) == min(set(range(40)) - members)


def test_a_sampler_whose_last_block_was_skipped_resumes():
    def make():
        source = Items(17, failing_at({3, 16}))
        return dw.Loader(source, 4, sampler=list(range(17)), max_skips=2)

    assert rows(resumed(make, 4)[1]) == []


class Rolling:
    """A stream that goes on from where it was left, and has another order in each pass."""

    at = passes = 0

    def __iter__(self):
        while self.at < 100:
            self.at += 1
            yield (self.at + self.passes) % 100
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.threads
@pytest.mark.parametrize("options", [{}, {"shuffle": 10}, {"prefetch_next_epoch": True}])
def test_reading_ahead_never_costs_a_stream_with_a_state_its_rows(options):
    def make(workers):
        return dw.Loader(Rolling(), 4, workers=workers, **options)

    reference = make(0)
    epochs = [rows(reference) for _ in range(3)]
    assert epochs[0] != epochs[1]

    with make(2) as loader:
        wait_until_idle(loader)
        loader.load_state_dict(make(2).state_dict())
        assert rows(loader) == epochs[0]
        state = through_json(loader.state_dict())
        wait_until_idle(loader)
        loader.batch_size = 5
        assert rows(loader) == epochs[1]
        next(iter(loader))
        wait_until_idle(loader)
        assert sorted(rows(loader)) == list(range(100))
    with make(2) as loader:
        wait_until_idle(loader)
        loader.load_state_dict(state)
        assert [rows(loader), rows(loader)] == epochs[1:]


def test_a_streams_broken_state_dict_matters_only_to_a_run_that_saves():
    stream = Counter()
    stream.state_dict = lambda: 1 / 0
    loader = dw.Loader(stream, 4)
    first = loader.get()
    with pytest.raises(dw.StateError, match="ZeroDivisionError"):
        loader.state_dict()
    assert rows([first, *loader]) == list(range(20))
