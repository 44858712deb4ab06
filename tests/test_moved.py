"""What the first release pickled still opens, though its modules have moved."""

import base64
import json
import pickle

import numpy as np
import pytest
from support import ROOT, lists, optional

import dataworkers as dw

STORED = json.loads((ROOT / "tests" / "fixtures" / "pickles-1.json").read_text())
pytestmark = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 2 wrote their arrays")


def stored(name):
    return pickle.loads(base64.b64decode(STORED[name]))


@pytest.mark.parametrize(
    "value",
    [
        dw.Chunks(range, 3),
        dw.Fetcher(max),
        dw.Lanes(1, 2),
        dw.Pack(1, 4),
        dw.Context(0, 1, 2, None),
        dw.Padded(1, 2, 3),
        dw.Packed(1, 2, 3),
        dw.Window(1, 2, 3),
    ],
)
def test_a_plain_value_is_equal(value):
    found = stored(type(value).__name__.lower())
    assert (type(found), found) == (type(value), value)


def test_sources_and_batchings_still_work():
    assert [batch["y"].tolist() for batch in dw.Loader(stored("arrays"), 2)] == [[0, 2], [4, 6]]
    loader = dw.Loader([[1, 2, 3], [4]], batching=stored("buckets"), collate=stored("pad"))
    assert [batch.values.tolist() for batch in loader] == [[[1, 2, 3]], [[4]]]


def test_reports_and_nets_open():
    assert (stored("info").indices.tolist(), stored("stats").batches) == ([0, 1], 1)
    assert (type(stored("error")), type(stored("workspace"))) == (dw.BatchError, dw.Workspace)
    assert stored("net").name == "n"
    assert stored("traced")(np.ones((1, 2))).tolist() == [[3, 3]]


def test_a_data_loader_goes_on_from_its_position():
    optional("torch")
    assert lists(stored("data_loader")) == [[2, 3], [4, 5]]
