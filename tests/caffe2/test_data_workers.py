import queue
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import counting_fetcher, in_thread, until, wait_until_idle, worker_threads

import dataworkers as dw
from dataworkers.caffe2 import core, data_workers, model_helper, workspace
from dataworkers.caffe2.data_workers import global_coordinator, init_data_input_workers
from dataworkers.coordination import reporter


@pytest.fixture
def model():
    workspace.ResetWorkspace()
    return model_helper.ModelHelper(name="test")


def pairs(size=5, total=None):
    numbers = counting_fetcher(size, total)

    def fetch(worker_id, batch_size):
        ids = numbers(worker_id, batch_size)
        return [ids, -ids]

    return fetch


def test_a_caffe2_program_runs(model):
    def fetch(worker_id, batch_size):
        ids = np.random.default_rng().integers(0, 1000, np.random.default_rng().integers(1, 65))
        return [np.stack([ids, ids + 0.5, np.full(len(ids), worker_id)], 1), ids]

    first = global_coordinator._fetcher_id_seq
    coordinator = init_data_input_workers(model, ["data", "label"], fetch, 32, 2, "unittest")
    assert coordinator is data_workers.global_coordinator
    assert coordinator._fetcher_id_seq == first + 2
    assert coordinator.get_worker_ids() == [first, first + 1]
    assert not worker_threads()
    coordinator.start()
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for _ in range(300):
        workspace.RunNet(model.net.Proto().name)
        data, label = workspace.FetchBlob("data"), workspace.FetchBlob("label")
        assert data.shape == (32, 3)
        assert np.array_equal(data[:, 1], label + 0.5)
        assert set(data[:, 2]) <= {first, first + 1}
    assert coordinator.stop_coordinator("unittest")
    assert coordinator._coordinators == []
    with pytest.raises(dw.Stopped):
        workspace.RunNet(model.net)


def test_time_major_chunks_fill_the_queue_and_stop_with_nobody_reading(model):
    def fetch(worker_id, batch_size):
        return [np.zeros((20, 7, 3)), np.zeros((20, 7)), np.zeros(7)]

    coordinator = init_data_input_workers(
        model, ["x", "y", "n"], fetch, 32, max_buffered_batches=50, batch_columns=[1, 1, 0]
    )
    coordinator.start()
    source = coordinator._coordinators[0]
    wait_until_idle(source._loader)
    assert 50 * 7 <= source._state._inputs <= 52 * 7 + 32
    workspace.RunNet(model.net)
    assert [workspace.FetchBlob(name).shape for name in "xyn"] == [(20, 32, 3), (20, 32), (32,)]
    assert coordinator.stop() is True


def test_train_and_val_fill_the_same_names_in_order():
    for _ in range(200):
        nets = {0: dw.Net("train"), 1000: dw.Net("val")}
        for base, net in nets.items():
            calls = iter(range(base, base + 1000))
            fetch = lambda _, size, calls=calls: [np.full(size, next(calls)), np.zeros(1)]  # noqa: E731
            coordinator = dw.init_data_input_workers(
                net, ["x", "y"], fetch, 4, 1, net.name, 3, dont_rebatch=True
            )
            coordinator.start()
        assert coordinator is dw.global_coordinator
        assert not hasattr(coordinator, "_fetcher_id_seq")
        blobs = dw.Workspace()
        for step in range(6):
            for base, net in nets.items():
                blobs.run(net)
                assert blobs["x"].tolist() == [base + step] * 4
        assert coordinator.stop()


@pytest.mark.parametrize("sizes", [(4, 4, 4), (2, 3, 7)])
def test_nets_of_one_source_share_its_rows(sizes):
    fetch, nets = pairs(total=3000), [dw.Net() for _ in sizes]
    for device, (net, size) in enumerate(zip(nets, sizes, strict=True)):
        with core.NameScope(f"gpu_{device}"):
            init_data_input_workers(net, ["data", "label"], fetch, size)
    global_coordinator.start()
    assert (len(worker_threads()), len(global_coordinator._coordinators)) == (6 + 1, 1)

    def drain(device):
        blobs, found = dw.Workspace(), []
        try:
            while True:
                blobs.run(nets[device])
                found.append(blobs[f"gpu_{device}/data"].tolist())
        except dw.EndOfData:
            assert all(len(batch) == sizes[device] for batch in found[:-1])
            return [row for batch in found for row in batch]

    devices = [in_thread(drain, device) for device in range(3)]
    assert sorted(row for device in devices for row in device.result(30)) == list(range(3000))


