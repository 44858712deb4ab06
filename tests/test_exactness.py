"""Every combination of options gives each row once, and resumes to the uninterrupted run."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Items, assert_same, examples, through_json

import dataworkers as dw

pytestmark = pytest.mark.threads_too

EPOCHS = 2


class Batched(Items):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Seekable:
    def __init__(self, length):
        self.length, self.at, self.resumed = length, 0, False

    def __iter__(self):
        self.at, self.resumed = self.at if self.resumed else 0, False
        while self.at < self.length:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at, self.resumed = state["at"], True


class EpochOrder:
    """A sampler, or with `size` a `batching`."""

    def __init__(self, length, size=None):
        self.length, self.size = length, size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(self.length).tolist()
        if self.size is None:
            return iter(order)
        return (order[start : start + self.size] for start in range(0, self.length, self.size))


@dataclasses.dataclass
class Case:
    kind: str
    sizes: list  # of the chunks; other sources have one row for each
    bad: set
    shuffle: object
    batch_size: object
    last: str
    ordered: bool
    world: int
    early: bool

    @property
    def indexed(self):
        return self.kind not in ("chunks", "stream", "seekable")

    def rows_of(self, item):
        return range(10 * item, 10 * item + self.sizes[item]) if self.kind == "chunks" else [item]

    def loader(self, rank, **options):
        length = len(self.sizes)

        def checked(item):
            if item in self.bad:
                raise OSError(item)
            return item

        def chunk(index):
            ids = np.array(self.rows_of(checked(index)), np.int64)
            return ids, dw.rng().random(len(ids))

        source = {
            "arrays": np.arange(length),
            "getitems": Batched(length, checked),
            "chunks": dw.Chunks(chunk, length),
            "stream": lambda: iter(range(length)),
            "seekable": Seekable(length),
        }.get(self.kind, Items(length))
        if self.kind not in ("chunks", "arrays"):
            options["map"] = lambda item: (checked(item), dw.rng().random())
        if self.kind == "sampler":
            options["sampler"] = EpochOrder(length)
        if self.kind == "batching":
            options["batching"] = EpochOrder(length, self.batch_size or 1)
        else:
            options["batch_size"] = self.batch_size
        return dw.Loader(
            source,
            shuffle=self.shuffle,
            last=self.last,
            shard=(rank, self.world) if self.world > 1 else None,
            max_skips=len(self.bad),
            transform=lambda batch: (batch, dw.rng().random()),
            prefetch_next_epoch=self.early,
            timeout=20,
            **options,
        )

    def real_rows(self, batch, info):
        ids = np.atleast_1d(batch[0] if self.kind == "arrays" else batch[0][0])
        if info.indices is not None:
            assert info.indices[info.mask].tolist() == ids[info.mask].tolist()
        return ids[info.mask].tolist()


@st.composite
def cases(draw):
    kinds = ["arrays", "items", "getitems", "sampler", "batching", "chunks", "stream", "seekable"]
    kind = draw(st.sampled_from(kinds))
    length = draw(st.integers(0, 30))
    sizes = draw(st.lists(st.integers(0, 9), min_size=length, max_size=length))
    bad = (
        set()
        if kind == "arrays" or length < 2
        else draw(st.sets(st.integers(0, length - 1), max_size=min(3, length - 1)))
    )
    batch_size = draw(st.sampled_from([1, 2, 3, 4, 7, None]))
    shuffles = {
        "sampler": [False],
        "batching": [False],
        "chunks": [False, True, 5, 16] if batch_size else [False, True],
        "stream": [False, 1, 6, 50],
        "seekable": [False, 6],
    }.get(kind, [False, True])
    last = (
        draw(st.sampled_from(["keep", "drop", "pad"]))
        if batch_size and kind != "batching"
        else "keep"
    )
    shuffle, world = draw(st.sampled_from(shuffles)), draw(st.integers(1, 3))
    return Case(
        kind, sizes, bad, shuffle, batch_size, last, draw(st.booleans()), world, draw(st.booleans())
    )


def events(loader):
    """Each batch, and None after each loop: every moment at which a state can be saved."""
    while loader.epoch < EPOCHS:
        yield from loader.with_info()
        yield None


def check_coverage(case, runs):
    """The independent reference: which rows an epoch must hold, worked out from the case alone."""
    items = range(len(case.sizes))
    wanted = [row for item in items if item not in case.bad for row in case.rows_of(item)]
    for epoch in range(EPOCHS):
        steps = [[step for step in run if step and step[1].epoch == epoch] for run in runs]
        found = [[row for step in own for row in case.real_rows(*step)] for own in steps]
        every = sorted(itertools.chain(*found))
        if case.last == "drop":
            assert len(set(every)) == len(every)
            assert set(every) <= set(wanted)
            assert len(wanted) - len(every) < case.batch_size * case.world
        else:
            assert every == wanted
        for own in steps:
            assert [info.step for _, info in own] == list(range(len(own)))
            if case.batch_size and case.kind != "batching":
                short = sum(len(info.mask) != case.batch_size for _, info in own)
                assert short <= (case.last == "keep")
        if case.indexed and case.last != "keep":
            assert len({len(own) for own in steps}) == 1
        if case.ordered and not case.shuffle and case.kind not in ("sampler", "batching"):
            assert all(own == sorted(own) for own in found)


@pytest.mark.timeout(300)
@settings(max_examples=examples(400))
@given(
    case=cases(),
    legs=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=5),
    buffer_batches=st.sampled_from([None, 1]),
)
def test_every_row_once_and_resumes_equal_the_uninterrupted_run(case, legs, buffer_batches):
    runs = []
    for rank in range(case.world):
        run, state = [], None
        for count, workers in [*legs, (None, 2)]:
            loader = case.loader(
                rank, workers=workers, ordered=case.ordered, buffer_batches=buffer_batches
            )
            if state is not None:
                loader.load_state_dict(state)
            run += itertools.islice(events(loader), count)
            state = through_json(loader.state_dict())
            assert loader.stop()
        runs.append(run)
        if case.ordered:
            assert_same(run, list(events(case.loader(rank, workers=0))))
    check_coverage(case, runs)
