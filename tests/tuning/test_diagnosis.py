"""Each bottleneck, built for real. The sleeps here are the workload, and synchronise nothing."""

import hashlib
import itertools
import json
import logging
import time

import pytest
from support import Items, holding_at, in_thread, until, wait_until_blocked, wait_until_idle

import dataworkers as dw
from dataworkers import stats
from dataworkers.environment.machine import HAS_GIL
from dataworkers.options import Options
from dataworkers.tuning.monitor import Monitor


def settled(loader, expected, step=lambda: None):
    """The stats, once they have said `expected` for 20 batches in a row, after half a second."""
    streak, deadline = 0, time.monotonic() + 30
    with loader:
        while streak < 20 and time.monotonic() < deadline:
            loader.get()
            step()
            snapshot = loader.stats()
            streak = streak + 1 if snapshot.bottleneck == expected and snapshot.seconds > 0.5 else 0
    assert snapshot.bottleneck == expected, str(snapshot)
    return snapshot


def endless(make):
    return Items(10**9, make)


def interpreting(index):
    return sum(number * number % 7 for number in range(30_000))


def hashing(index, block=bytes(2**21)):
    return len(hashlib.sha256(block).digest())  # lets go of the GIL


def test_a_slow_model_is_the_consumer():
    settled(dw.Loader(endless(int), 4), "consumer", lambda: time.sleep(0.01))


def test_slow_storage_is_io():
    loader = dw.Loader(endless(lambda index: time.sleep(0.005) or index), 4, workers=2)
    assert "raise workers from 2" in settled(loader, "io").advice


def test_native_code_is_cpu():
    assert "computing" in settled(dw.Loader(endless(hashing), 4, workers=1), "cpu").advice


@pytest.mark.threads
@pytest.mark.skipif(not HAS_GIL, reason="this Python has no GIL")
def test_python_code_is_the_gil_and_the_remedy_works():
    advice = settled(dw.Loader(endless(interpreting), 4, workers=2), "gil").advice
    assert "runs in processes" in advice
    settled(dw.Loader(endless(interpreting), 4, workers=2, backend="auto"), "cpu")


@pytest.mark.threads
def test_a_slow_stream_is_pointed_to_map():
    loader = dw.Loader((time.sleep(0.005) or n for n in itertools.count()), 4, workers=2)
    assert "into map" in settled(loader, "io").advice


def test_the_wait_warning_comes_ever_more_rarely():
    def warned_at(share_waited):
        monitor, seconds = Monitor(Options(name="loader", workers=1)), []
        for second in range(1, 1000):
            monitor._clock = (second, None)
            counters = stats.Counters(waits=5 * second, wait_seconds=share_waited * second)
            if monitor.wait_warning(counters):
                seconds.append(second)
        return seconds

    assert warned_at(0.8) == [10, 50, 210, 850]
    assert warned_at(0.2) == []


@pytest.mark.threads
def test_a_long_wait_is_logged_with_its_item(gate, caplog, monkeypatch):
    monkeypatch.setattr("dataworkers.engine.runner.PATIENCE", 0.01)
    with caplog.at_level(logging.WARNING, "dataworkers"):
        batch = in_thread(dw.Loader(Items(4, holding_at(0, gate)), 1, workers=1).get)
        until(lambda: "waiting for fetch of item 0" in caplog.text)
    gate.open()
    assert batch.result().tolist() == [0]


@pytest.mark.threads
def test_the_timeline_shows_each_workers_jobs_and_the_consumers_waits(gate, tmp_path):
    loader = dw.Loader(Items(6, holding_at(0, gate)), 1, workers=2, name="feed")
    with loader.record_timeline(tmp_path / "trace.json"):
        epoch = in_thread(list, loader)
        gate.wait_for()
        wait_until_blocked(loader)
        wait_until_idle(loader, held=1)
        gate.open()
        assert len(epoch.result()) == 6
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    fetches = sorted((e for e in events if e["name"] == "fetch"), key=lambda e: e["ts"])
    assert len(fetches) == 6
    assert {tracks[e["tid"]] for e in fetches} == {"worker 0", "worker 1"}
    assert max(e["ts"] + e["dur"] for e in fetches[:2]) > fetches[5]["ts"]  # held until the last
    assert any(e["name"] == "wait" and tracks[e["tid"]].startswith("consumer") for e in events)


def test_a_timeline_that_cannot_be_written_fails_first_and_leaves_nothing_on(tmp_path):
    loader = dw.Loader(range(4), 2)
    with pytest.raises(FileNotFoundError), loader.record_timeline(tmp_path / "no" / "trace.json"):
        pytest.fail("the block ran")
    with loader.record_timeline(tmp_path / "a"), pytest.raises(RuntimeError, match="already"):
        loader.record_timeline(tmp_path / "b").__enter__()


def test_a_fetcher_that_has_nothing_yet_is_io():
    calls = itertools.count()
    source = dw.Fetcher(lambda *_: None if next(calls) % 5 else [0])
    settled(dw.Loader(source, workers=1), "io")