def test_joining_a_live_pool(model):
    init_data_input_workers(model, ["a", "b"], lambda *_: None, 4, 1).start()
    for names, options in ((["a"], {}), (["a", "b"], {"batch_columns": [1, 0]})):
        with pytest.raises(ValueError, match="another input_source_name"):
            init_data_input_workers(dw.Net(), names, pairs(), 4, **options)
    init_data_input_workers(dw.Net(), ["a", "b"], pairs(), 4, 1).start()
    workspace.RunNet(model)
    assert workspace.FetchBlob("a").tolist() == [0, 1, 2, 3]
    assert len(worker_threads()) == 2 + 1  # The schedule has one too.
    global_coordinator.stop()
    init_data_input_workers(dw.Net(), ["c"], pairs(), 4)  # the name is free again


def test_init_fun_runs_once_for_each_source_before_any_thread():
    calls = []

    def init_fun(data_coordinator, coordinator):
        calls.append((len(data_coordinator.get_worker_ids()), coordinator, len(worker_threads())))

    for name in ("train", "train", "val"):
        init_data_input_workers(dw.Net(), ["a", "b"], pairs(), 4, 2, name, init_fun=init_fun)
    global_coordinator.start()
    global_coordinator.start()
    assert calls == [(4, global_coordinator, 0), (2, global_coordinator, 0)]


def test_running_a_net_starts_its_source(model):
    ready = threading.Event()
    fetch = lambda *_: [np.array([ready.is_set()])]  # noqa: E731
    init_data_input_workers(model, ["ready"], fetch, 4, init_fun=lambda *_: ready.set())
    workspace.RunNet(model)
    assert workspace.FetchBlob("ready").all()


def test_loggers_get_metrics_and_a_broken_one_does_no_harm(model, monkeypatch, caplog):
    reports = queue.SimpleQueue()
    loggers = [SimpleNamespace(log=lambda _: 1 / 0), SimpleNamespace(log=reports.put)]
    init_data_input_workers(model, ["a", "b"], pairs(), 4, external_loggers=loggers).start()
    workspace.RunNet(model)
    assert reports.empty()
    assert global_coordinator.stop()
    metrics = reports.get_nowait()
    assert set(metrics) == {
        "inputs_per_sec",
        "queue_size",
        "time_elapsed",
        "fetcher_time",
        "enqueue_time",
    }
    assert metrics["inputs_per_sec"] > 0
    assert "ZeroDivisionError" in caplog.text

    monkeypatch.setattr(reporter, "INTERVAL", 0.001)
    init_data_input_workers(model, ["a", "b"], pairs(), 4, external_loggers=loggers[1:]).start()
    until(lambda: reports.qsize() >= 3)


def test_reset_data_input_changes_the_size_and_feeds_another_net(model):
    with core.NameScope("gpu_0"):
        init_data_input_workers(model, ["a", "b"], pairs(), 4, 1).start()
    workspace.RunNet(model, num_iter=2)
    other = dw.Net()
    global_coordinator.reset_data_input("gpu_0/", "train", other, 3)
    workspace.RunNet(other)
    assert workspace.FetchBlob("gpu_0/a").tolist() == [8, 9, 10]
    with pytest.raises(KeyError, match="name scope"):
        global_coordinator.reset_data_input("gpu_1", "train", other, 3)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([np.ones(2)], "train: fetch_fun returned 1 fields .* 2 names"),
        (np.ones((2, 2)), "returned one ndarray"),
        ([np.ones(2), np.ones(3)], "train: field 'label' has 3 rows .* 'data' has 2"),
    ],
)
def test_a_wrong_chunk_reaches_the_consumer(model, returned, message):
    init_data_input_workers(model, ["data", "label"], lambda *_: returned, 4).start()
    with pytest.raises(dw.BatchError, match=message):
        workspace.RunNet(model)


def test_the_timeout_applies(model):
    init_data_input_workers(model, ["data"], lambda *_: None, 4, timeout=0.01).start()
    with pytest.raises(dw.FetchTimeout):
        workspace.RunNet(model)


@pytest.mark.parametrize(
    "wrong",
    [
        {"net": "model"}, {"input_blob_names": []}, {"fetch_fun": None}, {"batch_size": 0},
        {"num_worker_threads": 0}, {"input_source_name": 3}, {"max_buffered_batches": 0},
        {"init_fun": lambda: 0}, {"external_loggers": [print]}, {"dont_rebatch": "no"},
        {"batch_columns": [0]}, {"timeout": -1},
    ],
)  # fmt: skip
def test_a_wrong_argument_is_named_and_registers_nothing(model, wrong):
    first = global_coordinator._fetcher_id_seq
    good = {"net": model, "input_blob_names": ["a", "b"], "fetch_fun": pairs(), "batch_size": 4}
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        init_data_input_workers(**good | wrong)
    assert (global_coordinator._fetcher_id_seq, global_coordinator._coordinators) == (first, [])
    assert model.net.ops == ()
