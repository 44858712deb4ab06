"""Reading in blocks."""

import gzip

import pytest
from support import optional

from dataworkers import formats
from dataworkers.formats import files


def values_of(block):
    return block.records if isinstance(block.records, list) else block.records.to_pylist()


def checksums_of(records):
    return [int(checksum) for block in records.blocks(0) for checksum in block.checksums]


@pytest.mark.parametrize("start", [0, 2000, 2999])
def test_blocks_are_consecutive_and_reach_from_the_start_to_the_end(kind, start, save):
    read, make = kind
    data, records = make(3000, size=2000)
    blocks = list(read(save("a", data)).blocks(start))
    first = blocks[0].first
    assert first == (1501 if read is formats.parquet and start else 0)
    for block in blocks:
        assert block.first == first
        assert 0 < len(block.records) == len(block.checksums) < 1100
        assert values_of(block) == records[first : first + len(block.records)]
        first += len(block.records)
    assert first == 3000
    assert len(blocks) < 40


def test_closing_ends_a_reading_of_blocks(kind, save):
    read, make = kind
    records = read(save("a", make(3000, size=2000)[0]))
    blocks = records.blocks(0)
    next(blocks)
    records.close()
    assert list(blocks) == list(records) == []


@pytest.mark.parametrize("kind", ["jsonl", "tar"], indirect=True)
def test_checksums_change_from_the_record_that_changed(kind, save):
    read, make = kind
    data = make(1000, size=2000)[0]
    before = checksums_of(read(save("a", data)))
    assert checksums_of(read(save("a.gz", gzip.compress(data, 1)))) == before
    record = make(1, first=400, size=2000)[1][0]
    text = record["txt"] if "txt" in record else record["text"].encode()
    after = checksums_of(read(save("a", data.replace(text, text[::-1]))))
    assert [old == new for old, new in zip(before, after, strict=True)] == [
        number < 400 for number in range(1000)
    ]


def test_checksums_of_lines_depend_on_neither_cuts_nor_what_follows(save, monkeypatch):
    whole = checksums_of(formats.jsonl(save("a", b"1\n\n23\n4\n5\n")))
    monkeypatch.setattr(files, "_READ_BYTES", 3)
    assert checksums_of(formats.jsonl(save("a", b"1\n\n23\n4"))) == whole[:3]
    assert checksums_of(formats.jsonl(save("a", b"12\n\n3\n4\n")))[2] != whole[2]


def test_a_bad_line_is_reported_between_two_blocks(save, as_loader):
    skipped = as_loader()
    blocks = formats.jsonl(save("a", b"1\n2\n?\n?\n3\n?\n")).blocks(0)
    assert [(*block[:2], len(skipped)) for block in blocks] == [(0, [1, 2], 0), (2, [3], 2)]
    assert len(skipped) == 3


@pytest.mark.parametrize("kind", ["parquet"], indirect=True)
def test_the_checksum_of_parquet_follows_its_footer(kind, save):
    read, make = kind
    found = [set(checksums_of(read(save("a", make(rows)[0])))) for rows in (600, 600, 601)]
    assert found[0] == found[1] != found[2]
    assert len(found[0]) == 1


@pytest.mark.parametrize(("value", "rows"), [(7, 1_000_000), ("x" * 4000, 5000)], ids=["n", "text"])
def test_blocks_of_parquet_are_sized_by_what_they_decode_to(value, rows, tmp_path):
    table = optional("pyarrow").table({"a": [value] * rows})
    optional("pyarrow.parquet").write_table(table, tmp_path / "a")
    sizes = [block.records.nbytes for block in formats.parquet(tmp_path / "a").blocks(0)]
    assert 2**20 < min(sizes[1:-1]) <= max(sizes) < 1.1 * 2**21


@pytest.mark.parametrize("start", [0, 499, 500, 9999, 10_000])
def test_small_and_empty_row_groups_share_blocks(start, tmp_path):
    table = optional("pyarrow").table({"n": range(10_000)})
    with optional("pyarrow.parquet").ParquetWriter(tmp_path / "a", table.schema) as writer:
        for first in range(0, 10_000, 100):
            writer.write_table(table.slice(first, 100))
            writer.write_table(table.slice(0, 0))
    blocks = list(formats.parquet(tmp_path / "a").blocks(start))
    found = [row["n"] for block in blocks for row in values_of(block)]
    assert found == list(range(start // 100 * 100, 10_000))
    assert [block.first for block in blocks] == [values_of(block)[0]["n"] for block in blocks]
    assert len(blocks) <= 2
