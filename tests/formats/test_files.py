"""What holds for every format: paths, compression and closing."""

import gzip
import os
import sys
from contextlib import suppress

import pytest
from fsspec.implementations.local import LocalFileOpener
from support import run_script

from dataworkers import formats


@pytest.mark.parametrize("kind", ["jsonl", "tar"], indirect=True)
def test_every_compression_is_known_by_its_suffix(kind, codec, save):
    (read, make), (suffix, compress) = kind, codec
    data, records = make(50)
    joined = compress(data[:777]) + compress(b"") + compress(data[777:])
    assert list(read(save(f"a.{suffix.upper()}", joined))) == records
    assert list(read(save("no suffix", joined), compression=suffix)) == records


def test_compression_that_cannot_be_undone_is_never_skipped(kind, codec, save, as_loader):
    (read, make), skipped = kind, as_loader()
    fix = "Unpack it" if read is formats.parquet else 'compression="gz"'
    with pytest.raises(ValueError, match=rf"a\.data is compressed.*{fix}"):
        next(read(save("a.data", codec[1](make(50)[0]))))
    assert skipped == []


def test_a_plain_file_with_the_suffix_of_a_compressed_one(codec, save):
    with pytest.raises(ValueError, match=r"its \w+ data is invalid"):
        next(formats.jsonl(save(f"a.{codec[0]}", b"1\n" * 50)))


def test_content_far_larger_than_its_compressed_form(codec, save):
    suffix, compress = codec
    path = save(f"a.{suffix}", compress(b'"' + b"abcdefghij" * 250_000 + b'"\n7\n'))
    assert list(formats.jsonl(path)) == ["abcdefghij" * 250_000, 7]


def test_a_compressed_file_cut_anywhere_is_an_error(codec, save, as_loader):
    suffix, compress = codec
    first, second = compress(b"1\n2\n" * 20), compress(b"3\n")
    skipped = as_loader(retries=3)
    for length in set(range(len(first + second))) - {len(first)}:
        with pytest.raises(ValueError, match=rf"a\.{suffix} is truncated or damaged"):
            list(formats.jsonl(save(f"a.{suffix}", (first + second)[:length])))
    assert skipped == []


def test_a_damaged_later_stream_is_an_error(codec, save):
    suffix, compress = codec
    with pytest.raises(ValueError, match="is truncated or damaged"):
        list(formats.jsonl(save(f"a.{suffix}", compress(b"1\n") + b"?" + compress(b"2\n")[1:])))


def test_padding_and_frames_to_skip(codec, save):
    suffix, compress = codec
    before = b"P*M\x18\x02\0\0\0ab" if suffix == "zst" else b""
    data = before + compress(b"1\n") + bytes(8) + compress(b"2\n") + bytes(512)
    assert list(formats.jsonl(save(f"a.{suffix}", data))) == [1, 2]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_name_is_never_a_glob(kind, save, scheme):
    read, make = kind
    data, records = make(3)
    save("a1x", make(5)[0])
    assert list(read(f"{scheme}{save('a[1]*', data)}")) == records


def is_open(path):
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") == str(path):
                return True
    return False


def test_a_file_is_open_only_while_it_is_read(kind, save, no_gc):
    read, make = kind
    path = save("a", make(5)[0])
    for finish in (lambda records: records.close(), list, lambda records: None):
        records = read(path)
        assert not is_open(path)
        next(records)
        assert is_open(path)
        finish(records)
        del records
        assert not is_open(path)


def test_a_missing_file(kind, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        next(kind[0](tmp_path / "absent"))


def test_importing_loads_no_optional_library():
    result = run_script("""
        import dataworkers.formats
        print({"fsspec", "aiohttp", "pyarrow", "backports.zstd"} & set(sys.modules))
    """)
    assert result.stdout == "set()\n", result.stderr


@pytest.mark.parametrize(
    ("module", "read"), [("aiohttp", formats.jsonl), ("pyarrow", formats.parquet)]
)
def test_a_missing_library_names_the_extra(module, read, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"{module}: pip install 'dataworkers\[formats\]'"):
        next(read("http://127.0.0.1/a"))


def test_a_store_is_opened_again_at_the_byte_where_it_failed(save, as_loader, monkeypatch):
    positions = []

    def read(self, count):
        positions.append(self.f.tell())
        if len(positions) == 2:
            self.f.read(3)
            raise ConnectionResetError
        return self.f.read(min(count, 10))

    monkeypatch.setattr(LocalFileOpener, "read", read, raising=False)
    as_loader(retries=1)
    path = save("a.gz", gzip.compress(b"1\n2\n"))
    assert list(formats.jsonl(f"file://{path}")) == [1, 2]
    assert positions[1] == positions[2] > 0
