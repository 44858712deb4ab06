"""The tuner against models of machines, and then in a real loader."""

import contextlib
import statistics
import threading

import pytest
from support import PATIENCE, Items, rows, source_of, until, wait_until_idle

import dataworkers as dw
from dataworkers.environment.machine import usable_cores
from dataworkers.options import Options
from dataworkers.stats import Counters
from dataworkers.tuning.monitor import Monitor
from dataworkers.tuning.span import Span
from dataworkers.tuning.tuner import Tuner, most_workers
from dataworkers.work.tasks import Result, Task

TICK = 0.02


def simulate(tuner, model, seconds, totals=None, tasks_that_fit=1e9):
    """The count at each tick. `model(count)` gives tasks a second, cores in use and hunger."""
    totals, counts = totals or Span(), []
    for _ in range(round(seconds / TICK)):
        rate, cores, hungry = model(tuner.count)
        tasks, cpu = rate * TICK, cores * TICK
        busy = tuner.count * TICK * (1 if hungry else 0.1)
        step = Span(TICK, TICK * hungry, tasks, 32 * tasks, busy, busy, cpu, cpu, 0, 0, 32 * tasks)
        totals = Span(*map(sum, zip(totals, step, strict=True)))
        counts.append(
            tuner.observe(totals, tuner.count, most_workers(tuner._cores, tasks_that_fit))
        )
    return counts, totals


def storage(count):
    return count / 0.16, 0.002 * count, True


def far_storage(count):
    return count / 0.96, 0.001 * count, True


def overloaded_beyond(connections):
    """A store that serves less in all once it is asked for too much at a time."""
    return lambda count: (min(count, connections**2 / count) / 0.96, 0.1, True)


def decoding(cores):
    return lambda count: (min(count, cores) / 0.01, min(count, cores), True)


def half_waiting(count):
    return min(count / 2, 8) / 0.01, min(count / 2, 8), True


def fighting_for_the_gil(count):
    return 20_000 / (1 + 0.3 * (count - 1)), 1.0, True


@pytest.mark.parametrize(
    ("model", "cores", "best"),
    [
        (storage, 2, 256),
        (storage, 48, 256),
        (far_storage, 2, 256),
        (decoding(2), 2, 2),
        (decoding(48), 48, 48),
        (half_waiting, 8, 16),
        (fighting_for_the_gil, 2, 1),
        (fighting_for_the_gil, 16, 1),
    ],
)
def test_it_comes_within_a_tenth_of_the_best_count_in_two_seconds(model, cores, best):
    counts, _ = simulate(Tuner(min(cores, 8), cores), model, 12)
    settled = counts[round(2 / TICK) :]
    assert sum(model(count)[0] for count in settled) / len(settled) >= 0.9 * model(best)[0]
    assert 1 <= min(counts) <= max(counts) <= most_workers(cores)


@pytest.mark.parametrize("connections", [1, 4])
def test_it_parks_workers_that_only_queue(connections):
    counts, _ = simulate(
        Tuner(2, 2), lambda count: (min(count, connections) / 0.005, 0.05, True), 9
    )
    assert connections <= counts[-1] <= 2 * connections


@pytest.mark.parametrize("connections", [8, 64])
def test_it_adds_workers_only_while_that_pays(connections):
    counts, _ = simulate(Tuner(2, 2), overloaded_beyond(connections), 20)
    assert statistics.mode(counts[-500:]) == connections
    assert max(counts) <= max(2 * connections, 64)


def test_it_backs_off_when_a_store_slows_down_and_returns_when_that_recovers():
    tuner = Tuner(2, 2)
    _, totals = simulate(tuner, far_storage, 60)
    counts, totals = simulate(tuner, overloaded_beyond(32), 15, totals)
    assert statistics.mode(counts[-200:]) == 32
    counts, _ = simulate(tuner, far_storage, 40, totals)
    assert counts[-1] == 256


def test_workers_do_not_hold_more_than_the_buffer_could():
    counts, _ = simulate(Tuner(2, 2), far_storage, 5, tasks_that_fit=50.5)
    assert max(counts) == counts[-1] == 50


def test_nothing_changes_while_the_consumer_is_fed():
    counts, _ = simulate(Tuner(4, 4), lambda count: (100, 0.1, False), 5)
    assert set(counts) == {4}


def test_it_parks_workers_when_the_work_turns_cheap():
    tuner = Tuner(2, 2)
    counts, totals = simulate(tuner, storage, 5)
    assert counts[-1] == 256
    counts, _ = simulate(tuner, fighting_for_the_gil, 15, totals)
    assert counts[-1] == 1


@pytest.mark.threads
def test_blocked_workers_are_multiplied_and_the_rows_stay_the_same():
    callers, met = set(), threading.Event()

    def make(index):
        callers.add(dw.context().worker_id)
        if len(callers) >= 12:
            met.set()
        assert met.wait(PATIENCE)
        return index

    assert rows(dw.Loader(Items(500, make), 1)) == list(range(500))
    assert 12 <= len(callers) <= most_workers(usable_cores())


@pytest.mark.parametrize(("context", "most"), [(None, 256), (contextlib.nullcontext, 32)])
def test_workers_that_may_each_hold_a_connection_stay_few(context, most):
    options = Options(name="loader", workers=2, tuned=True, worker_context=context)
    monitor = Monitor(options)
    monitor.check(0, 0, Counters(fetches_that_fit=1e9), options)
    assert monitor._tuner._most == max(most, 2 * usable_cores())


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_parking_and_hiring_at_every_step_changes_no_batch(kind):
    def make(workers):
        source = source_of(kind, 200)
        return dw.Loader(source, 3, transform=lambda b: b + dw.rng().random(), workers=workers)

    loader, found = make(4), []
    for step, batch in enumerate(loader):
        found.append(batch)
        loader._controller.set_workers((1, 7, 2, 5)[step % 4])
    assert rows(found) == rows(make(0))


def test_a_worker_that_is_parked_as_it_is_woken_passes_the_job_on():
    with dw.Loader(range(2), 1, map=abs, workers=2, backend="thread") as loader:
        assert loader.get().tolist() == [0]
        wait_until_idle(loader)
        pool, done = loader._controller.runner.pool, threading.Event()
        until(lambda: len(pool._idle) == 2)
        pool._idle[pool.workers[1]] = pool._idle.pop(pool.workers[1])  # It is the next to be woken.
        pool.active = 1
        pool.session.submit(MakeNothing(), then=lambda _: done.set())
        assert done.wait(PATIENCE)


class MakeNothing(Task):
    def run(self, code, scope):
        return Result()
