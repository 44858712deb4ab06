"""Lists, series and frames give their own values, row by row, or are refused."""

import itertools

import numpy as np
import pytest
from support import assert_same, optional, rows

import dataworkers as dw

LARGE = 2**53 + 1


@pytest.mark.parametrize(
    "values",
    [
        [2**63 + 1, 5],
        [2**70, 5],
        [[2**63 + 1], [5]],
        [b"ab\0", b"c"],
        ["a\0", "b"],
        ["a", 1.5],
        ["a", b"b"],
        [["a", 1], ["b", 2]],
        [1, 0.5],
    ],
    ids=repr,
)
def test_a_list_is_exact(values):
    found = rows(dw.Loader(dw.Arrays(values), 2))
    assert found == values
    assert type(found[0]) is type(values[0]) or values == [1, 0.5]


def test_a_missing_string_does_not_become_text():
    assert np.isnan(dw.Loader(dw.Arrays(["a", np.nan]), 2).get()[1])
    assert dw.Loader(dw.Arrays(["a", "bc"]), 2).get().dtype == "U2"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([LARGE, 0.5], "round"),
        ([2**63 + 1, -1], "round"),
        ([np.array([LARGE]), np.array([0.5])], "round"),
        ([np.ma.array([1], mask=True)] * 2, "masked"),
        ([[np.ma.masked], [1.0]], "masked"),
        ([np.timedelta64(1, "s"), 2], "mixes times"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*converting a masked element")
def test_a_list_that_an_array_would_change_is_refused(values, words):
    with pytest.raises(ValueError, match=f"field 'x'.*{words}"):
        dw.Arrays(x=values)


def test_a_series_is_read_by_position():
    series = optional("pandas").Series([30, 10, 20]).sort_values()
    for source in (series, dw.Arrays(series), series.set_axis(list("abc"))):
        assert rows(dw.Loader(source, 2)) == [10, 20, 30]
    assert dw.Loader(series.astype(str), 3).get() == ["10", "20", "30"]


@pytest.mark.parametrize("names", [(0, 1), ("id", "score")])
@pytest.mark.parametrize("way", ["source", "Arrays", "map", "chunk", "series", "arrow"])
def test_a_frame_gives_its_columns_each_with_its_own_dtype(way, names):
    names = tuple(map(str, names)) if way == "arrow" else names
    columns = dict(zip(names, (np.array([LARGE, 2]), np.float32([0.5, 1.5])), strict=True))
    frame = optional("pandas").DataFrame(columns, index=[1, 0])
    source = {
        "Arrays": lambda: dw.Arrays(frame),
        "chunk": lambda: dw.Chunks(lambda index: frame[index : index + 1], 2),
        "series": lambda: dw.Chunks(lambda _: dict(frame), 1),
        "arrow": lambda: optional("pyarrow").table(columns),
    }.get(way, lambda: frame)()
    assert_same(dw.Loader(source, 2, map=dict if way == "map" else None).get(), columns)


def test_a_frame_stays_a_matrix_where_that_is_exact():
    pandas = optional("pandas")
    alike, mixed = pandas.DataFrame(np.eye(2)), pandas.DataFrame({"a": [1, 2], "b": [0.5, 1]})
    assert_same(dw.Loader(dw.Arrays(alike), 2).get(), np.eye(2))
    assert dw.Loader(dw.Arrays(mixed, mixed["a"]), 2).get()[0].tolist() == [[1, 0.5], [2, 1]]
    with pytest.raises(ValueError, match="round"):
        dw.Arrays(mixed.assign(a=[LARGE, 2]), mixed["a"])


def test_frames_that_cannot_be_exact_are_refused():
    pandas, arrow = optional("pandas"), optional("pyarrow")
    missing = {"id": pandas.array([LARGE, None], "Int64")}
    for source in (pandas.DataFrame(missing), arrow.table({"id": [LARGE, None]})):
        with pytest.raises(ValueError, match=r"field 'id'.*fillna"):
            dw.Loader(source)
    with pytest.raises(ValueError, match="several columns named 'a'"):
        dw.Loader(pandas.DataFrame([[1, 2]], columns=["a", "a"]))


def test_the_cells_of_a_frame_are_the_consumers_own():
    frame = optional("pandas").DataFrame({"tokens": [np.ones(2), np.ones(3)]})
    dw.Loader(frame, 2).get()["tokens"][0][:] = 0
    assert frame["tokens"][0].tolist() == [1, 1]


@pytest.mark.parametrize("tokens", [[[1, 2], [3]], [[1, 2], [3, 4]], [{"a": 1}, {"a": 2}]])
def test_a_list_column_works_as_a_table_and_is_named_as_lists(tokens):
    table = optional("pyarrow").table({"id": [0, 1], "tokens": tokens})
    with pytest.raises(dw.BatchError, match=r"field 'tokens'.*return the table itself"):
        dw.Loader(dw.Chunks(lambda _: table.to_pydict(), 1), 2).get()
    batch = dw.Loader(dw.Chunks(lambda _: table, 2), 3).get()
    found = [row if isinstance(row, dict) else row.tolist() for row in batch["tokens"]]
    assert found == [*tokens, tokens[0]]


@pytest.mark.parametrize("make", [list, iter])
@pytest.mark.parametrize("counts", [*itertools.permutations(range(3)), (0, 1, 1), (1, 0, 1)])
def test_lists_of_unequally_many_arrays_are_refused_in_any_order(counts, make):
    samples = [{"boxes": [np.ones(4)] * count} for count in counts]
    with pytest.raises(dw.BatchError, match=r"field 'boxes'.*make it one array"):
        dw.Loader(make(samples), 3).get()


@pytest.mark.parametrize("source", [[[np.timedelta64(1, "s"), 2]], [[2, np.timedelta64(1, "s")]]])
def test_a_duration_is_not_joined_with_a_number(source):
    with pytest.raises(dw.BatchError, match="field 'x' mixes timedelta64"):
        dw.Loader([{"x": row} for row in source], 1).get()


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant)")
def test_sparse_values_work_or_name_the_fix():
    torch, sparse = optional("torch"), optional("scipy.sparse")
    eye = torch.eye(2)
    assert torch.equal(dw.Loader(eye.to_sparse(), 2).get().to_dense(), eye)
    assert dw.Loader([eye.to_sparse()] * 3, 3).get().to_dense().shape == (3, 2, 2)
    nested = torch.nested.nested_tensor([eye[0], eye[0, :1]])
    for value in (eye.to_sparse_csr(), nested):
        assert len(dw.Loader([value] * 2, 2, collate=list).get()) == 2
        with pytest.raises(dw.BatchError, match=r"field 'x' is a (sparse|nested).*own collate"):
            dw.Loader([{"x": value}] * 2, 2).get()
    with pytest.raises(dw.BatchError, match="field 'x' is a sparse"):
        dw.Loader(dw.Chunks(lambda _: {"x": eye.to_sparse()}, 1), 1).get()
    with pytest.raises(TypeError, match=r"sparse matrix.*toarray"):
        dw.Loader(sparse.csr_matrix(np.eye(2)))


