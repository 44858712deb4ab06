"""The quick ways to make a batch give what the plain way does, in memory that stays its own."""

import itertools
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Items, assert_same, optional, runner_of, through_json

import dataworkers as dw
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.samples import stack_samples

Pair = namedtuple("Pair", "left right")
FIELDS = [
    lambda n: n,
    lambda n: n + 0.5,
    lambda n: n % 2 == 0,
    lambda n: 2**63 + n,
    lambda n: np.float32(n),
    lambda n: np.array(n),
    lambda n: np.full(3, n, np.float32),
    lambda n: np.full(3, n, ">f4"),
    lambda n: np.full(4, n, np.float32),
    lambda n: np.arange(n, n + 6.0).reshape(2, 3).T,
    lambda n: np.full(300, n),
    lambda n: np.zeros((0, 2)),
    lambda n: [n, n],
    lambda n: str(n),
    lambda n: None,
    lambda n: (n, n),
]
NESTS = [lambda a, b: a, lambda a, b: (a, b), lambda a, b: {"a": a, "b": (b,)}, Pair]
KINDS = st.tuples(st.sampled_from(NESTS), st.sampled_from(FIELDS), st.sampled_from(FIELDS))


def outcome(function):
    try:
        return function()
    except dw.BatchError:
        return "refused"


@given(KINDS, KINDS, st.integers(0, 7), st.integers(0, 3))
def test_the_written_loop_agrees_with_the_general_one(usual, other, odd_row, changed):
    odd = [other[n] if n == changed else usual[n] for n in range(3)]

    def make(index):
        build, left, right = odd if index == odd_row else usual
        return build(left(index), right(index))

    loader = dw.Loader(Items(8, make), 4, workers=0)
    for items in (range(4), range(4, 8)):
        expected = outcome(lambda items=items: stack_samples(list(map(make, items)), items, 0))
        assert_same(outcome(loader.get), expected)
        if isinstance(expected, str):
            break


@pytest.mark.parametrize("dtype", [">f4", ">U3", [("a", ">i2"), ("b", "<f8")]], ids=str)
@pytest.mark.parametrize("kind", ["arrays", "indexed", "chunks", "stream"])
def test_the_byte_order_is_kept_however_a_batch_is_joined(kind, dtype):
    data = np.arange(20).reshape(10, 2).astype(dtype)
    source = {
        "arrays": data,
        "indexed": list(data),
        "chunks": dw.Chunks(lambda index: data[5 * index : 5 * index + 5], 2),
        "stream": lambda: iter(data),
    }[kind]
    assert_same(list(dw.Loader(source, 4, workers=3)), [data[:4], data[4:8], data[8:]])


@pytest.mark.parametrize("keep", ["itself", "a view", "a memoryview", "a tensor"])
def test_memory_is_reused_only_when_nothing_refers_to_it(keep, no_gc):
    torch = optional("torch") if keep == "a tensor" else None
    holders = {
        "itself": lambda array: array,
        "a view": lambda array: array[5:].reshape(-1)[::2],
        "a memoryview": memoryview,
        "a tensor": lambda array: torch.from_numpy(array)[3],
    }
    recycler, request = Recycler(), ((512, 512), np.dtype(np.float32))
    array = recycler.empty(*request)
    address, held = array.ctypes.data, holders[keep](array)
    del array
    other = recycler.empty(*request)
    assert other.ctypes.data != address
    del held
    assert recycler.empty(*request).ctypes.data == address


def test_gathering_several_batches_at_once_changes_nothing():
    def make(**options):
        source = dw.Arrays(x=np.arange(3009.0).reshape(-1, 3), y=np.arange(1003))
        return dw.Loader(source, 5, shuffle=True, workers=1, **options)

    expected = list(make(buffer_batches=1))
    loader, resumed = make(), make()
    found = list(itertools.islice(loader, 101))
    resumed.load_state_dict(through_json(loader.state_dict()))
    found += resumed
    assert runner_of(resumed).totals().usage.tasks < 100
    for batch, wanted in zip(found, expected, strict=True):
        assert_same(batch, wanted)
        assert batch["x"].flags.c_contiguous
        batch["x"][:] = -1  # would spoil a neighbour that overlapped it


def test_batches_of_tensors_share_no_storage():
    batches = list(dw.Loader(optional("torch").zeros(4000, 4), 4, workers=1))
    assert len({batch.untyped_storage().data_ptr() for batch in batches}) == 1000
