import dataclasses
import itertools
import pickle
import random

import numpy as np
import pytest
from chains import bits, exported, reloaded, trace
from numpy import ascontiguousarray

import dataworkers as dw

X = np.arange(24, dtype=np.float32).reshape(6, 4)
RNG, TOTAL, COUNTER = np.random.default_rng(0), np.zeros(4, np.float32), itertools.count()


def centre(x):
    return x - x.mean(1, keepdims=True)


def test_a_net_shows_its_names_dtypes_and_shapes():
    net = trace(lambda x, y: {"both": np.concatenate([centre(x), x]), "y": y > 0}, X, X[:, 0])
    assert net.inputs == (("x", np.float32, ("batch", 4)), ("y", np.float32, ("batch",)))
    assert net.outputs == (("both", np.float32, ("2*batch", 4)), ("y_2", bool, ("batch",)))
    assert [op.function for op in net.ops] == ["mean", "subtract", "concatenate", "greater"]
    assert (net.ops[1].inputs, net.ops[0].results[0].shape) == (("x", "mean"), ("batch", 1))
    assert str(net).splitlines()[:3] == [
        "net lambda(x: float32[batch, 4], y: float32[batch]):",
        "  mean: float32[batch, 1] = x.mean(axis=1, keepdims=True)",
        "  subtract: float32[batch, 4] = np.subtract(x, mean)",
    ]


def test_a_net_may_call_a_net():
    inner = trace(centre, X)
    outer = trace(lambda x: inner(inner(x * 2)[::2]) + 1, X)
    flat = trace(lambda z: centre(centre(z * 2)[::2]) + 1, X[:3])
    assert [op.function for op in outer.ops] == ["multiply", "net", "getitem", "net", "add"]
    assert dw.same_graph(outer.inlined(), flat)
    assert not dw.same_graph(outer, flat)
    assert bits(outer(X)) == bits(outer.optimize()(X)) == bits(flat(X))


@pytest.mark.parametrize(
    "other",
    [
        lambda a, b: (a - b) * X[0] + b,
        lambda a, b: (b - a) * X[0] + a,
        lambda a, b: (a - b) * X[1] + a,
        lambda a, b: (a + b) * X[0] + a,
        lambda a, b: ((a - b) * X[0] + a,),
    ],
)
def test_same_graph_sees_one_edge_or_constant_but_no_name(other):
    net = trace(lambda a, b: (a - b) * X[0] + a, X, X)
    assert dw.same_graph(net, trace(lambda p, q: (p - q) * X[0].copy() + p, X[:2], X[:2]))
    assert not dw.same_graph(net, trace(other, X, X))


def test_records_and_other_batch_axes(tmp_path):
    @dataclasses.dataclass
    class Batch:
        steps: np.ndarray
        scale: np.ndarray

    def fn(batch):
        return Batch(batch.steps * batch.scale[:, None], batch.scale)

    net = trace(fn, Batch(X, X[:, 0]), batch_axes=(1, None))
    batch = Batch(X[:, :3], X[:, 1])
    assert type(net(batch)) is Batch
    assert pickle.loads(pickle.dumps(reloaded(net)(batch)))._fields == ("steps", "scale")
    for way in (net, net.optimize(), reloaded(net), exported(net, tmp_path)):
        assert bits(way(batch).steps) == bits(fn(batch).steps)


def test_a_converter_that_was_imported_by_name_is_seen_and_put_back():
    assert trace(lambda x: ascontiguousarray(x.T), X)(X[:2]).flags.c_contiguous
    assert ascontiguousarray is np.ascontiguousarray
    assert type(np.asarray).__name__ == "builtin_function_or_method"


@pytest.mark.parametrize("backend_name", ["thread", "process"])
def test_it_is_a_transform(backend_name):
    def fn(x, y):
        return centre(x), y + 1

    source, net = dw.Arrays(X, X[:, 0]), trace(fn, X, X[:, 0]).optimize()
    net(X, X[:, 0])
    found = dw.Loader(source, 4, transform=pickle.loads(pickle.dumps(net)), backend=backend_name)
    assert bits(list(found)) == bits([fn(*batch) for batch in dw.Loader(source, 4)])


def accumulate(x):
    np.add(TOTAL, x.sum(0), out=TOTAL)
    return x


def swallow(x):
    try:
        return x * float(x.max())
    except TypeError:
        return x


