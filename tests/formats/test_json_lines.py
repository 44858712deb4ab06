import gzip
import json
import math
import tracemalloc

import pytest
from support import optional

from dataworkers import formats
from dataworkers.formats import lines as line_files

BOM = b"\xef\xbb\xbf"
RECORDS = [{"text": "caf\u00e9\u2028\u0085\ufeff"}, {"text": "two\nlines"}, {"n": [1, 2.5, None]}]
A, B, C = (json.dumps(record, ensure_ascii=False).encode() for record in RECORDS)


@pytest.mark.parametrize("read_bytes", [1, 7, 2**18])
@pytest.mark.parametrize(
    "layout",
    [
        b"%b\n%b\n%b\n",
        b"%b\n%b\n%b",
        b"%b\r\n%b\r\n%b\r\n",
        b"%b\r%b\r%b\r",
        b"\n\n%b\n \t\r\n  %b  \n%b\n\n ",
        BOM + b"%b\n" + BOM + b"%b\n%b\n" + BOM,
        b"%b" + BOM + b"%b%b",
    ],
)
def test_files_as_people_save_them(layout, read_bytes, save, monkeypatch):
    monkeypatch.setattr(line_files, "SECTION_BYTES", read_bytes)
    assert list(formats.jsonl(save("a.jsonl", layout % (A, B, C)))) == RECORDS


def test_joined_members_that_each_have_a_mark(codec, save):
    suffix, compress = codec
    data = compress(BOM + A + b"\r\n") + compress(BOM + B) + compress(BOM + C)
    assert list(formats.jsonl(save(f"a.{suffix}", data))) == RECORDS


def test_values_are_those_of_the_standard_library(save):
    lines = b'[{"a": 1}]\nnull\n"\\ud800"\n123456789012345678901234567890\n-Infinity\n[]\n'
    expected = [[{"a": 1}], None, "\ud800", 123456789012345678901234567890, -math.inf, []]
    assert list(formats.jsonl(save("a", lines))) == expected
    assert list(formats.jsonl(save("a", b"[1, 2]"))) == [[1, 2]]
    assert list(formats.jsonl(save("a", b""))) == []


ODD_LINES = [
    *(
        b"%d" % (sign * 2**bits + n)
        for sign in (1, -1)
        for bits in (63, 64, 200)
        for n in (-1, 0, 1)
    ),
    *b"NaN -Infinity 1e400 -1e400 1e-400 -0 -0.0 -0e0 1E2 5e-324 2.2250738585072011e-308".split(),
    *b"0.1000000000000000055511151231257827 9007199254740993.0 01 1. +1 [1,] nul".split(),
    *rb'"\ud800" "\udc00\ud800" "\ud83d\ude00" "\ud800a" "\u0000" "\/" "\x41"'.split(),
    *(b'"%b"' % text for text in (b"\0", b"\t", b"\x1f", b"\x7f", b"\xed\xa0\x80", b"\xc0\x80")),
    b'{"a": 1, "b": 2, "a": 3}',
    b"\x0c1",
    b"9" * 5000,
    b"[" * 200 + b"]" * 200,
    b"[" * 200_000 + b"]" * 200_000,
]


@pytest.mark.parametrize("line", ODD_LINES, ids=range(len(ODD_LINES)))
def test_msgspec_changes_no_value_and_accepts_no_more(line, save):
    optional("msgspec")
    records = formats.jsonl(save("a.jsonl", line + b"\n"))
    try:
        expected = json.loads(line.decode())
    except (ValueError, RecursionError):
        with pytest.raises(ValueError, match="line 1, is not"):
            list(records)
    else:
        assert repr(list(records)) == repr([expected])  # This tells 0 from 0.0 and -0.0.


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1', "not valid JSON"),
        (b"{'a': 1}", "not valid JSON"),
        (b"1 2", "not valid JSON"),
        (b'{"a": 1},', "not valid JSON"),
        (b"[" * 200_000, "not valid JSON"),
        (b'"caf\xe9"', "not UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_and_can_be_skipped(line, cause, save, as_loader):
    path = save("a.jsonl", b"1\n\n" + line + b"\n2\n")
    records = formats.jsonl(path)
    assert next(records) == 1
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3, is {cause}.*max_skips") as caught:
        next(records)
    skipped = as_loader()
    assert list(formats.jsonl(path)) == [1, 2]
    assert [str(error) for error in skipped] == [str(caught.value)]


def test_half_a_last_line_is_a_truncated_file_unless_it_is_compressed(save, as_loader):
    skipped = as_loader()
    for length in range(1, len(A)):
        with pytest.raises(ValueError, match=r"a\.jsonl is truncated.*line 2"):
            list(formats.jsonl(save("a.jsonl", b"1\n" + A[:length])))
    assert skipped == []
    assert list(formats.jsonl(save("a.gz", gzip.compress(b"1\n" + A[:5])))) == [1]
    assert len(skipped) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(RECORDS), "one JSON array"),
        (json.dumps(RECORDS) + "\n\n", "one JSON array"),
        ("\ufeff\n" + json.dumps(RECORDS, indent=2), "a JSON array over several lines"),
        ('[{"a": 1},\n{"a": 2}]\n', "a JSON array over several lines"),
        (json.dumps(RECORDS[0], indent=2), "pretty-printed JSON"),
    ],
)
def test_other_json_is_refused_as_a_whole(text, cause, save, as_loader):
    skipped = as_loader()
    with pytest.raises(ValueError, match=f"a.json is {cause}, not JSON Lines"):
        next(formats.jsonl(save("a.json", text.encode())))
    assert skipped == []


def test_the_limit_on_a_line_is_exact(save, monkeypatch):
    monkeypatch.setattr(line_files, "MAX_LINE_BYTES", 20)
    monkeypatch.setattr(line_files, "SECTION_BYTES", 8)
    assert list(formats.jsonl(save("a", b"1" * 20 + b"\n"))) == [int("1" * 20)]
    with pytest.raises(ValueError, match="line 1, is longer than the limit of 20 bytes"):
        list(formats.jsonl(save("a", b"1" * 21 + b"\n")))


def test_a_huge_line_is_refused_without_being_loaded(save, monkeypatch):
    monkeypatch.setattr(line_files, "MAX_LINE_BYTES", 2**21)
    path = save("a.gz", gzip.compress(b"1\n") + gzip.compress(b"7" * 2**22) * 100)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"a\.gz, line 2, is longer"):
            list(formats.jsonl(path))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("first", [b"0", '"\u00e9"'.encode()])
@pytest.mark.parametrize(
    "lines", [b"[1\n2]\n", b"1,2,3\n[4\n5]\n", b'"a\nb"\n', b"1,2\n", b"1]\n[2\n", b"1 2\n"]
)
def test_bad_lines_are_not_mended_by_their_neighbours(first, lines, save, as_loader):
    skipped = as_loader()
    assert list(formats.jsonl(save("a", first + b"\n" + lines))) == [json.loads(first)]
    assert len(skipped) == lines.count(b"\n")


def test_a_late_bad_line_has_its_own_number(save):
    with pytest.raises(ValueError, match="line 100001, is not valid"):
        list(formats.jsonl(save("a", b"12345\n" * 100_000 + b"?\n")))
