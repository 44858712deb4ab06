"""Sources and waits that many tests share."""

import fcntl
import importlib.util
import json
import os
import select
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import dataworkers as dw

ROOT = Path(__file__).parent.parent
PATIENCE = 20


def optional(name):
    """An optional library. CI installs them all, so there a missing one fails."""
    if os.environ.get("DATAWORKERS_REQUIRE_EXTRAS"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


def installed(*names):
    """The same for libraries that only another process imports."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            optional(name)


class Gate:
    def __init__(self):
        self._open = threading.Event()
        self._arrivals = threading.Semaphore(0)

    def hold(self):
        self._arrivals.release()
        assert self._open.wait(3 * PATIENCE)

    def wait_for(self, count=1):
        for _ in range(count):
            assert self._arrivals.acquire(timeout=PATIENCE)

    def open(self):
        self._open.set()


class Items:
    """An indexed source whose item i is `make(i)`. It records what this process asks for."""

    def __init__(self, length, make=int):
        self.length = length
        self.make = make
        self.asked = []
        self._process_id = os.getpid()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if os.getpid() == self._process_id:  # or the default would give up its processes
            self.asked.append(index)
        return self.make(index)


def failing_at(bad, error=ValueError):
    def make(index):
        if index in bad:
            raise error(f"bad {index}")
        return index

    return make


def holding_at(held, gate):
    def make(index):
        if index == held:
            gate.hold()
        return index

    return make


def counting_fetcher(size, total=None):
    """Chunks of `size` consecutive numbers, whichever worker asks."""
    lock, state = threading.Lock(), {"next": 0}

    def fetch(worker_id, batch_size):
        with lock:
            start = state["next"]
            stop = state["next"] = start + size if total is None else min(start + size, total)
        if start == stop:
            raise dw.EndOfData
        return np.arange(start, stop)

    return fetch


KINDS = ["indexed", "chunks", "stream", "fetcher"]


def source_of(kind, length, make=int):
    """The rows `make(0)` to `make(length - 1)`, in order. A Fetcher needs one worker for that."""
    if kind == "indexed":
        return Items(length, make)
    if kind == "chunks":
        return dw.Chunks(lambda index: np.array([make(index)]), length)
    if kind == "stream":
        return lambda: (make(index) for index in range(length))
    numbers = counting_fetcher(1, length)
    return dw.Fetcher(lambda *call: np.array([make(int(numbers(*call)[0]))]))


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def lists(batches):
    return [batch.tolist() for batch in batches]


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def until(condition, seconds=PATIENCE):
    """Wait for a state that no event announces."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the state never came"
        time.sleep(0.0005)


def wait_until_idle(loader, held=0):
    """Wait until the schedule and every worker, apart from `held` ones, have nothing to do."""
    runner = runner_of(loader)

    def idle():
        if (pool := runner.pool) is None:
            return False
        workers = [worker for worker in (*pool.workers, pool.reader) if worker and worker.thread]
        free = [worker for worker in workers if worker.busy_since is None]
        takers = [worker for worker in free if worker in pool.workers[: pool.active]]
        shared = (pool._urgent, pool._shared) if takers else ()
        has_jobs = any([*shared, *(worker.jobs for worker in free)])
        is_done = len(free) + held >= len(workers) and len(pool.running) <= held
        return is_done and not has_jobs and _schedule_rests(pool.session, loader)

    until(
        lambda: all(
            idle()
            and (tasks := runner.totals().usage.tasks) is not None
            and idle()
            and tasks == runner.totals().usage.tasks
            for _ in range(2)
        )
    )


def _schedule_rests(session, loader):
    if session.here is None or session.is_cancelled:
        return True
    frame = sys._current_frames().get(session.here.thread.ident)
    if frame is None or frame.f_code.co_name != "sleep":
        return False
    if frame.f_back.f_code.co_name == "wait":
        try:
            return not frame.f_back.f_locals["is_ready"]()
        except (RuntimeError, KeyError, AttributeError):  # The schedule has gone on meanwhile.
            return False
    epochs = loader._controller.epochs
    prefetcher = epochs.current.prefetcher or epochs.early
    return prefetcher is None or prefetcher._has_ended or not prefetcher._has_room()


def runner_of(loader):
    return loader._controller.runner if hasattr(loader, "_controller") else loader


def wait_until_blocked(loader, consumers=1):
    until(lambda: len(runner_of(loader).consumers) >= consumers)


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dataworkers")]


ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",  # its threads spin, so they crawl beside other tests
    "KERAS_BACKEND": "jax",
    "HF_HUB_OFFLINE": "1",
}


def script_command(code, *options):
    prelude = "import os, signal, sys, threading, time\nimport numpy as np, dataworkers as dw\n"
    return [sys.executable, *options, "-c", prelude + textwrap.dedent(code)]


def run_script(code, *options, timeout=2 * PATIENCE):
    return subprocess.run(
        script_command(code, *options),
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def assert_same(one, other):
    """Equal in structure, type, dtype, shape and value."""
    assert type(one) is type(other)
    if isinstance(one, np.ndarray):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert one.tobytes() == other.tobytes()
    elif type(one).__name__ == "Tensor":
        assert_same(one.numpy(), other.numpy())
    elif isinstance(one, dict):
        assert list(one) == list(other)
        assert_same(list(one.values()), list(other.values()))
    elif isinstance(one, (list, tuple)):
        assert len(one) == len(other)
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif hasattr(one, "__dataclass_fields__"):
        assert_same(vars(one), vars(other))
    else:
        assert one == other


def loopback_only(command):
    """`command`, run where it can neither reach nor be reached from a network."""
    wrapper = ROOT / "scripts" / "loopback-only"
    if not os.environ.get("DATAWORKERS_REQUIRE_EXTRAS") and subprocess.call([wrapper, "true"]):
        pytest.skip("needs network namespaces")
    return [wrapper, *command]


class FileGate:
    """A `Gate` that works across processes."""

    def __init__(self, folder):
        self.folder = Path(folder)
        os.mkfifo(self.folder / "arrivals")
        self._arrivals = os.open(self.folder / "arrivals", os.O_RDWR)
        self._lock = os.open(self.folder / "lock", os.O_CREAT)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def hold(self):
        (self.folder / "arrivals").write_text(f"{os.getpid():10}")
        with (self.folder / "lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)

    def wait_for(self):
        """The id of a process that has come to the gate."""
        assert select.select([self._arrivals], [], [], 2 * PATIENCE)[0]
        return int(os.read(self._arrivals, 10))

    def open(self):
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def close(self):
        self.open()
        os.close(self._lock)
        os.close(self._arrivals)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def examples(thorough):
    """How many examples a property test tries. Without --thorough, it is a quarter of them."""
    from hypothesis import settings

    return thorough * settings.default.max_examples // 100
