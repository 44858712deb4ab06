"""The states of random generators: the global ones, and those that user objects hold."""

from __future__ import annotations

import contextlib
import random
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from dataworkers.core.state_format import Json, decode, encode
from dataworkers.hazards.reach import within_reach

Generators = dict[str, Any]  # by name
Draws = dict[str, Json]  # their states

GLOBALS: Generators = {"random": random, "np.random": np.random, "torch": torch.default_generator}
_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_BEHIND_GLOBALS = [getattr(draw, "__self__", None) for draw in (random.seed, np.random.random)]
_LONGEST_PIPELINE = 32  # of transforms, any of which may have a generator


def held_by(roots: dict[str, Any]) -> Generators:
    """Those within reach of these objects, by the path to each."""
    shared = {id(generator) for generator in (*_BEHIND_GLOBALS, torch.default_generator)}
    return {
        path: value
        for path, value in within_reach(roots, _LONGEST_PIPELINE)
        if issubclass(type(value), _KINDS) and type(value) is not random.SystemRandom
        if id(value) not in shared
    }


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
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.asarray(array("I", words)), gauss


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
