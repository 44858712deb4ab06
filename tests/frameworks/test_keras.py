import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENVIRONMENT, installed


def run_job(name, backend="jax"):
    installed("torch", "jax", "keras")
    job = [sys.executable, Path(__file__).with_name("keras_job.py"), name]
    output = subprocess.check_output(job, env=ENVIRONMENT | {"KERAS_BACKEND": backend}, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module", params=["jax", "torch"])
def seen(request):
    """For each fit of the job, the loaders' epochs that it trained and validated on."""
    return run_job("orders", request.param)


def test_each_epoch_of_a_fit_sees_every_row_once():
    assert run_job("rows") == [sum(4**n for n in range(10))] * 12


def test_plain_fits_keep_their_orders_and_repeat_none(seen):
    assert seen["plain"] == [[0, 1, 2, 3, 4, 5, 6]] * 2
    assert seen["second plain"] == [[7, 8], [7, 8]]
    assert seen["second plain, continued"] == [[9], [9]]


def test_a_resumed_fit_sees_the_orders_of_an_uninterrupted_one(seen):
    for name in ("new model", "built model", "same datasets", "same datasets again", "backup"):
        assert seen[name] == [[5, 6], [5, 6]], name
    assert seen["no validation"] == [[5, 6]]
    assert seen["second epoch"] == [[1, 2]]


def test_resuming_allows_for_how_the_earlier_epochs_used_the_loader(seen):
    for name, (whole, resumed) in seen["whole and resumed"].items():
        for all_epochs, last_epochs in zip(whole, resumed, strict=True):
            assert 0 < len(last_epochs) < len(all_epochs), name
            assert last_epochs == all_epochs[-len(last_epochs) :], name


def test_a_loader_that_the_user_has_resumed_is_left_alone(seen):
    assert seen["set by hand"] == [[6, 7]]
    assert seen["set by callback"] == [[5, 6]]


def test_the_variables_of_keras_fit_are_still_those_that_we_read(seen):
    assert seen["places"] == [
        [[5, True, True], [6, False, True]],
        [[5, True, True], [6, False, True]],
    ]
