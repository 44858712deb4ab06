"""The guarantees of a loader's lifetime, with default options and the user's code in forks."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import (
    ENVIRONMENT,
    PATIENCE,
    FileGate,
    in_thread,
    installed,
    is_running,
    rows,
    run_script,
    script_command,
    until,
    wait_until_blocked,
)

import dataworkers as dw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is about forks")


@pytest.fixture
def gate(tmp_path, no_thread_is_left):
    gate = FileGate(tmp_path)
    yield gate
    gate.close()


def held_at(item, gate, source=range(40), **options):
    return dw.Loader(source, 4, map=lambda n: (n == item and gate.hold()) or n, **options)


@pytest.mark.parametrize("source", [range(40), lambda: iter(range(40))])
def test_a_timeout_and_a_stop_lose_nothing(gate, source):
    loader = held_at(9, gate, source)
    delivered = [loader.get(), loader.get()]
    with pytest.raises(dw.FetchTimeout, match="item"):
        loader.get(timeout=0.05)
    stuck = gate.wait_for()
    waiting = in_thread(loader.get)
    wait_until_blocked(loader)
    loader.stop(0.05)
    assert isinstance(waiting.exception(PATIENCE), dw.Stopped)
    until(lambda: not is_running(stuck))
    gate.open()
    assert rows([*delivered, *loader]) == list(range(40))


def test_ctrl_c_during_a_wait_loses_nothing(gate):
    loader, delivered = held_at(9, gate), []

    def interrupt():
        gate.wait_for()
        until(lambda: len(delivered) == 2)
        wait_until_blocked(loader)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    in_thread(interrupt)
    with pytest.raises(KeyboardInterrupt):
        delivered.extend(loader)
    gate.open()
    assert rows([*delivered, *loader]) == list(range(40))


def test_nothing_is_left_by_an_epoch_a_break_an_error_or_a_drop(no_gc):
    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count(), children()

    def children():
        found = []
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):  # it has just ended
                found += Path(f"/proc/self/task/{thread}/children").read_text().split()
        return sorted(found)

    def failing(n):
        return 1 / (n - 20)

    rows(dw.Loader(range(8), 4, map=lambda n: n))
    until(lambda: not any(t.name.startswith("dataworkers") for t in threading.enumerate()))
    before = held()
    loader = dw.Loader(range(40), 4, map=lambda n: n)
    assert len(list(loader)) == 10
    until(lambda: held() == before)
    next(iter(loader))
    assert held() != before
    del loader
    until(lambda: held() == before)
    with dw.Loader(range(40), 4, map=failing) as loader, pytest.raises(ZeroDivisionError):
        list(loader)
    until(lambda: held() == before)


def test_a_loader_whose_map_refers_to_it_is_collected():
    class Owner:
        def __init__(self):
            self.loader = dw.Loader(range(1000), 2, map=self.process_of)

        def process_of(self, _):
            return os.getpid()

    worker = Owner().loader.get()[0]
    until(lambda: gc.collect() >= 0 and not is_running(worker))


def test_workers_end_with_a_program_that_is_killed():
    code = """
        loader = dw.Loader(range(100), 1, map=lambda _: os.getpid())
        print(loader.get()[0], flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(script_command(code), env=ENVIRONMENT, **pipes) as program:
        worker = int(program.stdout.readline())
        assert is_running(worker)
        program.kill()
    until(lambda: not is_running(worker))


def test_a_program_exits_in_silence_while_a_worker_is_stuck():
    result = run_script(
        "dw.Loader(range(9), 1, map=lambda n: n and time.sleep(600)).__enter__().get()", "-Werror"
    )
    assert (result.returncode, result.stdout) == (0, "")
    assert "Traceback" not in result.stderr


def test_a_validation_loop_inside_a_training_loop_and_beside_threads():
    lock = threading.Lock()

    def locked(n):
        with lock:
            return sum(range(2000)) * 0 + n

    train, valid = (dw.Loader(range(n), 4, map=locked) for n in (40, 12))
    with dw.Loader(range(10**9), 4, map=locked, backend="thread", buffer_batches=10**6) as busy:
        delivered = []
        for batch in train:
            delivered.append(batch)
            assert rows(valid) == list(range(12))
        assert busy.get().tolist() == [0, 1, 2, 3]
    assert rows(delivered) == list(range(40))
    assert train.stats().backend == valid.stats().backend == "fork"


def test_several_threads_read_through_a_move_to_the_loops_thread():
    seen = set()
    loader = dw.Loader(range(400), 2, map=lambda n: (n == 201 and seen.add(n)) or n)

    def read():
        found = []
        with pytest.raises(dw.EndOfData):
            while True:
                found.append(loader.get())
        return rows(found)

    readers = [in_thread(read) for _ in range(4)]
    assert sorted(n for reader in readers for n in reader.result(PATIENCE)) == list(range(400))
    assert seen == {201}


@pytest.mark.slow
def test_in_a_notebook(tmp_path, monkeypatch):
    installed("ipykernel")
    from jupyter_client.manager import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(env=os.environ | ENVIRONMENT)
    client = manager.blocking_client()
    client.start_channels()

    def run(cell):
        texts = []

        def note(message):
            if (text := message["content"].get("text")) is not None:
                texts.append(text)
                # A fork's print comes in parts, and a second interrupt would lose the reply.
                if "stuck" in text:
                    manager.interrupt_kernel()

        reply = client.execute_interactive(cell, timeout=PATIENCE, output_hook=note)
        return "".join(texts).strip(), reply["content"].get("ename")

    try:
        client.wait_for_ready(2 * PATIENCE)
        run("import os, time, dataworkers as dw\ndef change(n): return n + 1")
        run("loader = dw.Loader(range(40), 2, map=lambda n: change(n))")
        assert run("print(*loader.steps(1), loader.stats().backend)") == ("[1 2] fork", None)
        run("def change(n): return -n")
        assert run("print(*loader.steps(1))") == ("[-2 -3]", None)
        run(
            "def change(n):\n"
            "    if n == 4: print('stuck', flush=True); time.sleep(600)\n"
            "    return n"
        )
        assert run("next(loader.steps())")[1] == "KeyboardInterrupt"
        run("def change(n): return os.getpid() if n == 4 else n")
        worker, item, backend = run("print(*next(loader.steps()), loader.stats().backend)")[
            0
        ].split()
        assert (item, backend) == ("5", "fork")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    until(lambda: not is_running(int(worker)))


def test_a_loader_in_the_loops_thread_does_not_make_numpy_look_seeded():
    program = """
import random
import dataworkers as dw

list(dw.Loader(lambda: iter(range(3)), map=lambda n: n, workers=0))
random.seed(1)
print(dw.Loader(range(3), map=lambda _: random.random(), workers=0).get())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert first == second
