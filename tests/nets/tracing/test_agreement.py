"""The function, its net, the optimised net, the loaded net and the export agree exactly."""

import warnings

import numpy as np
import pytest
from chains import assert_all_agree, trace
from hypothesis import given, settings
from hypothesis import strategies as st
from support import examples

from dataworkers.nets.optimizer import tiles

TABLE = np.linspace(-1, 1, 40 * 3, dtype=np.float32).reshape(40, 3)


def add_in_place(a, b):
    a += b
    return a


def scale_a_view(a, b):
    a[..., 1:] *= 2
    return a


def assign(a, b):
    a[..., :1] = b[..., -1:]
    return a


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b - 1.5,
    lambda a, b: a / (abs(b) + 1),
    lambda a, b: np.exp(np.sin(a)),
    lambda a, b: np.arctan2(a, b),
    lambda a, b: a**2 + abs(b) ** 0.5 - a**3,
    lambda a, b: a - TABLE[7],
    lambda a, b: np.where(a > b, a, 3),
    lambda a, b: np.clip(a, 1, 7),
    lambda a, b: a.astype("f4"),
    lambda a, b: a.astype("f8", order="C"),
    lambda a, b: (a > 2).astype("i2") + 3,
    lambda a, b: a.copy(),
    lambda a, b: a.T,
    lambda a, b: np.swapaxes(a, -1, -2),
    lambda a, b: np.ascontiguousarray(np.moveaxis(a * 2 + b, 1, -1)),
    lambda a, b: a.reshape(a.shape[0], -1),
    lambda a, b: a.ravel(),
    lambda a, b: np.flip(a, 0),
    lambda a, b: np.flip(a, -1),
    lambda a, b: a[1:],
    lambda a, b: a[0],
    lambda a, b: a[:, ::2],
    lambda a, b: a[:, None],
    lambda a, b: a[..., [1, 0]],
    lambda a, b: np.take(a, [0, 0, 1], -1),
    lambda a, b: np.take(TABLE, (a > b).astype(int), 0),
    lambda a, b: np.concatenate([a, b], -1),
    lambda a, b: np.concatenate([a, b]),
    lambda a, b: np.stack([a, b], 1),
    lambda a, b: np.pad(a, [(0, 0)] + [(1, 2)] * (a.ndim - 1), "edge"),
    lambda a, b: np.pad(a, 1, constant_values=2),
    lambda a, b: a - a.mean(-1, keepdims=True),
    lambda a, b: a / (1 + a.std(tuple(range(1, a.ndim)), keepdims=True)),
    lambda a, b: a - a.mean(0),
    lambda a, b: a.sum(1),
    lambda a, b: a - b.max(),
    lambda a, b: a.argmin(-1),
    lambda a, b: a @ TABLE[:3],
    lambda a, b: TABLE.T @ a,
    lambda a, b: np.ones_like(a) + a.round(1),
    lambda a, b: np.multiply(a, b, out=a),
    add_in_place,
    add_in_place,
    scale_a_view,
    assign,
]
LATE = st.integers(0, 1) | st.integers(0, 9)
PROGRAMS = st.lists(st.tuples(st.integers(0, len(STEPS) - 1), LATE, LATE), min_size=4, max_size=24)


def function_of(steps, kept):
    def fn(x, y):
        values = [y, x]
        for step, *picks in steps:
            values.append(STEPS[step](*(values[-1 - pick % len(values)] for pick in picks)))
        return values[-1], values[-1 - kept % len(values)]

    return fn


def inputs_of(rows, dtype, layout):
    rng = np.random.default_rng(rows)
    x, y = (9 * rng.random((rows, 40, 3))).astype(dtype), rng.random((rows, 1, 3), np.float32)
    return {"plain": x, "fortran": np.asfortranarray(x), "flipped": x[::-1]}[layout], y


