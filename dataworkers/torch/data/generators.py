"""The states of random generators: the global ones, and those that user objects hold."""

from __future__ import annotations

import contextlib
import random
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dataworkers.core.state_format import Json, decode, encode
from dataworkers.environment.generators import global_generators, is_generator, set_state, state_of
from dataworkers.hazards.epochs import PassCounter, pass_counters
from dataworkers.hazards.reach import Reach

Generators = dict[str, Any]  # The keys are the generators' names.
Draws = dict[str, Json]  # These are the generators' states, under the same names.

GLOBALS: Generators = dict(zip(("random", "np.random", "torch"), global_generators(), strict=True))


def held_by(roots: dict[str, Any], with_counters: bool = False) -> Generators:
    """Find the generators within reach of these objects, by the path to each.

    An object that counts its passes seeds its shuffle with that count, so it may be taken as one.
    """
    known, reach = set(map(id, global_generators())), Reach(roots, every_attribute=True)
    held = {
        part.path: part.value
        for part in reach.parts
        if is_generator(part.value) and id(part.value) not in known
    }
    return held | pass_counters(reach) if with_counters else held


def read(generators: Generators) -> Draws:
    return {name: encode(_state_of(generator)) for name, generator in generators.items()}


def write(generators: Generators, draws: Mapping[str, Json]) -> None:
    for name in generators.keys() & draws.keys():
        _set_state(generators[name], decode(draws[name]))


def changed(before: Draws, after: Draws) -> Draws:
    return {name: state for name, state in after.items() if before.get(name) != state}


@contextlib.contextmanager
def preserved(generators: Generators) -> Iterator[None]:
    before = read(generators)
    try:
        yield
    finally:
        write(generators, before)


def _state_of(generator: Any) -> Any:
    """Read a generator's state, with Python's words as an array, which takes far fewer bytes."""
    if type(generator) is PassCounter:
        return generator.count
    state = state_of(generator)
    if isinstance(generator, random.Random):
        return state[0], np.asarray(array("I", state[1])), state[2]
    return state


def _set_state(generator: Any, state: Any) -> None:
    if type(generator) is PassCounter:
        generator.set(state)
        return
    if isinstance(generator, random.Random):
        state = state[0], tuple(state[1].tolist()), state[2]
    set_state(generator, state)
