import collections
import math
import random

import numpy as np
import pytest
from support import Items, rows, source_of

import dataworkers as dw
from dataworkers.core.permutation import Permutation, Use, make_key

pytestmark = pytest.mark.threads_too


def shuffled(size, number, stop=None):
    return Permutation(size, make_key(Use.ORDER, 0, number)).take(0, stop or size)


def assert_uniform(counts, cells):
    """A chi-squared test, at about 5 standard deviations."""
    counts = np.array([*counts] + [0] * (cells - len(counts)))
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert statistic < cells - 1 + 5 * math.sqrt(2 * (cells - 1)) + 5


@pytest.mark.parametrize("size", [0, 1, 2, 17, 2**18, 2**18 + 1, 2**19, 1_000_003])
def test_it_is_a_permutation_whatever_stretches_are_asked_for(size):
    permutation = Permutation(size, 7)
    whole = permutation.take(0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(permutation.take(size // 3, size // 2), whole[size // 3 : size // 2])


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_source_is_equally_likely(size):
    orders = collections.Counter(tuple(shuffled(size, epoch)) for epoch in range(6000))
    assert_uniform(orders.values(), math.factorial(size))


@pytest.mark.parametrize("size", [100, 2**18 + 1, 10**6, 10**10])
def test_the_first_two_places_are_uniform_and_independent(size):
    pairs = np.array([shuffled(size, epoch, 2) for epoch in range(1500)])
    for bins in (pairs * 5 // size, pairs % 5):
        assert_uniform(np.bincount(bins[:, 0] * 5 + bins[:, 1]), 25)


@pytest.mark.parametrize("size", [10**4, 3 * 10**5, 10**10])
@pytest.mark.parametrize("lag", [1, 2, 128, 256])
def test_places_within_one_order_are_unrelated(size, lag):
    order = shuffled(size, 0, min(size, 10**5))
    for bins in (order * 16 // size, order % 16):
        assert_uniform(np.bincount(bins[lag:] * 16 + bins[:-lag]), 256)


@pytest.mark.parametrize(
    ("kind", "shuffle"), [("indexed", True), ("chunks", True), ("chunks", 20), ("stream", 20)]
)
def test_the_order_depends_on_the_seed_and_the_epoch_and_not_their_sum(kind, shuffle):
    def epochs(seed):
        loader = dw.Loader(source_of(kind, 50), 8, shuffle=shuffle, seed=seed)
        return [tuple(rows(loader)) for _ in range(3)]

    assert len({*epochs(0), *epochs(1)}) == 6
    assert epochs(0) == epochs(0)
    assert all(sorted(order) == list(range(50)) for order in epochs(0))


def test_a_buffer_mixes_the_rows_of_chunks():
    source = dw.Chunks(lambda index: np.full(50, index), 20)
    assert min(len(set(batch)) for batch in dw.Loader(source, 25, shuffle=True)) >= 10
    assert min(len(set(batch)) for batch in dw.Loader(source, 25, shuffle=250)) >= 4


def test_global_random_state_is_untouched():
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    list(dw.Loader(Items(50, lambda _: dw.rng().random()), 4, shuffle=True))
    list(dw.Loader(source_of("stream", 50), 4, shuffle=9))
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
