"""What code written for torch's worker processes expects, given to it on threads."""

from __future__ import annotations

import pickle
import threading
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.utils.data import Dataset

from dataworkers.environment.generators import global_generators, set_state, state_of

_UNUSED = 624  # A Mersenne Twister has this position just after it is seeded.
_initialising = threading.Lock()


def own_copy(dataset: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy a dataset but share its data, so that a handle which a worker opens is its own.

    One with a `__del__` is not copied, as the copy's would close what the original uses.
    """
    copies = {} if copies is None else copies
    kind: Any = type(dataset)
    plain = not any(vars(base).get("__slots__") for base in kind.__mro__)
    if not plain or kind.__new__ is not object.__new__ or hasattr(kind, "__del__"):
        return dataset
    if id(dataset) not in copies:
        copy = copies[id(dataset)] = object.__new__(kind)
        for name, value in getattr(dataset, "__dict__", {}).items():
            if isinstance(value, Dataset):  # Subset and ConcatDataset hold other datasets.
                value = own_copy(value, copies)
            elif type(value) is list and value and isinstance(value[0], Dataset):
                value = [own_copy(member, copies) for member in value]
            elif isinstance(value, MethodType) and value.__self__ is dataset:
                value = MethodType(value.__func__, copy)
            vars(copy)[name] = value
    return copies[id(dataset)]


def _was_seeded(generator: Any, before: Any) -> bool:
    """Whether a generator has been seeded since it had the state `before`.

    One that has merely moved does not count, as another thread may be using it.
    """
    now = state_of(generator)
    if isinstance(generator, torch.Generator):
        is_fresh = now == state_of(torch.Generator().manual_seed(generator.initial_seed()))
    else:
        is_fresh = (now[1][-1] if type(now) is tuple else now["state"].get("pos")) == _UNUSED
    return bool(is_fresh) and pickle.dumps(now) != pickle.dumps(before)


def initialise(init_fn: Callable[[int], object], worker_id: int, team: threading.Barrier) -> None:
    """Run `worker_init_fn` on this thread, and wait until the whole `team` has run it.

    Any seeding is undone, as threads share the generators, and every epoch would draw alike.
    """
    try:
        with _initialising:
            before = {generator: state_of(generator) for generator in global_generators()}
            try:
                init_fn(worker_id)
            finally:
                seeded = [each for each, state in before.items() if _was_seeded(each, state)]
                for generator in seeded:
                    set_state(generator, before[generator])
    finally:  # No worker may draw until all have put the generators back.
        team.wait()
    if seeded:
        warnings.warn(
            "worker_init_fn seeded a global random generator, which threads share, so that was "
            'undone. For repeatable draws use dw.rng(), or leave out backend="thread"',
            stacklevel=1,
        )
