import asyncio
import http.client
import threading
import urllib.error
from collections import Counter

import numpy as np
import pytest
from support import PATIENCE, Items, optional, rows

import dataworkers as dw
from dataworkers.core import retries


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 1e-5)


@pytest.mark.parametrize(
    ("asked", "pause"),
    [
        ("7", 7),
        ("1.5", 1.5),
        ("86400", 300),
        ("Fri, 31 Dec 2999 23:59:59 GMT", 300),
        *((asked, 1e-5) for asked in ("0", "-1", "nan", "soon", "Sun Nov  6 08:49:37 1994")),
    ],
)
@pytest.mark.parametrize("place", ["error", "response"])
def test_the_pause_is_what_the_server_asks_for(asked, pause, place):
    error = urllib.error.HTTPError("file", 429, "", {"Retry-After": asked}, None)
    if place == "response":
        httpx = optional("httpx2")
        response = httpx.Response(429, headers={"retry-after": asked})
        error = httpx.HTTPStatusError("", request=None, response=response)
    assert retries.pause_before_retry(error, 1, 1) == pause


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
def test_errors_of_httpx(library):
    httpx = optional(library)

    def answer(status):
        return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))

    errors = [httpx.ReadTimeout(""), httpx.ConnectError(""), answer(503), answer(429)]
    errors += [answer(404), httpx.UnsupportedProtocol(""), ValueError()]
    is_retried = [retries.pause_before_retry(error, 1, 1) is not None for error in errors]
    assert is_retried == [True] * 4 + [False] * 3


def test_cut_answers_and_groups_of_errors():
    errors = [http.client.IncompleteRead(b""), asyncio.IncompleteReadError(b"", 1)]
    errors += [ExceptionGroup("", [OSError()]), ExceptionGroup("", [OSError(), KeyError()])]
    is_retried = [retries.pause_before_retry(error, 1, 1) is not None for error in errors]
    assert is_retried == [True, True, True, False]


class Flaky:
    """Gives a number with a draw, after failing so many `times` for each of the `bad` numbers."""

    def __init__(self, times, bad=(0, 3, 4), error=ConnectionResetError):
        self.times, self.bad, self.error = times, bad, error
        self.calls = Counter()

    def __call__(self, number):
        draw = int(dw.rng().integers(1000))
        self.calls[number := int(number)] += 1
        if number in self.bad and self.calls[number] <= self.times:
            raise self.error("flaky")
        return 1000 * number + draw


def fetcher(flaky):
    done = []

    def fetch(worker_id, batch_size):
        if len(done) == 6:
            raise dw.EndOfData
        done.append(flaky(len(done)))
        return np.array(done[-1:])

    return {"source": dw.Fetcher(fetch), "workers": 1}


def expanding(flaky):
    def expand(number):
        yield -1
        yield flaky(number)

    return expand


PLACES = {
    "fetch": lambda flaky: {"source": Items(6, flaky)},
    "map": lambda flaky: {"source": range(6), "map": flaky},
    "map of an array": lambda flaky: {"source": np.arange(6), "map": flaky},
    "map of a stream": lambda flaky: {"source": lambda: iter(range(6)), "map": flaky},
    "generator map": lambda flaky: {"source": range(6), "map": expanding(flaky)},
    "sampler": lambda flaky: {"source": Items(6, flaky), "sampler": range(6)},
    "chunks": lambda flaky: {"source": dw.Chunks(lambda n: np.array([flaky(n)]), 6)},
    "chunks in splits": lambda flaky: PLACES["chunks"](flaky) | {"splits": 2},
    "fetcher": fetcher,
    "mix": lambda flaky: {"source": dw.Mix({"a": Items(6, flaky), "b": range(2)})},
    "read": lambda flaky: {"source": dw.Shards([6], lambda count: map(flaky, range(count)))},
    "map of shards": lambda flaky: {"source": dw.Shards([6], range), "map": flaky},
}


def make(place, flaky, **options):
    return dw.Loader(batch_size=2, **options | PLACES[place](flaky))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("place", PLACES)
def test_retries_change_no_batch_and_no_draw(place, workers):
    flaky = Flaky(2, bad=(0, 3) if place != "read" else (3,))
    assert rows(make(place, flaky, retries=2, workers=workers)) == rows(make(place, Flaky(0)))
    assert flaky.calls[3] == 3


