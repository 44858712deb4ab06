"""The states of random generators: the global ones, and those that user objects hold."""

from __future__ import annotations

import contextlib
import random
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from dataworkers.assembly.kinds import attributes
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
    known = {id(generator) for generator in (*_BEHIND_GLOBALS, torch.default_generator)}
    found: Generators = {}
    without: set[type] = set()  # a class is searched only until one of it has nothing new
    for part in (roots, *({path: own} for path, own in _wrapped_datasets(roots))):
        kinds, count = set(map(type, part.values())), len(found)
        for path, value in () if kinds <= without else within_reach(part, _LONGEST_PIPELINE):
            kind = type(value)
            is_kind = issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)
            if is_kind and id(value) not in known:
                known.add(id(value))
                found[path] = value
        if len(found) == count and part is not roots:
            without |= kinds
    return found


def _wrapped_datasets(roots: dict[str, Any]) -> list[tuple[str, Any]]:
    """Those within a Subset, a ConcatDataset and the like, however many and however deep."""
    parts, seen = list(roots.items()), set()
    for path, value in parts:
        if isinstance(value, Dataset) and id(value) not in seen:
            seen.add(id(value))
            own = attributes(value)
            parts += [(f"{path}.dataset", own["dataset"])] if "dataset" in own else []
            if type(members := own.get("datasets", ())) in (list, tuple):
                parts += [(f"{path}.datasets[{n}]", part) for n, part in enumerate(members)]
    return parts[len(roots) :][::-1]  # the last first, as the search from the roots misses those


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