@pytest.mark.parametrize("way", ["table", "chunk", "column", "matrix", "pandas"])
def test_a_null_among_categories_stays_null(way, tmp_path):
    pandas, parquet = optional("pandas"), optional("pyarrow.parquet")
    labels = ["cat", None, "dog", None]
    pandas.DataFrame({"y": pandas.Categorical(labels)}).to_parquet(tmp_path / "a")
    table = parquet.read_table(tmp_path / "a")
    source = {
        "table": table,
        "chunk": dw.Chunks(lambda index: table.slice(2 * index, 2), 2),
        "column": dw.Arrays(y=table["y"]),
        "matrix": dw.Arrays(table),
        "pandas": table.to_pandas(types_mapper=pandas.ArrowDtype),
    }[way]
    batch = dw.Loader(source, 4).get()
    found = batch[:, 0] if way == "matrix" else batch["y"]
    assert [None if pandas.isna(label) else label for label in found] == labels


def test_a_null_among_nested_categories_stays_null():
    arrow = optional("pyarrow")
    labels = arrow.array(["cat", None, "dog", None]).dictionary_encode()
    lists = arrow.ListArray.from_arrays([0, 2, 4], labels)
    assert list(map(list, dw.Loader(dw.Arrays(lists), 2).get())) == lists.to_pylist()
    structs = arrow.StructArray.from_arrays([labels], ["y"])
    assert list(dw.Loader(dw.Arrays(structs), 4).get()) == structs.to_pylist()


