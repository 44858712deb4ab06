import queue
import signal
import threading

import numpy as np
import pytest
from support import run_script, until, worker_threads

from dataworkers.caffe2 import (
    core,
    data_workers,
    model_helper,
    parallel_workers,
    timeout_guard,
    workspace,
)


def test_the_default_workspace_copies_blobs_in_and_out():
    workspace.ResetWorkspace()
    array = np.zeros(2)
    workspace.FeedBlob("x", array)
    array += 1
    workspace.FetchBlob("x")[:] = 2
    assert workspace.FetchBlob("x").tolist() == [0, 0]
    assert (workspace.Blobs(), workspace.HasBlob("x"), workspace.HasBlob("y")) == (
        ["x"],
        True,
        False,
    )
    workspace.ResetWorkspace()
    assert workspace.Blobs() == []
    with pytest.raises(KeyError, match="CreateNet"):
        workspace.RunNet("unknown")


def test_scopes_nest_and_duplicate_nets_get_a_suffix():
    first, second = (model_helper.ModelHelper(name="twin") for _ in range(2))
    assert (first.net.Proto().name, second.net.Proto().name) == ("twin", "twin_1")
    with core.NameScope("a"), core.NameScope("b"):
        first.net.call(lambda: 1, [], ["x"])
    first.net.call(abs, ["a/b/x"], ["y"])
    workspace.ResetWorkspace()
    workspace.RunNetOnce(first.net)
    assert workspace.Blobs() == ["a/b/x", "y"]


def test_parallel_workers_loop_between_init_and_shutdown():
    events, ids = [], queue.SimpleQueue()
    sequence = data_workers.global_coordinator._fetcher_id_seq
    coordinator = parallel_workers.init_workers(
        ids.put,
        3,
        init_fun=lambda *_: events.append(("init", ids.qsize())),
        shutdown_fun=lambda: events.append("shutdown"),
    )
    assert data_workers.global_coordinator._fetcher_id_seq == sequence
    coordinator.start()
    coordinator.start()
    assert data_workers.global_coordinator.stop()
    assert len(worker_threads()) == 3
    waiting = set(coordinator.get_worker_ids())
    while waiting:
        waiting.discard(ids.get(timeout=20))
    assert coordinator.stop()
    assert coordinator.stop()
    assert events == [("init", 0), "shutdown"]


def test_a_parallel_worker_that_fails_or_hangs_is_reported(caplog, gate):
    parallel_workers.init_workers(lambda _: 1 / 0, 1, "failing").start()
    until(lambda: "ZeroDivisionError" in caplog.text)
    coordinator = parallel_workers.init_workers(lambda _: gate.hold(), 1, "hanging")
    coordinator.start()
    gate.wait_for()
    assert coordinator.stop(0.01) is False
    assert "dataworkers-hanging" in caplog.text


def test_the_exit_ends_a_parallel_worker_that_is_computing():
    """One that was left to return from torch during the exit would abort the process."""
    result = run_script("""
        from dataworkers.caffe2 import parallel_workers
        computing = threading.Event()

        def compute(worker_id):
            try:
                computing.set()
                while True:
                    sum(range(1000))
            finally:
                print("ended")

        parallel_workers.init_workers(compute, 1).start()
        computing.wait()
    """)
    assert (result.returncode, result.stdout) == (0, "ended\n")
    assert "Traceback" not in result.stderr


def test_the_guard_is_disarmed_however_the_block_ends():
    with pytest.raises(ZeroDivisionError), timeout_guard.CompleteInTimeOrDie(30):
        raise ZeroDivisionError
    assert not [thread for thread in threading.enumerate() if "guard" in thread.name]


PRELUDE = """
    from dataworkers.caffe2 import timeout_guard
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def test_an_overrun_dumps_the_stacks_and_interrupts():
    result = run_script(f"""{PRELUDE}
    with timeout_guard.CompleteInTimeOrDie(0.2):
        threading.Event().wait()
    """)
    assert "Thread MainThread" in result.stderr
    assert "KeyboardInterrupt" in result.stderr


def test_a_program_that_ignores_the_interrupt_is_aborted():
    result = run_script(f"""{PRELUDE}
    timeout_guard._GRACE_SECONDS = 0.05
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    timeout_guard.EuthanizeIfNecessary(0.05)
    threading.Event().wait()
    """)
    assert result.returncode == -signal.SIGABRT
