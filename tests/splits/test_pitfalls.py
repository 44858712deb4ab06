"""What would quietly give poor or wrong data is right, refused or warned of."""

import functools
import itertools
import queue
import threading
import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import pytest
from support import PATIENCE, Items, optional, rows

import dataworkers as dw
from dataworkers.core.limits import Limits
from dataworkers.rows.read_ahead import ShardReader

pytestmark = pytest.mark.threads_too


def shards(count, first=0, size=100):
    return dw.Shards([range(first + n * size, first + (n + 1) * size) for n in range(count)], iter)


def once(sample):
    yield sample


@pytest.mark.parametrize(("weight", "counts"), [(0.5, {4}), (0.1, {0, 1, 2})])
def test_splits_do_not_all_take_from_one_source_at_once(weight, counts):
    sources = {"a": shards(8), "b": shards(8, 1000)}
    mix = dw.Mix(sources, {"a": 1 - weight, "b": weight}, until="never")
    assert {np.count_nonzero(batch >= 1000) for batch in dw.Loader(mix, 8).steps(40)} <= counts


def test_a_new_stage_soon_shows_in_packed_rows():
    stages = [(0, {"a": 1, "b": 0}), (5, {"a": 0, "b": 1})]
    mix = dw.Mix({"a": shards(8), "b": shards(8, 1000)}, stages, until="never")
    loader = dw.Loader(mix, map=lambda n: [n] * (1 + n * 7 % 90), batching=dw.Pack(8, 32, "split"))
    has_old = [(batch.values[batch.segments > 0] < 1000).any() for batch in loader.steps(20)]
    assert all(has_old[:5]) and not any(has_old[10:])