@pytest.mark.parametrize("place", PLACES)
def test_the_error_is_raised_when_the_retries_are_used_up(place):
    flaky = Flaky(99, bad=(3,))
    with pytest.raises(ConnectionResetError, match="flaky"):
        list(make(place, flaky, retries=2, workers=0))
    assert flaky.calls[3] == 3


def http_error(status):
    return lambda message: urllib.error.HTTPError("file", status, message, None, None)


@pytest.mark.parametrize("place", ["fetch", "read"])
@pytest.mark.parametrize(
    ("error", "calls"),
    [
        (FileNotFoundError, 1),
        (PermissionError, 1),
        (ValueError, 1),
        (http_error(404), 1),
        (http_error(429), 2),
        (http_error(503), 2),
        (TimeoutError, 2),
    ],
)
def test_only_errors_that_may_pass_are_retried(place, error, calls):
    flaky = Flaky(99, (3,), error)
    with pytest.raises(type(error("")), match="flaky"):
        list(make(place, flaky, retries=1, workers=0))
    assert flaky.calls[3] == calls


def test_an_item_is_skipped_only_after_its_retries():
    flaky = Flaky(99, bad=(3,))
    loader = make("fetch", flaky, retries=2, max_skips=1)
    assert [row // 1000 for row in rows(loader)] == [0, 1, 2, 4, 5]
    assert (flaky.calls[3], len(loader.stats().skipped)) == (3, 1)


@pytest.mark.parametrize("kind", ["list", "array", "stream", "shards", "chunks", "fetcher"])
def test_a_map_that_works_in_place_gets_its_input_afresh(kind):
    samples, failed = [np.array([n]) for n in range(3)], []
    left = [sample.copy() for sample in samples]

    def add_ten(sample):
        sample += 10
        if not failed:
            failed.append(True)
            raise OSError
        return sample

    def fetch(worker_id, batch_size):
        if not left:
            raise dw.EndOfData
        return left.pop(0)

    source = {
        "list": samples,
        "array": np.array(samples),
        "stream": lambda: iter(samples),
        "shards": dw.Shards(["a"], lambda _: samples),
        "chunks": dw.Chunks(samples.__getitem__, 3),
        "fetcher": dw.Fetcher(fetch),
    }[kind]
    assert rows(dw.Loader(source, map=add_ten, retries=1, workers=1)) == [10, 11, 12]


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"backend": "fork"}])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_shard_that_keeps_breaking_further_on_is_read_to_its_end(options):
    opened = []

    def read(count):
        opened.append(count)
        yield from range(min(count, 7 * len(opened)))
        if 7 * len(opened) < count:
            raise ConnectionResetError

    with dw.Loader(dw.Shards([100], read), retries=1, **{"workers": 1} | options) as loader:
        assert list(loader) == list(range(100))


def test_a_shard_that_has_changed_when_it_is_reopened_is_an_error():
    opened = []

    def read(file):
        opened.append(file)
        yield from range(len(opened), 9)
        if len(opened) == 1:
            raise ConnectionResetError

    with pytest.raises(dw.StateError, match="not as it was"):
        list(dw.Loader(dw.Shards(["a"], read), retries=1))


def test_a_streams_own_error_is_not_retried():
    def stream():
        yield 0
        raise ConnectionResetError

    for options in ({}, {"splits": 1}):
        with pytest.raises(ConnectionResetError):
            list(dw.Loader(stream, retries=3, **options))


@pytest.mark.threads
@pytest.mark.parametrize("place", PLACES)
def test_a_stop_ends_the_pause_and_loses_nothing(place, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 10 * PATIENCE)
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 10 * PATIENCE)
    failed = threading.Event()
    flaky = Flaky(1, (1,), lambda message: failed.set() or OSError(message))
    loader = make(place, flaky, retries=1, workers=1)
    loader.start()
    assert failed.wait(PATIENCE)
    assert loader.stop(PATIENCE)
    loader.start()
    got, expected = rows(loader), rows(make(place, Flaky(0)))
    assert [row // 1000 for row in got] == [row // 1000 for row in expected]
    assert got == expected or place == "fetcher"  # whose draws go by call


def test_pauses_double_up_to_a_limit(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += max(seconds, 1e-9)

    def fetch(index):
        times.append(clock.now)
        raise OSError

    clock, times = Clock(), []
    monkeypatch.undo()
    monkeypatch.setattr(retries, "time", clock)
    with pytest.raises(OSError):
        list(dw.Loader(Items(1, fetch), retries=11, workers=0))
    assert np.diff(times) == pytest.approx([0.02 * 2**n for n in range(9)] + [10, 10])
