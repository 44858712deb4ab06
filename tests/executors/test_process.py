import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import (
    ENVIRONMENT,
    Items,
    holding_at,
    is_running,
    optional,
    rows,
    run_script,
    script_command,
    source_of,
    until,
    wait_until_idle,
)

import dataworkers as dw
from dataworkers.environment import memory_file
from dataworkers.environment.machine import usable_cores
from dataworkers.executors import arena

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def loader(source, batch_size=None, workers=1, **options):
    return dw.Loader(source, batch_size, workers=workers, backend="process", **options)


def dying_at(fatal):
    def make(index):
        if index in fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    return make


def mapping_of(array):
    """The line of /proc/self/maps that holds an array."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= array.ctypes.data < stop:
            return line
    raise AssertionError


def test_workers_persist_keep_their_caches_and_end_with_the_loader():
    calls = []
    feed = loader(range(1), map=lambda n: calls.append(n) or (os.getpid(), len(calls)))
    ((pid, first),), ((again, second),) = feed, feed
    assert (again, first, second) == (pid, 1, 2)
    assert pid != os.getpid()
    del feed
    until(lambda: not is_running(pid))


def test_a_killed_worker_is_named_with_its_signal_and_item():
    feed = loader(Items(20, dying_at({5})), 2)
    assert rows([feed.get(), feed.get()]) == [0, 1, 2, 3]
    with pytest.raises(dw.WorkerError, match=r"killed by SIGKILL.* in fetch of item 5"):
        feed.get()


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream", "sharded"])
@pytest.mark.slow
def test_under_max_skips_it_is_replaced_and_its_item_skipped(kind):
    options = {"shard": (0, 1), "last": "keep"} if kind == "sharded" else {}
    source = source_of(kind.replace("sharded", "indexed"), 12)
    die = dying_at({5, 6})
    feed = loader(
        source, 4, 2, map=lambda item: (die(int(np.sum(item))), item)[1], max_skips=2, **options
    )
    assert rows(batch[info.mask] for batch, info in feed.with_info()) == [
        0,
        1,
        2,
        3,
        4,
        *range(7, 12),
    ]
    assert [skip.index for skip in feed.stats().skipped] == [5, 6]


@pytest.mark.parametrize("max_skips", [0, 1])
def test_a_worker_killed_between_jobs_blames_no_item(max_skips):
    feed = loader(Items(9, lambda _: os.getpid()), max_skips=max_skips, buffer_batches=1)
    pid = feed.get()
    wait_until_idle(feed)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_running(pid))
    if max_skips:
        assert (len(list(feed)), feed.stats().skipped) == (8, ())
    else:
        with pytest.raises(dw.WorkerError, match="while it had no task"):
            list(feed)


def test_a_stuck_worker_is_killed_when_the_stop_runs_out(gate):
    feed = loader(Items(2, holding_at(0, gate)))
    feed.start()
    pid = gate.wait_for()
    assert not feed.stop(0.01)
    until(lambda: not is_running(pid))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_parent_leaves_nothing_behind(number):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def chunk(index):
            os.write(1, b"%d\\n" % os.getpid())
            threading.Event().wait()
        list(dw.Loader(dw.Chunks(chunk), 2, workers=2, backend="process"))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        script_command(code), env=ENVIRONMENT, start_new_session=True, **pipes
    ) as parent:
        try:
            pids = [int(parent.stdout.readline()) for _ in range(2)]
            assert "/dev/shm" not in "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
            os.killpg(parent.pid, number)  # as a terminal does
            errors = parent.communicate(timeout=20)[1]
        finally:
            parent.kill()
    assert errors.count("Traceback") == (number == signal.SIGINT)
    until(lambda: not any(map(is_running, pids)))


def test_large_batches_arrive_in_shared_memory_that_is_reused():
    feed = loader(Items(400, lambda index: np.full(2**15, index)), 2, buffer_batches=2)
    addresses = set()
    for step, batch in enumerate(feed):
        assert batch[:, -1].tolist() == [2 * step, 2 * step + 1]
        addresses.add(batch.ctypes.data)
    assert "dataworkers-batches" in mapping_of(batch)
    assert len(addresses) <= 8


def test_arrays_and_memory_maps_are_not_copied_for_each_worker(tmp_path):
    data = np.arange(2**18).reshape(4, -1)
    np.save(tmp_path / "data.npy", data)
    view = np.load(tmp_path / "data.npy", mmap_mode="r")[::-1, 1:]
    data.flags.writeable = False  # or map would get a copy of each row
    source = dw.Arrays(data, view)
    feed = loader(source, map=lambda row: [(mapping_of(part), int(part[0])) for part in row])
    (memory, first), (file, last) = feed.get()
    assert "dataworkers-source" in memory
    assert "data.npy" in file
    assert (first, last) == (0, data[3, 1])


@pytest.mark.parametrize("trouble", ["full", "absent"])
def test_without_shared_memory_it_uses_pipes_and_warns_once(trouble, monkeypatch, caplog):
    def refuse(*_):
        raise OSError("no memory")

    if trouble == "full":
        monkeypatch.setattr(arena, "SIZE", 2**20)
    else:
        monkeypatch.setattr("dataworkers.environment.memory_file.create", refuse)
    data = np.arange(40 * 2**14).reshape(40, -1)
    assert np.array_equal(np.concatenate(list(loader(data, 2, 2))), data)
    assert caplog.text.count("go through pipes") == 1


def test_global_generators_are_seeded_apart_and_thread_pools_are_limited():
    def report(worker_id, batch_size):
        return worker_id, random.random(), np.random.random(), os.environ["OPENBLAS_NUM_THREADS"]

    np.random.seed(0)
    feed, firsts = loader(dw.Fetcher(report), workers=2), {}
    while len(firsts) < 2:
        worker_id, *draws, threads = feed.get()
        firsts.setdefault(worker_id, draws)
        assert int(threads) <= max(1, usable_cores() // 2)
    assert len({*firsts[0], *firsts[1]}) == 4


def test_torch_works_in_workers():
    torch = optional("torch")

    def report(worker_id, batch_size):
        return (
            worker_id,
            torch.rand(2**15),
            torch.ones(1, dtype=torch.bfloat16),
            torch.get_num_threads(),
        )

    feed, firsts = loader(dw.Fetcher(report), workers=2), {}
    while len(firsts) < 2:
        worker_id, draws, half, threads = feed.get()
        firsts.setdefault(worker_id, draws)
        assert (half.dtype, threads <= max(1, usable_cores() // 2)) == (torch.bfloat16, True)
    assert not torch.equal(*firsts.values())


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    source = Items(2)
    source.handles = {"index": lock}
    with pytest.raises(
        pickle.PicklingError, match=r"source\.handles\['index'\], a lock,.*worker_context"
    ):
        loader(source)
    with pytest.raises(pickle.PicklingError, match="map's variable lock, a lock"):
        loader(range(2), map=lambda _: lock)
    with pytest.raises(dw.WorkerError, match=r"result of .*item 0 cannot be pickled"):
        loader(range(2), map=lambda _: threading.Lock()).get()
    with pytest.raises(dw.WorkerError, match="item 0 cannot be pickled"):
        loader(iter([lock]), map=str).get()
    with pytest.raises(ValueError, match='"fork", "ray" or "auto"'):
        dw.Loader([], backend="spawn")


def test_an_exception_that_cannot_be_rebuilt_arrives_with_its_text():
    class Picky(Exception):
        def __init__(self, one, other):
            super().__init__(f"{one} and {other}")

    def fail(_):
        raise Picky(1, 2)

    with pytest.raises(dw.WorkerError, match="1 and 2") as caught:
        loader(range(1), map=fail).get()
    assert "in fail" in caught.value.__notes__[0]


def test_a_script_needs_no_guard_and_may_hold_its_own_loader():
    result = run_script("""
        class Owner:
            def __init__(self):
                self.loader = dw.Loader(range(3), map=self.double, workers=1, backend="process")
            def double(self, number):
                return 2 * number
        print(list(Owner().loader))
    """)
    assert (result.stdout, result.stderr) == ("[0, 2, 4]\n", "")


def test_a_module_that_trains_as_it_is_imported_is_told_to_add_a_guard(tmp_path):
    (tmp_path / "train.py").write_text(
        "import dataworkers as dw\ndef same(x): return x\n"
        "list(dw.Loader([1], map=same, workers=1, backend='process'))"
    )
    result = run_script(f"sys.path.append({str(tmp_path)!r}); import train")
    assert 'if __name__ == "__main__"' in result.stderr


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"needs ray: pip install 'dataworkers\[ray\]'"):
        dw.Loader([], backend="ray")


def test_a_fork_gets_batches_of_its_own():
    done = run_script("""
        batches = iter(dw.Loader(range(400), 2, map=lambda n: np.full(2**13, n), backend="process"))
        kept = [next(batches) for _ in range(4)]
        reading, writing = os.pipe()
        if not (child := os.fork()):
            kept[2][:] = -1
            os.read(reading, 1)
            os._exit(int(kept[3][:, -1].tolist() != [6, 7]))
        del kept[3]
        assert sum(int(batch[:, 0].sum()) for batch in batches) == sum(range(8, 400))
        os.write(writing, b".")
        print(os.waitpid(child, 0)[1], kept[2][:, -1])
    """)
    assert done.stdout == "0 [4 5]\n", done.stderr


def test_shared_memory_is_freed_batch_by_batch_after_a_stop(monkeypatch):
    def allocated():
        return os.fstat(descriptor).st_blocks * 512 // 2**20

    def create(label):
        made = original(label)
        if label == "dataworkers-batches":
            os.dup2(made, descriptor)
        return made

    descriptor, original = os.open(os.devnull, os.O_RDONLY), memory_file.create
    monkeypatch.setattr(memory_file, "create", create)
    feed = loader(Items(20, lambda index: np.full(2**17, index)), 1)
    batches = list(feed)
    assert feed.stop()
    assert allocated() >= 19
    del batches[:-1]
    assert allocated() == 1
    assert (batches[0] == 19).all()
    os.close(descriptor)


@pytest.mark.slow
def test_batches_kept_from_stopped_loaders_hold_no_descriptor_and_no_other_address_space():
    def usage():
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        return len(os.listdir("/proc/self/fd")), pages * os.sysconf("SC_PAGESIZE")

    def keep_one():
        with loader(Items(4, lambda index: np.full(2**15, 7)), 1) as feed:
            return feed.get()

    kept, (descriptors, address_space) = [keep_one()], usage()
    kept += [keep_one() for _ in range(3)]
    assert usage()[0] <= descriptors
    assert usage()[1] - address_space < 2**30
    assert all("dataworkers-batches" in mapping_of(batch) and (batch == 7).all() for batch in kept)


def test_it_carries_on_where_pages_cannot_be_freed():
    done = run_script("""
        import mmap
        mmap.MADV_REMOVE = -1

        def grow(index):
            sys.modules["mmap"].MADV_REMOVE = -1
            return np.ones(2**14 + 2**12 * index)

        with dw.Loader(range(80), map=grow, backend="process", workers=1) as loader:
            print(sum(len(item) > 0 for item in loader))
    """)
    assert (done.stdout, done.stderr) == ("80\n", "")


def test_workers_see_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--scale", "10"])
    assert (
        loader([0], map=lambda _: " ".join(__import__("sys").argv)).get() == "train.py --scale 10"
    )


def test_a_mapped_file_that_was_replaced_keeps_its_old_rows(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(3))
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r")
    np.save(tmp_path / "new.npy", np.ones(3))
    os.replace(tmp_path / "new.npy", tmp_path / "data.npy")
    assert loader(mapped, 3).get().tolist() == [0, 1, 2]


def test_overlapping_windows_are_not_expanded():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(2**21), 2**20)[::-1]  # 8 TiB
    assert np.array_equal(loader(windows, 2, buffer_batches=1).get(), windows[:2])


def test_samples_that_collate_consumes_need_no_pickle():
    feed = loader(range(8), 4, 2, map=lambda _: threading.Lock(), collate=len)
    assert list(feed) == [4, 4]


def test_a_killed_worker_takes_its_programs_with_it(gate, tmp_path):
    def make(index):
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        gate.hold()

    feed = loader(Items(1, make))
    feed.start()
    gate.wait_for()
    assert not feed.stop(0.01)
    until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_fetcher_that_cannot_be_handed_over_is_reported(caplog):
    def fetch(worker_id, batch_size):
        locks.append(threading.Lock())
        return np.zeros(1)

    locks = []
    feed = loader(dw.Fetcher(fetch), buffer_batches=1)
    feed.get()
    assert feed.stop()
    feed.start()
    feed.get(), feed.get()
    assert "worker 0 starts over" in caplog.text
