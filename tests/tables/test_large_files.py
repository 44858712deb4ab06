"""Dividing a file among ranks, seeking in it, counting its rows, and moving it."""

import gzip
import random
from unittest import mock

import pytest
from http_server import FileServer
from support import optional
from table_files import loader_of, numbers, resumed, small_sections, state_of, write

import dataworkers as dw
from dataworkers.core.state_format import sealed
from dataworkers.formats import json_lines
from dataworkers.sources import shard_deal

KINDS = ["parquet", "arrow", "csv", "jsonl"]
COUNT = 600
ALL = list(range(COUNT))


@pytest.fixture(autouse=True)
def large():
    with small_sections():
        yield


@pytest.fixture(params=KINDS)
def path(request, tmp_path):
    return write(tmp_path / "old" / f"a.{request.param}", {"n": ALL, "s": ["a,\nb"] * COUNT})


@pytest.mark.parametrize("splits", [None, 4])
def test_each_rank_has_a_span_and_names_its_true_rows(path, splits):
    found, draws = [], set()
    for rank in range(4):
        options = {"splits": splits, "map": lambda row: {**row, "draw": dw.rng().random()}}
        for batch, info in loader_of(dw.Shards(path), 64, rank, 4, **options).with_info():
            assert [origin.record for origin in info.origins] == numbers([batch])
            found += numbers([batch])
            draws |= set(batch["draw"])
        assert len(found) == pytest.approx((rank + 1) * COUNT / 4, abs=25)
    assert found == ALL and len(draws) == COUNT


@pytest.mark.parametrize(("files", "world"), [(2, 3), (3, 4), (5, 2)])
def test_several_large_files_give_each_row_once(files, world, tmp_path):
    for number in range(files):
        write(tmp_path / f"{number}.jsonl", {"n": ALL[number::files]})
    ranks = [loader_of(dw.Shards(tmp_path), 64, n, world, shuffle=True) for n in range(world)]
    assert sorted(n for loader in ranks for n in numbers(loader)) == ALL


@pytest.mark.parametrize("ranges", [True, False])
def test_a_span_on_a_server(ranges, tmp_path):
    optional("aiohttp")
    path = write(tmp_path / "a.csv", {"n": ALL})
    with FileServer(tmp_path) as server:
        server.ranges = ranges
        found = numbers(loader_of(dw.Shards([server.url("a.csv")]), 64, 1, 2))
    assert found == numbers(loader_of(dw.Shards(path), 64, 1, 2)) == ALL[found[0] :]


CELLS = ['"\n1,x\n"', '"\n"', '""', '"a""\n2,""b"', '5"', 'a"b"c', "x", '",\n3,"', '"""\n"']


@pytest.mark.parametrize("seed", range(12))
def test_no_cut_falls_within_quotes(seed, tmp_path):
    rng = random.Random(seed)
    cells = rng.sample(CELLS, 1 + seed % 3)
    path = tmp_path / "a.csv"
    path.write_text("n,s\n" + "".join(f"{n},{rng.choice(cells)}\n" for n in range(99)))
    with small_sections(24):
        records = dw.formats.csv(path, header=1)
        spans = [(low, low + 5) for low in range(0, records.measure().length, 5)]
        blocks = [block for span in spans for block in records.blocks(0, span=span)]
    assert [n for block in blocks for n in block.records["n"].to_pylist()] == ALL[:99]


def test_a_field_that_could_hide_a_cut_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text('n,s\n0,a\n1,"' + "2,b\n" * 99 + '"\n')
    with pytest.raises(ValueError, match="line 3, has a quote that is not closed within 128"):
        list(dw.formats.csv(tmp_path / "a.csv"))


