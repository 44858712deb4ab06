"""The drop-in, beside torch's own DataLoader."""

import copy
import itertools
import json
import pickle
import random
import threading
import warnings
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ROOT,
    Items,
    assert_same,
    examples,
    failing_at,
    holding_at,
    optional,
    through_json,
    until,
    wait_until_idle,
    worker_threads,
)

import dataworkers as dw

torch = optional("torch")
data = torch.utils.data

from dataworkers.torch import DataLoader  # noqa: E402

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
        return map(self.make, range(self.length))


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
    for loader in (built(data.DataLoader, build), built(DataLoader, build, num_workers=workers)):
        torch.manual_seed(1)
        sized = not isinstance(loader.dataset, Stream)
        results.append([epochs(loader), sized and len(loader), loader.batch_size])
    assert_same(*results)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("persistent", [False, True])
def test_it_draws_as_torchs_workers_do(persistent):
    def run(kind):
        torch.manual_seed(2)
        options = {"shuffle": True, "num_workers": 1, "persistent_workers": persistent}
        one, other = kind(range(9), 2, **options), kind(range(9), 2, **options)
        return [list(zip(one, other, strict=True)) for _ in range(3)]

    assert_same(run(data.DataLoader), run(DataLoader))


@settings(max_examples=examples(200))
@given(arguments(), st.integers(0, 2), st.integers(0, 2), st.integers(0, 12), st.booleans())
def test_a_resumed_run_equals_the_uninterrupted_one(build, workers, later, steps, persistent):
    def make(count):
        count = max(count, int(persistent))
        dataset, options = build()
        dataset.make = lambda n: n + dw.rng().random() if type(dataset) is not Stream else n
        return DataLoader(dataset, **options, num_workers=count, persistent_workers=persistent)

    def run(loader):
        while True:
            yield None  # between epochs
            yield from ((batch, torch.rand(1))[0] for batch in loader)

    def batches(steps):
        found = list(itertools.islice(steps, 40))
        return [batch for batch in found if batch is not None][:8]

    torch.manual_seed(3)
    loader = make(workers)
    whole = run(loader)
    list(itertools.islice(whole, steps + 2))
    state = through_json(loader.state_dict())
    expected = batches(whole)
    torch.manual_seed(4)
    resumed = make(later)
    resumed.load_state_dict(state)
    assert resumed.state_dict()["done"] == state["done"]
    assert_same(batches(run(resumed)), expected)


def test_unordered_delivery_passes_a_slow_item_and_resumes_with_it(gate):
    loader = DataLoader(Items(6, holding_at(0, gate)), num_workers=2, in_order=False)
    batches = iter(loader)
    assert [next(batches).item() for _ in range(2)] == [1, 2]
    resumed = DataLoader(range(6))
    resumed.load_state_dict(loader.state_dict())
    assert [batch.item() for batch in resumed] == [0, 3, 4, 5]


def test_a_state_that_does_not_fit_is_refused():
    loader = DataLoader(range(9), 2, sampler=[3, 1, 2, 0])
    next(iter(loader))
    state = loader.state_dict()
    for other, cause in [
        (DataLoader(range(8), 2), "length"),
        (DataLoader(range(9), 3), "batch_size"),
        (dw.Loader(range(9), 2), "source"),
    ]:
        with pytest.raises(dw.StateError, match=cause):
            other.load_state_dict(state)
    with pytest.raises(dw.StateError, match="damaged"):
        loader.load_state_dict({**state, "done": []})
    other = DataLoader(range(9), 2)
    other.load_state_dict(state)
    with pytest.raises(dw.StateError, match="other indices"):
        list(other)


def test_a_state_of_format_1_still_resumes():
    stored = json.loads((ROOT / "tests" / "fixtures" / "torch-state-1.json").read_text())
    loader = DataLoader(range(10), 2, shuffle=True)
    loader.load_state_dict(stored["state"])
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == stored["next"]


class SplitsItself(data.IterableDataset):
    start, step = 0, 1

    def __init__(self, asks):
        self.asks = asks

    def __iter__(self):
        if self.asks:
            split(0)
        yield from range(self.start, 10, self.step)


def split(worker_id):
    info = data.get_worker_info()
    info.dataset.start, info.dataset.step = info.id, info.num_workers


@pytest.mark.parametrize("how", ["not", "in __iter__", "in worker_init_fn"])
def test_an_iterable_dataset_gives_each_item_once_however_it_splits(how):
    init_fn = split if how == "in worker_init_fn" else None
    loader = DataLoader(
        SplitsItself(how == "in __iter__"), 4, num_workers=3, worker_init_fn=init_fn
    )
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == list(range(10))
    assert data.get_worker_info() is None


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
    loader = DataLoader(
        dataset, num_workers=3, worker_init_fn=init_fn, persistent_workers=persistent
    )
    assert len([*loader, *loader]) == 80
    assert (len(made), set(made), dataset.dataset.handle) == (calls, {0, 1, 2}, None)


def test_seeding_on_a_thread_is_undone_and_reported():
    loader = DataLoader(
        Items(4, lambda _: np.random.rand()), 4, num_workers=1, worker_init_fn=np.random.seed
    )
    with pytest.warns(UserWarning, match="seeded a global"):
        (first,), (second,) = loader, loader
    assert not torch.equal(first, second)


