import bz2
import gzip
import io
import json
import lzma
import random
import sys
import tarfile

import pytest
from support import optional

from dataworkers import formats
from dataworkers.core.scope import Reading, Scope, current


@pytest.fixture
def as_loader():
    """Call it to read on a loader's terms. It returns the list of the errors that are skipped."""

    def begin(retries=0):
        skipped = []
        current.scope = Scope(0, 0, 0)
        current.scope.reading = Reading(retries, skipped.append)
        return skipped

    yield begin
    current.scope = None


@pytest.fixture
def save(tmp_path):
    def save(name, data):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    return save


@pytest.fixture(params=["gz", "bz2", "xz", "zst"])
def codec(request):
    """A suffix, and the function that compresses so."""
    if request.param == "zst":
        return "zst", optional(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        ).compress
    return request.param, {"gz": gzip, "bz2": bz2, "xz": lzma}[request.param].compress


@pytest.fixture(params=["jsonl", "tar", "parquet"])
def kind(request):
    """A reader, and a function that gives the bytes and the records of a shard for it."""
    if request.param == "parquet":
        optional("pyarrow")

    def make(count, first=0, size=100):
        texts = {
            n: random.Random(n).randbytes(size // 2).hex() for n in range(first, first + count)
        }
        records = [{"n": n, "text": text} for n, text in texts.items()]
        if request.param == "jsonl":
            return "".join(json.dumps(record) + "\n" for record in records).encode(), records
        buffer = io.BytesIO()
        if request.param == "parquet":
            table = optional("pyarrow").Table.from_pylist(records)
            optional("pyarrow.parquet").write_table(table, buffer, row_group_size=count // 2 + 1)
            return buffer.getvalue(), records
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for n, text in texts.items():
                member = tarfile.TarInfo(f"{n}.txt")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        return buffer.getvalue(), [{"__key__": str(n), "txt": t.encode()} for n, t in texts.items()]

    return getattr(formats, request.param), make
