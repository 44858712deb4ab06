"""The global random generators of Python, NumPy and torch, and seeding them for each item."""

from __future__ import annotations

import hashlib
import pickle
import random
import struct
import sys
from typing import Any

import numpy as np

from dataworkers.core.scope import Scope


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _torch_state() -> bytes | None:
    generator = _torch_generator()
    return None if generator is None else generator.get_state().numpy().tobytes()


def fingerprints() -> dict[str, object]:
    """For each generator, a value that changes whenever it is drawn from or seeded."""
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    states = {"random": random.getstate(), "np.random": numpy_state, "torch": _torch_state()}
    return {name: state for name, state in states.items() if state is not None}


def _seed(key: bytes) -> tuple[int, int, int]:
    """Three seeds, as the three generators would make the same numbers of one."""
    seeds = struct.unpack("<QIQ", hashlib.blake2b(key, digest_size=20).digest())
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    if (generator := _torch_generator()) is not None:
        generator.manual_seed(seeds[2])
    return seeds


class WorkerSeeder:
    """Seeds a worker process's generators before each call, by the key that `rng()` has.

    That takes longer than fetching a tiny sample. So once a task has drawn nothing, items that can
    be fetched again are not seeded. If one of those does draw, its task is run again, with seeds.
    """

    def __init__(self) -> None:
        self._drawn = False
        self._seeds_items = True
        self._skipped = self._spoilt = False
        self._torch_seed: int | None = None
        # Comparing the next numbers of a twin is far quicker than comparing states.
        self._python_twin, self._numpy_twin = random.Random(), np.random.RandomState()
        self._torch_state: bytes | None = None

    def seed(self, scope: Scope, refetchable: bool) -> None:
        if refetchable and self.skips_items():
            return
        self._look_for_draws()
        python_seed, numpy_seed, self._torch_seed = _seed(scope.draw_key())
        if not self._drawn:
            self._python_twin.seed(python_seed)
            self._numpy_twin.seed(numpy_seed)
            self._torch_state = _torch_state()

    def skips_items(self) -> bool:
        self._skipped |= not self._seeds_items
        return not self._seeds_items

    def seed_torch(self) -> None:
        """For when user code has only just imported it."""
        if self._torch_seed is not None:
            _torch_generator().manual_seed(self._torch_seed)
            self._torch_state = _torch_state()

    def must_repeat_task(self) -> bool:
        self._look_for_draws()
        self._seeds_items = self._drawn or self._torch_seed is None
        spoilt, self._spoilt = self._spoilt, False
        return spoilt

    def _look_for_draws(self) -> None:
        if not self._drawn and self._torch_seed is not None:
            self._drawn = (
                random.random() != self._python_twin.random()
                or np.random.random() != self._numpy_twin.random()
                or _torch_state() != self._torch_state
            )
            self._spoilt = self._drawn and self._skipped
            self._seeds_items |= self._drawn
        self._skipped = False


class CallerSeeder:
    """Gives the same draws with `workers=0`, and then puts the caller's generators back."""

    def __init__(self) -> None:
        self._saved: tuple[Any, Any, Any] | None = None

    def seed(self, scope: Scope, refetchable: bool) -> None:
        if self._saved is None:
            generator = _torch_generator()
            torch_state = None if generator is None else generator.get_state()
            self._saved = (random.getstate(), np.random.get_state(legacy=False), torch_state)
        _seed(scope.draw_key())

    def skips_items(self) -> bool:
        return False

    def restore(self) -> None:
        if self._saved is not None:
            (python_state, numpy_state, torch_state), self._saved = self._saved, None
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if torch_state is not None:
                _torch_generator().set_state(torch_state)
