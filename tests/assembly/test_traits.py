"""A batch keeps the classes and attributes that its rows share."""

import collections
import dataclasses
import functools

import numpy as np
import pytest

import dataworkers as dw


class Named(dict):
    def __init__(self, x=None, y=None):
        super().__init__(x=x, y=y)


class Noted(collections.UserDict):
    def __init__(self, data=None, note=None):
        super().__init__(data)
        self.note = note


class Quantity(np.ndarray):
    pass


def quantity(values, unit="km"):
    made = np.array(values).view(Quantity)
    made.unit = unit
    return made


def test_a_mapping_keeps_its_class_and_contents():
    batch = dw.Loader([Named(1, 2), Named(3, 4)], 2).get()
    assert (type(batch), batch["x"].tolist(), batch["y"].tolist()) == (Named, [1, 3], [2, 4])
    batch = dw.Loader([Noted({"x": n}, "a") for n in range(2)], 2).get()
    assert (type(batch), batch.note, batch["x"].tolist()) == (Noted, "a", [0, 1])
    batch = dw.Loader([collections.defaultdict(list, x=1)] * 2, 2).get()
    assert (batch["x"].tolist(), batch["absent"]) == ([1, 1], [])


ROWS = [{"x": quantity([n, n])} for n in range(4)]
WAYS = {
    "indexed": lambda: dw.Loader(ROWS, 2).get(),
    "stream": lambda: dw.Loader(iter(ROWS), 2).get(),
    "arrays": lambda: dw.Loader(dw.Arrays(x=quantity(np.ones((4, 2)))), 2).get(),
    "a row of arrays": lambda: dw.Loader(dw.Arrays(x=quantity(np.ones((4, 2))))).get(),
    "chunks": lambda: dw.Loader(dw.Chunks(ROWS.__getitem__, 4), 3).get(),
    "mixed chunks": lambda: dw.Loader(dw.Chunks(ROWS.__getitem__, 4), 3, shuffle=4).get(),
    "Pad": lambda: {"x": dw.Loader(ROWS, 2, collate=dw.Pad()).get()["x"].values},
    "Lanes": lambda: dw.Loader(ROWS, batching=dw.Lanes(2, 1)).get().values,
    "Pack": lambda: dw.Loader(ROWS, batching=dw.Pack(2, 4)).get().values,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_array_keeps_its_class_and_attributes(way):
    field = WAYS[way]()["x"]
    assert (type(field), field.unit) == (Quantity, "km")


@pytest.mark.parametrize("chunked", [False, True])
def test_rows_whose_units_differ_are_refused(chunked):
    rows = [{"x": quantity([1], unit)} for unit in ("km", "m")]
    with pytest.raises(dw.BatchError, match=r"field 'x' differ in their unit, km and m.*in map"):
        dw.Loader(dw.Chunks(rows.__getitem__, 2) if chunked else rows, 2).get()


def test_metadata_that_differs_is_not_passed_off_as_the_first_rows(caplog):
    rows = [quantity([1]), quantity([2])]
    rows[0].meta, rows[1].meta = {"dpi": 72}, {"dpi": 300}
    assert type(dw.Loader(rows, 2).get()) is np.ndarray
    assert "does not keep its attribute 'meta'" in caplog.text


def test_a_batch_computes_its_own_cached_property():
    @dataclasses.dataclass
    class Row:
        x: np.ndarray

        @functools.cached_property
        def tokens(self):
            return self.x.size

    row = Row(np.zeros(5))
    assert row.tokens == 5
    assert dw.Loader([row] * 4, 4).get().tokens == 20
