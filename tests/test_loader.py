import dataclasses
import pickle

import numpy as np
import pytest
from support import (
    KINDS,
    Items,
    lists,
    optional,
    rows,
    source_of,
    through_json,
    wait_until_idle,
    worker_threads,
)

import dataworkers as dw

FETCHER = dw.Fetcher(lambda worker_id, batch_size: None)
CHUNKS = dw.Chunks(lambda index: None)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (range(4), {"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        (range(4), {"batch_size": 2.0}, "batch_size must be a whole number"),
        (range(4), {"batch_size": True}, "batch_size must be a whole number"),
        (range(4), {"batch_axes": "time"}, "batch_axes must be an int"),
        (range(4), {"last": "wrap"}, '"keep", "drop", "pad" or "even"'),
        (range(4), {"last": "drop"}, "needs a batch_size"),
        (range(4), {"workers": -1}, 'workers must be .* or "auto"'),
        (range(4), {"workers": "many"}, 'workers must be .* or "auto"'),
        (range(4), {"workers": 10**6}, "at most"),
        (range(4), {"map": 3}, "map must be a function"),
        (range(4), {"transform": lambda: 0}, r"transform must be a function of \(batch\)"),
        (range(4), {"collate": list}, "collate needs batch_size"),
        (range(4), {"buffer_batches": 0}, "buffer_batches"),
        (range(4), {"buffer_bytes": 0}, "buffer_bytes"),
        (range(4), {"timeout": 0}, "timeout must be more than 0"),
        (range(4), {"timeout": float("nan")}, "timeout"),
        (range(4), {"ordered": "yes"}, "ordered must be True or False"),
        (range(4), {"seed": -1}, "seed"),
        (range(4), {"max_skips": -1}, "max_skips"),
        (range(4), {"name": ""}, "name"),
        (range(4), {"shard": (2, 2)}, "rank must be below"),
        (range(4), {"shard": 1}, r"\(rank, world_size\)"),
        (range(4), {"shard": (0, 2), "batch_size": 2}, 'last="pad"'),
        (range(4), {"sampler": [0], "shuffle": True}, "leave out shuffle"),
        (range(4), {"batching": [[0]], "batch_size": 1}, "takes the place of batch_size"),
        (iter([]), {"shuffle": True}, "shuffle=1000"),
        (iter([]), {"sampler": [0]}, "__getitem__"),
        (iter([]), {"prefetch_next_epoch": True}, "read again"),
        (CHUNKS, {"shuffle": True}, "count"),
        (CHUNKS, {"collate": list, "batch_size": 2}, "use transform"),
        (FETCHER, {"shuffle": True}, "dw.Chunks"),
        (FETCHER, {"sampler": [0]}, "dw.Chunks"),
        (FETCHER, {"shard": (0, 2)}, "dw.Chunks"),
        ({"x": np.ones(2)}, {}, "dw.Arrays"),
        ("data.csv", {}, "dw.Arrays"),
        ((np.ones(2), np.ones(2)), {}, "dw.Arrays"),
        (lambda worker_id, batch_size: 0, {}, "dw.Fetcher"),
        (7, {}, "is not a source"),
    ],
)
def test_a_wrong_option_fails_in_the_constructor(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dw.Loader(source, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dw.Arrays(np.ones(2), np.ones(3)), "field 1 has 3 rows but field 0 has 2"),
        (lambda: dw.Arrays(np.ones(2), y=np.ones(2)), "all by position or all by name"),
        (lambda: dw.Arrays(3), "array of rows"),
        (lambda: dw.Fetcher(lambda index: 0), "worker_id, batch_size"),
        (lambda: dw.Chunks(lambda index: 0, -1), "count"),
    ],
)
def test_a_wrong_source_fails_when_it_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_arrays_give_tuples_dicts_or_bare_arrays():
    x, y = np.arange(3), np.arange(3, 6)
    assert lists(dw.Loader(dw.Arrays(x, y), 2).get()) == [[0, 1], [3, 4]]
    assert dw.Loader(dw.Arrays(x=x, y=y), 2).get()["y"].tolist() == [3, 4]
    assert lists(dw.Loader(x, 2)) == [[0, 1], [2]]


