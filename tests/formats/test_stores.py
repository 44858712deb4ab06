"""Finding and reading files through fsspec's file systems."""

import gzip
import io
import os
import tarfile
import zipfile
from collections import Counter

import fsspec
import pytest
from support import optional

from dataworkers import formats
from dataworkers.formats.listing import list_files


class Bucket(fsspec.AbstractFileSystem):
    """Acts as s3fs does: it caches listings, shows folders' markers, and guards an open file."""

    protocol = ("bucket", "s3")
    cachable = False
    objects = listings = denied = fetched = None

    def ls(self, path, detail=True, **_):
        if path in self.denied:
            raise PermissionError(path)
        if path not in self.listings:
            entries = {}
            for key, data in self.objects.items():
                if key.startswith(f"{path}/"):
                    name, slash, _ = key.removeprefix(f"{path}/").partition("/")
                    kind = "directory" if slash else "file"
                    entries[name] = {"name": f"{path}/{name}", "type": kind}
                    entries[name] |= {"size": len(data), "ETag": hash(data)}
            self.listings[path] = list(entries.values())
        return self.listings[path]

    def find(self, path, maxdepth=None, **options):
        if maxdepth or options:
            return super().find(path, maxdepth, **options)
        return [key for key in self.objects if key.startswith(f"{path}/")]

    def invalidate_cache(self, path=None):
        self.listings.clear()

    def _open(self, path, cache_type="readahead", **_):
        return BucketFile(self, path, block_size=self.blocksize, cache_type=cache_type)


class UnguardedBucket(Bucket):
    """A store that has versions, but whose open files do not ask for their own."""

    protocol = "unguarded"


class BucketFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = self.fs.objects[self.path]
        if "s3" in self.fs.protocol and hash(data) != self.details["ETag"]:
            raise OSError("the file has expired")
        self.fs.fetched[self.path] += len(data[start:end])
        return data[start:end]


