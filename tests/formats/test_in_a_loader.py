import gzip

import pytest
from http_server import FileServer, flaky
from support import lists, optional, rows

import dataworkers as dw
from dataworkers import formats


def number_of(record):
    return int(record["n"] if "n" in record else record["__key__"])


def batches(files, read, **options):
    with dw.Loader(dw.Shards(files, read), 8, map=number_of, seed=1, **options) as loader:
        return lists(loader)


@pytest.mark.parametrize("where", ["thread", "process", "fork"])
def test_a_flaky_server_gives_the_same_batches_as_the_disk(kind, where, save, tmp_path):
    optional("aiohttp")
    read, make = kind
    paths = [save(f"{shard}", make(40, first=40 * shard)[0]) for shard in range(2)]
    expected = batches(paths, read, workers=0, shuffle=10)
    assert sorted(number for batch in expected for number in batch) == list(range(80))
    with FileServer(tmp_path, flaky) as server:
        urls = [server.url(path.name) for path in paths]
        assert batches(urls, read, workers=2, backend=where, shuffle=10, retries=4) == expected


@pytest.mark.parametrize("prefix", ["", "simplecache::"])
def test_forks_read_from_a_server_that_the_parent_has_used(kind, prefix, save, tmp_path):
    optional("aiohttp")
    read, make = kind
    for shard in range(2):
        save(f"{shard}", make(40, first=40 * shard)[0])
    with FileServer(tmp_path) as server:
        urls = [prefix + url for url in dw.Shards(server.url("*"), read).files]
        half_read = read(urls[0])
        next(half_read)
        found = batches(urls, read, workers=2, backend="fork")
        assert sorted(number for batch in found for number in batch) == list(range(80))
        assert len(list(half_read)) == 39


def test_a_folder_on_a_server(save, tmp_path):
    optional("aiohttp")
    for number in range(3):
        save(f"{number}.jsonl.gz", gzip.compress(b'{"n": %d}\n' % number))
    with FileServer(tmp_path) as server:
        assert batches(server.url("*.jsonl.gz"), formats.jsonl, splits=1) == [[0, 1, 2]]


@pytest.mark.parametrize("where", ["thread", "fork"])
def test_a_bad_line_is_skipped_under_max_skips(where, save):
    shards = dw.Shards([save("a.jsonl", b"1\n{oops\n2\n3\n")], formats.jsonl)
    with dw.Loader(shards, 2, workers=1, backend=where, max_skips=1) as loader:
        assert rows(loader) == [1, 2, 3]
    with (
        dw.Loader(shards, 2, workers=1, backend=where) as loader,
        pytest.raises(ValueError, match=r"a\.jsonl, line 2"),
    ):
        rows(loader)


def test_a_truncated_shard_is_never_skipped(save):
    shards = dw.Shards([save("a.gz", gzip.compress(b"1\n2\n")[:-3])], formats.jsonl)
    with (
        dw.Loader(shards, 2, max_skips=10, retries=2) as loader,
        pytest.raises(ValueError, match=r"a\.gz is truncated"),
    ):
        rows(loader)


@pytest.mark.parametrize("pattern", ["*", "*.jsonl"])
@pytest.mark.parametrize("place", ["server", "store"])
def test_a_folder_that_a_url_matches_is_refused(place, pattern, save, tmp_path):
    optional("aiohttp")
    save("a.jsonl", b'{"n": 0}\n'), save("b.jsonl/part-0.jsonl", b'{"n": 1}\n')
    with FileServer(tmp_path) as server:
        root = server.url("") if place == "server" else f"file://{tmp_path}/"
        assert batches(root + "**/*", formats.jsonl, splits=1) == [[0, 1]]
        assert batches(root, formats.jsonl, splits=1) == [[0, 1]]
        assert batches([root + "b.jsonl/", root + "a*"], formats.jsonl, splits=1) == [[1, 0]]
        with pytest.raises(IsADirectoryError, match=r"the folder b\.jsonl, whose files would be"):
            batches(root + pattern, formats.jsonl)


def test_parquet_is_not_skipped_as_bad_lines_of_json(save):
    shards = dw.Shards([save("a.parquet", b"PAR1\x15\xff\n" * 9)], formats.jsonl)
    with pytest.raises(ValueError, match=r"Read it with formats\.parquet"):
        list(dw.Loader(shards, 2, max_skips=99))


def test_a_glob_in_a_list_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        batches([tmp_path / "*.jsonl"], lambda file: formats.jsonl(file))
    assert "a glob in a list is not expanded" in str(caught.value.__notes__)