def working_steps(steps, make):
    """Those that NumPy accepts for any batch size, and that give arrays of a sensible size."""
    kept = []
    for step in steps:
        try:
            shapes = [function_of([*kept, step], 0)(*make(n))[0].shape for n in (11, 13, 17)]
            assert shapes[2] and np.prod(shapes[2]) < 10**5
            assert np.count_nonzero(np.subtract(shapes[0], shapes[2])) < 2
        except (AssertionError, ValueError, TypeError, IndexError):
            continue
        kept.append(step)
    return kept


@settings(max_examples=examples(80))
@given(
    PROGRAMS,
    st.integers(0, 9),
    st.sampled_from(["u1", "f4", "f8"]),
    st.sampled_from(["plain", "plain", "fortran", "flipped"]),
    st.sampled_from([2**5, 2**7, 2**11, 2**17]),
)
def test_random_nets(tmp_path_factory, steps, kept, dtype, layout, tile_bytes):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(tiles, "TILE_BYTES", tile_bytes)
        fn = function_of(working_steps(steps, lambda n: inputs_of(n, dtype, layout)), kept)
        net = trace(fn, *inputs_of(11, dtype, "plain"))
        for rows in (13, 17):
            folder = tmp_path_factory.getbasetemp()
            assert_all_agree(fn, net, lambda n=rows: inputs_of(n, dtype, layout), folder)


MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def images(x):
    return np.ascontiguousarray(((x.astype("f4") / 255 - MEAN) / STD).transpose(0, 3, 1, 2))


def long_rows(x):
    power = np.log(x.astype("f4") ** 2 + 1e-6)
    return (power - power.mean((1, 2, 3), keepdims=True)) / power.std(1, keepdims=True)


@pytest.mark.parametrize("rows", [0, 1, 2, 23])
@pytest.mark.parametrize("fn", [images, long_rows])
def test_real_chains_for_any_batch_size(fn, rows, tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (23, 96, 96, 3), np.uint8)
    assert_all_agree(fn, trace(fn, data[:4]), lambda: [data[:rows].copy()], tmp_path)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.array(x, "f4") + np.asarray(x) + np.asanyarray(x, "f2"),
        lambda x: np.split(x, 2, 1)[1] - np.split(x, [1, 3], axis=-2)[1],
        lambda x: np.expand_dims(x, (0, -1)).squeeze(),
        lambda x: x.reshape(x.shape[0] * 4, -1).flatten(),
        lambda x: np.concatenate([x, x[:, 0]], None),
        lambda x: 2**x - np.float32(2) * x + np.zeros_like(x, "i1") - (-2) ** np.floor(x),
        lambda x: (x * (1 + 2j)).imag + (x * 1j).real + np.minimum(x, float("inf")),
        lambda x: np.var(x, ddof=1) + np.amax(x, 0) + x.prod(axis=1, dtype="f4").any(),
        lambda x: [row.clip(max=3) for row in x.T],
        lambda x: (x, {"table": TABLE, 3: np.round(x, 2)}),
        lambda x: x[::2] - x[-1] + x[:2].sum(),
        lambda x: np.take(x, x[:, 0, 0].argmax()) + np.pad(x, ((0, 0), (2, 1), (0, 0)), "reflect"),
    ],
)
def test_other_spellings(fn, tmp_path):
    data = np.random.default_rng(0).random((9, 4, 3))
    assert_all_agree(fn, trace(fn, data[:5]), lambda: [data.copy()], tmp_path)


def write_through_a_reshape(x):
    view = x.reshape(-1, 3)
    view -= 1
    return x * 1


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.reshape(-1, 3) * 2,
        lambda x: np.ascontiguousarray(x.T) * 2,
        lambda x: (x * 2).T.copy()[:, ::2, ::2].reshape(-1),
        write_through_a_reshape,
    ],
)
def test_whether_a_reshape_copies_may_depend_on_the_rows(fn, axis, order, tmp_path):
    def make(rows):
        return np.arange(rows * 15.0).reshape((5, rows, 3) if axis else (rows, 5, 3)).copy(order)

    net = trace(fn, make(2), batch_axes=axis)
    for rows in (1, 2, 3, 4):
        assert_all_agree(fn, net, lambda rows=rows: [make(rows)], tmp_path)
