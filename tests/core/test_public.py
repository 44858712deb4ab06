"""Pickles refer to public classes and functions by their public names."""

import pickle
import pickletools

import pytest
from support import optional

import dataworkers as dw


def modules_in(value):
    arguments = (argument for _, argument, _ in pickletools.genops(pickle.dumps(value)))
    return {each for each in arguments if isinstance(each, str) and each.startswith("dataworkers")}


@pytest.mark.parametrize("suffix", ["", ".formats", ".images", ".torch.data"])
def test_each_public_name_is_pickled_under_its_package(suffix):
    package = optional(f"dataworkers{suffix}")
    values = [value for name in package.__all__ if callable(value := getattr(package, name))]
    assert modules_in(values) == {package.__name__}
    assert pickle.loads(pickle.dumps(values)) == values


@pytest.mark.parametrize(
    "value",
    [dw.Chunks(range, 3), dw.Lanes(1, 2), dw.Context(0, 1, 2, None), dw.Padded(1, 2, 3)],
)
def test_an_instance_names_no_internal_module(value):
    assert modules_in(value) == {"dataworkers"}
    assert pickle.loads(pickle.dumps(value)) == value
