"""JSON arrays, text, and Arrow's own files."""

import pytest
from support import optional

from dataworkers import formats
from dataworkers.formats.tables import by_extension, read_table


@pytest.mark.parametrize("data", [b'\xef\xbb\xbf [{"a": 1},\n{"b": 2}]', b'{"a": 1}\n{"b": 2}\n'])
def test_json_is_an_array_or_lines(data, save):
    assert list(by_extension(path := save("a.json", data))) == [{"a": 1}, {"b": 2}]
    optional("pyarrow")
    assert read_table(path).to_pydict() == {"a": [1, None], "b": [None, 2]}


def test_a_cut_array_is_named(save):
    with pytest.raises(ValueError, match=r"a\.json is not one JSON array"):
        list(formats.json(save("a.json", b'[{"a": 1},')))


def test_one_line_that_is_a_list_is_a_record(save):
    assert list(formats.jsonl(save("a.jsonl", b'[{"a": 1}]\n'))) == [[{"a": 1}]]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_has_a_record_for_each_line(end, save):
    lines = ["é \u2028", "", " b"]
    assert list(formats.text(save("a", f"\ufeff{end.join(lines)}".encode()))) == lines
    assert list(formats.text(save("a", f"{end.join(lines)}{end}".encode()))) == lines


def test_text_that_is_not_utf8(save):
    with pytest.raises(ValueError, match=r"a\.txt, line 2, is not UTF-8"):
        list(formats.text(save("a.txt", b"a\n\xff\n")))


@pytest.mark.parametrize("writer", ["new_file", "new_stream"])
def test_an_arrow_file_that_is_cut_is_named(writer, save):
    pa = optional("pyarrow")
    table, sink = pa.table({"n": [1, 2], "s": ["a", "b"]}), pa.BufferOutputStream()
    with getattr(pa.ipc, writer)(sink, table.schema) as file:
        file.write_table(table, 1)
    data = sink.getvalue().to_pybytes()
    assert list(formats.arrow(save("a", data), ["s"])) == [{"s": "a"}, {"s": "b"}]
    for cut in range(0, len(data), 8):
        with pytest.raises(ValueError, match=r"a\.arrow is truncated or damaged"):
            list(formats.arrow(save("a.arrow", data[:cut])))


def test_encrypted_parquet_is_not_called_damaged(save):
    optional("pyarrow")
    with pytest.raises(ValueError, match=r"a\.parquet is encrypted"):
        list(formats.parquet(save("a.parquet", b"PARE" + bytes(20) + b"\4\0\0\0PARE")))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_data_frame_is_not_taken_for_one_record(orient, save):
    data = optional("pandas").DataFrame({"a": [1, 2], "b": 3}).to_json(orient=orient).encode()
    with pytest.raises(ValueError, match=r'a\.json is a whole table.*orient="records"'):
        list(formats.json(path := save("a.json", data)))
    assert len(list(formats.jsonl(path))) == 1
    assert len(list(formats.json(save("b.json", data + b"\n" + data)))) == 2
