import dataclasses
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from chains import bits, trace

import dataworkers as dw
from dataworkers.nets.optimizer.plan import make_plan
from dataworkers.nets.optimizer.tiles import Segment
from dataworkers.nets.optimizer.verify import verify
from dataworkers.nets.tracing.graph import Constant
from dataworkers.nets.tracing.trace import trace_graph

X = np.random.default_rng(0).random((64, 8), np.float32)


def branches(x):
    parts = [np.exp(x * scale) for scale in range(6)]
    return sum(part.sum(1) for part in parts)


def test_the_order_of_ops_keeps_few_values_alive():
    memory = trace(branches, X).memory(X)
    assert memory.baseline_bytes > 12 * X.nbytes
    assert memory.planned_bytes < 2 * X.nbytes


def test_a_row_wise_chain_needs_little_more_than_its_output():
    def fn(x):
        wide = x.astype("f8")
        return (np.log(wide + 1) * np.sqrt(wide)).astype("f4")

    large = np.ones((2048, 1024), np.float32)
    assert trace(fn, large[:2]).memory(large).planned_bytes < 1.1 * large.nbytes


def test_inputs_constants_and_earlier_outputs_are_never_reused():
    table = np.ones(2**13, np.float32)
    net = trace(lambda x: ((x + table)[:, 1:], table), np.ones((2, 2**13), "f4")).optimize()
    inputs = [np.full((8, 2**13), n, "f4") for n in range(9)]
    results = [net(x) for x in inputs]
    results[0][1][:] = table[:] = -1
    for n, (x, (view, _)) in enumerate(zip(inputs, results, strict=True)):
        assert (x == n).all() and (view == n + 1).all()
    assert (net(inputs[0])[1] == 1).all()


def test_each_thread_has_its_own_scratch():
    net = trace(branches, X).optimize()
    batches = [np.tile(X, (20 + n % 3, 1)) + n / 100 for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert bits(list(pool.map(net, batches))) == bits(list(map(branches, batches)))


def test_a_workspace_keeps_only_outputs_and_what_is_asked_for():
    net = trace(lambda x: np.exp(x + 1) * 2, X)
    net.call(np.sum, "exp", "total")
    for own, names in [(net, {"add", "exp"}), (net.optimize(keep=["add"]), {"add"})]:
        workspace = dw.Workspace()
        workspace["x"] = X
        workspace.run(own)
        assert set(workspace) == {"x", "output", "total", *names}
        assert bits([workspace["add"], workspace["total"]]) == bits([X + 1, np.exp(X + 1).sum()])
    with pytest.raises(ValueError, match="keep names"):
        net.optimize(keep=["typo"])


def test_calls_are_opaque_and_their_intermediates_are_released():
    def make(x):
        made.append(weakref.ref(result := x + 1))
        return result

    made, net = [], dw.Net()
    net.call(make, "x", "a")
    net.call(trace(lambda a: a * 2, X), "a", "b")
    net.call(lambda b: b + (made[-1]() is None), "b", "c")
    assert ([v.name for v in net.inputs], [v.name for v in net.outputs]) == (["x"], ["c"])
    workspace = dw.Workspace()
    workspace["x"] = X
    workspace.run(net.optimize())
    assert set(workspace) == {"x", "c"}
    assert bits(workspace["c"]) == bits(net.inlined().optimize()(X)) == bits(net(X) + 1)
    assert net.inlined().ops[1].function == "multiply"
    assert net.memory(X) == (3 * X.nbytes, 2 * X.nbytes)


def overlapping(x):
    a, b = x + 1, x * 2
    view = a[::-1]
    c = b - view
    a += c
    return a.astype("f8") + b


@pytest.mark.parametrize("fault", ["sharing", "order", "tiles", "size", "output"])
def test_the_verifier_rejects_a_wrong_plan(fault):
    plan = make_plan(trace_graph(overlapping, (X,), 0), [X])
    verify(plan)
    allocations = plan.allocations
    if fault == "sharing":
        allocations["multiply"].offset = allocations["add"].offset
    elif fault == "order":
        plan.ops.insert(1, plan.ops.pop([bool(op.outputs) for op in plan.ops].index(False)))
    elif fault == "tiles":
        plan = dataclasses.replace(plan, segments=[Segment(0, len(plan.ops), 8)])
    elif fault == "size":
        allocations["add"].lifetime = allocations["add"].lifetime._replace(nbytes=10**6)
    else:
        allocations["output"].offset = plan.scratch_bytes
        plan = dataclasses.replace(plan, scratch_bytes=10**6)
    with pytest.raises(RuntimeError, match="memory plan"):
        verify(plan)


def test_many_small_batch_sizes_do_not_pile_up_plans(monkeypatch):
    plans = []
    monkeypatch.setattr("dataworkers.nets.optimizer.program.verify", plans.append)
    net = trace(lambda x: (x - X[0]) * 2, X).optimize()
    assert all(np.array_equal(net(X[:n]), (X[:n] - X[0]) * 2) for n in range(64))
    assert len(plans) == 32


def test_a_constant_keeps_its_order_and_a_repeated_one_runs_along_the_rows():
    assert Constant(np.asfortranarray(X)[:5]).array.flags.f_contiguous
    assert Constant(np.broadcast_to(X[0], X.shape)).array.flags.c_contiguous
