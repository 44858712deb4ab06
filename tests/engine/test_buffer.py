"""The buffer and the readers alone: the test plays the workers, in any order, with no threads."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KINDS, Items, failing_at, source_of

import dataworkers as dw
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import FETCH, READ, Role
from dataworkers.core.results import Abandoned, Batch, Failure
from dataworkers.core.scope import Scope, current
from dataworkers.core.unfit import Doubts
from dataworkers.engine.buffer import End, EpochBuffer
from dataworkers.executors.local import LocalExecutor
from dataworkers.loader import controller_of
from dataworkers.work.tasks import TaskGroup

ROLE = Role(0, reads=True)


class Bench:
    def __init__(self, source, batch_size, nbytes=2**30, **options):
        options = {"workers": 1, "backend": "thread", **options}
        self.source = controller_of(dw.Loader(source, batch_size, **options)).source
        self.limits = Limits(options["workers"], options.get("buffer_batches"), nbytes)
        self.position = Position(0, 0)
        pipeline = self.source.open(self.position, self.limits)
        max_skips = options.get("max_skips", 0)
        self.buffer = EpochBuffer(pipeline, self.position, self.limits, max_skips, Doubts())
        self.skipped = deque()

    def run(self, assignment, role=ROLE):
        executor = LocalExecutor(Scope(role.worker_id, 0, 0))
        current.scope = executor.scope
        try:
            return executor.run(assignment.task, self.source.code)
        finally:
            current.scope = None

    def finish(self, assignment, role=ROLE):
        self.buffer.accept(assignment, self.run(assignment, role), role, 1e-6)

    def work(self):
        while (assignment := self.buffer.assign(ROLE, READ)) is not None:
            self.finish(assignment)

    def take(self):
        if (slot := self.buffer.next_slot()) is not None:
            self.buffer.release(slot, self.skipped)
            return self.buffer.deliver(slot)
        return self.buffer.conclude(self.skipped) if self.buffer.at_ending else None

    def ready_rows(self):
        found = []
        while type(batch := self.take()) is Batch:
            found += batch.value.tolist()
        return found

    def next_group(self):
        while type((assignment := self.buffer.assign(ROLE, READ)).task) is not TaskGroup:
            self.finish(assignment)
        return assignment


@given(
    st.sampled_from(KINDS),
    st.integers(0, 60),
    st.integers(1, 5),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([1, 40, 2**30]),
    st.randoms(use_true_random=True),
)
def test_any_schedule_gives_every_row_once(kind, length, size, workers, ordered, nbytes, random):
    bench = Bench(source_of(kind, length), size, nbytes, workers=workers, ordered=ordered)
    roles = [Role(number, reads=not number) for number in range(workers)]
    running, found, outcome = {}, [], None
    while not isinstance(outcome, End):
        free = [role for role in roles if role not in running and bench.buffer.has_work(role)]
        moves = free + list(running) + [None] * bench.buffer.has_outcome
        assert moves, "nobody can go on"
        role = random.choice(moves)
        if role is None:
            outcome = bench.take()
            found += outcome.value.tolist() if type(outcome) is Batch else []
            assert bench.position.step == -(-len(found) // size) or not ordered
        elif role not in running:
            if (assignment := bench.buffer.assign(role, READ)) is not None:
                running[role] = assignment
        elif random.random() < 0.2 and running[role].phase != READ:
            bench.buffer.accept(running.pop(role), Abandoned(), role, 0.0)
        else:
            bench.finish(running.pop(role), role)
    assert (found if ordered and kind != "fetcher" else sorted(found)) == list(range(length))


@pytest.mark.parametrize("kind", KINDS)
def test_fetching_stops_at_the_bound_and_only_delivery_moves_the_position(kind):
    bench = Bench(source_of(kind, 100), None, buffer_batches=3)
    bench.work()
    assert (bench.buffer.ready_batches, bench.position.step) == (3, 0)
    bench.take()
    bench.work()
    assert (bench.buffer.ready_batches, bench.position.step) == (3, 1)


def test_a_failure_comes_after_the_batches_before_it_and_ends_the_work():
    bench = Bench(Items(20, failing_at({5})), 2, buffer_batches=8)
    bench.work()
    assert [bench.take().value.tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    assert type(bench.take()) is Failure
    assert not bench.buffer.has_work(ROLE)


def test_a_group_that_is_stuck_gives_up_its_results_and_its_other_fetches():
    bench = Bench(Items(12), 1)
    stuck = bench.next_group()
    group, first = stuck.task, stuck.number
    assert stuck.count > 2
    group.deadline = 0  # so it ends after one fetch, and the test does not hand it back yet
    outcome = bench.run(stuck)
    assert bench.buffer.reader.has_uncollected
    bench.buffer.collect()
    assert bench.ready_rows() == list(range(first + 1))
    freed = bench.buffer.assign(ROLE, FETCH)
    assert freed.number == first + 1
    bench.finish(freed)
    bench.buffer.accept(stuck, outcome, ROLE, 1.0)
    bench.work()
    assert bench.ready_rows()[:3] == [first + 1, first + 2, first + 3]


def test_a_group_keeps_the_bound_on_bytes_when_rows_grow():
    bench = Bench(Items(50, lambda index: np.zeros(1 if index < 1 else 1000, np.uint8)), 1, 1500)
    bench.finish(bench.next_group())
    bench.work()
    assert 1500 <= bench.buffer.nbytes < 2500