@pytest.fixture
def objects(monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    fsspec.register_implementation("unguarded", UnguardedBucket, clobber=True)
    monkeypatch.setattr(Bucket, "fetched", Counter())
    for name in ("objects", "listings", "denied"):
        monkeypatch.setattr(Bucket, name, {})
    return Bucket.objects


def test_listing(save, tmp_path):
    for name in ("b.jsonl", "a.jsonl", "c[1].txt", ".hidden.jsonl", "sub/d.jsonl", ".old/d.jsonl"):
        save(name, b"1\n")
    (tmp_path / "link").symlink_to("sub")
    root = f"file://{tmp_path}"

    def found(pattern):
        return [url.removeprefix(f"{root}/") for url in list_files(root + pattern)]

    assert found("/*.*") == ["a.jsonl", "b.jsonl", "c[1].txt"]
    assert found("") == found("/") == [*found("/*.*"), "link/d.jsonl", "sub/d.jsonl"]
    assert found("/**/*.jsonl") == ["a.jsonl", "b.jsonl", "link/d.jsonl", "sub/d.jsonl"]
    assert found("/.*/?.jsonl") == found("/.old") == [".old/d.jsonl"]
    assert found("/c[1].txt") == ["c[1].txt"]
    for pattern in ("/*.tar", "/absent", "/absent/*", "/*/d.jsonl/*", "/*/d.jsonl/x/*"):
        with pytest.raises(FileNotFoundError, match="found no files"):
            found(pattern)


def test_listing_keeps_a_chain_of_urls(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("b.jsonl", "2\n")
        archive.writestr("a.jsonl", "1\n")
    for pattern in ("*.jsonl", ""):
        urls = list_files(f"zip://{pattern}::file://{tmp_path}/all.zip")
        assert [list(formats.jsonl(url)) for url in urls] == [[1], [2]]


def test_the_suffix_of_a_chain_is_that_of_its_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.jsonl.gz", gzip.compress(b"1\n"))
    assert list(formats.jsonl(f"zip://a.jsonl.gz::file://{tmp_path}/all.zip")) == [1]


def test_the_dot_that_begins_an_archives_paths_is_not_hidden(tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        member = tarfile.TarInfo("./a.jsonl")
        member.size = 2
        archive.addfile(member, io.BytesIO(b"1\n"))
    urls = list_files(f"tar://**/*.jsonl::file://{tmp_path}/all.tar")
    assert [list(formats.jsonl(url)) for url in urls] == [[1]]


def test_the_marker_of_a_folder_is_no_file(objects):
    objects |= dict.fromkeys(["b/d/", "b/d/a", "b/d/e/", "b/d/e/f", "b/d/.g/h"], b"")
    assert list_files("bucket://b/*/*/*") == ["bucket://b/d/e/f"]
    assert list_files("bucket://b/d") == list_files("bucket://b/**")
    assert list_files("bucket://b/**") == ["bucket://b/d/a", "bucket://b/d/e/f"]


def test_a_folder_that_cannot_be_listed_is_not_left_out(objects):
    objects |= {"b/1/a": b"", "b/2/a": b""}
    Bucket.denied = {"b/2"}
    with pytest.raises(PermissionError, match="b/2"):
        list_files("bucket://b/*/a")


def test_a_file_is_not_cut_to_the_size_that_it_was_listed_with(objects):
    objects["b/a"] = b""
    Bucket().ls("b")
    objects["b/a"] = b"1\n2\n"
    assert list(formats.jsonl("bucket://b/a")) == [1, 2]


@pytest.mark.parametrize("protocol", ["bucket", "unguarded"])
def test_a_file_that_is_replaced_is_not_spliced(protocol, objects, as_loader, monkeypatch):
    monkeypatch.setattr(Bucket, "blocksize", 10)
    objects["b/a"] = b"1\n" * 500_000
    as_loader(retries=1)
    assert sum(formats.jsonl(f"{protocol}://b/a")) == 500_000
    records = formats.jsonl(f"{protocol}://b/a")
    found = {next(records)}
    objects["b/a"] = b"2\n" * 500_000
    with pytest.raises(ValueError, match="b/a changed on the server"):
        found.update(records)
    assert found == {1}


def test_parquet_fetches_only_the_bytes_that_it_needs(objects):
    columns = {name: [os.urandom(2000) for _ in range(2000)] for name in "ab"}
    table, buffer = optional("pyarrow").table({"n": range(2000), **columns}), io.BytesIO()
    optional("pyarrow.parquet").write_table(table, buffer, row_group_size=1000)
    objects["b/whole"] = objects["b/column"] = objects["b/end"] = data = buffer.getvalue()
    assert list(formats.parquet("bucket://b/whole")) == table.to_pylist()
    assert len(list(formats.parquet("bucket://b/column", ["n"]))) == 2000
    assert list(formats.parquet("bucket://b/end").blocks(1500))
    assert Bucket.fetched["b/whole"] < 1.1 * len(data)
    assert Bucket.fetched["b/column"] < 0.05 * len(data)
    assert Bucket.fetched["b/end"] < 0.6 * len(data)


@pytest.mark.parametrize("pattern", ["locked", "locked/*.txt", "*/*.txt", "l*/sub/*", "**"])
def test_a_local_folder_that_cannot_be_read_is_refused(pattern, save, tmp_path, monkeypatch):
    save("open/a.txt", b""), save("locked/sub/a.txt", b"")
    # No real folder can be locked against root.
    monkeypatch.setattr("os.access", lambda path, mode: not path.endswith("/locked/"))
    assert list_files(tmp_path / "o*" / "*") == [tmp_path / "open" / "a.txt"]
    with pytest.raises(PermissionError, match=f"cannot read {tmp_path}/locked/"):
        list_files(tmp_path / pattern)


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_broken_download_is_not_read_from_a_cache(cache, save, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, cache, {"cache_storage": str(tmp_path / "cache")})
    url = f"{cache}::file://" + str(save("a", b"1\n2\n"))
    assert list(formats.jsonl(url)) == [1, 2]
    (copy,) = (path for path in (tmp_path / "cache").iterdir() if path.name != "cache")
    copy.write_bytes(b"1\n")
    with pytest.raises(OSError, match=f"is incomplete. Delete {copy}"):
        list(formats.jsonl(url))
