"""Checks that a loader over your own source is reproducible and resumable."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.core.checks import check_callable, whole_number
from dataworkers.core.libraries import is_kind_of
from dataworkers.engine.controller import Controller
from dataworkers.environment.mesh import Shard
from dataworkers.loader import Info, Loader, controller_of, loader_of

__all__ = ["check_loader"]

_ADVICE = (
    "User code must depend only on its input and the epoch: look for the clock, or a value that "
    "one call leaves for the next. On threads, also look for draws that are not from dw.rng(), "
    "and for a shared file, tokenizer or buffer."
)
_RANK_ADVICE = (
    "Every rank must see the same data in the same order, of which shard takes its part: look for "
    "an unseeded shuffle, a seed that differs by rank, or a source that splits itself."
)


def check_loader(
    make_loader: Callable[[int], Loader],
    *,
    workers: Sequence[int] = (0, 1, 4),
    epochs: int = 2,
    max_steps: int = 200,
    ranks: int = 1,
) -> None:
    """Raise `AssertionError`, saying where, unless these all give the same batches:

    - a run of `epochs` epochs with each of the `workers` counts, in which threads are made to
      interrupt each other;
    - a run that is saved after a step, and resumed through JSON in a new loader, for every step;
    - with several `ranks`, the whole order as each rank sees it. The loader must then have
      `shard="auto"`, and `RANK` and `WORLD_SIZE` are set while it runs.

    `make_loader(workers)` builds a new, ordered loader. Only the first `max_steps` batches are
    compared, so an endless source works. The work grows with their square: use a small source.
    """
    check_callable("make_loader", make_loader, "workers")
    epochs, max_steps = whole_number("epochs", epochs, 1), whole_number("max_steps", max_steps, 1)
    if not workers:
        raise ValueError("workers must hold at least one count")
    ranks = whole_number("ranks", ranks, 1)
    with _launched_as(0, ranks):
        _check_one_rank(make_loader, workers, epochs, max_steps)
    if ranks > 1:
        _check_ranks(make_loader, workers[0], ranks, epochs, max_steps)


def _check_one_rank(
    make_loader: Callable[[int], Loader], workers: Sequence[int], epochs: int, max_steps: int
) -> None:
    first = make_loader(workers[0])
    if not isinstance(first, Loader):
        raise TypeError(f"make_loader must return a dw.Loader, not {type(first).__name__}")
    if not controller_of(first).options.ordered:
        raise ValueError("with ordered=False no two runs need agree; check with ordered=True")
    end = first.epoch + epochs
    expected, states = [], [first.state_dict()]
    with closing(_run(first, end, max_steps)) as steps:
        for step in steps:
            expected.append(step)
            states.append(first.state_dict())
    if not expected:
        raise AssertionError("the loader gave no batches, so there is nothing to compare")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # This makes a race between threads show in a short run.
    try:
        for count in workers:
            with closing(_run(make_loader(count), end, max_steps)) as steps:
                _compare(expected, steps, f"a run with workers={count}")
    finally:
        sys.setswitchinterval(interval)
    for done, (state, count) in enumerate(zip(states, itertools.cycle(workers))):
        loader = make_loader(count)
        loader.load_state_dict(json.loads(json.dumps(state)))
        with closing(_run(loader, end, max_steps - done)) as steps:
            _compare(
                expected[done:], steps, f"a run resumed after {done} batches (workers={count})"
            )


def _check_ranks(
    make_loader: Callable[[int], Loader], workers: int, ranks: int, epochs: int, max_steps: int
) -> None:
    expected: list[tuple[Any, Info]] = []
    for rank in range(ranks):
        with _launched_as(rank, ranks):
            loader = make_loader(workers)
            controller, epoch = controller_of(loader), loader.epoch
            options = controller.options
            if (options.rank, options.world_size) != (rank, ranks):
                raise ValueError(
                    'to check ranks, make_loader must pass shard="auto", in a process where '
                    "neither torch.distributed nor jax.distributed is initialised"
                )
            whole = dataclasses.replace(options, stated_shard=Shard(0, 1), mover=None)
            loader = loader_of(Controller(controller.make_pipeline, whole))
            loader.set_epoch(epoch)
            with closing(_run(loader, epoch + epochs, max_steps)) as steps:
                if rank:
                    _compare(expected, steps, f"all the data as rank {rank} sees it", _RANK_ADVICE)
                else:
                    expected = list(steps)


@contextmanager
def _launched_as(rank: int, ranks: int) -> Iterator[None]:
    """Set `RANK` and `WORLD_SIZE` within the block, if there are several ranks."""
    names = {"RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(names)
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
        os.environ.update(before)


def _run(loader: Loader, end: int, max_steps: int) -> Generator[tuple[Any, Info], None, None]:
    """Yield a loader's batches with their infos until epoch `end`, and then stop it."""

    def steps() -> Iterator[tuple[Any, Info]]:
        while loader.epoch < end:
            yield from loader.with_info()

    try:
        yield from itertools.islice(steps(), max_steps)
    finally:
        loader.stop()


