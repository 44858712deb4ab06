"""Fitting a `dw.Loader` to a trainer's ranks, which needs no trainer."""

import numpy as np
import pytest
from support import optional, rows

import dataworkers as dw
from dataworkers.environment.mesh import Shard

fit_to_trainer = optional("dataworkers.torch.trainers").fit_to_trainer


def on_two_ranks(count, size, in_step=True, before=None, **options):
    loaders = [dw.Loader(np.arange(count), size, workers=0, **options) for _ in range(2)]
    for rank, loader in enumerate(loaders):
        if before is not None:
            fit_to_trainer(loader, before)
            list(loader)
        fit_to_trainer(loader, Shard(rank, 2), in_step=in_step)
    return [list(loader) for loader in loaders]


@pytest.mark.parametrize("before", [Shard(0, 1), Shard(3, 4)])
def test_a_loader_that_another_trainer_has_used_is_divided_anew(before):
    first, second = on_two_ranks(9, 2, before=before)
    assert sorted(rows(first + second)) == list(range(9))


def test_a_shard_that_the_user_has_stated_is_kept():
    assert list(map(rows, on_two_ranks(4, 2, shard=(0, 1)))) == [[0, 1, 2, 3]] * 2
    with pytest.raises(ValueError, match="leave out shard"):
        on_two_ranks(4, 2, shard=(0, 2), last="keep")


@pytest.mark.parametrize(
    ("count", "size", "steps"), [(9, 2, [3, 3]), (3, 1, [2, 1]), (1, 4, [1, 0])]
)
def test_an_evaluation_has_equal_steps_if_that_needs_no_filler(count, size, steps):
    first, second = on_two_ranks(count, size, in_step=False)
    assert [len(first), len(second)] == steps
    assert sorted(rows(first + second)) == list(range(count))


@pytest.mark.parametrize(("count", "size"), [(3, 1), (1, 4)])
def test_training_with_no_equal_steps_is_refused(count, size):
    with pytest.raises(ValueError, match="as many steps on every rank"):
        on_two_ranks(count, size)


def test_each_rank_keeps_all_of_a_fetcher():
    loader = dw.Loader(dw.Fetcher(lambda worker, batch: np.arange(2)), 2, workers=0)
    fit_to_trainer(loader, Shard(1, 2))
    assert loader.get().tolist() == [0, 1]
