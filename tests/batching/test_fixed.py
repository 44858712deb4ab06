import collections
import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, counting_fetcher, examples, lists, optional, rows

import dataworkers as dw

pytestmark = pytest.mark.threads_too

Three = collections.namedtuple("Three", "a b c")


@dataclasses.dataclass(frozen=True)
class Record:
    a: object
    rest: object


NESTS = [
    lambda a, b, c: (a, b, c),
    lambda a, b, c: [a, b, c],
    lambda a, b, c: {"a": a, "b": b, "c": c},
    lambda a, b, c: {"a": (a, [b]), "c": c},
    Three,
    lambda a, b, c: Record(a, {"b": b, "c": c}),
]


def fields(start, stop, axes):
    """Rows `start` to `stop`. No two cells, in any field or row, hold the same value."""
    cells = np.arange(start * 9, stop * 9).reshape(-1, 9)
    made = (cells[:, :6].reshape(-1, 2, 3).astype("f4"), cells[:, 6:8].astype("i4"), cells[:, 8])
    return [np.moveaxis(field, 0, axis) for field, axis in zip(made, axes, strict=True)]


@settings(max_examples=examples(300))
@given(
    sizes=st.lists(st.integers(0, 12), max_size=12),
    batch_size=st.integers(1, 20),
    axes=st.tuples(st.integers(-3, 2), st.integers(0, 1), st.just(0)),
    nest=st.sampled_from(NESTS),
    kind=st.sampled_from(["chunks", "uncounted", "fetcher", "indexed", "stream", "arrays"]),
    last=st.sampled_from(["keep", "drop", "pad"]),
    workers=st.integers(0, 4),
    buffer_batches=st.sampled_from([None, 1, 3]),
    buffer_bytes=st.sampled_from([1, 200, 2**30]),
    copy=st.booleans(),
)
def test_output_equals_a_plain_loop(
    sizes, batch_size, axes, nest, kind, last, copy, workers, buffer_batches, buffer_bytes
):
    edges = np.cumsum([0, *sizes]).tolist()
    total = edges[-1]

    def chunk(index):
        if index >= len(sizes):
            raise dw.EndOfData
        return nest(*fields(edges[index], edges[index + 1], axes))

    def sample(row):
        return nest(*[field[0] for field in fields(row, row + 1, (0, 0, 0))])

    calls = iter(range(10**6))
    source = {
        "chunks": dw.Chunks(chunk, len(sizes), copy=copy),
        "uncounted": dw.Chunks(chunk, copy=copy),
        "fetcher": dw.Fetcher(lambda *_: chunk(next(calls)), copy=copy),
        "indexed": [sample(row) for row in range(total)],
        "stream": map(sample, range(total)),
        "arrays": dw.Arrays(*fields(0, total, (0, 0, 0))),
    }[kind]
    if kind == "arrays":
        nest = NESTS[0]
    expected = []
    for start in range(0, total, batch_size):
        real = min(batch_size, total - start)
        if real == batch_size or last != "drop":
            picks = np.arange(batch_size if last == "pad" else real) % real
            batch = fields(start, start + real, axes)
            expected.append(nest(*[f.take(picks, a) for f, a in zip(batch, axes, strict=True)]))

    loader = dw.Loader(
        source,
        batch_size,
        batch_axes=axes,
        last=last,
        workers=min(workers, 1) if kind == "fetcher" else workers,
        buffer_batches=buffer_batches,
        buffer_bytes=buffer_bytes,
        timeout=20,
    )
    with loader:
        found = list(loader.with_info())
    assert_same([batch for batch, _ in found], expected)
    dropped = total % batch_size if last == "drop" else 0
    assert sum(info.mask.sum() for _, info in found) == total - dropped == loader.stats().rows
    assert loader.stats().dropped_rows == dropped


def test_each_fetcher_workers_rows_keep_their_order():
    made = collections.Counter()

    def fetch(worker_id, batch_size):
        start = made[worker_id]
        if start >= 2000:
            raise dw.EndOfData
        made[worker_id] = stop = min(start + 1 + start * 7 % 50, 2000)
        return np.full(stop - start, worker_id), np.arange(start, stop)

    batches = list(dw.Loader(dw.Fetcher(fetch), 32, workers=8, ordered=False))
    who, number = (np.concatenate(column) for column in zip(*batches, strict=True))
    for worker_id in range(8):
        assert number[who == worker_id].tolist() == list(range(2000))


