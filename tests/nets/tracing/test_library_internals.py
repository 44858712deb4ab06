"""What tracing assumes about NumPy and Python. A failure here means that one of them changed."""

import importlib
import random
import subprocess
import sys

import numpy as np
import pytest
from support import ENVIRONMENT

from dataworkers.nets.tracing import watch
from dataworkers.nets.tracing.numpy_api import HANDLERS
from dataworkers.nets.tracing.numpy_patches import UNDISPATCHED


class Dispatched:
    def __array_function__(self, function, types, args, kwargs):
        return self

    def __array__(self, dtype=None, copy=None):
        return np.zeros(1, int)


def code_run_by(fn):
    seen, outer = [], sys.gettrace()
    sys.settrace(lambda frame, event, argument: seen.append(frame.f_code))
    try:
        fn()
    finally:
        sys.settrace(outer)
    return seen


@pytest.mark.parametrize("name", UNDISPATCHED)
def test_numpy_still_does_not_dispatch_what_we_patch(name):
    table = [np.ones(1)] if name == "take" else []
    assert type(getattr(np, name)(*table, Dispatched())) is np.ndarray


def test_numpy_still_dispatches_every_other_function_that_we_handle():
    # NumPy keeps the undispatched form of each function that it dispatches under this name.
    plain = {function.__name__ for function in HANDLERS if not hasattr(function, "_implementation")}
    assert plain == set(UNDISPATCHED) - {"take"}


def test_an_unseeded_numpy_generator_still_takes_its_seed_from_system_random():
    assert random.SystemRandom.getrandbits.__code__ in code_run_by(np.random.default_rng)


def test_an_import_still_runs_the_function_that_we_look_for():
    def imports():
        with pytest.raises(ImportError):
            importlib.import_module("dataworkers.no_such_module")

    assert any(map(watch.starts_import, code_run_by(imports)))


def test_nothing_is_prepared_before_a_trace_or_left_patched_after_one():
    script = """
import sys, numpy as np
original, hook = np.asarray, sys.gettrace()
import dataworkers as dw
assert "dataworkers.nets.tracing.numpy_patches" not in sys.modules
assert "dataworkers.nets.tracing.watch" not in sys.modules
dw.trace(lambda x: np.asarray(x) + 1, np.ones(2))
assert np.asarray is original and sys.gettrace() is hook
"""
    subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, check=True)
