"""Code behaves the same on a worker as with `workers=0`."""

import contextlib
import contextvars
import decimal
import gc
import random
import threading
import warnings

import numpy as np
import pytest
from support import (
    ENVIRONMENT,
    KINDS,
    Items,
    optional,
    rows,
    run_script,
    source_of,
    through_json,
    until,
    worker_threads,
)

import dataworkers as dw

MODE = contextvars.ContextVar("mode", default="unset")


@contextlib.contextmanager
def mode(value):
    token = MODE.set(value)
    try:
        yield
    finally:
        MODE.reset(token)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_callers_context_reaches_every_stage_in_each_epoch(kind, backend):
    def code():
        parts = (
            MODE.get() == "eval",
            np.geterr()["over"] == "raise",
            decimal.getcontext().prec == 3,
        )
        return sum(parts)

    def run(workers):
        loader = dw.Loader(
            dw.Fetcher(lambda *_: np.array([code()]))
            if kind == "fetcher"
            else source_of(kind, 4, lambda _: code()),
            2,
            map=lambda x: 10 * x + code(),
            transform=lambda batch: 10 * batch + code(),
            workers=workers,
            backend=backend,
        )
        with mode("eval"), np.errstate(over="raise"), decimal.localcontext(prec=3):
            inside = next(iter(loader)).tolist()
        return inside, [0] * 4 if kind == "fetcher" else rows(loader)

    assert run(0) == run(2) == ([333, 333], [0] * 4)


def test_torchs_modes_reach_the_workers(backend):
    torch = optional("torch")

    def look(_):
        result = torch.nn.Linear(1, 1)(torch.ones(1, 1))
        return f"{result.requires_grad} {result.dtype} {result.is_inference()}"

    blocks = [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        contextlib.nullcontext,
    ]
    with dw.Loader(range(2), 2, map=look, workers=1, backend=backend) as loader:
        for block in blocks:
            with block():
                assert list(loader) == [[look(0)] * 2]


def test_one_look_without_grad_does_not_hold_for_later_reads():
    torch = optional("torch")
    with dw.Loader(range(9), map=lambda _: torch.is_grad_enabled(), workers=2) as loader:
        with torch.inference_mode():
            assert not loader.get()
        assert all(loader.get() for _ in range(8))


def test_the_default_and_the_current_device_reach_threads(monkeypatch):
    torch, chosen = optional("torch"), {}
    with torch.device("meta"):
        assert dw.Loader([0], map=lambda _: torch.ones(1).device.type).get() == "meta"

    def current_device():
        return chosen.get(threading.get_ident(), 0)

    def set_device(index):
        chosen[threading.get_ident()] = index

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    set_device(3)
    assert dw.Loader([0], map=lambda _: current_device()).get() == 3


@pytest.mark.threads
def test_jaxs_precision_reaches_threads():
    jax = optional("jax")
    loader = dw.Loader([0], map=lambda _: str(jax.numpy.ones(1).dtype))
    with jax.enable_x64(True):
        assert list(loader) == ["float64"]
    assert list(loader) == ["float32"]


def test_what_a_worker_context_sets_comes_first(backend):
    @contextlib.contextmanager
    def context(worker_id):
        token = MODE.set(f"own, within {MODE.get()}")
        with np.errstate(under="raise"):
            yield
        MODE.reset(token)

    def look(_):
        return MODE.get(), np.geterr()["under"]

    loader = dw.Loader([0], map=look, worker_context=context, workers=1, backend=backend)
    with mode("eval"):
        assert list(loader) == list(loader) == [("own, within eval", "raise")]
    assert loader.stop()


@pytest.mark.threads
def test_a_stream_that_was_read_ahead_under_other_settings_says_so(caplog):
    with dw.Loader(lambda: iter(range(4)), map=lambda _: MODE.get()) as loader, mode("eval"):
        list(loader)
    assert "start it inside the same block" in caplog.text


def test_a_context_variable_does_not_keep_a_loader_alive(no_gc):
    def run():
        holder = []
        MODE.set(holder)
        holder.append(dw.Loader(range(99), worker_context=contextlib.nullcontext))
        holder[0].get()

    contextvars.Context().run(run)
    until(lambda: gc.collect() >= 0 and not worker_threads())


def test_warning_filters_reach_the_workers(backend):
    loader = dw.Loader(
        [0], map=lambda _: warnings.warn("odd", stacklevel=1), workers=1, backend=backend
    )
    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(UserWarning):
        loader.get()


