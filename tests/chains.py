"""Tracing for tests, which also puts every net through a save and a load."""

import io
import runpy

import numpy as np

import dataworkers as dw


def saved(net):
    buffer = io.BytesIO()
    net.save(buffer)
    return buffer.getvalue()


def reloaded(net):
    return dw.load(io.BytesIO(saved(net)))


def trace(fn, *examples, **options):
    net = dw.trace(fn, *examples, **options)
    loaded = reloaded(net)
    assert saved(loaded) == saved(net)
    assert dw.same_graph(loaded, net)
    assert str(loaded) == str(net)
    return net


def exported(net, folder):
    net.export(folder / "exported.py")
    return runpy.run_path(str(folder / "exported.py"))["forward"]


def bits(value):
    """Arrays as what must agree exactly. Only a NaN's own bits are not fixed."""
    if isinstance(value, dict):
        return {key: bits(member) for key, member in value.items()}
    if isinstance(value, (tuple, list)):
        return [bits(member) for member in value]
    array = np.array(value)
    if array.dtype.kind in "fc":
        array[np.isnan(array)] = np.nan
    return array.dtype, array.shape, array.tobytes()


def assert_all_agree(fn, net, inputs, folder):
    """`inputs` makes them anew, as the function may write into them."""
    optimised = net.optimize()
    with np.errstate(all="ignore"):
        given = inputs()
        expected = bits([fn(*given), given])
        for way in (net, optimised, optimised, reloaded(net), exported(net, folder)):
            given = inputs()
            result = way(*given)
            way(*[np.add(array, 1, out=array) for array in inputs()])  # which must not reach it
            assert bits([result, given]) == expected, (way, str(net))
