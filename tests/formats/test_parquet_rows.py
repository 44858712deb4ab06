import itertools
import random
from datetime import datetime

import pytest
from support import optional

from dataworkers import formats

pa, pq = optional("pyarrow"), optional("pyarrow.parquet")

ROWS = [
    {"n": n, "text": None if n % 7 else f"é{n}", "ids": [n] * (n % 3), "meta": {"a": n, "b": b"x"}}
    for n in range(2500)
]


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=1100)
    return tmp_path / "a.parquet"


def test_rows(path):
    assert list(formats.parquet(path)) == ROWS
    assert list(formats.parquet(path.rename(path.with_suffix(".parquet.gz")))) == ROWS


def test_columns(path):
    expected = [{"ids": row["ids"], "n": row["n"]} for row in ROWS]
    assert list(formats.parquet(path, ("ids", "n"))) == expected
    assert next(formats.parquet(path, ["meta.b"])) == {"meta": {"b": b"x"}}
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'txt'; its columns are \['n'"):
        next(formats.parquet(path, ["n", "txt"]))
    for columns in ("text", []):
        with pytest.raises(ValueError, match="columns must be a list"):
            next(formats.parquet(path, columns))


def test_a_dot_in_a_name_makes_no_nested_column(path):
    pq.write_table(pa.table({"meta.a": [1]}), path)
    assert list(formats.parquet(path, ["meta.a"])) == [{"meta.a": 1}]
    with pytest.raises(ValueError, match="has no column 'meta'"):
        next(formats.parquet(path, ["meta"]))


def test_no_rows(path):
    pq.write_table(pa.table({"n": pa.array([], pa.int64())}), path)
    assert list(formats.parquet(path)) == []


def test_columns_that_share_a_name(path):
    pq.write_table(pa.table([[1], [2]], names=["n", "n"]), path)
    with pytest.raises(ValueError, match="several columns called 'n'"):
        next(formats.parquet(path))


def test_damage_is_no_error_to_try_again(path, save):
    data = path.read_bytes()
    spoilt = [data[:cut] for cut in (0, 3, 4, len(data) // 2, -8, -1)]
    for damaged in (*spoilt, data[:4] + b"\xff" * 50 + data[54:], data[:99] + data[999:]):
        with pytest.raises(ValueError, match=r"b\.parquet is truncated or damaged"):
            list(formats.parquet(save("b.parquet", damaged)))


def test_a_page_that_pyarrow_steps_over_loses_no_rows_unnoticed(path):
    pq.write_table(pa.table({"n": range(5)}), path, use_dictionary=False)
    data = bytearray(path.read_bytes())
    data[5] = 2  # the first page's type, which now says that it holds an index
    path.write_bytes(data)
    with pytest.raises(ValueError, match="lacks 5 rows of the row groups 0 to 0"):
        list(formats.parquet(path))


def test_a_large_row_group_is_not_held_whole(path):
    noise = random.Random(0)
    table = pa.table({"data": [noise.randbytes(4000) for _ in range(8000)]})
    pq.write_table(table, path, write_batch_size=64, use_dictionary=False)
    del table
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in formats.parquet(path)) - before < 10 * 2**20


def test_damaged_text_names_the_file(path):
    pq.write_table(pa.table({"text": ["abc", "middle", "xyz"]}), path, compression="none")
    path.write_bytes(path.read_bytes().replace(b"middle", b"mi\xffdle"))
    with pytest.raises(ValueError, match=r"a\.parquet is truncated or damaged"):
        next(formats.parquet(path).blocks(0))


def test_the_far_dates_of_spark_do_not_overflow(tmp_path):
    rows = [{"t": datetime(9999, 12, 31)}, {"t": datetime(1, 1, 1)}]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", **options)
    assert list(formats.parquet(tmp_path / "a.parquet")) == rows


def test_many_categories_do_not_shrink_the_blocks(tmp_path):
    users = pa.array([f"user {n:020}" for n in range(100_000)])
    pq.write_table(pa.table({"user": users.dictionary_encode()}), tmp_path / "a.parquet")
    blocks = list(itertools.islice(formats.parquet(tmp_path / "a.parquet").blocks(0), 20))
    assert pa.concat_arrays([block.records["user"] for block in blocks]) == users
