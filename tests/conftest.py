import gc
import itertools
import math
import multiprocessing
import random
import signal
import threading
import time
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import dataworkers as dw

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws on the constants of loaded modules, so examples would depend on other tests.
providers.is_local_module_file = lambda path: False

# A shell starts a background job with Ctrl-C ignored, and many tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# From Python 3.14 on, a DataLoader's workers get their dataset pickled, and these tests' datasets
# hold lambdas. The other start methods have tests that name them.
if find_spec("torch"):
    multiprocessing.set_start_method("fork", force=True)


def pytest_addoption(parser):
    parser.addoption(
        "--ray", action="store_true", help="test only the Ray back end; use scripts/loopback-only"
    )
    parser.addoption(
        "--both-defaults", action="store_true", help="run threads_too tests on the default too"
    )
    parser.addoption(
        "--sample", action="store_true", help="run a third of each test's cases, unless --thorough"
    )
    parser.addoption(
        "--thorough", action="store_true", help="add the slow tests, and try all random examples"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: it runs only with --thorough, as in CI")
    config.addinivalue_line("markers", "threads: its loaders default to threads, to share memory")
    config.addinivalue_line("markers", "threads_too: the same, for speed; see --both-defaults")
    if not config.getoption("thorough"):
        settings.register_profile("quick", settings.default, max_examples=25)
        settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("thorough"):
        pytest.skip("it is slow; pass --thorough")


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "threads" in marks:
        metafunc.parametrize("default_backend", ["thread"], indirect=True)
    elif "threads_too" in marks and "backend" not in metafunc.fixturenames:
        defaults = ["thread", "auto"] if metafunc.config.getoption("both_defaults") else ["thread"]
        metafunc.parametrize("default_backend", defaults, indirect=True)
    if "backend" in metafunc.fixturenames:
        backends = ["ray"] if metafunc.config.getoption("ray") else ["thread", "process", "fork"]
        metafunc.parametrize("backend", backends, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("ray"):
        items[:] = [item for item in items if {"backend", "cluster"} & set(item.fixturenames)]
    else:
        items[:] = [item for item in items if "cluster" not in item.fixturenames]
    if config.getoption("sample") and not config.getoption("thorough"):
        items[:] = list(_a_third_of_each(items))


def _a_third_of_each(items):
    for name, group in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(group)
        yield from random.Random(name).sample(cases, math.ceil(len(cases) / 3))


def pytest_collection_finish():
    """Many tests collect garbage, which would search the tests and the frameworks each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def default_backend(request, monkeypatch):
    if hasattr(request, "param"):
        monkeypatch.setitem(dw.Loader.__init__.__kwdefaults__, "backend", request.param)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert dw.global_coordinator.stop()
    deadline = time.monotonic() + 10
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("dataworkers"):
            thread.join(max(0, deadline - time.monotonic()))
            assert not thread.is_alive(), f"{thread.name} is still running"


@pytest.fixture
def gate(no_thread_is_left):
    """Holds user code until it is opened, which it always is when the test ends."""
    from support import Gate

    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def backend(request):
    return request.param


@pytest.fixture
def no_gc():
    """Shows that clean-up does not have to wait for the cycle collector."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
