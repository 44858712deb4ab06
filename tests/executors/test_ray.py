import os
import signal

import numpy as np
import pytest
from support import Items, in_thread, rows, run_script, source_of, until

import dataworkers as dw


@pytest.mark.timeout(240)
@pytest.mark.parametrize("kind", ["indexed", "chunks"])
def test_a_node_lost_mid_epoch_costs_no_row(cluster, gate, kind):
    import ray

    (doomed,) = cluster.worker_nodes
    node_id = doomed.node_id

    def make(index):
        if ray.get_runtime_context().get_node_id() == node_id:
            gate.hold()
        return index

    # The buffer is smaller than the epoch, so work is left for the workers that start last.
    loader = dw.Loader(source_of(kind, 400, make), 4, workers=4, backend="ray")
    loader.start()
    until(lambda: not loader._controller.runner.pool.starting, 90)  # Actors can be slow to start.
    reader = in_thread(rows, loader)
    gate.wait_for()
    cluster.remove_node(doomed, allow_graceful=False)
    try:
        assert reader.result(90) == list(range(400))
    finally:
        cluster.add_node(num_cpus=1, object_store_memory=2**28)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_an_actor_that_is_killed_once_changes_no_batch(cluster, tmp_path):
    def make(index):
        if index == 9 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return index

    assert rows(dw.Loader(Items(20, make), 2, workers=2, backend="ray")) == list(range(20))
    assert (tmp_path / "died").exists()


def test_an_item_that_kills_every_actor_is_given_up_on(cluster):
    with pytest.raises(dw.WorkerError, match="item 0, as were the 3"):
        dw.Loader(Items(1, die), workers=1, backend="ray").get()


def test_a_lost_fetcher_is_an_error(cluster):
    with pytest.raises(dw.WorkerError, match="calls cannot be made again"):
        dw.Loader(dw.Fetcher(die), workers=1, backend="ray").get()


def test_a_streams_items_may_be_changed_in_place(cluster):
    def grow(item):
        item += 1
        return item

    assert dw.Loader(iter([np.zeros(2**16)]), map=grow, workers=1, backend="ray").get().min() == 1


@pytest.mark.timeout(180)
def test_a_loader_never_starts_a_cluster_and_a_set_up_error_is_named(cluster):
    done = run_script(
        f"""
        import ray
        from dataworkers.executors import actor

        ray.init(address={cluster.address!r}, log_to_driver=False)
        ray.init = lambda *_, **__: print("init")
        loaders = [dw.Loader(range(99), workers=1, backend="ray") for _ in range(2)]
        print([loader.get() for loader in loaders])

        class Broken:
            def __init__(self, *_):
                raise ImportError("no such module here")

            def call(self, *_):
                pass

        actor.RayActor = Broken
        try:
            dw.Loader(range(9), workers=1, backend="ray").get()
        except dw.WorkerError as error:
            print("could not be set up" in str(error), "no such module here" in str(error))

        ray.shutdown()
        try:
            list(loaders[0])
        except RuntimeError as error:
            print("ray.shutdown()" in str(error))
        loaders[0].stop()
        print(ray.is_initialized())
        """,
        timeout=150,
    )
    assert done.stdout == "[0, 0]\nTrue True\nTrue\nFalse\n", done.stderr
    assert "Started a local Ray instance" not in done.stderr
