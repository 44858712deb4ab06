import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataworkers.nets.optimizer.ranges import Lifetime, exact, greedy, peak, total_bytes


@pytest.mark.parametrize("planner", [greedy, exact])
@pytest.mark.parametrize(
    "given", [[(1, 3, 10), (3, 4, 1), (5, 6, 1), (5, 7, 10)], [(1, 2, 10), (4, 6, 1), (5, 6, 10)]]
)
def test_small_cases_need_11(planner, given):
    ranges = [Lifetime(*each) for each in given]
    assert total_bytes(ranges, planner(ranges)) == 11


def test_the_exact_planner_can_beat_the_greedy_one():
    ranges = [Lifetime(0, 0, 10), Lifetime(3, 3, 9), Lifetime(0, 1, 8), Lifetime(1, 3, 7)]
    assert [total_bytes(ranges, planner(ranges)) for planner in (greedy, exact)] == [25, 19]


LIVES = st.builds(
    lambda a, b, n: Lifetime(a, a + b, n), st.integers(0, 6), st.integers(0, 3), st.integers(1, 20)
)


@given(st.lists(LIVES, min_size=1, max_size=5))
def test_plans_are_valid_and_the_exact_one_is_the_least(ranges):
    def valid(buffers):
        pairs = (pair for buffer in buffers for pair in itertools.combinations(buffer, 2))
        return not any(ranges[a].overlaps(ranges[b]) for a, b in pairs)

    numbers = range(len(ranges))
    every = (
        [[n for n in numbers if choice[n] == buffer] for buffer in set(choice)]
        for choice in itertools.product(*(range(n + 1) for n in numbers))
    )
    least = min(sum(max(ranges[n].nbytes for n in b) for b in own) for own in every if valid(own))
    for buffers in (greedy(ranges), exact(ranges)):
        assert valid(buffers)
        assert sorted(itertools.chain(*buffers)) == list(numbers)
    assert peak(ranges) <= total_bytes(ranges, exact(ranges)) == least
