import random
import threading
import time

import numpy as np
import pytest
from support import (
    KINDS,
    PATIENCE,
    Items,
    counting_fetcher,
    holding_at,
    in_thread,
    optional,
    rows,
    source_of,
    wait_until_idle,
)

import dataworkers as dw

pytestmark = pytest.mark.threads_too


@pytest.mark.threads
def test_order_survives_many_workers_random_delays_and_the_smallest_buffer():
    edges = np.cumsum([0, *np.random.default_rng(0).integers(1, 51, 300)])

    def chunk(index):
        time.sleep(random.Random(index).random() / 1000)  # only to scramble who finishes first
        return np.arange(edges[index], edges[index + 1])

    loader = dw.Loader(dw.Chunks(chunk, 300), 32, workers=8, buffer_batches=1)
    found = []
    for batch in loader:
        wait_until_idle(loader)
        found += batch.tolist()
    assert found == list(range(edges[-1]))


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_unordered_delivery_goes_past_a_slow_item(kind, gate):
    loader = dw.Loader(
        source_of(kind, 30),
        1,
        map=lambda x: (holding_at(0, gate)(np.sum(x)), x)[1],
        ordered=False,
        workers=2,
        buffer_batches=2,
    )
    assert sorted(rows(loader.get() for _ in range(29))) == list(range(1, 30))
    gate.open()
    assert rows(loader) == [0]


@pytest.mark.threads
def test_ordered_delivery_waits_for_a_slow_item(gate):
    loader = dw.Loader(Items(4, holding_at(0, gate)), 1, workers=2)
    loader.start()
    gate.wait_for()
    wait_until_idle(loader, held=1)
    with pytest.raises(dw.FetchTimeout):
        loader.get(0)
    gate.open()
    assert rows(loader) == [0, 1, 2, 3]


@pytest.mark.threads
@pytest.mark.parametrize("make", [int, lambda index: 1 / 0])
def test_ordered_delivery_runs_ahead_only_to_its_bound(gate, make):
    source = Items(1000, lambda index: holding_at(0, gate)(0) if not index else make(index))
    with dw.Loader(source, 1, workers=3, buffer_batches=4) as loader:
        gate.wait_for()
        wait_until_idle(loader, held=1)
        assert (5 if make is int else 2) <= len(source.asked) <= 4 + 3  # None follows a failure.
        gate.open()
        assert loader.get().tolist() == [0]


@pytest.mark.threads
@pytest.mark.parametrize("kind", KINDS)
def test_the_buffer_fills_to_its_bound_with_nobody_reading(kind):
    with dw.Loader(source_of(kind, 10**6), 1, workers=2, buffer_batches=5) as loader:
        wait_until_idle(loader)
        assert 5 <= loader.stats().fetched_rows <= 5 + 2
        assert loader.stats().buffered_batches >= 5


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_one_worker_keeps_exactly_the_stated_batches_ahead_even_across_epochs(kind):
    options = {"workers": 1, "buffer_batches": 3, "prefetch_next_epoch": True}
    loader = dw.Loader(source_of(kind, 6), 1, **options)
    for delivered, _ in enumerate(loader.steps(8), 1):
        wait_until_idle(loader)
        assert loader.stats().fetched_rows == delivered + 3


@pytest.mark.threads
def test_the_smallest_buffer_still_keeps_every_worker_busy():
    together = threading.Barrier(3, timeout=20)
    source = source_of("chunks", 9, lambda index: (together.wait(), index)[1])
    assert rows(dw.Loader(source, 1, workers=3, buffer_batches=1)) == list(range(9))


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_bytes_are_bounded_and_one_larger_item_still_passes(kind):
    sizes = [1000, 20 * 2**20, 2**20, 5 * 2**20] * 10 + [100 * 2**20, 1000]
    made = []

    def make(index):
        made.append(sizes[index])
        return np.empty(sizes[index], np.uint8)

    source = dw.Chunks(make, len(sizes)) if kind == "chunks" else source_of(kind, len(sizes), make)
    with dw.Loader(source, workers=2, buffer_batches=1000, buffer_bytes=64 * 2**20) as loader:
        wait_until_idle(loader)
        assert 64 * 2**20 <= sum(made) <= (64 + 2 * 20) * 2**20  # one task for each worker
        assert [len(item) for item in loader] == sizes