def test_all_workers_hash_alike(backend, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    source = dw.Fetcher(lambda worker_id, _: (worker_id, hash("word")))
    with dw.Loader(source, workers=2, backend=backend) as loader:
        hashes = {}
        while len(hashes) < 2:
            hashes.update([loader.get()])
    assert hashes[0] == hashes[1]


def test_a_scripts_options_caches_and_variables_reach_worker_processes(monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "PYTHONHASHSEED", "7")
    code = """
        import contextvars, functools, warnings
        scale = contextvars.ContextVar("scale", default=1)
        other = contextvars.ContextVar("other", default=2)

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Table:
            @functools.cached_property
            def size(self):
                return 3

            @functools.lru_cache(8)
            def twice(self, n):
                return 2 * n

        def look(n):
            try:
                warnings.warn("odd")
            except UserWarning:
                table = Table()
                cached = fibonacci(n), table.twice(table.size)
                return __debug__, *cached, scale.get(), other.get(), hash("a")

        scale.set(10)
        found = dw.Loader([50], map=look, backend="process", workers=1).get()
        print(found[:-1], found == look(50))
    """
    done = run_script(code, "-O", "-W", "error::UserWarning")
    assert done.stdout == "(False, 12586269025, 6, 10, 2) True\n", done.stderr


def test_a_librarys_settings_reach_a_process_that_imports_it_late(monkeypatch):
    torch, image_file = optional("torch"), optional("PIL.ImageFile")
    monkeypatch.setattr(image_file, "LOAD_TRUNCATED_IMAGES", True)

    def look(index):
        import sys

        if not index:
            return "torch" in sys.modules
        import PIL.ImageFile
        import torch

        return (
            str(torch.rand(1).dtype),
            torch.is_grad_enabled(),
            PIL.ImageFile.LOAD_TRUNCATED_IMAGES,
        )

    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            found = list(dw.Loader(range(2), map=look, backend="process", workers=1))
    finally:
        torch.set_default_dtype(torch.float32)
    assert found == [False, ("torch.float64", False, True)]


@pytest.mark.parametrize("kind", ["indexed", "rarely", "stream", "chunks"])
def test_global_draws_in_processes_are_repeatable_for_any_workers_and_through_a_resume(kind):
    def draw(value):
        return value + random.random() + np.random.random()

    def make(workers):
        if kind == "rarely":  # the first tasks draw nothing
            source, options = Items(24, lambda n: draw(n) if n in (17, 18) else float(n)), {}
        else:
            source, options = source_of(kind, 24), {"map": draw, "transform": draw}
        return dw.Loader(source, 4, workers=workers, backend="process", seed=0, **options)

    random.seed(1), np.random.seed(1)
    own_draws = draw(0)
    random.seed(1), np.random.seed(1)
    reference = make(0)
    first, state = reference.get().tolist(), through_json(reference.state_dict())
    epochs = [first + rows(reference), rows(reference)]
    assert draw(0) == own_draws
    assert epochs[0] != epochs[1]
    assert len({value % 1 for value in epochs[0]}) == (3 if kind == "rarely" else 24)
    with make(1 if kind == "rarely" else 2) as loader:
        assert [rows(loader), rows(loader)] == epochs
        loader.load_state_dict(state)
        assert rows(loader) == epochs[0][4:]


@pytest.mark.threads
def test_each_thread_has_a_decimal_context_of_its_own():
    both = threading.Barrier(2, timeout=20)

    def precision(digits):
        decimal.getcontext().prec = digits
        both.wait()
        return decimal.getcontext().prec

    before = decimal.getcontext().prec
    assert list(dw.Loader([3, 4], map=precision, workers=2)) == [3, 4]
    assert decimal.getcontext().prec == before


@pytest.mark.slow
def test_a_loop_may_begin_while_another_thread_imports_torch():
    optional("torch")
    done = run_script("""
        import sys, threading
        midway = threading.Event()
        sys.addaudithook(lambda *_: "torch.cuda" in sys.modules and midway.set())
        loader = dw.Loader(range(4), 4, map=lambda index: index, workers=0)
        threading.Thread(target=__import__, args=["torch"]).start()
        midway.wait()
        print(loader.get().tolist())
    """)
    assert done.stdout.strip() == "[0, 1, 2, 3]", done.stderr
