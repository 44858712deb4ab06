import itertools

import numpy as np
import pytest
from support import Items, optional

import dataworkers as dw


def test_a_sound_loader_passes():
    source = Items(7, lambda index: {"x": dw.rng().random(2), "name": str(index), "nan": np.nan})
    assert (
        dw.testing.check_loader(lambda workers: dw.Loader(source, 2, shuffle=True, workers=workers))
        is None
    )
    dw.testing.check_loader(
        lambda workers: dw.Loader(itertools.count(), 2, workers=workers), max_steps=5
    )


@pytest.mark.threads
def test_a_global_generator_is_found_where_it_first_shows():
    source = Items(8, lambda index: {"x": [0.0, np.random.random() if index == 5 else 0.0]})
    with pytest.raises(
        AssertionError, match=r"epoch 0, step 2 \(items \[4, 5\]\): field 'x'.* at \[1, 1\]"
    ):
        dw.testing.check_loader(lambda workers: dw.Loader(source, 2, workers=workers))


def test_a_race_on_threads_is_found():
    class Refilled:
        def __len__(self):
            return 32

        def __getitem__(self, index):
            self.latest = index
            sum(n for n in range(20_000))
            return self.latest

    def make(workers):
        return dw.Loader(Refilled(), 4, workers=workers, backend="thread")

    with pytest.raises(AssertionError, match="a run with workers=4"):
        dw.testing.check_loader(make)


def test_a_source_that_only_breaks_on_resume_is_found():
    def make(workers):
        calls = itertools.count()
        return dw.Loader(Items(4, lambda _: next(calls)), 2, workers=workers)

    with pytest.raises(AssertionError, match="resumed after 1 batches"):
        dw.testing.check_loader(make, workers=[0])


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(AssertionError, match="no batches"):
        dw.testing.check_loader(lambda workers: dw.Loader([], workers=workers))
    with pytest.raises(ValueError, match="ordered=True"):
        dw.testing.check_loader(lambda workers: dw.Loader([1], ordered=False))


@pytest.mark.parametrize("library", ["jax", "pandas"])
def test_jax_arrays_and_data_frames_are_compared_by_their_values(library):
    module = optional(library)

    def collate(rows):
        return (
            {"x": module.numpy.array(rows)} if library == "jax" else module.DataFrame({"x": rows})
        )

    def check(source):
        dw.testing.check_loader(
            lambda workers: dw.Loader(source, 2, collate=collate, workers=workers), workers=[0]
        )

    check(range(4))
    calls = itertools.count()
    with pytest.raises(AssertionError, match=r"field 'x' has \d+, not 0, at \[0\]"):
        check(Items(4, lambda _: next(calls)))
