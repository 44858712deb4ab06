import gc
import weakref

import numpy as np
import pytest
from support import Items, failing_at, lists, rows, source_of

import dataworkers as dw

pytestmark = pytest.mark.threads_too


@pytest.mark.threads
@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("kind", ["indexed", "chunks", "fetcher", "map"])
def test_damaged_items_are_skipped_listed_and_bounded(kind, workers, caplog):
    def make(bad):
        if kind == "map":
            return dw.Loader(
                source_of("stream", 100), 8, map=failing_at(bad), max_skips=5, workers=workers
            )
        count = min(workers, 1) if kind == "fetcher" else workers
        return dw.Loader(source_of(kind, 100, failing_at(bad)), 8, max_skips=5, workers=count)

    loader = make({3, 40, 99})
    batches = list(loader)
    assert [len(batch) for batch in batches] == [8] * 12 + [1]
    assert rows(batches) == sorted(set(range(100)) - {3, 40, 99})
    skipped = loader.stats().skipped
    assert [skip.error for skip in skipped] == [f"ValueError('bad {n}')" for n in (3, 40, 99)]
    assert kind == "fetcher" or [skip.index for skip in skipped] == [3, 40, 99]
    assert caplog.text.count("skipped") == 3

    with pytest.raises(ValueError, match="bad 60") as caught:
        list(make({10, 20, 30, 40, 50, 60}))
    assert all(f"bad {n}" in caught.value.__notes__[0] for n in (10, 20, 30, 40, 50))


@pytest.mark.parametrize("saved", range(1, 5))
def test_a_chunk_that_failed_within_a_shuffle_counts_once_across_a_resume(saved):
    source = source_of("chunks", 12, failing_at({2, 5, 9}))
    first, second = (dw.Loader(source, 2, shuffle=True, max_skips=3, workers=0) for _ in range(2))
    found = rows(first.steps(saved))
    second.load_state_dict(first.state_dict())
    assert len(found + rows(second)) == 9
    assert sorted(skip.index for skip in first.stats().skipped + second.stats().skipped) == [
        2,
        5,
        9,
    ]


@pytest.mark.threads
def test_the_errors_of_many_skips_are_not_kept_with_what_their_frames_hold():
    held = weakref.WeakSet()

    def fails_if_odd(number):
        held.add(sample := Items(0))
        return 1 // (1 - number % 2) + len(sample)

    loader = dw.Loader(range(1000), 2, map=fails_if_odd, max_skips=500, workers=0)
    list(loader.steps(200))
    gc.collect()
    assert len(held) < 150


def test_the_budget_is_for_each_epoch_and_survives_a_resume():
    loader = dw.Loader(Items(10, failing_at({1})), 2, max_skips=1)
    assert len(rows(loader)) == len(rows(loader)) == 9
    loader.set_epoch(0)
    loader.get()
    resumed = dw.Loader(Items(10, failing_at({1, 8})), 2, max_skips=1)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="bad 8"):
        list(resumed)


@pytest.mark.parametrize(
    "options",
    [{"shard": (0, 1), "last": "keep", "batch_size": 2}, {"batching": [[0, 1], [2, 3], [4, 5]]}],
)
def test_with_shard_or_batching_a_skipped_slot_is_masked_filler(options):
    loader = dw.Loader(Items(6, failing_at({0, 2, 3})), max_skips=3, **options)
    batches, infos = zip(*loader.with_info(), strict=True)
    assert len(loader) == 3
    assert lists(batches) == [[1, 1], [1, 1], [4, 5]]
    assert lists(info.indices for info in infos) == [[-1, 1], [-1, -1], [4, 5]]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("source", [dw.Fetcher(lambda *_: 1 / 0), dw.Chunks(lambda _: 1 / 0)])
def test_an_endless_source_that_always_fails_does_not_spin(source, workers):
    with pytest.raises(ZeroDivisionError):
        dw.Loader(source, 2, max_skips=50, workers=workers).get(20)


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        (range(4), {"transform": lambda _: 1 / 0}, ZeroDivisionError),
        (range(4), {"collate": lambda _: 1 / 0}, ZeroDivisionError),
        ([np.ones(1), np.ones(2)], {}, dw.BatchError),
        (source_of("stream", 4, failing_at({1})), {}, ValueError),
        (Items(4, failing_at({1}, SystemExit)), {}, dw.WorkerError),
    ],
)
def test_other_failures_are_never_skipped(source, options, error):
    with pytest.raises(error):
        list(dw.Loader(source, 2, max_skips=9, **options))


def test_ctrl_c_while_a_skip_is_logged_loses_no_batch(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    loader = dw.Loader(Items(6, failing_at({1})), 2, max_skips=1)
    monkeypatch.setattr("dataworkers.engine.consumer.log.warning", interrupt)
    with pytest.raises(KeyboardInterrupt):
        loader.get()
    assert [loader.get().tolist() for _ in range(3)] == [[0, 2], [3, 4], [5]]
    assert [skip.index for skip in loader.stats().skipped] == [1]
