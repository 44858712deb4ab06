"""The drop-in with backend="thread"."""

import functools
import gc
import itertools
import random
import threading
import warnings
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Items, assert_same, optional, until, worker_threads

torch = optional("torch")
data = torch.utils.data

from dataworkers.torch import DataLoader  # noqa: E402

on_threads = functools.partial(DataLoader, backend="thread")
Pair = namedtuple("Pair", "left right")
SAMPLES = [
    lambda n: n,
    lambda n: n + 0.5 if n % 2 else n,
    lambda n: (np.full((2, 3), n, np.float32), n),
    lambda n: (np.full(2, n, np.int32 if n % 3 else np.int64), np.float32(n), n % 2 == 0),
    lambda n: {"x": torch.full((2,), n), "name": str(n), "box": [n, n + 1.5], "raw": b"x"},
    lambda n: Pair(np.array(n), OrderedDict(a=np.zeros((0, 2)))),
    lambda n: (torch.full((2**14,), n / 2), np.full((2**7, 2**7), n).T),
    lambda n: np.zeros(n % 2),
    lambda n: (n, None),
]


class Stream(data.IterableDataset):
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.make, range(0 if info and info.id else self.length))


class Batched(Items):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


@st.composite
def arguments(draw):
    """A function that builds them anew, since samplers and generators have state."""
    length, make = draw(st.integers(1, 14)), draw(st.sampled_from(SAMPLES))
    kind = draw(st.sampled_from([Items, Items, Batched, Stream]))
    orders = ["plain", "shuffle", "generator", "weighted", "subset", "ranked", "batches"]
    order = "plain" if kind is Stream else draw(st.sampled_from(orders))
    size = draw(st.none() | st.integers(1, 5))
    common = {"batch_size": size, "drop_last": bool(size) and draw(st.booleans())}

    def build():
        dataset = kind(length, make)
        return dataset, {
            "plain": common,
            "shuffle": {**common, "shuffle": True},
            "generator": {**common, "shuffle": True, "generator": torch.Generator().manual_seed(5)},
            "weighted": {**common, "sampler": data.WeightedRandomSampler([1] * length, 9)},
            "subset": {**common, "sampler": data.SubsetRandomSampler(np.arange(0, length, 2))},
            "ranked": {**common, "sampler": data.DistributedSampler(range(length), 2, 1)},
            "batches": {
                "batch_sampler": data.BatchSampler(data.RandomSampler(range(length)), 3, False),
                "collate_fn": len,
            },
        }[order]

    return build


def built(kind, build, **options):
    dataset, given = build()
    return kind(dataset, **given, **options)


def epochs(loader, count=2):
    """The batches, with a model's draws between them. An error counts as its type."""
    found = []
    try:
        for _ in range(count):
            found += [(batch, torch.rand(1)) for batch in loader]
    except (RuntimeError, TypeError) as error:
        found.append(type(error))
    return found


@given(arguments(), st.integers(0, 3))
def test_it_gives_torchs_batches_in_torchs_order(build, workers):
    results = []
    for loader in (built(data.DataLoader, build), built(on_threads, build, num_workers=workers)):
        torch.manual_seed(1)
        sized = not isinstance(loader.dataset, Stream)
        results.append([epochs(loader), sized and len(loader), loader.batch_size])
    assert_same(*results)


class Handled(data.Dataset):
    handle = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        assert self.handle == (data.get_worker_info().id, threading.get_ident())
        return index


@pytest.mark.parametrize(("persistent", "calls"), [(False, 6), (True, 3)])
def test_each_worker_has_a_dataset_of_its_own_to_initialise(persistent, calls):
    def init_fn(worker_id):
        made.append(worker_id)
        data.get_worker_info().dataset.dataset.handle = (worker_id, threading.get_ident())

    made, dataset = [], data.Subset(Handled(), range(40))
    loader = on_threads(
        dataset, num_workers=3, worker_init_fn=init_fn, persistent_workers=persistent
    )
    assert len([*loader, *loader]) == 80
    assert (len(made), set(made), dataset.dataset.handle) == (calls, {0, 1, 2}, None)


def test_seeding_on_a_thread_is_undone_and_reported():
    loader = on_threads(
        Items(4, lambda _: np.random.rand()), 4, num_workers=1, worker_init_fn=np.random.seed
    )
    with pytest.warns(UserWarning, match="seeded a global"):
        (first,), (second,) = loader, loader
    assert not torch.equal(first, second)


def test_keys_need_not_be_indices_and_samplers_may_be_endless():
    loader = on_threads({"a": 1, "b": 2}, 3, sampler=itertools.cycle("ab"), num_workers=2)
    assert next(iter(loader)).tolist() == [1, 2, 1]


def test_iterators_are_independent_and_end_their_workers():
    loader = on_threads(range(50), num_workers=2)
    assert all(a == b for a, b in zip(loader, loader, strict=True))
    next(iter(loader))
    until(lambda: not worker_threads())
    assert loader.stats().batches == 1


def test_a_loader_in_a_cycle_ends_its_workers():
    loader = on_threads(range(50), num_workers=2)
    loader.batches = iter(loader)
    del loader
    gc.collect()
    until(lambda: not worker_threads())


def test_an_init_fn_that_only_draws_is_not_rewound():
    drawn = []
    loader = on_threads(
        range(4), num_workers=2, worker_init_fn=lambda _: drawn.append(random.random())
    )
    random.seed(0)
    with warnings.catch_warnings(action="error"):
        list(loader)
    assert len({*drawn, random.random()}) == 3


def test_a_stored_method_follows_the_workers_copy():
    class Lazy(Items):
        def __getitem__(self, index):
            self.handle = [7]
            return self.make(index)

        def read(self, index):
            return self.handle[index]

    dataset = Lazy(1)
    dataset.make = dataset.read
    assert next(iter(on_threads(dataset, num_workers=1))).item() == 7


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stock_dataloader_within_an_iterable_dataset_gives_each_row_once():
    class Inner(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            return iter(range(info.id, 8, info.num_workers))

    class Outer(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from torch.utils.data.DataLoader(Inner(), None, num_workers=2)

    assert torch.cat(list(on_threads(Outer(), 4, num_workers=1))).tolist() == list(range(8))


def test_the_callers_grad_mode_reaches_the_dataset():
    loader = on_threads(Items(4, lambda _: torch.is_grad_enabled()), 4, num_workers=2)
    with torch.no_grad():
        assert not next(iter(loader)).any()
    assert next(iter(loader)).all()


def test_stats_count_rows_and_the_time_of_fetching():
    batches = on_threads(list(range(10)), 4, num_workers=2)
    assert len(list(batches)) == 3
    stats = batches.stats()
    assert (stats.batches, stats.rows, stats.fetched_rows) == (3, 10, 10)
    assert stats.fetch_seconds > 0 == stats.assembly_seconds
