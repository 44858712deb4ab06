import contextlib

import numpy as np
import pytest
from support import Items, holding_at

import dataworkers as dw


def numbered(base, workers):
    def chunk(index):
        ids = base + np.arange(3 * index, 3 * index + 3)
        return ids, -ids

    return dw.Loader(dw.Chunks(chunk), 2, workers=workers, name=f"from-{base}", buffer_batches=2)


@pytest.mark.threads
@pytest.mark.parametrize("workers", [1, 8])
@pytest.mark.slow
def test_two_nets_that_fill_the_same_names_each_get_their_own_rows_in_order(workers):
    for _ in range(200):
        workspace, coordinator, nets = dw.Workspace(), dw.Coordinator(), {}
        for base, name in ((0, "train"), (1000, "val")):
            nets[base] = dw.Net(name)
            nets[base].dequeue(coordinator.add(numbered(base, workers)), ["data", "label"])
        with coordinator:
            for step in range(8):
                for base, net in nets.items():
                    workspace.run(net)
                    assert workspace["data"].tolist() == [base + 2 * step, base + 2 * step + 1]
                    assert np.array_equal(workspace["label"], -workspace["data"])


def test_calls_take_and_give_named_values():
    net, workspace, seen = dw.Net("model"), dw.Workspace(), []
    net.dequeue(dw.Loader(dw.Arrays(x=[7, 9], y=[2, 4]), 2, name="feed"), ["y", "x"])
    net.call(divmod, ["x", "y"], ["whole", "rest"])
    net.call(lambda whole, scale: (whole * scale).sum(), ["whole", "scale"], "loss")
    net.call(seen.append, "loss", [])
    with pytest.raises(KeyError, match="needs 'scale'"):
        workspace.run(net)
    workspace["scale"] = 10
    workspace.run(net)  # the refused run took no batch
    assert (seen, workspace["rest"].tolist()) == ([50], [1, 1])
    assert "y, x = dequeue('feed')\n  whole, rest = divmod(x, y)" in str(net)
    with pytest.raises(dw.EndOfData):
        workspace.run(net)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (dw.Arrays([1], [2]), ["a", "b", "c"]),
        (dw.Arrays([1]), ["a", "b"]),
        (dw.Arrays(x=[1], y=[2]), ["y", "z"]),
    ],
)
def test_names_that_do_not_fit_the_batch_are_refused(source, names):
    net = dw.Net()
    net.dequeue(dw.Loader(source, 1, name="feed"), names)
    with pytest.raises(dw.BatchError, match=f"feed: the queue op has {len(names)} names"):
        dw.Workspace().run(net)


def test_mistakes_in_building_a_net_are_named():
    net = dw.Net()
    with pytest.raises(TypeError, match=r"dw\.Loader"):
        net.dequeue([1, 2], ["x"])
    with pytest.raises(ValueError, match="repeat"):
        net.dequeue(dw.Loader([1]), ["x", "x"])
    with pytest.raises(TypeError, match=r"function of \(x, y\)"):
        net.call(lambda x: x, ["x", "y"], ["z"])
    net.call(lambda: np.ones(2), [], ["a", "b"])
    with pytest.raises(ValueError, match="one for each output"):
        dw.Workspace().run(net)
    with pytest.raises(KeyError, match="has no 'x'"):
        dw.Workspace()["x"]


@pytest.mark.threads
def test_a_run_that_timed_out_goes_on_without_losing_or_misaligning_a_batch(gate):
    net, workspace = dw.Net(), dw.Workspace()
    net.dequeue(dw.Loader(range(3)), "a")
    net.dequeue(dw.Loader(Items(3, holding_at(0, gate)), timeout=0.01), "b")
    with pytest.raises(dw.FetchTimeout):
        workspace.run(net)
    gate.open()
    pairs = []
    while len(pairs) < 3:
        with contextlib.suppress(dw.FetchTimeout):
            workspace.run(net)
            pairs.append((workspace["a"], workspace["b"]))
    assert pairs == [(0, 0), (1, 1), (2, 2)]
