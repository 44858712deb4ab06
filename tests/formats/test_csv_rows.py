"""CSV as spreadsheets and loggers save it."""

import gzip

import pytest
from support import optional

from dataworkers import formats
from dataworkers.formats.tables import by_extension, read_table

optional("pyarrow")

ROWS = [
    {"id": "007", "note": "a\nb", "x": 1.5, "n": 1},
    {"id": "120", "note": "é", "x": -2, "n": 2},
]
CLEAN = 'id,note,x,n\n007,"a\nb",1.5,1\n120,é,-2,2\n'
SAVED = {
    "clean": CLEAN,
    "mark": "\ufeff" + CLEAN,
    "no last break": CLEAN.rstrip(),
    "CRLF": CLEAN.replace("\n", "\r\n").replace("a\r", "a"),
    "CR": CLEAN.replace("\n", "\r").replace("a\r", "a\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "blank rows": "\n" + CLEAN.replace("\n120", "\n,,,\n\n  \n120") + ",,,\n,,,",
    "title": "Sales, by day\n\n" + CLEAN,
    "padded title": "Sales,,,\nExported,today,,\n" + CLEAN,
    "comments": "sep=,\n# logger 7\n" + CLEAN,
    "last delimiter": 'id,note,x,n,\n007,"a\nb",1.5,1,\n120,é,-2,2,\n',
    "all quoted": '"id","note","x","n"\n"007","a\nb","1.5","1"\n"120","é","-2","2"\n',
}


@pytest.mark.parametrize("way", SAVED)
def test_it_gives_the_rows_of_the_clean_file(way, save):
    assert list(by_extension(save("A.CSV", SAVED[way].encode()))) == ROWS


def test_compression_and_columns(save):
    path = save("a.Tsv.GZ", gzip.compress(SAVED["tabs"].encode()))
    assert read_table(path).to_pylist() == ROWS
    assert read_table(path, ["n", "id"]).to_pydict() == {"n": [1, 2], "id": ["007", "120"]}


@pytest.mark.parametrize(
    ("data", "cause", "options", "last"),
    [
        (b"a;b\n1,234;x\n", "line 2, has '1,234'.*decimal=", {"decimal": ","}, [1.234, "x"]),
        (b'a,b\n"1,5",x\n', "line 2, has '1,5'.*types=", {"types": {"a": "string"}}, ["1,5", "x"]),
        (b"a,b;c\n1,5;2\n", "both ',' and ';'.*delimiter=", {"delimiter": ";"}, [1.5, 2]),
        (b"1,2.5\n3,4.5\n", "line 1 .* names=", {"names": ["a", "b"]}, [3, 4.5]),
        (
            b"north,2024-01-01,1.5\n",
            "line 1 .* names=",
            {"names": ["a", "b", "c"], "types": {"b": "string"}},
            ["north", "2024-01-01", 1.5],
        ),
        (b"x,0,1\ny,1,1\n", "line 1 .* names=", {"names": ["a", "b", "c"]}, ["y", 1, 1]),
        (b"1/2/24,x\n2/2/24,y\n", "line 1 .* names=", {"names": ["a", "b"]}, ["2/2/24", "y"]),
        (b"ham,x\nspam,y\nham,z\n", "line 1 .* names=", {"names": ["a", "b"]}, ["ham", "z"]),
        (b"gene,17,4\nx,1,2\n", "line 1 .* header=", {"header": 1}, ["x", 1, 2]),
        (b"t\n1,5\n2,25\n", "line 2 .* decimal=", {"delimiter": ";", "decimal": ","}, [2.25]),
        (b"t\n1\n2\n3,5\n", "line 4, .* decimal=", {"delimiter": ";", "decimal": ","}, [3.5]),
        (b"a;b\nx;1.234\ny;987\n", "line 2, .* decimal=", {"decimal": "."}, ["y", 987]),
        (b"Title\na,b\nx,y\n", "line 2 .* header=", {"header": 2}, ["x", "y"]),
        (b"a\nx;y\nz;w\n", "line 2 .* delimiter=", {"delimiter": ","}, ["z;w"]),
        (b"a,b\ns,V\n" + b"1,2\n" * 5, "line 1 .*", {"header": 2, "names": ["a", "b"]}, [1, 2]),
        (b"a,a\n1,2\n", "several columns", {"header": 1, "names": ["a", "b"]}, [1, 2]),
        ("a\né\n".encode("cp1252"), "not UTF-8.*encoding=", {"encoding": "cp1252"}, ["é"]),
        ("a\né\n".encode("utf-16"), "not UTF-8.*encoding=", {"encoding": "utf-16"}, ["é"]),
    ],
)
def test_a_doubt_is_an_error_that_names_the_option(data, cause, options, last, save):
    with pytest.raises(ValueError, match=cause):
        list(formats.csv(path := save("a.csv", data)))
    assert list(list(formats.csv(path, **options))[-1].values()) == last


@pytest.mark.parametrize(
    ("usual", "late", "kind", "value"),
    [("1", "0.5", "float64", 0.5), ("1", "007", "string", "007"), ("", "x", "string", "x")],
)
def test_a_type_that_shows_late(usual, late, kind, value, save):
    text = 'a,b\n\n"two\nlines",' + f"{usual}\n" + f"{'x' * 1000},{usual}\n" * 1100 + f"x,{late}\n"
    path = save("a.csv", text.encode())
    with pytest.raises(ValueError, match=rf"a\.csv, line 1105, has '{late}' in the col.*types="):
        list(formats.csv(path))
    assert list(formats.csv(path, types={"b": kind}))[-1]["b"] == value
    assert read_table(path)["b"][-1].as_py() == value


def test_long_ids_are_not_rounded(save):
    assert list(formats.csv(save("a", b"id\n%d\n" % (2**64 + 1)))) == [{"id": str(2**64 + 1)}]


def test_a_row_is_blank_only_if_all_its_cells_are(save):
    assert list(formats.csv(save("a", b"a,b\n,1\n,\n2,3\n"), ["a"])) == [{"a": None}, {"a": 2}]


@pytest.mark.parametrize(
    ("end", "cause"), [(b"5", "does not fit the header"), (b'5,"cut\nshort', "has a quote that")]
)
def test_a_cut_file_is_named(end, cause, save):
    with pytest.raises(ValueError, match=rf"a\.csv, line 5, {cause}"):
        list(formats.csv(save("a.csv", b"a,b\n1,x\n\n3,y\n" + end)))


@pytest.mark.parametrize("data", [b"", b"\n", b"a,b", b"a,b\n,\n"])
def test_no_rows(data, save):
    assert list(formats.csv(save("a", data))) == []


@pytest.mark.parametrize("options", [{"columns": ["c"]}, {"types": {"c": "int8"}}])
def test_an_unknown_column(options, save):
    with pytest.raises(ValueError, match=r"has no column 'c'; its columns are \['a', 'b'\]"):
        list(formats.csv(save("a", b"a,b\n1,2\n"), **options))


@pytest.mark.parametrize(
    "text",
    [
        "land,2019,2020\nx,1,2",
        "id,17,4\n9,1,2",
        "land,2024-01-31,2024-02-29\nx,1,2",
        ",0,1\n0,0,1",
        "0,1,2,label\n0,1,2,x",
        "kind,n\nkind,1",
    ],
)
def test_names_that_look_like_data(text, save):
    (row,) = formats.csv(save("a", text.encode()))
    assert ",".join(row) == text.split()[0]


@pytest.mark.parametrize("line", ["the river went on.", "if (x) {\n  y();\n  z();\n}"])
def test_long_cells_of_many_lines(line, save):
    text = "\n".join([line] * 2000)
    rows = [{"id": number, "text": text, "label": number % 2} for number in range(60)]
    data = "id,text,label\n" + "".join('{id},"{text}",{label}\n'.format(**row) for row in rows)
    assert list(formats.csv(save("a.csv", data.encode()))) == rows


def test_quotes_as_spark_escapes_them_are_refused(save):
    with pytest.raises(ValueError, match="line 3, escapes a quote by a backslash"):
        list(formats.csv(save("a.csv", b'id,text\n1,"C:\\"\n2,"he said \\"hi\\" to me"\n')))
