import numpy as np
import pytest
from support import Items, rows

import dataworkers as dw


def refilling_sources(shape):
    buffer = np.zeros(shape, np.int64)

    def fill(index):
        buffer[...] = index
        return buffer

    def fetch(worker_id, batch_size):
        for index in calls:
            return fill(index)[None]
        raise dw.EndOfData

    calls = iter(range(40))
    return {
        "indexed": Items(40, fill),
        "stream": lambda: map(fill, range(40)),
        "chunks": dw.Chunks(lambda index: fill(index)[None], 40),
        "fetcher": dw.Fetcher(fetch),
    }


@pytest.mark.parametrize("kind", ["indexed", "stream", "chunks", "fetcher"])
@pytest.mark.parametrize(
    "options", [{"batch_size": 4}, {"batch_size": None}, {"batch_size": 4, "max_skips": 1}]
)
@pytest.mark.parametrize("shape", [(2,), (2**15,)])
def test_a_source_may_refill_its_buffer(kind, options, shape):
    batches = list(dw.Loader(refilling_sources(shape)[kind], workers=1, **options))
    assert np.concatenate([b.reshape(-1, *shape) for b in batches])[:, -1].tolist() == list(
        range(40)
    )


def test_a_source_may_refill_its_buffer_before_a_custom_collate():
    loader = dw.Loader(refilling_sources(1)["indexed"], 4, collate=np.concatenate, workers=1)
    assert rows(loader) == list(range(40))


@pytest.mark.parametrize("batch_size", [None, 3, 4, 8])
@pytest.mark.parametrize("kind", ["arrays", "memmap", "indexed", "chunks"])
def test_batches_are_writable_contiguous_and_private(kind, batch_size, tmp_path):
    data = np.asfortranarray(np.arange(48).reshape(8, 2, 3))
    data.flags.writeable = False
    if kind == "memmap":
        np.save(tmp_path / "data.npy", data)
        data = np.load(tmp_path / "data.npy", mmap_mode="r")
    source = {"indexed": list(data), "chunks": dw.Chunks(lambda i: data[4 * i : 4 * i + 4], 2)}
    batches = list(dw.Loader(source.get(kind, data), batch_size))
    for number, batch in enumerate(batches):
        assert type(batch) is np.ndarray
        assert batch.flags.writeable
        assert batch.flags.c_contiguous
        assert not any(np.shares_memory(batch, other) for other in [data, *batches[:number]])
    assert np.concatenate([batch.ravel() for batch in batches]).tolist() == list(range(48))


def test_a_view_of_a_batch_stays_as_it_was():
    loader = dw.Loader(Items(200, lambda index: np.full(2**16, index)), 4, workers=2)
    views = [memoryview(batch[1:2, :1].reshape(1)) for batch in loader]
    assert [view[0] for view in views] == list(range(1, 200, 4))


@pytest.mark.threads
def test_copy_false_may_deliver_views():
    data = np.arange(8)
    first, _ = dw.Loader(dw.Chunks(lambda _: data, 1, copy=False), 4)
    assert np.shares_memory(first, data)


def test_other_objects_and_transformed_batches_pass_by_reference():
    thing = object()
    assert dw.Loader([(thing, 1)], 1).get()[0][0] is thing
    assert dw.Loader([1], 1, transform=lambda _: thing).get() is thing