def _compare(
    expected: list[tuple[Any, Info]],
    steps: Iterable[tuple[Any, Info]],
    run: str,
    advice: str = _ADVICE,
) -> None:
    for wanted, found in itertools.zip_longest(expected, steps):
        info = (wanted or found)[1]
        if wanted is None or found is None:
            difference: str | None = "it has ended" if found is None else "it has an extra batch"
        else:
            difference = _difference(wanted[0], found[0], ()) or _difference(
                vars(wanted[1]), vars(found[1]), ("info",)
            )
        if difference is not None:
            items = "" if info.indices is None else f" (items {info.indices.tolist()})"
            raise AssertionError(
                f"{run} first differs from the first run at epoch {info.epoch}, step {info.step}"
                f"{items}: {difference}. {advice}"
            )


def _difference(wanted: Any, found: Any, path: tuple[Any, ...]) -> str | None:
    """Describe the first difference between two values, or return None if there is none."""
    name = nest.name_field(path)
    if type(wanted) is not type(found):
        return f"{name} is a {type(found).__name__}, not a {type(wanted).__name__}"
    if nest.is_tensor(wanted):
        if wanted.dtype != found.dtype:
            return f"{name} has dtype {found.dtype}, not {wanted.dtype}"
        # Floats are widened first, because NumPy has no bfloat16.
        wanted, found = (
            (t.double() if t.is_floating_point() else t).numpy(force=True) for t in (wanted, found)
        )
    if _compares_as_array(wanted):
        return _array_difference(np.asarray(wanted), np.asarray(found), path)
    inside = _members(wanted), _members(found)
    if inside[0] is None or inside[1] is None:
        return None if wanted == found else f"{name} is {found!r}, not {wanted!r}"
    if list(inside[0]) != list(inside[1]):
        return f"{name} has the members {list(inside[1])}, not {list(inside[0])}"
    differences = (_difference(inside[0][key], inside[1][key], (*path, key)) for key in inside[0])
    return next(filter(None, differences), None)


def _compares_as_array(value: Any) -> bool:
    """Whether `==` would fail on it, by giving an array or by finding a NaN unequal to itself."""
    return (
        isinstance(value, (np.ndarray, np.generic, float))
        or is_kind_of(type(value), "jax", "Array")
        or is_kind_of(type(value), "pandas", "Series")
    )


def _members(value: Any) -> dict[Any, Any] | None:
    if is_kind_of(type(value), "pandas", "DataFrame"):
        return dict(value.items())
    if isinstance(value, list):
        return dict(enumerate(value))
    if (inside := nest.members(value)) is not None:
        return dict(zip(*inside, strict=True))
    compares_by_identity = not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
    return getattr(value, "__dict__", None) if compares_by_identity else None


def _array_difference(wanted: Any, found: Any, path: tuple[Any, ...]) -> str | None:
    name = nest.name_field(path)
    if (wanted.dtype, wanted.shape) != (found.dtype, found.shape):
        return f"{name} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.hasobject:
        return _difference(wanted.ravel().tolist(), found.ravel().tolist(), path)
    if wanted.tobytes() == found.tobytes():
        return None
    differs = np.frombuffer(wanted.tobytes(), np.uint8) != np.frombuffer(found.tobytes(), np.uint8)
    at = tuple(map(int, np.unravel_index(differs.argmax() // wanted.itemsize, wanted.shape)))
    return f"{name} has {found[at]}, not {wanted[at]}, at {list(at)}"
