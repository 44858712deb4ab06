"""Folders, columns and nulls."""

from functools import partial

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from table_files import loader_of, numbers, pa, pq, write

import dataworkers as dw

NAN = float("nan")
KINDS = ["parquet", "arrow", "csv", "jsonl"]


def batch_of(*arguments, **options):
    return loader_of(dw.Shards(*arguments, **options), 99, splits=1).get()


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_folder_from_spark_is_read_as_pyarrow_reads_it(prefix, tmp_path):
    root = tmp_path / "run=1"
    folders = ["day=01/lang=a%2Fb", "day=2/lang=__HIVE_DEFAULT_PARTITION__", "_temporary/0", ".x"]
    for number, folder in enumerate(folders):
        write(root / folder / "part.parquet", {"n": [number]})
    (root / "_SUCCESS").touch()
    expected = pa.Table.from_pylist(
        [{"n": 0, "day": 1, "lang": "a/b"}, {"n": 1, "day": 2, "lang": None}]
    )
    for pattern in ("", "/**/*.parquet"):
        batch = batch_of(f"{prefix}{root}{pattern}")
        assert pa.table(batch).to_pylist() == expected.to_pylist()
        assert batch["day"].dtype == np.int32
    assert batch_of(root, columns=["lang"], fill={"lang": "?"}) == {"lang": ["a/b", "?"]}
    assert batch_of(root / "day=01")["lang"] == pq.read_table(root / "day=01")["lang"].to_pylist()


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_files_may_have_more_categories_together_than_their_codes_can_count(kind, tmp_path):
    labels = [f"label {number}" for number in range(200)]
    for first in (0, 100):
        codes = pa.array(range(100), pa.int8())
        column = pa.DictionaryArray.from_arrays(codes, labels[first : first + 100])
        write(tmp_path / f"{first}.{kind}", {"label": column}, group=100)
    assert loader_of(dw.Shards(tmp_path), 200, splits=1).get() == {"label": labels}


@pytest.mark.parametrize("kind", KINDS)
def test_files_whose_columns_differ_are_joined_by_name(kind, tmp_path):
    write(tmp_path / f"a.{kind}", {"n": [1, 2], "s": ["x", "y"]})
    write(tmp_path / f"b.{kind}", {"age": [None, 7], "n": [3, 4]})
    expected = {"n": [1, 2, 3, 4], "s": ["x", "y", None, None], "age": [NAN, NAN, NAN, 7]}
    np.testing.assert_equal(batch_of(tmp_path), expected)
    shards = dw.Shards(tmp_path, columns=["age", "s"], fill={"age": -1})
    batches = list(loader_of(shards, 2, splits=1))
    np.testing.assert_equal(
        batches, [{"age": [-1, -1], "s": ["x", "y"]}, {"age": [-1, 7], "s": [None] * 2}]
    )
    assert {batch["age"].dtype.kind for batch in batches} == {"i"}
    assert loader_of(shards, 1, collate=list).get() == [{"age": -1, "s": "x"}]


def test_types_that_cannot_be_joined_are_named(tmp_path):
    write(tmp_path / "a.csv", {"id": ["007"]}), write(tmp_path / "b.csv", {"id": ["120"]})
    with pytest.raises(dw.BatchError, match=r"Field id .* option types"):
        batch_of(tmp_path)
    assert batch_of(tmp_path, partial(dw.formats.csv, types={"id": "string"}))["id"][1] == "120"


def test_text_as_polars_writes_it(tmp_path):
    rows = [{"s": str(n) * n, "tags": [{"t": "a"}] * n} for n in range(20)]
    tags = pa.list_(pa.struct({"t": pa.string_view()}))
    table = pa.Table.from_pylist(rows, pa.schema({"s": pa.string_view(), "tags": tags}))
    codes, names = pa.array([0, 1] * 10, pa.uint32()), pa.array(["x", "y"], pa.string_view())
    table = table.append_column("category", pa.DictionaryArray.from_arrays(codes, names))
    table = table.append_column("pair", pa.array([["a", "b"]] * 20, pa.list_(pa.string_view(), 2)))
    batch = loader_of(dw.Shards(write(tmp_path / "a.arrow", table)), 20).get()
    assert batch == table.to_pydict()


def test_files_of_several_formats_share_a_batch(tmp_path):
    for number, kind in enumerate(KINDS):
        write(tmp_path / f"{number}.{kind}", {"n": [number], kind: [1]})
    np.testing.assert_equal(batch_of(tmp_path)["csv"], [NAN, NAN, 1, NAN])


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_lists_are_by_row_and_pad_takes_them(kind, is_mixed, tmp_path):
    chat = [{"role": "user"}, {"role": "bot"}]
    columns = {"grid": [[[1, 2, 3]] * 2] * 4, "ids": [[1], [2, 3], [], [4]], "chat": [chat] * 4}
    columns["age"] = pa.array([1, 2, None, 4], pa.int8())
    shards = dw.Shards(write(tmp_path / f"a.{kind}", columns))
    source = dw.Mix({"a": shards}) if is_mixed else shards
    batch = loader_of(source, splits=1).get()
    assert batch["grid"].shape == (4, 2, 3) and batch["chat"] == [chat] * 4
    assert [ids.tolist() for ids in batch["ids"]] == columns["ids"]
    first, second = loader_of(source, 2, collate=dw.Pad("ids"), splits=1)
    assert first["ids"].values.tolist() == [[1, 0], [2, 3]] and first["chat"] == [chat] * 2
    assert first["age"].dtype == (np.int8 if kind == "parquet" else np.int64)
    np.testing.assert_equal(second["age"], [NAN, 4])


