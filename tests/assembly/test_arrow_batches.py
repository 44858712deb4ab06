"""Arrow tables as batches and as samples."""

import datetime
import decimal

import numpy as np
import pytest
from support import optional

import dataworkers as dw
from dataworkers.assembly.samples import stack_samples
from dataworkers.assembly.tables import batch_of_table, samples_of_table

pa = optional("pyarrow")

NAN = float("nan")
INTS, GRID = pa.list_(pa.int16()), pa.list_(pa.list_(pa.int16()))
PAIR = pa.struct({"n": pa.int8(), "s": pa.string()})
TIME = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
CHAT = [{"n": 1, "s": "hi"}, {"n": 2, "s": "ho"}]


def short(values):
    return np.array(values, np.int16)


# Each has the values of two rows, their type, and the column that they make in a batch.
CASES = {
    "int8": ([1, -2], pa.int8(), np.array([1, -2], np.int8)),
    "uint64": ([2**64 - 1, 0], pa.uint64(), np.array([2**64 - 1, 0], np.uint64)),
    "float32": ([0.5, None], pa.float32(), np.array([0.5, NAN], np.float32)),
    "null integer": ([None, 2**53 - 1], pa.int64(), np.array([NAN, 2**53 - 1])),
    "only nulls": ([None, None], pa.int8(), np.array([NAN, NAN])),
    "bool": ([True, False], pa.bool_(), np.array([True, False])),
    "null bool": ([True, None], pa.bool_(), [True, None]),
    "text": (["a\0", None], pa.string(), ["a\0", None]),
    "bytes": ([b"", b"a\0"], pa.large_binary(), [b"", b"a\0"]),
    "time": ([TIME, None], pa.timestamp("us", "UTC"), [TIME, None]),
    "decimal": ([decimal.Decimal(1), None], pa.decimal128(5), [decimal.Decimal(1), None]),
    "labels": (["a", None], pa.dictionary(pa.int8(), pa.string()), ["a", None]),
    "coded": ([7, 9], pa.dictionary(pa.int8(), pa.int16()), short([7, 9])),
    "even": ([[1, 2], [3, 4]], INTS, short([[1, 2], [3, 4]])),
    "empty": ([[], []], INTS, short([[], []])),
    "ragged": ([[1, 2], []], pa.large_list(pa.int16()), [short([1, 2]), short([])]),
    "null list": ([None, [1]], INTS, [None, short([1])]),
    "null fixed": ([None, [1, 2]], pa.list_(pa.int16(), 2), [None, short([1, 2])]),
    "null in list": ([[1, None], [3, 4]], INTS, np.array([[1, NAN], [3, 4]])),
    "grids": ([[[1, 2, 3]], [[4, 5, 6]]], GRID, short([[[1, 2, 3]], [[4, 5, 6]]])),
    "heights": ([[[1], [2]], [[3]]], GRID, [short([[1], [2]]), short([[3]])]),
    "widths": ([[[1, 2]], [[3]]], GRID, [short([[1, 2]]), short([[3]])]),
    "no grid": ([[[1], []], None], GRID, [[short([1]), short([])], None]),
    "words": ([["a"], []], pa.list_(pa.string()), [["a"], []]),
    "chats": ([CHAT, CHAT], pa.list_(PAIR), [CHAT, CHAT]),
    "map": ([[("a", 1)], []], pa.map_(pa.string(), pa.int8()), [[("a", 1)], []]),
    "struct": (CHAT, PAIR, {"n": np.array([1, 2], np.int8), "s": ["hi", "ho"]}),
    "null struct": ([None, CHAT[0]], PAIR, {"n": np.array([NAN, 1]), "s": [None, "hi"]}),
    "tensor": ([[1, 2], [3, 4]], pa.fixed_shape_tensor(pa.int16(), [2]), short([[1, 2], [3, 4]])),
}


def assert_equal(found, expected, is_fresh):
    assert type(found) is type(expected)
    if isinstance(expected, (np.ndarray, np.generic)):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert not is_fresh or (found.flags.writeable and found.flags.c_contiguous)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_equal(list(found.values()), list(expected.values()), is_fresh)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair, is_fresh)
    else:
        assert found == expected


def row_of(column, row):
    if isinstance(column, dict):
        return {name: row_of(part, row) for name, part in column.items()}
    return column[row]


@pytest.mark.parametrize("layout", ["slice", "chunks"])
@pytest.mark.parametrize("case", CASES)
def test_columns_and_their_rows(case, layout):
    values, kind, expected = CASES[case]
    table = pa.record_batch([pa.array([None, values[1], *values, None], kind)], ["a"]).slice(2, 2)
    if layout == "chunks":
        table = pa.table({"a": pa.chunked_array([pa.array([value], kind) for value in values])})
    assert_equal(batch_of_table(table), {"a": expected}, is_fresh=True)
    rows = [{"a": row_of(expected, row)} for row in range(2)]
    assert_equal(samples_of_table(table), rows, is_fresh=False)


def test_plain_rows_give_the_batch_of_their_python_values():
    rows = [
        {"n": n, "x": n / 2, "s": str(n), "t": TIME, "ids": [n, 1], "meta": {"tags": ["a"] * n}}
        for n in (1, 2, 3)
    ]
    expected = stack_samples(rows, range(3), 0)
    assert_equal(batch_of_table(pa.Table.from_pylist(rows)), expected, is_fresh=True)


def test_changing_a_batch_leaves_the_table_alone():
    table = pa.table({"n": np.arange(2), "ids": [[1], [2, 3]]})
    batch = batch_of_table(table)
    batch["n"][:] = batch["ids"][0][:] = 9
    assert table.to_pydict() == {"n": [0, 1], "ids": [[1], [2, 3]]}


@pytest.mark.parametrize("convert", [batch_of_table, samples_of_table])
def test_a_null_that_would_round_its_neighbours_is_refused(convert):
    table = pa.table({"a": [{"ids": [2**53 + 1]}, {"ids": [None]}]})
    with pytest.raises(dw.BatchError, match=r"field 'a'\['ids'\] holds missing values"):
        convert(table)
    assert "9007199254740993" in repr(convert(table.slice(0, 1)))


def test_columns_that_share_a_name_are_refused():
    with pytest.raises(dw.BatchError, match="several columns named 'n'"):
        batch_of_table(pa.table([[1], [2]], names=["n", "n"]))
