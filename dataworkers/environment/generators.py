"""The random generators of Python, NumPy and torch, behind one set of functions."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

_KINDS = (random.Random, np.random.RandomState, np.random.Generator)


def global_generators() -> list[Any]:
    """Return the generators behind `random`, `np.random` and, if it is imported, torch."""
    found = [getattr(draw, "__self__", None) for draw in (random.seed, np.random.random)]
    # Importing waits for another thread's import, in the midst of which a state's read crashes.
    torch = sys.modules.get("torch") and __import__("torch")
    of_torch = getattr(torch, "default_generator", None)
    return found if of_torch is None else [*found, of_torch]


def is_generator(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _KINDS):
        return not issubclass(kind, random.SystemRandom)
    return kind is getattr(sys.modules.get("torch"), "Generator", None)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state().numpy().tobytes()


def marks_of(generators: Iterable[Any]) -> bytes:
    """A value that changes when any of them is drawn from."""
    return pickle.dumps([pickle.dumps(state_of(generator), 4) for generator in generators], 4)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def seed(generator: Any, number: int) -> None:
    """Seed a generator with a number of up to 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(number % 2**32)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(number).state
    else:
        generator.manual_seed(number)


def is_seeded(generator: Any) -> bool:
    """Whether it shows that the program chose its seed. Python's own keeps no sign of that."""
    if isinstance(generator, random.Random):
        return False
    if not isinstance(generator, (np.random.RandomState, np.random.Generator)):
        return bool(generator.initial_seed() < 2**32)  # torch's own choice has 53 bits or more
    # NumPy's own choice has 128 bits, and `seed` leaves no sequence.
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator  # type: ignore[union-attr]
    entropy = getattr(bits._seed_seq, "entropy", None)  # type: ignore[union-attr]
    return not isinstance(entropy, int) or entropy < 2**96
