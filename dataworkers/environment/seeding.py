"""Seeds the generators that user code draws from, so that its draws are fresh and repeatable."""

from __future__ import annotations

import hashlib
import random
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.random import mtrand

from dataworkers.core.scope import Scope
from dataworkers.environment import generators
from dataworkers.environment.generators import global_generators, set_state, state_of

States = list[tuple[Any, Any]]  # generators, each with a state


class Salts(NamedTuple):
    """What the program's own seeding adds to every seed."""

    of_globals: int
    of_held: int


@dataclass
class Seeding:
    """One loader's generators: the global ones, and those that the user's objects hold."""

    salts: Salts | None = None
    held: Sequence[Any] = field(default=(), repr=False)

    def __reduce__(self) -> tuple[type[Seeding], tuple[Salts | None]]:
        return Seeding, (self.salts,)  # A worker finds the generators in its own copy.

    def hold(self, values: Iterable[Any]) -> None:
        """Take on the generators among these values."""
        known = set(map(id, global_generators()))
        self.held = [v for v in values if generators.is_generator(v) and id(v) not in known]

    def follow_program(self, on_several_ranks: bool) -> None:
        """Take the salts from the generators that the program has seeded.

        If none shows that, it may still have seeded Python's. Ranks do not rely on that, as their
        states would then differ whenever it has not.
        """
        everyone = global_generators()
        seeded = list(filter(generators.is_seeded, [*everyone, *self.held]))
        if seeded or not on_several_ranks:
            self.salts = Salts(_digest(seeded or everyone[:1]), _digest(seeded or self.held))

    def key_of_pass(self, seed: int, world_size: int, epoch: int) -> bytes:
        """Return the seed of one epoch of a stream or sampler.

        Ranks must see one order, however each of them was seeded.
        """
        salt = self.salts.of_globals if self.salts and world_size == 1 else 0
        return struct.pack("<3Q", seed, epoch, salt)

    def seed(self, key: bytes) -> tuple[int, ...]:
        """Seed them all, and give the seeds of the global ones."""
        salts = self.salts
        for number, generator in enumerate(self.held):
            own_key = key + struct.pack("<2Q", salts.of_held if salts else 0, number)
            generators.seed(generator, _seeds(own_key)[0])
        return seed_globals(key + struct.pack("<Q", salts.of_globals) if salts else key)


def _digest(found: Sequence[Any]) -> int:
    """Digest the generators' states in 48 bits, which any reader of JSON keeps exact."""
    return int.from_bytes(hashlib.blake2b(generators.marks_of(found), digest_size=6).digest())


def _seeds(key: bytes) -> tuple[int, ...]:
    """Derive a seed for each global generator. With one seed, they would make the same numbers."""
    return struct.unpack("<QIQ", hashlib.blake2b(key, digest_size=20).digest())


def seed_globals(key: bytes) -> tuple[int, ...]:
    seeds = _seeds(key)
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    for of_torch in global_generators()[2:]:
        of_torch.manual_seed(seeds[2])
    return seeds


def _states_of(found: Iterable[Any]) -> States:
    return [(generator, state_of(generator)) for generator in found]


def _restore(states: States) -> None:
    for generator, state in states:
        set_state(generator, state)


class _SetAside:
    """Keeps the program's generators as they are, while others draw from them."""

    def __init__(self, held: Iterable[Any] = ()) -> None:
        self._states = _states_of([*global_generators(), *held])
        # Seeding NumPy's would leave a mark that says that the program had done so.
        self._bits = mtrand.get_bit_generator()
        mtrand.set_bit_generator(_spare_bits(type(self._bits)))

    def put_back(self) -> None:
        mtrand.set_bit_generator(self._bits)
        _restore(self._states)


@cache
def _spare_bits(kind: Callable[[], np.random.BitGenerator]) -> np.random.BitGenerator:
    return kind()


def _torch_state() -> States:
    return _states_of(global_generators()[2:])


class WorkerSeeder:
    """Seeds a worker process's generators before each call, by the key that `rng()` has.

    That takes longer than fetching a tiny sample. So once a task has drawn nothing, items that can
    be fetched again are not seeded. If one of those does draw, its task is run again, with seeds.
    """

    def __init__(self, seeding: Seeding, may_hide_draws: bool) -> None:
        """Pass `may_hide_draws` if the code could put a generator's state back after it draws."""
        self._seeding = seeding
        self.may_draw = may_hide_draws or bool(seeding.held)
        self._seeds_items = True
        self._skipped = self._spoilt = False
        self._torch_seed: int | None = None
        # Comparing the next numbers of a twin is far quicker than comparing states.
        self._python_twin, self._numpy_twin = random.Random(0), np.random.RandomState(0)
        self._torch_state: States = []

    def seed(self, scope: Scope, refetchable: bool) -> None:
        if refetchable and self.skips_items():
            return
        self._look_for_draws()
        python_seed, numpy_seed, self._torch_seed = self._seeding.seed(scope.draw_key())
        if not self.may_draw:
            self._python_twin.seed(python_seed)
            self._numpy_twin.seed(numpy_seed)
            self._torch_state = _torch_state()

    def skips_items(self) -> bool:
        self._skipped |= not self._seeds_items
        return not self._seeds_items

    def seed_torch(self) -> None:
        """Seed torch for the call in hand, which has only just imported it."""
        if self._torch_seed is not None:
            global_generators()[2].manual_seed(self._torch_seed)
            self._torch_state = _torch_state()

    def must_repeat_task(self) -> bool:
        """Whether the task that has just ended drew numbers in an item that was not seeded."""
        self._look_for_draws()
        self._seeds_items = self.may_draw or self._torch_seed is None
        spoilt, self._spoilt = self._spoilt, False
        return spoilt

    def _look_for_draws(self) -> None:
        if not self.may_draw and self._torch_seed is not None:
            self.may_draw = (
                random.random() != self._python_twin.random()
                or np.random.random() != self._numpy_twin.random()
                or _torch_state() != self._torch_state
            )
            self._spoilt = self.may_draw and self._skipped
            self._seeds_items |= self.may_draw
        self._skipped = False


class CallerSeeder:
    """Gives the same draws on the loop's thread, and then puts the loop's own states back."""

    def __init__(self, seeding: Seeding) -> None:
        self._seeding = seeding
        self._saved: _SetAside | None = None

    def seed(self, scope: Scope, refetchable: bool) -> None:
        self._saved = self._saved or _SetAside(self._seeding.held)
        self._seeding.seed(scope.draw_key())

    def skips_items(self) -> bool:
        return False

    def restore(self) -> None:
        if self._saved is not None:
            self._saved.put_back()
        self._saved = None


class OwnDraws:
    """Gives one pass over a stream or sampler its own states of the global generators.

    They are seeded once for the pass, so a stream that seeds them itself goes on from there.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._own: States = []

    def __enter__(self) -> None:
        self._outer = _SetAside()
        _restore(self._own)
        if not self._own:
            self.restart()

    def restart(self) -> None:
        """Within the block, begin the pass's draws again."""
        seed_globals(self._key)
        self._fresh = [(each, generators.marks_of([each])) for each in global_generators()]

    def has_drawn(self) -> bool:
        """Within the block, say whether the pass has used any of them."""
        return any(generators.marks_of([each]) != mark for each, mark in self._fresh)

    def __exit__(self, *exc_info: object) -> None:
        self._own = _states_of(global_generators())
        self._outer.put_back()