@pytest.mark.parametrize("shuffle", [False, 32])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_resume_parses_little_of_what_was_delivered(suffix, shuffle, tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", {"n": ALL})
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    loader = loader_of(dw.Shards(f"{path}{suffix}"), 20, shuffle=shuffle)
    list(loader.steps(27))
    state, rest, parsed = state_of(loader), numbers(loader), []
    parse = json_lines._parse_plain
    monkeypatch.setattr(json_lines, "_parse_plain", lambda own: parsed.extend(own) or parse(own))
    assert numbers(resumed(loader, state)) == rest
    assert 60 <= len(parsed) < 130


def test_bad_lines_keep_their_numbers_in_a_span_and_after_a_resume(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join("?\n" if n in (200, 450) else f'{{"n": {n}}}\n' for n in ALL))
    with pytest.raises(ValueError, match=r"a\.jsonl, line 451,"):
        list(loader_of(dw.Shards(path), 16, 1, 2))
    loader = loader_of(dw.Shards(path), 16, 1, 2, max_skips=1)
    list(loader.steps(14))
    batch, info = next(iter(resumed(loader, state_of(loader)).with_info()))
    assert [origin.record for origin in info.origins] == numbers([batch]) > [500]


@pytest.mark.parametrize("world", [1, 2])
def test_a_resume_survives_a_move_but_not_a_change(path, world):
    loader = loader_of(dw.Shards(path.parent), 16, world - 1, world)
    list(loader.steps(15))
    state, rest = state_of(loader), numbers(loader)
    moved = path.parent.rename(path.parent.with_name("new"))
    for name in (moved, f"{moved}/../new/*", [f"file://{moved}/{path.name}"]):
        assert numbers(resumed(loader_of(dw.Shards(name), 16, world - 1, world), state)) == rest
    write(moved / path.name, {"n": [n ^ 1 for n in ALL], "s": ["a,\nc"] * COUNT})
    with pytest.raises(dw.StateError, match="not as it was"):
        resumed(loader_of(dw.Shards(moved), 16, world - 1, world), state).get()
    write(moved / f"b{path.suffix}", {"n": ALL})
    with pytest.raises(dw.StateError, match="files"):
        resumed(loader_of(dw.Shards(moved), 16, world - 1, world), state)


def test_a_url_may_be_signed_anew():
    def loader(pattern):
        return loader_of(dw.Shards([pattern.format(name) for name in "ab"], lambda _: range(9)), 4)

    first = loader("https://127.0.0.1/{}?key=1")
    first.get()
    assert len(list(resumed(loader("https://127.0.0.1/{}?key=2/3"), state_of(first)))) == 4
    with pytest.raises(dw.StateError, match="files"):
        resumed(loader("https://127.0.0.1/{}.old?key=1"), state_of(first))


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_state_that_has_whole_paths_and_no_divisions_goes_on(path, is_mixed):
    def ranks():
        source = dw.Mix({"a": dw.Shards(path)}) if is_mixed else dw.Shards(path)
        return [loader_of(source, 16, rank, 2) for rank in range(2)]

    with mock.patch.object(shard_deal, "SPAN_BYTES", 2**30):  # Ranks took the records in turn.
        loaders = ranks()
        found = [n for loader in loaders for n in numbers(loader.steps(5))]
        state = dw.merge_states(list(map(state_of, loaders)))
    del state["checksum"], state["progress"]["divisions"]
    state = sealed({**state, "data": [{"files": shard_deal.described([str(path)])}]}, 2)
    assert sorted(found + [n for one in ranks() for n in numbers(resumed(one, state))]) == ALL


@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize(("kind", "files"), [("parquet", 1), ("arrow", 3), ("parquet", 13)])
def test_len_is_exact(kind, files, last, tmp_path):
    for number in range(files):
        write(tmp_path / f"{number}.{kind}", {"n": range(200 // files + 7 * number)}, 20)
    ranks = [loader_of(dw.Shards(tmp_path), 16, n, 2, last=last, shuffle=True) for n in range(2)]
    for _ in range(2):
        assert list(map(len, ranks)) == [sum(1 for _ in loader) for loader in ranks]


def test_there_is_no_len_where_rows_are_unknown(tmp_path):
    def expand(row):
        yield row

    shards = dw.Shards(write(tmp_path / "a.parquet", {"n": ALL}))
    stream = dw.Shards(write(tmp_path / "a.arrows", {"n": ALL}))
    for source, options in [
        (dw.Shards(["absent.csv"]), {}),
        (stream, {}),
        (shards, {"map": expand}),
    ]:
        with pytest.raises(TypeError, match="no len"):
            len(loader_of(source, **options))


def test_a_file_that_cannot_be_measured_is_named(tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match=r"a\.parquet is truncated"):
        dw.Loader(dw.Shards(tmp_path), 4, shard=(0, 2), last="keep").get()
