"""Compares a loader that has default options with a plain loop over the same code."""

import os
import random
import sys

import numpy as np

import dataworkers as dw
from dataworkers.environment.machine import usable_cores


def plain_rows(dataset, map=None, epochs=2):
    change = map or (lambda sample: sample)
    indices = [index for _ in range(epochs) for index in range(len(dataset))]
    return [np.asarray(change(dataset[index])).tolist() for index in indices]


def loaded_rows(loader, epochs=2):
    return [row for _ in range(epochs) for batch in loader for row in batch.tolist()]


def check(make, backend, size=16, map=None):
    """`make()` gives a fresh dataset. Returns the loop's and the loader's, as they were left."""
    plain, ours = make(), make()
    expected = plain_rows(plain, map)
    with dw.Loader(ours, size, map=map) as loader:
        assert loaded_rows(loader) == expected
        assert loader.stats().backend == backend, loader.stats().advice
    return plain, ours


def assert_parallel(source, size=4, map=None):
    """Its rows are made by several processes, in two epochs."""

    def process_of(sample):
        if map is not None:
            map(sample)
        return os.getpid()

    with dw.Loader(source, size, map=process_of) as loader:
        ids = set(loaded_rows(loader))
        assert loader.stats().backend == "fork", loader.stats().advice
    assert os.getpid() not in ids
    assert len(ids) > min(usable_cores(), 2)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def check_draws(make_loader, rows):
    """Draws are fresh, follow the program's seed, need no workers, and survive a resume."""

    def run(seed, **options):
        seed_all(seed)
        return loaded_rows(make_loader(**options))

    first = run(1)
    assert len(first) == 2 * rows
    assert len(set(map(repr, first))) == len(first)
    assert run(1) == first == run(1, workers=0)
    assert run(2) != first
    seed_all(1)
    saved = make_loader()
    head = saved.get().tolist()
    seed_all(3)
    resumed = make_loader()
    resumed.load_state_dict(saved.state_dict())
    assert head + loaded_rows(resumed) == first