@pytest.mark.parametrize(("files", "world"), [(8, 1), (12, 1), (16, 1), (16, 4)])
def test_documents_of_large_and_small_shards_repeat_about_equally_often(files, world):
    sizes = [200 if file % 2 else 4 for file in range(files)]
    source = dw.Shards(range(files), lambda file: range(1000 * file, 1000 * file + sizes[file]))
    mix, counts = dw.Mix({"a": source}, {"a": 1}, until="never"), Counter()
    for rank in range(world):
        loader = dw.Loader(mix, 8, shard=(rank, world), splits=8, workers=0)
        counts.update(rows(loader.steps(6 * sum(sizes) // 8 // world)))
    assert len(counts) == sum(sizes)
    assert 3 <= min(counts.values()) <= max(counts.values()) <= 9


@pytest.mark.parametrize(
    ("until", "sizes", "world"), [("never", (3, 900), 2), ("first", (150, 150), 64)]
)
@pytest.mark.parametrize("as_shards", [False, True])
def test_shares_hold_with_more_splits_than_a_source_has_rows(until, sizes, world, as_shards):
    def source(first, size):
        numbers = range(first, first + size)
        return dw.Shards([0], lambda _: numbers) if as_shards else numbers

    sources = {"a": source(0, sizes[0]), "b": source(1000, sizes[1] * (1 + 9 * (until == "first")))}
    mix, found = dw.Mix(sources, {"a": 0.3, "b": 0.7}, until=until), []
    for rank in range(world):
        loader = dw.Loader(mix, 4, shard=(rank, world), last="keep", splits=4 * world, workers=0)
        found += rows(loader if until == "first" else loader.steps(50))
    assert np.mean(np.array(found) < 1000) == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("world", [1, 8, 1024])
@pytest.mark.parametrize("shuffle", [True, 1000])
def test_rows_are_mixed_as_well_on_many_ranks_as_on_few(shuffle, world):
    source = dw.Shards(range(4 * max(world, 2)), lambda _: range(500))
    loader = dw.Loader(source, 8, shuffle=shuffle, shard=(world - 1, world), last="keep", workers=0)
    records = defaultdict(list)
    for _, info in loader.with_info():
        for origin in info.origins:
            records[origin.shard].append(origin.record)
    steps = np.concatenate([np.diff(own) for own in records.values()])
    assert np.mean(steps == 1) < 0.03
    assert np.abs(steps).mean() > 35


@pytest.mark.parametrize("shuffle", [True, 100])
def test_the_rows_of_one_long_document_are_mixed(shuffle):
    loader = dw.Loader([np.arange(4000)], batching=dw.Pack(2, 10, "split"), shuffle=shuffle)
    firsts = np.concatenate([batch.values[:, 0] for batch in loader])
    assert sorted(firsts) == list(range(0, 4000, 10))
    assert np.mean(np.diff(firsts) == 10) < 0.05


def test_records_of_different_shards_share_no_index():
    _, info = next(dw.Loader(shards(8), 8).with_info())
    assert info.indices is None and info.mask.all()


def test_a_table_is_not_read_by_columns():
    frame = optional("pandas").DataFrame({"text": ["a", "b"]})
    with pytest.raises(TypeError, match="return its rows"):
        list(dw.Loader(dw.Shards([0], lambda _: frame)))


def test_a_decorated_map_is_what_its_outermost_function_is():
    listing = functools.wraps(once)(lambda n: list(once(n)))
    yielding = functools.wraps(abs)(lambda n: (yield abs(n)))
    assert list(dw.Loader([1, -2], map=listing)) == [[1], [-2]]
    assert list(dw.Loader([1, -2], map=yielding)) == [1, 2]


@pytest.mark.parametrize("one_shot", [False, True])
def test_ctrl_c_in_map_never_maps_a_record_twice(one_shot):
    strikes = iter([KeyboardInterrupt])

    def add_one(record):
        record["n"] += 1
        if record["id"] == 9 and next(strikes, None):
            raise KeyboardInterrupt
        yield record["n"]

    def stream():
        return ({"id": number, "n": 0} for number in range(16))

    loader = dw.Loader(stream() if one_shot else stream, 8, map=add_one, workers=0)
    assert loader.get().tolist() == [1] * 8
    with pytest.raises(KeyboardInterrupt):
        loader.get()
    assert rows(loader) == [1] * 8


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_stream_may_wait_for_its_consumer(workers):
    inbox = queue.SimpleQueue()
    loader = dw.Loader(iter(inbox.get, None), 3, map=once, workers=workers, timeout=PATIENCE)
    for first in range(0, 18, 3):
        for number in range(first, first + 3):
            inbox.put(number)
        assert loader.get().tolist() == [first, first + 1, first + 2]
    inbox.put(None)
    assert list(loader) == []


@pytest.mark.threads
def test_a_read_that_is_stuck_does_not_hold_up_the_next_epoch(gate):
    def stream():
        if not dw.context().epoch:
            gate.hold()
        yield from range(3)

    loader = dw.Loader(stream, map=once, workers=2, timeout=PATIENCE)
    loader.start()
    gate.wait_for()
    loader.set_epoch(1)
    assert list(loader) == [0, 1, 2]


@pytest.mark.parametrize(("splits", "size"), [(4, 16), (5, 16), (8, 3)])
def test_a_stream_with_splits_and_no_workers_is_read_only_for_the_next_batch(splits, size):
    numbers = itertools.count()
    loader = dw.Loader(lambda: (yield from numbers), size, splits=splits, workers=0)
    for step, batch in enumerate(loader.steps(6)):
        assert batch.tolist() == list(range(step * size, (step + 1) * size))
    assert next(numbers) == 6 * size


def test_a_stream_whose_splits_drift_apart_does_not_fill_the_memory(monkeypatch):
    def evens(number):
        yield from [number] * (1 - number % 2)

    monkeypatch.setattr("dataworkers.rows.stream_reader._MOST_LAG", 2000)
    with pytest.raises(MemoryError, match="as many splits as ranks"):
        dw.Loader(itertools.count(), 2, map=evens, splits=2).get()


def test_an_epoch_that_began_early_sees_a_source_that_has_grown():
    numbers = list(range(8))
    loader = dw.Loader(numbers, 2, map=once, prefetch_next_epoch=True)
    assert rows(loader) == numbers
    numbers += [8, 9]
    assert rows(loader) == numbers


@pytest.mark.threads
def test_all_shuffle_buffers_fill_side_by_side(gate):
    def read(file):
        if file == 0:
            gate.hold()
        for number in range(1000):
            if (file, number) == (1, 499):
                has_filled.set()
            yield number

    has_filled = threading.Event()
    with dw.Loader(dw.Shards([0, 1], read), 2, shuffle=1000, splits=2, workers=2):
        assert has_filled.wait(PATIENCE)
        gate.open()


def test_chunks_whose_keys_change_their_order_keep_their_columns():
    def chunk(index):
        columns = {"x": np.full(3, index), "y": np.full(3, -index)}
        return dict(reversed(columns.items())) if index % 3 else columns

    batches = list(dw.Loader(dw.Chunks(chunk, 300), 4, splits=4, workers=4, backend="thread"))
    assert len(batches) == 225
    assert all((batch["x"] >= 0).all() and (batch["y"] == -batch["x"]).all() for batch in batches)


@pytest.mark.parametrize("splits", [None, 3])
def test_chunks_may_end_before_their_count(splits):
    def chunk(index):
        if index >= 7:
            raise dw.EndOfData
        return np.array([index])

    assert sorted(rows(dw.Loader(dw.Chunks(chunk, 20), 2, splits=splits))) == list(range(7))


@pytest.mark.parametrize("deleted", range(25, 40))
def test_a_resume_notices_any_record_that_was_deleted_just_before_the_save(deleted):
    def make(records):
        return dw.Loader(dw.Shards([0], lambda _: records), 10, splits=1, workers=0)

    loader, resumed = make(range(100)), make([n for n in range(100) if n != deleted])
    list(loader.steps(4))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(dw.StateError, match="have changed"):
        list(resumed)


def fewer_odd(number):
    if number % 2 == 0 or number % 20 == 1:
        yield number


@pytest.mark.parametrize(
    ("mapper", "steps", "inserted"),
    [
        (fewer_odd, 8, 30),
        (dw.batched(lambda some: [n if n % 2 == 0 or n % 8 == 7 else None for n in some]), 16, 60),
    ],
)
def test_a_resume_checks_a_shard_as_far_as_its_furthest_split_had_come(mapper, steps, inserted):
    def make(records):
        return dw.Loader(dw.Shards([0], lambda _: records), 2, map=mapper, splits=2, workers=0)

    loader, resumed = make(range(400)), make([*range(inserted), 1000, *range(inserted, 400)])
    list(loader.steps(steps))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(dw.StateError, match="have changed"):
        list(resumed)


def test_a_skipped_line_keeps_its_number_to_itself(tmp_path):
    (tmp_path / "a.jsonl").write_text("0\n1\n{bad\n3\n4\n")
    loader = dw.Loader(dw.Shards(tmp_path), 8, max_skips=1, splits=1)
    ((batch, info),) = loader.with_info()
    assert [origin.record for origin in info.origins] == batch.tolist() == [0, 1, 3, 4]
    assert [skipped.index for skipped in loader.stats().skipped] == [2]


def test_the_default_splits_of_very_many_ranks_keep_to_the_limit():
    def make(ranks):
        return dw.Loader(dw.Shards([0], range), 2, shard=(0, ranks), last="keep")

    assert make(20_000).state_dict()["progress"]["splits"] == 60_000
    with pytest.raises(ValueError, match="at most 65536 ranks"):
        make(70_000)


def test_a_record_that_contains_itself_is_refused_by_the_limit_on_depth():
    record = {}
    record["self"] = record
    with pytest.raises(dw.BatchError, match="deep"):
        list(dw.Loader(dw.Shards([0], lambda _: [record]), 2))


def test_a_pool_of_buckets_counts_against_the_buffer():
    clips = Items(4000, lambda index: np.zeros(25_000 + index, np.float32))
    buckets = dw.Buckets(len, 100_000)
    loader = dw.Loader(clips, batching=buckets, buffer_bytes=2**23, backend="thread")
    loader.get()
    assert len(clips.asked) * 100_000 < 2 * 2**23


def test_a_batch_that_is_kept_from_arrays_holds_only_its_own_memory():
    for batch in list(dw.Loader(np.zeros((20_000, 8)), 4, shuffle=True))[::64]:
        assert (batch if batch.base is None else batch.base).nbytes <= 2 * batch.nbytes


def test_a_split_that_is_left_behind_within_a_request_loses_no_rows(tmp_path):
    arrow, count = optional("pyarrow"), 700_000
    table = arrow.table({"id": np.arange(count), "sensor": np.arange(count) % 8})
    with arrow.ipc.new_file(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=3000)
    parts = dw.split(dw.Shards(tmp_path), [0.5, 0.5], by="sensor")
    found = [batch["id"] for part in parts for batch in dw.Loader(part, 4096)]
    assert np.array_equal(np.sort(np.concatenate(found)), np.arange(count))


def test_a_stream_does_not_keep_what_a_filter_dropped():
    def numbered():
        return ((number, np.zeros(50_000, np.uint8)) for number in range(1000))

    def rare(item):
        if item[0] % 100 == 0:
            yield item[0]

    loader = dw.Loader(numbered, 5, map=rare, buffer_bytes=2**22)
    tracemalloc.start()
    try:
        first = loader.get()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    loader.stop()
    assert peak < 3 * 2**22
    assert rows([first, *loader]) == list(range(0, 1000, 100))
    assert loader.stats().dropped_rows == 0


def test_with_no_workers_a_batch_fetches_only_the_chunks_that_it_needs():
    fetched = []
    chunks = dw.Chunks(lambda index: fetched.append(index) or np.zeros(100), 500)
    assert len(dw.Loader(chunks, 250, workers=0).get()) == 250
    assert fetched == [0, 1, 2]


@pytest.mark.parametrize(("count", "size"), [(200, 1), (8, 1000)])
def test_a_window_is_filled_by_few_requests_however_slowly_its_shards_open(
    count, size, monkeypatch
):
    requests, submit = [], ShardReader._submit
    monkeypatch.setattr(ShardReader, "_submit", lambda *own: requests.append(0) or submit(*own))
    monkeypatch.setattr(Limits, "units_in_task", lambda *_: 1)
    loader = dw.Loader(shards(count, size=size), 100, shuffle=8000, workers=2)
    assert sorted(rows(loader)) == list(range(count * size))
    assert len(requests) < 8 * count


def test_a_tiny_shard_takes_one_request_though_a_window_wants_more(monkeypatch):
    requests, submit = [], ShardReader._submit
    monkeypatch.setattr(ShardReader, "_submit", lambda *own: requests.append(0) or submit(*own))
    monkeypatch.setattr(Limits, "units_in_task", lambda *_: 4)
    loader = dw.Loader(shards(400, size=1), 100, shuffle=8000, workers=2)
    assert sorted(rows(loader)) == list(range(400))
    assert len(requests) < 600
