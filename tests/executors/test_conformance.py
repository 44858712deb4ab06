"""What every back end must do alike."""

import contextlib
import dataclasses
import traceback

import numpy as np
import pytest
from support import (
    Items,
    assert_same,
    failing_at,
    holding_at,
    in_thread,
    lists,
    optional,
    rows,
    source_of,
    through_json,
    wait_until_blocked,
)

import dataworkers as dw

LENGTHS = [n * 7 % 23 for n in range(40)]


def noisy(index):
    return {"id": index, "noise": dw.rng().random(3), "name": str(index)}


def sequence(index):
    return dw.rng().integers(0, 99, LENGTHS[index])


class Batched(Items):
    def __getitems__(self, indices):
        return [self[index] + dw.rng().random() for index in indices]


PIPELINES = {
    "indexed": lambda: (
        Items(50, noisy),
        {"batch_size": 4, "shuffle": True, "shard": (1, 2), "last": "pad"},
    ),
    "large": lambda: (
        Items(20, lambda _: dw.rng().random((64, 256))),
        {"batch_size": 3, "batch_axes": 1},
    ),
    "arrays": lambda: (
        dw.Arrays(np.arange(2**18).reshape(32, -1)),
        {"batch_size": 5, "shuffle": True},
    ),
    "getitems": lambda: (Batched(30, failing_at({7})), {"batch_size": 4, "max_skips": 1}),
    "skips": lambda: (
        Items(30, failing_at({3, 4})),
        {"batch_size": 4, "max_skips": 2, "collate": tuple},
    ),
    "chunks": lambda: (
        dw.Chunks(lambda n: dw.rng().random((n, 2)), 12),
        {"batch_size": 7, "shuffle": 20},
    ),
    "stream": lambda: (lambda: iter(range(30)), {"batch_size": 4, "shuffle": 8, "map": noisy}),
    "pad": lambda: (Items(40, sequence), {"batch_size": 4, "collate": dw.Pad()}),
    "buckets": lambda: (
        Items(40, sequence),
        {"batching": dw.Buckets(LENGTHS, 60), "shuffle": True},
    ),
    "lanes": lambda: (Items(40, sequence), {"batching": dw.Lanes(3, 8), "shuffle": True}),
    "pack": lambda: (Items(40, sequence), {"batching": dw.Pack(2, 30)}),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_the_batches_are_those_of_the_callers_thread_across_a_resume(backend, name):
    def make(**more):
        source, options = PIPELINES[name]()
        return dw.Loader(
            source, transform=lambda batch: (batch, dw.rng().random()), **options, **more
        )

    reference = make(workers=0)
    expected = [list(reference.with_info()) for _ in range(2)]
    loader = make(workers=2, backend=backend)
    loop = loader.with_info()
    before = [next(loop), next(loop)]
    state = through_json(loader.state_dict())
    next(loop)
    loader.load_state_dict(state)
    assert_same([[*before, *loader.with_info()], list(loader.with_info())], expected)


def test_a_fetchers_workers_each_keep_their_order_and_their_place(backend):
    calls = {}

    def fetch(worker_id, batch_size):
        number = calls[worker_id] = calls.get(worker_id, -1) + 1
        if number == 20:
            raise dw.EndOfData
        return np.array([100 * worker_id + number])

    loader = dw.Loader(dw.Fetcher(fetch), 3, backend=backend)
    first = loader.get()
    loader.epoch = 1
    found = rows([first, *loader])
    assert sorted(found, key=lambda row: row // 100) == [*range(20), *range(100, 120)]


def test_unordered_delivery_goes_past_a_slow_item(backend, gate):
    loader = dw.Loader(Items(9, holding_at(0, gate)), 1, ordered=False, workers=2, backend=backend)
    assert sorted(rows(loader.get() for _ in range(8))) == list(range(1, 9))
    gate.open()
    assert rows(loader) == [0]


@pytest.mark.parametrize(
    ("kind", "stage", "error", "arrives"),
    [
        ("indexed", "source", KeyError, KeyError),
        ("chunks", "source", StopIteration, dw.WorkerError),
        ("fetcher", "source", OSError, OSError),
        ("stream", "map", SystemExit, dw.WorkerError),
        ("stream", "collate", ValueError, ValueError),
        ("chunks", "transform", ValueError, ValueError),
    ],
)
def test_an_error_comes_in_order_with_its_traceback_and_stays(backend, kind, stage, error, arrives):
    def explode(value):
        if 5 in np.ravel(value):
            raise error("boom")
        return np.array(value)

    if kind == "fetcher":
        numbers = iter(range(99))
        source = dw.Fetcher(lambda *_: explode([next(numbers)]))
    else:
        source = source_of(kind, 20, explode if stage == "source" else int)
    options = {} if stage == "source" else {stage: explode}
    loader = dw.Loader(
        source, 2, workers=1 + (kind != "fetcher"), backend=backend, name="feed", **options
    )
    assert lists([loader.get(), loader.get()]) == [[0, 1], [2, 3]]
    for _ in range(2):
        with pytest.raises(arrives, match="boom") as caught:
            loader.get()
    text = "".join(traceback.format_exception(caught.value))
    assert "in explode" in text
    assert "loader 'feed'" in text


def test_a_worker_context_gives_each_worker_its_resource_or_its_error(backend, tmp_path):
    @contextlib.contextmanager
    def context(worker_id):
        with (tmp_path / str(worker_id)).open("x") as file:
            yield worker_id
            file.write("left")

    source = Items(8, lambda _: dw.context().resource == dw.context().worker_id)
    with dw.Loader(source, 2, workers=2, worker_context=context, backend=backend) as loader:
        assert all(rows(loader))
        if backend != "fork":  # whose workers are new in each epoch
            assert all(rows(loader))
    assert [(tmp_path / name).read_text() for name in "01"] == ["left"] * 2
    with pytest.raises(FileExistsError):
        list(loader)


def test_a_timeout_names_the_item_and_loses_nothing(backend, gate):
    loader = dw.Loader(Items(12, holding_at(6, gate)), 4, workers=1, backend=backend)
    first = loader.get()
    gate.wait_for()
    with pytest.raises(
        dw.FetchTimeout,
        match="items 4, 5, 6, 7" if backend == "ray" else "(?s)fetch of item 6.*in hold",
    ):
        loader.get(0.01)
    gate.open()
    assert rows([first, *loader]) == list(range(12))


def test_stop_wakes_the_consumer_and_reports_a_stuck_worker(backend, gate, caplog):
    loader = dw.Loader(
        source_of("stream", 6), 2, map=holding_at(2, gate), workers=1, backend=backend
    )
    first = loader.get()
    gate.wait_for()
    consumer = in_thread(loader.get)
    wait_until_blocked(loader)
    assert loader.stop(0.05) is False
    assert isinstance(consumer.exception(20), dw.Stopped)
    assert ("items 2, 3" if backend == "ray" else "item 2") in caplog.text
    gate.open()
    assert rows([first, *loader]) == list(range(6))
    assert loader.stop()


def test_a_dataset_that_changes_between_epochs_is_seen(backend):
    table = np.zeros((4, 2**14), int)
    source = Items(4, lambda index: table[index, 0] + offset)
    offset = 0
    loader = dw.Loader(source, 2, workers=1, backend=backend)
    assert rows(loader) == [0] * 4
    table += 1
    assert rows(loader) == [1] * 4
    offset = 10
    assert rows(loader) == [11] * 4


def test_local_classes_come_back_as_themselves(backend):
    @dataclasses.dataclass
    class Row:
        number: object

        def method(self):
            pass

    method = Row.method
    (batch,) = dw.Loader([Row(1), Row(2)], 2, workers=1, backend=backend)
    assert_same(batch, Row(np.array([1, 2])))
    assert Row.method is method


def test_any_number_of_batches_may_be_kept_and_changed(backend):
    loader = dw.Loader(
        Items(600, lambda index: np.full(2**14, index)), 2, workers=2, backend=backend
    )
    kept = []
    for step, batch in enumerate(loader):
        batch += 1
        if step % 3:
            kept.append(batch[1])
    loader.stop()
    assert [(row.min(), row.max()) for row in kept] == [
        (n, n) for n in range(2, 601, 2) if n % 6 != 2
    ]


def test_a_fetcher_keeps_its_place_across_a_stop(backend):
    @dataclasses.dataclass
    class Row:
        number: np.ndarray

    class Counter:
        at = 0

        def __call__(self, worker_id, batch_size):
            self.at += 1
            return Row(np.array([self.at]))

    loader, found = dw.Loader(dw.Fetcher(Counter()), workers=1, backend=backend), []
    for _ in range(3):
        with loader:
            found += [loader.get() for _ in range(10)]
    assert {type(row) for row in found} == {Row}
    assert rows(row.number for row in found) == list(range(1, 31))


def test_a_source_may_write_to_its_large_arrays_and_still_sees_changes(backend):
    data = np.zeros((4, 2**14))
    loader = dw.Loader(data, 4, map=lambda row: row.clip(0, 9, row), workers=1, backend=backend)
    for epoch in range(3):
        data[:] = epoch
        assert [batch.mean() for batch in loader] == [epoch]


def test_a_device_gets_the_same_structure(backend):
    torch = optional("torch")
    samples = [{"tokens": np.arange(n, dtype=">i4"), "name": str(n)} for n in (1, 2)]
    options = {"collate": dw.Pad(), "device": torch.device("cpu"), "backend": backend}
    batch = dw.Loader(samples, 2, workers=1, **options).get()
    assert batch["name"] == ["1", "2"]
    assert [field.dtype for field in batch["tokens"]] == [torch.int32, torch.int64, torch.bool]
    assert batch["tokens"].values.tolist() == [[0, 0], [0, 1]]