def test_large_integers_beside_nulls_are_refused_at_any_depth():
    pandas, arrow = optional("pandas"), optional("pyarrow")
    nested = arrow.array([{"a": [LARGE]}, {"a": [None]}])
    for column in (
        nested,
        pandas.Series(nested, dtype=pandas.ArrowDtype(nested.type)),
        arrow.array([{"a": LARGE}, {"a": None}]),
        arrow.chunked_array([[[LARGE]], [[None]]], arrow.list_(arrow.int64())),
        arrow.array([LARGE, None]).dictionary_encode(),
        pandas.Categorical([LARGE, None]),
        pandas.Series(pandas.Categorical([LARGE, None])),
    ):
        with pytest.raises(ValueError, match=r"field 'x'.*would round"):
            dw.Arrays(x=column)
    exact = [{"id": LARGE, "other": None}, {"id": 1, "other": 2}]
    assert dw.Loader(dw.Arrays(arrow.array(exact)), 2).get().tolist() == exact


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "UTC"])
def test_a_time_keeps_its_zone(zone):
    arrow = optional("pyarrow")
    times = arrow.array([1, 10**18], arrow.timestamp("ns", zone))
    table = arrow.table({"at": times, "all": arrow.ListArray.from_arrays([0, 1, 2], times)})
    expected = [time.isoformat() for time in dw.Loader(table.to_pandas(), 2).get()["at"]]
    for source in (table, dw.Chunks(lambda index: table.slice(index, 1), 2), table.to_reader()):
        batch = dw.Loader(source, 2).get()
        assert [time.isoformat() for time in batch["at"]] == expected
        assert [time.isoformat() for (time,) in batch["all"]] == expected


@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("reader", ["iter_batches", "read_csv"])
def test_a_stream_of_tables_gives_batches_of_rows_and_resumes(reader, splits, tmp_path):
    pandas, parquet = optional("pandas"), optional("pyarrow.parquet")
    frame = pandas.DataFrame({"id": range(10), "name": list("abcdefghij")})
    frame.to_parquet(tmp_path / "a")
    frame.to_csv(tmp_path / "b", index=False)

    def stream():
        if reader == "iter_batches":
            yield from parquet.ParquetFile(tmp_path / "a").iter_batches(3)
        else:
            with pandas.read_csv(tmp_path / "b", chunksize=3) as frames:
                yield from frames

    loader, resumed = (dw.Loader(stream, 4, splits=splits) for _ in range(2))
    assert_same(loader.get(), {"id": np.arange(4), "name": list("abcd")})
    resumed.load_state_dict(loader.state_dict())
    assert [batch["id"].tolist() for batch in resumed] == [[4, 5, 6, 7], [8, 9]]
    assert list(map(len, dw.Loader(stream))) == [3, 3, 3, 1]
    assert dw.Loader(stream, 4, map=len).get().tolist() == [3, 3, 3, 1]
    assert list(map(len, dw.Loader(stream, 4, collate=list).get())) == [3, 3, 3, 1]


def test_pad_takes_the_rows_of_a_record_batch_and_the_whole_of_a_frame():
    table = optional("pyarrow").table({"x": [[1], [2, 3]]})
    batch = dw.Loader(table.to_reader(), 2, collate=dw.Pad()).get()
    assert batch["x"].values.tolist() == [[1, 0], [2, 3]]
    frames = (optional("pandas").DataFrame({"x": x}) for x in ([1], [2, 3]))
    assert_same(dw.Loader(frames, 2, collate=dw.Pad()).get(), batch)


@pytest.mark.threads
def test_nulls_among_integers_are_named(caplog):
    arrow = optional("pyarrow")
    counts = arrow.table({"count": [1, None]})
    with pytest.raises(dw.BatchError, match="field 'count'"):
        dw.Loader(dw.Chunks(lambda index: counts.slice(index, 1), 2), 2).get()
    assert "field 'count' holds nulls" in caplog.text


def test_none_among_numbers_is_named():
    with pytest.raises(dw.BatchError, match=r"a number \(float\) in item 0 but .*NoneType"):
        dw.Loader([{"x": 0.5}, {"x": None}], 2).get()