def test_without_a_batch_size_chunks_pass_through_unchecked():
    chunks = [(np.arange(3), np.arange(5), "text"), (np.zeros(0), 7)]
    assert_same(list(dw.Loader(dw.Chunks(chunks.__getitem__, 2))), chunks)


def test_the_hint_is_the_batch_size():
    assert dw.Loader(dw.Fetcher(lambda _, size: np.full(size, size)), 5).get().tolist() == [5] * 5


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ((np.zeros((2, 3)),), ["2 fields", "1 fields", "chunk 0", "chunk 1"]),
        ((np.zeros((2, 3)), np.zeros(5)), ["field 1", "5 rows", "has 2"]),
        ((np.zeros((2, 4)), np.zeros(2)), ["field 0", "(rows, 3)", "(rows, 4)"]),
        ((np.zeros((2, 3)), np.zeros(2, "f4")), ["field 1", "float64", "float32"]),
        ((np.zeros((2, 3)), 5), ["field 1", "single int"]),
        ((np.zeros((2, 3)), np.ma.zeros(2)), ["field 1", "masked"]),
        (None, ["chunk 1 is None"]),
    ],
)
@pytest.mark.parametrize("workers", [0, 3])
def test_a_bad_chunk_is_named_after_the_batches_before_it(second, words, workers):
    chunks = [(np.zeros((2, 3)), np.zeros(2)), second]
    loader = dw.Loader(dw.Chunks(chunks.__getitem__, 2), 2, name="feed", workers=workers)
    assert len(loader.get()[0]) == 2
    with pytest.raises(dw.BatchError) as caught:
        loader.get()
    for word in ["feed", *words]:
        assert word in str(caught.value)


@pytest.mark.parametrize(
    ("axes", "message"), [((0, 1), "axis 1 is out of range for field 1"), ((0, 0, 0), "3 axes")]
)
def test_wrong_axes_are_named(axes, message):
    loader = dw.Loader(dw.Fetcher(lambda *_: (np.zeros((2, 3)), np.zeros(2))), 2, batch_axes=axes)
    with pytest.raises(dw.BatchError, match=message):
        loader.get()


def test_strings_widen_and_lists_join():
    chunks = [
        {"s": np.array(["a"]), "names": ["x"], "n": [1]},
        {"n": [0.5, 2], "names": ["y", "z"], "s": np.array(["long", "er"])},
    ]
    (batch,) = dw.Loader(dw.Chunks(chunks.__getitem__, 2), 3)
    assert_same(
        batch,
        {"s": np.array(["a", "long", "er"]), "names": list("xyz"), "n": np.array([1, 0.5, 2])},
    )


def test_tensor_chunks_stay_tensors():
    torch = optional("torch")
    batches = list(dw.Loader(dw.Chunks(lambda i: torch.arange(3 * i, 3 * i + 3), 3), 4, last="pad"))
    assert all(isinstance(batch, torch.Tensor) for batch in batches)
    assert rows(batches) == [*range(9), 8, 8, 8]


@pytest.mark.parametrize(("copy", "copies"), [(True, 2), (False, 1)])
def test_rows_are_copied_at_most_twice_however_many_chunks_make_a_batch(copy, copies):
    data = np.ones((64, 2**16), np.uint8)
    loader = dw.Loader(dw.Chunks(lambda i: data[i : i + 1], 64, copy=copy), 64, workers=0)
    tracemalloc.start()
    try:
        loader.get()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (copies + 0.1) * data.nbytes


def test_a_fetcher_that_has_nothing_yet_is_asked_again():
    answers = iter([None, None, None, np.arange(2), None, np.arange(2, 4)])

    def fetch(worker_id, batch_size):
        for answer in answers:
            return answer
        raise dw.EndOfData

    for workers in (0, 1):
        assert lists(dw.Loader(dw.Fetcher(fetch), 3, workers=workers)) == [[0, 1, 2], [3]]
        answers = iter([None, np.arange(4)])


def test_the_data_ends_only_when_every_worker_has_retired():
    numbers = counting_fetcher(3, 100)

    def fetch(worker_id, batch_size):
        if worker_id != 2:
            raise dw.EndOfData
        return numbers(worker_id, batch_size)

    assert rows(dw.Loader(dw.Fetcher(fetch), 8, workers=4)) == list(range(100))