def test_in_processes_global_draws_follow_manual_seed_for_any_number_of_workers():
    def run(workers):
        torch.manual_seed(0)
        dataset = Items(6, lambda _: np.array([random.random(), np.random.rand(), torch.rand(())]))
        loader = DataLoader(
            dataset, 2, num_workers=workers, backend="process", persistent_workers=True
        )
        return torch.cat([*loader, *loader])

    draws = run(1)
    assert torch.equal(draws, run(2))
    assert len(draws.unique()) == 36


def test_keys_need_not_be_indices_and_samplers_may_be_endless():
    loader = DataLoader({"a": 1, "b": 2}, 3, sampler=itertools.cycle("ab"), num_workers=2)
    assert next(iter(loader)).tolist() == [1, 2, 1]


def test_iterators_are_independent_and_end_their_workers():
    loader = DataLoader(range(50), num_workers=2)
    assert all(a == b for a, b in zip(loader, loader, strict=True))
    next(iter(loader))
    until(lambda: not worker_threads())
    assert loader.stats().batches == 1
    for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert len(list(clone)) == 50


def test_errors_and_timeouts_name_the_item(gate):
    with pytest.raises(ValueError, match="bad 5") as caught:
        list(DataLoader(Items(8, failing_at({5})), 4, num_workers=2))
    assert "fetch of item 5" in caught.value.__notes__[0]
    batches = iter(DataLoader(Items(2, holding_at(0, gate)), num_workers=1, timeout=0.2))
    with pytest.raises(dw.FetchTimeout):
        next(batches)
    gate.open()
    until(lambda: batches._engine.controller.stats().buffered_batches == 2)
    assert [batch.item() for batch in batches] == [0, 1]


def test_prefetch_factor_bounds_what_is_fetched_ahead():
    dataset = Items(100)
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=3))
    next(batches)
    wait_until_idle(batches._engine.controller)
    assert 7 <= len(dataset.asked) <= 7 + 2


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 1},
        {"backend": "process"},
        {"num_workers": 1, "multiprocessing_context": "spawn"},
        {"pin_memory_device": "cuda"},
        pytest.param(
            {"pin_memory": True},
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="it is honoured here"),
        ),
    ],
)
def test_an_argument_that_has_no_effect_warns(options):
    with pytest.warns(UserWarning, match=f"{list(options)[-1]} has no effect"):
        iter(DataLoader(range(3), **options))
    with warnings.catch_warnings(action="error"):
        list(DataLoader(range(3), num_workers=32))


def test_workers_that_use_the_global_generator_cannot_steer_the_order(caplog):
    def make():
        dataset = Items(8, lambda index: (torch.manual_seed(index), index)[1])
        return DataLoader(dataset, 2, shuffle=True, num_workers=1)

    def orders(loader, count):
        return [tuple(torch.cat(list(loader)).tolist()) for _ in range(count)]

    loader, resumed = make(), make()
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    expected = orders(batches, 1) + orders(loader, 4)
    assert orders(resumed, 5) == expected
    assert len(set(expected)) == 5
    assert caplog.text.count("global generator") == 2  # once for each loader


def test_a_replay_that_differs_is_reported(caplog):
    shuffling = Stream(12, lambda _: random.random())
    loader = DataLoader(shuffling, 3)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 3
    assert "gave other samples" in caplog.text
    one, other = (DataLoader({"a": 1, "b": 2}, sampler=keys) for keys in ("ab", "ba"))
    next(iter(one))
    other.load_state_dict(one.state_dict())
    with pytest.raises(dw.StateError, match="other indices"):
        list(other)


def test_an_init_fn_that_only_draws_is_not_rewound():
    drawn = []
    loader = DataLoader(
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
    assert next(iter(DataLoader(dataset, num_workers=1))).item() == 7


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stock_dataloader_within_an_iterable_dataset_gives_each_row_once():
    class Inner(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            return iter(range(info.id, 8, info.num_workers))

    class Outer(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from torch.utils.data.DataLoader(Inner(), None, num_workers=2)

    assert torch.cat(list(DataLoader(Outer(), 4, num_workers=1))).tolist() == list(range(8))


def test_the_callers_grad_mode_reaches_the_dataset():
    loader = DataLoader(Items(4, lambda _: torch.is_grad_enabled()), 4, num_workers=2)
    with torch.no_grad():
        assert not next(iter(loader)).any()
    assert next(iter(loader)).all()


def test_stats_count_rows_and_the_time_of_fetching():
    batches = DataLoader(list(range(10)), 4, num_workers=2)
    assert len(list(batches)) == 3
    stats = batches.stats()
    assert (stats.batches, stats.rows, stats.fetched_rows) == (3, 10, 10)
    assert stats.fetch_seconds > 0 == stats.assembly_seconds


def test_two_iterators_over_persistent_workers_are_refused_rather_than_empty():
    batches = DataLoader(list(range(8)), 2, num_workers=2, persistent_workers=True)
    with pytest.raises(RuntimeError, match="replaced by a later one"):
        list(zip(batches, batches, strict=True))