def test_pack_and_buckets_take_a_list_column_and_map_gets_python_values(tmp_path):
    ids = pa.array([[1], None, [2, 3]], pa.list_(pa.int16()))
    shards = dw.Shards(write(tmp_path / "a.parquet", {"ids": ids}), fill={"ids": [9]})
    packed = loader_of(shards, None, batching=dw.Pack(1, 4), splits=1).get().values["ids"]
    assert sorted(packed[0]) == [1, 2, 3, 9] and packed.dtype == np.int16
    buckets = dw.Buckets(lambda row: len(row["ids"]), 6)
    assert loader_of(shards, None, batching=buckets, splits=1).get()["ids"].values.sum() == 15
    assert list(loader_of(shards, None, map=lambda row: row["ids"] + [0]))[2] == [2, 3, 0]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_null_that_would_round_is_refused(kind, tmp_path):
    path = write(tmp_path / f"a.{kind}", {"n": [2**53 + 1, None]})
    with pytest.raises(dw.BatchError, match="would round"):
        batch_of(path)
    assert batch_of(path, fill={"n": 0})["n"].tolist() == [2**53 + 1, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"columns": ["n", "m"]}, {"fill": {"m": 0}}])
def test_an_unknown_column_fails_at_once(kind, options, tmp_path):
    path = write(tmp_path / f"a.{kind}", {"n": [1], "s": ["x"]})
    with pytest.raises(ValueError, match=r"no column 'm'; .* has \['n', 's'\]"):
        dw.Shards(path, **options)
    assert batch_of(path, columns=["m"], fill={"m": 5})["m"].tolist() == [5]


def test_bad_arguments_fail_at_once(tmp_path):
    with pytest.raises(ValueError, match=r"b\.xlsx has none of the extensions csv"):
        dw.Shards(["a.CSV.zst", "b.xlsx"])
    with pytest.raises(TypeError, match="needs a read function"):
        dw.Shards([1])
    with pytest.raises(TypeError, match="your own read"):
        dw.Shards(["a"], open, columns=["n"])
    with pytest.raises(ValueError, match="columns must be a list"):
        dw.Shards(["a.csv"], columns="n")


@pytest.mark.parametrize("value", [0.5, 300, "x"])
def test_a_fill_that_does_not_fit_is_refused(value, tmp_path):
    path = write(tmp_path / "a.parquet", {"n": pa.array([1, None], pa.int8())})
    with pytest.raises(ValueError, match="has the type int8, which cannot hold"):
        batch_of(path, fill={"n": value})


def test_a_reader_with_options_takes_columns(tmp_path):
    (tmp_path / "a.log").write_text("1:x\n")
    read = partial(dw.formats.csv, delimiter=":", names=["n", "s"])
    assert batch_of(tmp_path, read, columns=["s"]) == {"s": ["x"]}


class Locked(LocalFileSystem):
    protocol = "locked"

    def __init__(self, key=None):
        assert key == "secret"
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("locked://")


@pytest.mark.parametrize("kind", KINDS)
def test_storage_options_reach_the_store(kind, tmp_path):
    fsspec.register_implementation("locked", Locked, clobber=True)
    write(tmp_path / f"a.{kind}", {"n": [1]})
    shards = dw.Shards(f"locked://{tmp_path}", storage_options={"key": "secret"})
    loader = loader_of(shards, world=2)
    assert numbers(loader) == [1]
    assert "secret" not in repr((loader.state_dict(), shards.corpus))


def test_categories_are_joined_with_plain_text(tmp_path):
    write(tmp_path / "a.parquet", {"c": ["a", "b"]})
    write(tmp_path / "b.parquet", {"c": pa.array(["c", None]).dictionary_encode()})
    assert batch_of(tmp_path) == {"c": ["a", "b", "c", None]}


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"collate": dw.Pad("ids")}])
def test_a_batch_of_only_null_numbers_is_an_array(options, tmp_path):
    columns = {"x": [None, None, 1.5, None], "s": [None, None, "a", "b"], "ids": [[1]] * 4}
    shards = dw.Shards(write(tmp_path / "a.jsonl", columns))
    first, _ = dw.Loader(shards, 2, splits=1, **options)
    assert first["x"].dtype == float and np.isnan(first["x"]).all() and first["s"] == [None] * 2


@pytest.mark.parametrize("ages", [[1, None], [None, 1]])
def test_a_null_that_comes_through_map_is_told_of_fill(ages, tmp_path):
    shards = dw.Shards(write(tmp_path / "a.parquet", {"age": ages}))
    with pytest.raises(dw.BatchError, match=r"'age' .* fill of dw\.Shards"):
        loader_of(shards, 2, map=dict, splits=1).get()


def test_a_list_may_hold_folders_and_globs(tmp_path):
    for number, name in enumerate(["jan/a", "jan/b", "feb.parquet/a", "mar/a", "apr/a"]):
        write(tmp_path / f"{name}.parquet", {"n": [number]})
    files = [tmp_path / name for name in ("jan", "feb.parquet", "mar/*.parquet", "apr/a.parquet")]
    assert batch_of(files)["n"].tolist() == [0, 1, 2, 3, 4]
    assert dw.SlidingWindows(files, 1, columns="n").values().tolist() == [0, 1, 2, 3, 4]
