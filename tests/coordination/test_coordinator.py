import pytest
from support import Items, failing_at, until, worker_threads

import dataworkers as dw


def test_it_starts_reports_stops_and_forgets_what_it_owns():
    coordinator = dw.Coordinator()
    train = coordinator.add(dw.Loader(range(99), 2, name="train", workers=1))
    coordinator.add(dw.Loader(range(99), 2, name="val", workers=2))
    other = dw.Loader(range(99), workers=1)
    other.start()
    with coordinator:
        assert len(worker_threads()) == 4 + 3  # Each loader's schedule has one too.
        train.get()
        assert {name: stats.rows for name, stats in coordinator.stats().items()} == {
            "train": 2,
            "val": 0,
        }
    coordinator.start()
    assert coordinator.stats() == {}
    assert len(worker_threads()) == 2


def test_one_sources_failure_or_stop_leaves_the_others_running():
    coordinator = dw.Coordinator()
    good, stopped = (
        coordinator.add(dw.Loader(range(9), name=name)) for name in ("good", "stopped")
    )
    bad = coordinator.add(dw.Loader(Items(9, failing_at({0}))))
    with coordinator:
        with pytest.raises(ValueError, match="bad 0"):
            bad.get()
        assert coordinator.stop_coordinator("stopped")
        with pytest.raises(dw.Stopped):
            stopped.get()
        assert [good.get() for _ in range(9)] == list(range(9))


def test_names_must_be_free_and_known():
    coordinator = dw.Coordinator()
    coordinator.add(coordinator.add(dw.Loader([1], name="train")))
    with pytest.raises(ValueError, match="already owns"):
        coordinator.add(dw.Loader([1], name="train"))
    with pytest.raises(KeyError, match=r"'trian'.*\['train'\]"):
        coordinator.stop_coordinator("trian")


def test_the_global_one_knows_running_loaders_without_keeping_them(no_gc):
    kept, dropped, _unstarted = (dw.Loader(range(99), name="same", workers=1) for _ in range(3))
    kept.start()
    dropped.start()
    assert list(dw.global_coordinator.stats()) == ["same", "same#2"]
    del dropped
    until(lambda: len(worker_threads()) == 2)
    assert dw.global_coordinator.stop()
    assert not worker_threads()


@pytest.mark.threads
def test_stop_says_if_a_worker_is_stuck(gate):
    coordinator = dw.Coordinator()
    coordinator.add(dw.Loader(Items(9, lambda _: gate.hold()), workers=1))
    coordinator.start()
    gate.wait_for()
    assert coordinator.stop(timeout=0.01) is False
