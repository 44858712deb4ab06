"""`hf://`, against a Hub on loopback."""

import json
import os

import fsspec
import pytest
from http_server import Fault, FileServer
from support import optional

from dataworkers import formats
from dataworkers.formats.listing import list_files

optional("aiohttp"), optional("huggingface_hub")

FILES = "datasets/me/data/resolve/main"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server of one repository. Its `on_file` is the fault for the first request for a file."""

    def answer(path, number):
        if not path.startswith("api/"):
            return None if number else server.on_file
        found = {"id": "me/data"}
        if "/tree/" in path:
            found = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0"}
                for file in (tmp_path / FILES).iterdir()
            ]
        return Fault(200, body=json.dumps(found).encode())

    with FileServer(tmp_path, answer) as server:
        server.on_file = None
        options = {"endpoint": server.url().rstrip("/"), "token": "hf_x"}
        monkeypatch.setitem(fsspec.config.conf, "hf", options)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        # Telemetry could make the client ask the real Hub.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def test_many_shards_take_one_listing(kind, hub, save):
    read, make = kind
    expected = []
    for shard in range(40):
        data, records = make(2, first=2 * shard)
        save(f"{FILES}/part {shard:02}", data)
        expected += records
    urls = list_files("hf://datasets/me/data/part*")
    assert [record for url in urls for record in read(url)] == expected
    asked = [request.path for request in hub.requests if request.path.startswith("api/")]
    assert len([path for path in asked if "/tree/" in path]) == 1
    assert len(asked) <= 3
    assert {request.headers["authorization"] for request in hub.requests} == {"Bearer hf_x"}


def test_a_file_that_is_replaced_is_not_spliced(hub, save):
    save(f"{FILES}/a", b"1\n" * 500)
    hub.on_file = Fault(cut_after=100, stall=True)
    records = formats.jsonl("hf://datasets/me/data/a")
    next(records)
    os.utime(save(f"{FILES}/a", b"2\n" * 500), (0, 0))
    hub.drop_connections()
    with pytest.raises(ValueError, match="hf://datasets/me/data/a changed on the server"):
        list(records)