class Jitter:
    rng = np.random.default_rng(1)

    def __call__(self, x):
        return x if self.rng.random() < 2 else -x


@pytest.mark.parametrize(
    ("fn", "line", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "x.sum() > 0", "np.where"),
        (lambda x: x[x > 0], "x[x > 0]", "np.where"),
        (lambda x: X[x.argmax(1)], "X[x.argmax", "np.take"),
        (lambda x: x.max().item(), "item()", "values"),
        (swallow, "float(x.max())", "values"),
        (lambda x: np.sort(x), "np.sort", "sort is not supported"),
        (lambda x: x.cumsum(), "cumsum", "cumsum is not supported"),
        (lambda x: np.add.reduce(x), "add.reduce", "add.reduce is not supported"),
        (lambda x: np.add(x, 1, where=True), "where=True", "where"),
        (lambda x: np.pad(x, 1, "mean"), "np.pad", "mode"),
        (lambda x: x + np.random.rand(4), "rand(4)", "random draw"),
        (lambda x: x if np.random.rand() < 2 else -x, "rand() < 2", "random draw"),
        (lambda x: x if random.random() < 2 else -x, "random() < 2", "random draw"),
        (lambda x: x * RNG.normal(), "RNG.normal", "random draw"),
        (lambda x: x if np.random.default_rng().random() < 2 else -x, "default_rng", "random draw"),
        (lambda x: x * dw.rng().random(), "dw.rng", "random draw"),
        (Jitter(), "self.rng.random", "random draw"),
        (lambda x: x + next(COUNTER), "COUNTER", "two runs"),
        (lambda x: x / len(x), "len(x)", "batch size"),
        (lambda x: x / x.shape[0], "x.shape[0]", "batch size"),
        (lambda x: x + np.arange(x.shape[0])[:, None], "arange", "batch size"),
        (lambda x: x + np.zeros((6, 4)), "np.zeros", "batch size"),
        (lambda x: x.reshape(6, 2, 2), "reshape(6", "batch size"),
        (lambda x: np.concatenate([x] * 3, 1).reshape(6, -1), "reshape(6", "batch size"),
        (lambda x: np.stack([x] * 3, 2).reshape(6, 2, -1), "reshape(6, 2", "batch size"),
        (lambda x: x[:3].sum(0) / len(x[:3]), "len(", "batch size"),
        (lambda x: x[:3].reshape(x[:3].shape[0], -1), "reshape", "slice of the batch"),
        (lambda x, draw=RNG.random: x if draw() < 2 else -x, "draw()", "random draw"),
        (lambda x: x[:6], "x[:6]", "batch size"),
        (lambda x: np.stack([2 * row for row in x]), "for row in x", "batch size"),
        (accumulate, "out=TOTAL", "outside the net"),
        (lambda x: x + isinstance(x, np.ndarray), "<lambda>", "differs from the function's"),
        (lambda x: None, "<lambda>", "returned a NoneType"),
    ],
)
def test_what_cannot_be_captured_is_refused_with_its_line(fn, line, reason):
    with pytest.raises(dw.TraceError) as caught:
        dw.trace(fn, X)
    where, why = str(caught.value).splitlines()
    assert "test_trace.py, line" in where
    assert line in where
    assert reason in why


def test_a_generator_that_is_seeded_inside_gives_a_constant():
    def project(x):
        rng = np.random.default_rng(0)
        return x @ rng.normal(size=(4, 2))

    assert bits(trace(project, X)(X[:2])) == bits(project(X[:2]))


def test_the_functions_own_errors_are_its_own():
    with pytest.raises(ValueError, match="broadcast"):
        dw.trace(lambda x: x + np.ones(3), X)
    with pytest.raises(dw.TraceError, match="example for 'names'"):
        dw.trace(lambda batch: batch, {"names": ["a"]})


def test_a_wrong_input_is_named(tmp_path):
    net = trace(lambda x, y: x * y[:, None], X, X[:, 0])
    for way in (net, net.optimize(), exported(net, tmp_path)):
        way(X, X[:, 0])
        for x, y, name in [
            (X.astype("f8"), X[:, 0], "'x'"),
            (X[:, :3], X[:, 0], "'x'"),
            (X, X, "'y'"),
            (X, X[:2, 0], "'y'"),
            (X, [1.0] * 6, "'y'"),
        ]:
            with pytest.raises((TypeError, ValueError), match=f"input {name}"):
                way(x, y)
        with pytest.raises(TypeError):
            way(X)