def test_map_collate_and_transform_run_in_that_order():
    loader = dw.Loader(range(4), 2, map=str, collate="+".join, transform=lambda text: f"({text})")
    assert list(loader) == ["(0+1)", "(2+3)"]


@pytest.mark.threads
def test_getitems_gets_each_whole_batch():
    class Batched(Items):
        def __getitems__(self, indices):
            self.asked.append(indices)
            return indices

    source = Batched(5)
    assert lists(dw.Loader(source, 2, workers=3)) == sorted(source.asked) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("options", [{}, {"max_skips": 1}])
def test_getitems_does_not_bypass_a_wrapper_or_a_subclass(options):
    datasets = optional("datasets")
    inner = datasets.Dataset.from_dict({"n": [0, 1, 2]})

    class Wrapper:
        def __len__(self):
            return len(inner)

        def __getitem__(self, index):
            return {"n": inner[index]["n"] + 100}

        def __getattr__(self, name):
            return getattr(inner, name)

    class Batched(Wrapper):
        def __getitems__(self, indices):
            return [Wrapper.__getitem__(self, index) for index in indices]

    class Subclass(Batched):
        def __getitem__(self, index):
            return {"n": index + 200}

    for source, first in [(Wrapper(), 100), (Subclass(), 200)]:
        assert dw.Loader(source, 3, **options).get()["n"].tolist() == [first, first + 1, first + 2]


def test_a_torch_iterable_dataset_is_a_stream():
    class Numbers(optional("torch.utils.data").IterableDataset):
        def __iter__(self):
            return iter(range(5))

        def __len__(self):
            return 5

    loader = dw.Loader(Numbers(), 2, workers=4)
    assert rows(loader) == rows(loader) == list(range(5))


def test_an_exhausted_iterator_never_gives_a_silent_empty_epoch():
    class Wrapper:
        numbers = iter(range(3))

        def __iter__(self):
            return self.numbers

    for source in (iter(range(3)), Wrapper()):
        loader = dw.Loader(source, 2)
        assert rows(loader) == [0, 1, 2]
        for _ in range(2):
            with pytest.raises(RuntimeError, match="generator function"):
                list(loader)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_source_gives_an_empty_epoch(kind):
    assert list(dw.Loader(source_of(kind, 0), 2)) == []


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_after_a_break_the_next_loop_begins_the_next_epoch(kind):
    loader = dw.Loader(source_of(kind, 6), 2)
    iter(loader)
    assert loader.epoch == 0
    next(iter(loader))
    assert loader.epoch == 1
    found = [(batch.tolist(), info.epoch, info.step) for batch, info in loader.with_info()]
    assert found == [([0, 1], 1, 0), ([2, 3], 1, 1), ([4, 5], 1, 2)]


@pytest.mark.threads
@pytest.mark.parametrize("relabel", [False, True])
@pytest.mark.parametrize("kind", ["fetcher", "iterator", "sampler"])
def test_after_a_break_what_cannot_be_read_again_goes_on(kind, relabel):
    source = {"fetcher": source_of("fetcher", 30), "iterator": iter(range(30))}.get(kind, range(30))
    loader = dw.Loader(source, 4, workers=1, sampler=iter(range(30)) if kind == "sampler" else None)
    first = next(iter(loader))
    wait_until_idle(loader)
    if relabel:
        loader.epoch = 7
    rest = list(loader.with_info())
    assert rows([first, *(batch for batch, _ in rest)]) == list(range(30))
    assert {info.epoch for _, info in rest} == {7 if relabel else 0}


def test_a_loop_that_was_replaced_says_so():
    loader = dw.Loader(range(9), 2)
    old = iter(loader)
    next(old)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="one loop at a time"):
        next(old)


def test_get_raises_at_the_end_until_an_epoch_begins():
    loader = dw.Loader(range(2), 2)
    for epoch in range(1, 4):
        assert loader.get().tolist() == [0, 1]
        for _ in range(2):
            with pytest.raises(dw.EndOfData):
                loader.get()
        assert loader.epoch == epoch
        loader.epoch = epoch
    assert rows(loader) == [0, 1]