@pytest.mark.threads
def test_a_huge_chunk_is_not_cut_up_beyond_the_byte_bound():
    source = dw.Chunks(lambda _: np.zeros(10**4, np.uint8), 1)
    enlarge = lambda batch: np.zeros(2**20, np.uint8)  # noqa: E731
    with dw.Loader(source, 1, transform=enlarge, workers=2, buffer_bytes=4 * 2**20) as loader:
        wait_until_idle(loader)
        assert loader.stats().buffered_bytes <= 6 * 2**20


@pytest.mark.threads
def test_a_stream_is_read_once_and_mapped_in_parallel():
    together = threading.Barrier(4, timeout=20)

    def meet(item):
        if item < 8:
            together.wait()
        return item

    assert list(dw.Loader((n for n in range(10)), map=meet, workers=4)) == list(range(10))


@pytest.mark.threads
def test_a_batch_does_not_wait_for_the_streams_next_item(gate):
    loader = dw.Loader(source_of("stream", 200, holding_at(100, gate)), 50, workers=1)
    assert rows([loader.get(20), loader.get(20)]) == list(range(100))


@pytest.mark.threads
def test_a_blocked_fetch_strands_no_rows(gate):
    numbers = counting_fetcher(6)

    def fetch(*call):
        chunk = numbers(*call)
        holding_at(6, gate)(chunk[0])
        return chunk

    loader = dw.Loader(dw.Fetcher(fetch), 2, workers=1)
    assert rows(loader.get(20) for _ in range(3)) == list(range(6))


@pytest.mark.parametrize("workers", [0, 1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_several_consumers_share_every_row_once(kind, workers):
    loader = dw.Loader(source_of(kind, 1500), 3, workers=workers, timeout=20)

    def drain():
        found = []
        try:
            while True:
                found += loader.get().tolist()
        except dw.EndOfData:
            return found

    consumers = [in_thread(drain) for _ in range(4)]
    assert sorted(row for consumer in consumers for row in consumer.result(30)) == list(range(1500))


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["fetcher", "stream"])
def test_a_new_batch_size_strands_no_rows_behind_a_blocked_fetch(kind, gate):
    loader = dw.Loader(source_of(kind, 20, holding_at(12, gate)), 4, workers=1)
    first = loader.get()
    gate.wait_for()
    loader.batch_size = 2
    assert rows([first, *(loader.get(20) for _ in range(4))]) == list(range(12))


@pytest.mark.threads
def test_key_order_does_not_depend_on_which_chunk_comes_first(gate):
    def chunk(index):
        holding_at(0, gate)(index)
        return dict.fromkeys("ba" if index else "ab", np.ones(1))

    with dw.Loader(dw.Chunks(chunk, 2), 2, workers=2) as loader:
        gate.wait_for()
        wait_until_idle(loader, held=1)
        gate.open()
        assert list(loader.get()) == ["a", "b"]


@pytest.mark.threads
def test_moving_to_a_prefetched_epoch_keeps_its_running_jobs(gate):
    source = Items(4, lambda index: holding_at(10, gate)(10 * dw.context().epoch + index))
    loader = dw.Loader(source, 4, workers=1, prefetch_next_epoch=True)
    list(loader)
    gate.wait_for()
    loader.set_epoch(1)
    gate.open()
    assert rows(loader) == [10, 11, 12, 13]
    assert source.asked[:8] == [0, 1, 2, 3] * 2


@pytest.mark.threads
def test_a_quick_source_that_blocks_holds_back_no_finished_batch(gate):
    for held in range(200, 204):  # one of these is not the first of its group
        loader = dw.Loader(Items(300, holding_at(held, gate)), 1, workers=1)
        assert [int(loader.get(PATIENCE)[0]) for _ in range(held)] == list(range(held))
        loader.stop(0)


def test_an_exit_while_moving_a_quick_batch_is_raised():
    optional("torch")

    class Exits:
        def to(self, device):
            raise SystemExit

    def transform(batch):
        return Exits() if batch[0] == 201 else batch

    with pytest.raises(dw.WorkerError, match="SystemExit"):
        list(dw.Loader(range(300), 1, transform=transform, device="cpu", workers=1))
