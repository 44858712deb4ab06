"""Any table, in any format, files and row groups, comes back as pyarrow reads it."""

import datetime
import itertools
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from table_files import csv, loader_of, pa, pq, resumed, small_sections, state_of, write

import dataworkers as dw


def maybe(values):
    return st.none() | values


SMALL, TEXT = st.integers(-100, 100), st.text('ab é,"\n', max_size=6)
TIMES = st.datetimes(datetime.datetime(1990, 1, 1), datetime.datetime(2040, 1, 1))
FLAT = [
    (pa.int8(), SMALL),
    (pa.float32(), st.floats(-9, 9, width=16)),
    (pa.bool_(), st.booleans()),
    (pa.string(), TEXT),
    (pa.dictionary(pa.int8(), pa.string()), TEXT),
]
NESTED = [
    (pa.list_(pa.int16()), st.lists(maybe(SMALL), max_size=2)),
    (pa.list_(pa.list_(pa.int8())), st.lists(st.lists(SMALL, max_size=2), max_size=2)),
    (pa.list_(pa.string()), st.lists(TEXT, max_size=2)),
    (pa.struct({"a": pa.int8(), "b": pa.string()}), st.fixed_dictionaries({"a": SMALL, "b": TEXT})),
    (pa.list_(pa.struct({"a": pa.int8()})), st.lists(st.fixed_dictionaries({"a": SMALL}))),
]
TIME = [(pa.timestamp("us"), TIMES)]
BINARY = [(pa.binary(), st.binary(max_size=3)), (pa.timestamp("ms", "UTC"), TIMES)]
ALL = FLAT + NESTED + TIME + BINARY
HOLDS = {"parquet": ALL, "arrow": ALL, "arrows": ALL, "csv": FLAT + TIME}
HOLDS |= {"jsonl": FLAT + NESTED, "json": FLAT + NESTED}


@st.composite
def tables(draw, kinds):
    count = draw(st.integers(1, 90))
    columns = {"n": range(count)}
    for name, (kind, values) in zip("xyz", draw(st.lists(st.sampled_from(kinds))), strict=False):
        some = draw(st.lists(maybe(values), min_size=1, max_size=5))
        columns[name] = pa.array([some[n // 3 % len(some)] for n in range(count)], kind)
    return pa.table(columns)


def plain(value):
    """NaN is a null, and so is a struct of nulls, as a batch has only its fields."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: own for key in value if (own := plain(value[key])) is not None} or None
    return None if value != value else value


def row_of(column, row):
    is_struct = isinstance(column, dict)
    return {key: row_of(column[key], row) for key in column} if is_struct else column[row]


def rows_in(batches):
    return [plain(row_of(batch, row)) for batch in batches for row in range(len(batch["n"]))]


@given(st.data())
def test_every_row_comes_back_once(data):
    kind = data.draw(st.sampled_from(sorted(HOLDS)))
    table, group = data.draw(tables(HOLDS[kind])), data.draw(st.integers(1, 40))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(table) - 1), max_size=2)) | {0, len(table)})
    size, shuffle = data.draw(st.integers(1, 20)), data.draw(st.sampled_from([False, True, 9]))
    before, after, steps = (data.draw(st.integers(1, most)) for most in (3, 3, 5))
    with tempfile.TemporaryDirectory() as folder, small_sections(64):
        paths = [
            write(Path(folder, f"{start:03}.{kind}"), table[start:stop], group)
            for start, stop in itertools.pairwise(cuts)
        ]
        read = {"csv": csv.read_csv, "parquet": pq.read_table}.get(kind)
        parts = map(read, paths) if read else [table]
        expected = [plain(row) for part in parts for row in part.to_pylist()]

        def ranks(world):
            shards = dw.Shards(folder)
            return [loader_of(shards, size, n, world, shuffle=shuffle) for n in range(world)]

        whole = [rows_in(loader) for loader in ranks(before)]
        assert sorted(itertools.chain(*whole), key=lambda row: row["n"]) == expected
        if len(paths) == before == 1 and not shuffle:
            assert whole == [expected]
        steps = min(steps, min(map(len, whole)) // size - 1)
        if steps > 0:
            loaders = ranks(before)
            found = [row for loader in loaders for row in rows_in(loader.steps(steps))]
            state = dw.merge_states(list(map(state_of, loaders)))
            rest = [rows_in(resumed(loader, state)) for loader in ranks(after)]
            assert sorted(itertools.chain(found, *rest), key=lambda row: row["n"]) == expected
            assert before != after or rest == [rows[steps * size :] for rows in whole]