def test_info_gives_positions_and_marks_filler():
    ((_, info),) = dw.Loader([7, 8, 9], 5, last="pad").with_info()
    assert info.indices.tolist() == [0, 1, 2, -1, -1]
    assert info.mask.tolist() == [True, True, True, False, False]
    ((_, info),) = dw.Loader(source_of("chunks", 1), 2, last="pad").with_info()
    assert (info.indices, info.mask.tolist()) == (None, [True, False])


def test_len_is_exact_or_refused():
    assert [len(dw.Loader(range(7), 3, last=last)) for last in ("keep", "drop", "pad")] == [3, 2, 3]
    assert len(dw.Loader(range(7))) == len(dw.Loader(source_of("chunks", 7))) == 7
    assert len(dw.Loader(range(7), 2, sampler=[1, 1, 1])) == 2
    assert len(dw.Loader(range(7), batching=[[1], [2, 3]])) == 2
    for loader in (
        *(dw.Loader(source_of(kind, 7), 2) for kind in ("chunks", "stream", "fetcher")),
        dw.Loader(range(7), 2, max_skips=1),
        dw.Loader(range(7), 2, sampler=iter([1])),
    ):
        assert loader
        with pytest.raises(TypeError, match="no len"):
            len(loader)


@pytest.mark.threads
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [32, 3])
def test_a_new_batch_size_holds_from_the_next_batch(kind, workers, size):
    workers = min(workers, 1) if kind == "fetcher" else workers
    loader = dw.Loader(source_of(kind, 232), 8, workers=workers)
    found = []
    for step, batch in enumerate(loader, 1):
        found.append(batch)
        if step == 5:
            if workers:
                wait_until_idle(loader)
            loader.batch_size = size
        if step == 6 and kind != "fetcher":
            state = through_json(loader.state_dict())
    assert [len(batch) for batch in found] == [8] * 5 + [size] * (192 // size)
    assert rows(found) == list(range(232))
    if kind != "fetcher":
        resumed = dw.Loader(source_of(kind, 232), size)
        resumed.load_state_dict(state)
        assert lists(resumed) == lists(found[6:])


def test_a_new_batch_size_cuts_a_streams_transformed_rows_again():
    loader = dw.Loader(source_of("stream", 8), 2, transform=lambda x: np.negative(x, out=x))
    first = loader.get()
    loader.batch_size = 4
    with pytest.raises(ValueError, match="batch_size must be"):
        loader.batch_size = 0
    assert lists([first, *loader]) == [[0, -1], [-2, -3, -4, -5], [-6, -7]]


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_every_sample_sees_its_own_epochs_value(kind):
    value = [None]
    loader = dw.Loader(source_of(kind, 20, lambda _: value[0]), 2, workers=3)
    for epoch in range(20):
        loader.set_epoch(epoch)
        value[0] = epoch
        assert rows(loader) == [epoch] * 20
        wait_until_idle(loader)


def test_a_dataset_may_grow_between_epochs():
    source = Items(2)
    loader = dw.Loader(source, 2)
    assert rows(loader) == [0, 1]
    source.length = 3
    assert (len(loader), rows(loader)) == (2, [0, 1, 2])


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_prefetch_next_epoch_starts_early_within_the_bound(kind):
    source = source_of(kind, 6, lambda index: 10 * dw.context().epoch + index)
    loader = dw.Loader(source, 1, prefetch_next_epoch=True, workers=1, buffer_batches=3)
    assert rows(loader) == list(range(6))
    wait_until_idle(loader)
    assert loader.stats().fetched_rows == 6 + 3
    assert rows(loader) == list(range(10, 16))
    loader.epoch = 5
    assert rows(loader) == list(range(50, 56))


def test_stats_are_a_frozen_snapshot_that_prints_well():
    loader = dw.Loader(range(10), 4, last="drop", workers=3, name="train")
    before = loader.stats()
    assert not worker_threads()
    list(loader)
    stats = loader.stats()
    assert (before.rows, stats.rows, stats.batches, stats.dropped_rows, stats.workers) == (
        0,
        8,
        2,
        2,
        3,
    )
    assert stats.rows_per_second > 0
    assert "train: 8 rows in 2 batches" in str(stats)
    assert "2 dropped" in str(stats)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.rows = 0


def test_a_loader_says_what_it_is_and_is_not_pickled():
    loader = dw.Loader(range(3), 2, name="train")
    assert "'train': range, batch_size=2" in repr(loader)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(loader)
