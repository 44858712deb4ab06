import gzip
import os
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import fsspec
import pytest
from http_server import Fault, FileServer, flaky, in_turn
from support import optional, run_script, until

import dataworkers as dw
from dataworkers import formats
from dataworkers.core.retries import pause_before_retry
from dataworkers.formats import web
from dataworkers.formats.listing import list_files

aiohttp = optional("aiohttp")

NUMBERS = list(range(1000))
LINES = "".join(f"{number}\n" for number in NUMBERS).encode()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("dataworkers.core.retries._FIRST_PAUSE", 0.0)


@pytest.fixture
def server(tmp_path, save):
    save("a.jsonl", LINES)
    with FileServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["b[1]", "b[1].gz"])
@pytest.mark.parametrize("kind", ["jsonl", "tar"], indirect=True)
def test_a_flaky_server_gives_the_same_records(kind, name, ranges, server, save, as_loader):
    read, make = kind
    data, records = make(300, size=400)
    save(name, gzip.compress(data) if name.endswith(".gz") else data)
    server.faults, server.ranges = flaky, ranges
    skipped = as_loader(retries=4)
    assert list(read(server.url(f"{name}?key=a::b*"))) == records
    assert skipped == []


@pytest.mark.parametrize("kind", ["parquet"], indirect=True)
def test_parquet_without_ranges_needs_a_cache(kind, server, save):
    read, make = kind
    data, records = make(300)
    save("b", data)
    server.ranges = False
    with pytest.raises(ValueError, match="Put simplecache:: before the URL"):
        next(read(server.url("b")))
    assert list(read("simplecache::" + server.url("b"))) == records


def test_a_read_goes_on_from_the_byte_where_it_broke(server, as_loader):
    server.faults = in_turn(Fault(cut_after=5, stall=True), Fault(status=503), Fault(cut_after=0))
    as_loader(retries=2)
    records = formats.jsonl(server.url("a.jsonl"))
    first = next(records)
    server.drop_connections()
    assert [first, *records] == NUMBERS
    assert [request.range for request in server.requests] == [None] + ["bytes=5-"] * 3
    assert server.bytes_sent == len(LINES)


@pytest.mark.parametrize(
    ("fault", "expected", "requests"),
    [
        (Fault(status=404), FileNotFoundError, 1),
        (Fault(status=401), PermissionError, 1),
        (Fault(status=403), PermissionError, 1),
        (Fault(status=400), ValueError, 1),
        (Fault(status=429), OSError, 3),
        (Fault(status=503), OSError, 3),
        (Fault(cut_after=0), ConnectionError, 3),
    ],
)
def test_which_failures_are_tried_again(kind, fault, expected, requests, server, as_loader):
    server.faults = lambda *_: fault
    as_loader(retries=2)
    with pytest.raises(expected, match=r"a\.jsonl") as caught:
        list(kind[0](server.url("a.jsonl?key=secret")))
    assert (type(caught.value), len(server.requests)) == (expected, requests)
    assert "secret" not in str(caught.value)


def test_a_retry_waits_for_as_long_as_the_server_asks(server):
    server.faults = in_turn(Fault(status=429, headers=(("retry-after", "7"),)))
    with pytest.raises(OSError, match="429") as caught:
        next(formats.jsonl(server.url("a.jsonl")))
    assert pause_before_retry(pickle.loads(pickle.dumps(caught.value)), 1, 1) == 7


