"""Random draws are found wherever they are, with work that does not grow with the run."""

import contextlib
import gc
import importlib
import random
import sys

import numpy as np
import pytest
from support import optional

import dataworkers as dw
from dataworkers.nets.tracing import watch

X = np.arange(24, dtype=np.float32).reshape(6, 4)


@pytest.fixture
def work(monkeypatch):
    """Traces a function. Gives the count of state reads and searches, and whether it refused."""

    def count(fn):
        counts = dict.fromkeys(["state_of", "Reach"], 0)

        def counting(name, original):
            def call(*arguments, **named):
                counts[name] += 1
                return original(*arguments, **named)

            return call

        with monkeypatch.context() as patch:
            for name in counts:
                patch.setattr(watch, name, counting(name, getattr(watch, name)))
            refused = False
            try:
                dw.trace(fn, X)
            except dw.TraceError:
                refused = True
        return counts, refused

    gc.disable()  # a collection runs other libraries' callbacks, which would be counted
    yield count
    gc.enable()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module that has not been imported, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(source):
        names.append(f"imported_in_trace_{len(names)}")
        (tmp_path / f"{names[-1]}.py").write_text(source)
        importlib.invalidate_caches()
        return names[-1]

    yield write
    for name in names:
        sys.modules.pop(name, None)


def refused_line(fn):
    with pytest.raises(dw.TraceError, match="a random draw would be fixed") as caught:
        dw.trace(fn, X)
    return str(caught.value).splitlines()[0].split(": ", 1)[1]


class Settings:
    gamma, state = 2, 1  # a generator has attributes of these names too

    def scale(self, number):
        return number * self.gamma + self.state


def add(pair):
    return pair[0] + pair[1]


def long_loop(x, count):
    total = 0
    for number in range(count):
        total += number
    return x + total


def many_calls(x, count):
    return x + sum(add((number, 1)) for number in range(count))


def many_method_calls(x, count):
    settings = Settings()
    return x + sum(map(settings.scale, range(count)))


def draw_after_loop(x, count):
    x = long_loop(x, count)
    return x if random.random() < 2 else -x


@pytest.mark.parametrize("fn", [long_loop, many_calls, many_method_calls, draw_after_loop])
def test_a_longer_run_takes_no_more_comparisons_or_searches(fn, work):
    counts, refused = work(lambda x: fn(x, 500))
    assert refused == (fn is draw_after_loop)
    assert work(lambda x: fn(x, 5000)) == (counts, refused)


def test_an_import_is_not_followed(work, module):
    def importing(source):
        name = module(source)
        return lambda x: x * importlib.import_module(name).SCALE

    large = "".join(f"def f{n}(seed):\n    return seed.real\nf{n}(1)\n" for n in range(200))
    counts, refused = work(importing("SCALE = 2"))
    assert not refused
    assert work(importing(large + "SCALE = 2")) == (counts, refused)


@pytest.mark.parametrize("source", ["", "raise ImportError"])
def test_the_watch_goes_on_after_an_import(source, module):
    def fn(x):
        with contextlib.suppress(ImportError):
            importlib.import_module(module(source))
        return x if np.random.default_rng().random() < 2 else -x

    assert "default_rng()" in refused_line(fn)


def test_a_module_may_make_a_generator_as_it_is_imported(module):
    name = module("import numpy\nRNG, SCALE = numpy.random.default_rng(), 2")  # as SciPy does
    net = dw.trace(lambda x: x * importlib.import_module(name).SCALE, X)
    assert np.array_equal(net(X), 2 * X)


def test_a_draw_from_the_generator_of_a_module_that_is_imported_inside_is_refused(module):
    def fn(x):
        from imported_in_trace_0 import RNG

        return x if RNG.random() < 2 else -x

    module("import numpy\nRNG = numpy.random.default_rng()")
    assert "RNG.random()" in refused_line(fn)


@pytest.mark.parametrize("draws_once", [False, True])
def test_a_function_that_does_not_keep_drawing_runs_three_times(draws_once):
    runs = []

    def fn(x):
        if draws_once and not runs:
            random.random()
        runs.append(None)
        return x + 1

    assert np.array_equal(dw.trace(fn, X)(X), X + 1)
    assert len(runs) == 3


class Step:
    def __init__(self, active):
        self.active, self.rng = active, np.random.default_rng(0)

    def __call__(self, x):
        if self.active and self.rng.random() > 2:
            return -x
        return x


class BoundStep:
    def __init__(self, active):
        self.draw = random.Random(0).random if active else float

    def __call__(self, x):
        return x if self.draw() < 2 else -x


@pytest.mark.parametrize(
    ("kind", "count", "line"), [(Step, 300, "self.rng.random()"), (BoundStep, 100, "self.draw()")]
)
@pytest.mark.slow
def test_a_generator_that_only_a_late_call_reaches_is_refused(kind, count, line):
    steps = [kind(number == count) for number in range(count + 1)]

    def fn(x):
        for step in steps:
            x = step(x)
        return x

    assert line in refused_line(fn)


def test_a_draw_in_a_late_turn_of_a_loop_names_its_line():
    def fn(x):
        total = 0
        for number in range(100):
            total += number == 50 and random.random() > 2
            total += 1
        return x + total

    assert refused_line(fn) == "total += number == 50 and random.random() > 2"


def restores(x):
    x = long_loop(x, 1000)
    saved = np.random.get_state()
    noise = np.random.rand(4)
    np.random.set_state(saved)
    return x + noise


def reseeds(x):
    random.seed(0)
    return x + random.random()


@pytest.mark.parametrize(
    ("fn", "line"), [(restores, "noise = np.random.rand(4)"), (reseeds, "random.seed(0)")]
)
def test_a_draw_that_leaves_the_generator_as_it_was_is_refused(fn, line):
    fn(X)
    assert refused_line(fn) == line


def test_a_draw_from_a_forked_torch_generator_is_refused():
    torch = optional("torch")

    def fn(x):
        with torch.random.fork_rng(devices=[]):
            noise = torch.rand(4).numpy()
        return x + noise

    assert refused_line(fn) == "noise = torch.rand(4).numpy()"