@pytest.mark.parametrize("kind", ["jsonl", "tar"], indirect=True)
def test_records_that_have_arrived_are_not_held_back(kind, server, save):
    read, make = kind
    data, records = make(300)
    save("b", data)
    server.faults = in_turn(Fault(cut_after=len(data) // 10, stall=True))
    assert list(islice(read(server.url("b")), 20)) == records[:20]
    assert len(server.requests) == 1


@pytest.mark.parametrize("where", ["process", "fork"])
def test_the_settings_of_fsspec_reach_worker_processes(where, server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer x"}})
    monkeypatch.setitem(fsspec.config.conf, "other", {"not to be pickled": lambda: None})
    shards = dw.Shards([server.url("a.jsonl")], formats.jsonl)
    with dw.Loader(shards, 1000, workers=1, backend=where) as loader:
        assert loader.get().tolist() == NUMBERS
    assert {request.headers.get("Authorization") for request in server.requests} == {"Bearer x"}


def test_the_log_shows_no_key_of_a_cached_url(server, save, caplog):
    save("b", b"1\n?\n")
    shards = dw.Shards(["simplecache::" + server.url("b?token=secret")], formats.jsonl)
    loader = dw.Loader(shards, 1, workers=0, max_skips=1)
    assert len(list(loader)) == 1
    assert "line 2" in caplog.text
    assert "secret" not in caplog.text


def test_a_failure_inside_a_decoder_keeps_its_type(kind, server, save, as_loader):
    read, make = kind
    data = make(300)[0]
    save("b.gz", data if read is formats.parquet else gzip.compress(data))
    server.faults = lambda _, number: Fault(status=403) if number else Fault(cut_after=10)
    as_loader(retries=1)
    with pytest.raises(PermissionError, match="403"):
        list(read(server.url("b.gz")))


@pytest.mark.parametrize("chain", ["simplecache::", "zip://a.jsonl::"])
def test_a_chain_of_urls_shows_no_key(chain, server):
    shards = dw.Shards([chain + server.url("absent?key=secret")], formats.jsonl)
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        list(dw.Loader(shards, 1, workers=0))
    assert "secret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_body_that_is_always_cut_is_never_a_short_read(ranges, server, as_loader):
    server.ranges = ranges
    server.faults = lambda path, number: Fault(cut_after=0 if ranges and number else 20)
    as_loader(retries=2)
    with pytest.raises(ConnectionError, match=r"a\.jsonl failed"):
        list(formats.jsonl(server.url("a.jsonl")))


def test_a_silent_server_times_out(server, monkeypatch):
    monkeypatch.setattr(web, "SILENCE_SECONDS", 0.1)
    monkeypatch.setitem(fsspec.config.conf, "http", {"block_size": 1})  # so as to get a new session
    server.faults = lambda *_: Fault(cut_after=0, stall=True)
    with pytest.raises(ConnectionError, match=r"a\.jsonl fell silent"):
        next(formats.jsonl(server.url("a.jsonl")))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_slow_reader_that_is_hung_up_on_needs_no_retries(ranges, server):
    server.faults, server.ranges = in_turn(Fault(cut_after=101, stall=True)), ranges
    records = formats.jsonl(server.url("a.jsonl"))
    first = next(records)
    server.drop_connections()
    assert [first, *records] == NUMBERS


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_a_file_that_is_replaced_is_not_spliced(header, server, save):
    server.version_header = header
    server.faults = in_turn(Fault(cut_after=100, stall=True))
    records = formats.jsonl(server.url("a.jsonl"))
    next(records)
    os.utime(save("a.jsonl", LINES.replace(b"1", b"2")), (0, 0))
    server.drop_connections()
    with pytest.raises(ValueError, match=r"a\.jsonl changed on the server"):
        list(records)


@pytest.mark.parametrize("ranges", [True, False])
def test_an_empty_file(ranges, server, save):
    server.ranges = ranges
    save("empty", b"")
    assert list(formats.jsonl(server.url("empty"))) == []


def test_a_dropped_reader_hangs_up(server, save, no_gc):
    save("large", (b'"' + b"x" * 1000 + b'"\n') * 20_000)
    records = formats.jsonl(server.url("large"))
    next(records)
    assert server.connections
    del records
    until(lambda: not server.connections)


def test_many_shards_can_be_open_at_once(server):
    server.faults = lambda *_: Fault(cut_after=100, stall=True)
    readers = [formats.jsonl(server.url("a.jsonl")) for _ in range(110)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(next, readers)) == [0] * 110


def test_only_the_wanted_columns_are_fetched(server, tmp_path):
    table = optional("pyarrow").table({"n": NUMBERS, "data": [os.urandom(2000) for _ in NUMBERS]})
    optional("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    assert list(formats.parquet(server.url("a.parquet"), ["n"])) == [{"n": n} for n in NUMBERS]
    assert server.bytes_sent < 200_000


def test_the_settings_of_fsspec_apply(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer x"}})
    assert list(formats.jsonl(server.url("a.jsonl"))) == NUMBERS
    assert server.requests[0].headers["Authorization"] == "Bearer x"


def test_a_timeout_that_is_set_for_the_session_applies(server, monkeypatch):
    timeout = aiohttp.ClientTimeout(sock_read=0.02)
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"timeout": timeout}})
    server.faults = lambda *_: Fault(cut_after=0, stall=True)
    with pytest.raises(ConnectionError, match="fell silent"):
        next(formats.jsonl(server.url("a.jsonl")))


def test_a_signed_url_is_sent_as_it_is(server, save):
    signed = "a.jsonl?type=text%2Fplain&signature=a%7Eb%3a"
    server.faults = in_turn(Fault(status=302, headers=(("Location", f"/{signed}&hop=2"),)))
    assert list(formats.jsonl(server.url(signed))) == NUMBERS
    assert [request.target for request in server.requests] == [f"/{signed}", f"/{signed}&hop=2"]
    server.faults = in_turn()
    save("\u00e9 100%", b"1\n")
    assert list(formats.jsonl(server.url("\u00e9 100%"))) == [1]


def test_an_answer_that_is_not_http_shows_no_key(server):
    server.faults = lambda *_: Fault(status=200, headers=(("not a name", ""),))
    with pytest.raises(ConnectionError, match=r"a\.jsonl") as caught:
        next(formats.jsonl(server.url("a.jsonl?key=secret [1]")))
    assert "secret" not in str(caught.value)


def test_a_fork_reads_on_its_own_and_leaves_the_parent_alone(server, save):
    save("large", (b'"' + b"x" * 1000 + b'"\n') * 10_000)
    result = run_script(f"""
        import gc, warnings
        from dataworkers import formats
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside a thread
        records = formats.jsonl({server.url("large")!r})
        next(records)
        if not os.fork():
            del records
            gc.collect()
            print(sum(formats.jsonl({server.url("a.jsonl")!r})), flush=True)
            os._exit(0)
        os.wait()
        print(len(list(records)))
        left_open = formats.jsonl({server.url("large")!r})
        next(left_open)
    """)
    assert (result.stdout.split(), result.stderr) == ([str(sum(NUMBERS)), "9999"], "")
    assert len(server.requests) == 3


@pytest.mark.parametrize("faults", [in_turn(), flaky])
def test_listing(faults, server, save):
    for name in ("d/b.jsonl", "d/a 1.jsonl", "d/c[1].txt", "d/.hidden", "d/sub/e.jsonl"):
        save(name, b"1\n")
    server.faults = faults

    def found(pattern):
        return [url.removeprefix(server.url()) for url in list_files(server.url(pattern))]

    assert found("d") == found("d/") == [*found("d/*.*"), "d/sub/e.jsonl"]
    assert found("d/*.*") == ["d/a%201.jsonl", "d/b.jsonl", "d/c%5B1%5D.txt"]
    assert found("*/[ab]*.jsonl") == ["d/a%201.jsonl", "d/b.jsonl"]
    assert found("**/[be].jsonl") == ["d/b.jsonl", "d/sub/e.jsonl"]
    assert found("d/c[1].txt") == ["d/c[1].txt"]
    assert found("a.jsonl?key=*") == ["a.jsonl?key=*"]
    for pattern in ("d/*.tar", "absent", "absent/*"):
        with pytest.raises(FileNotFoundError, match="found no files"):
            found(pattern)


def test_the_links_of_an_index_page(server):
    page = b"""
        <a href=a>a</a> <A data-href="no" HREF='b&amp;c'>b</A> <!-- <a href="gone"> -->
        <a href="/k%3d1/d#top">d</a> <a href="?sort=name"></a> <a href="/k=2/e"></a> <a name="f">
        <a href="it's"></a> <a href="http_logs"></a>
    """
    server.faults = lambda *_: Fault(200, headers=(("Content-Type", "text/html"),), body=page)
    assert list_files(server.url("k=1/")) == [
        server.url(f"k=1/{name}") for name in ("a", "b&c", "d", "http_logs", "it's")
    ]


@pytest.mark.parametrize("status", [404, 503])
def test_a_listing_that_fails_is_not_taken_for_an_empty_one(status, server, save):
    save("d/b.jsonl", b"1\n")
    server.faults = lambda path, number: Fault(status) if path == "d/" else None
    with pytest.raises(OSError, match="d/ was not found" if status == 404 else "503"):
        list_files(server.url("**/*.jsonl"))
