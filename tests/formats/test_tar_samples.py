import gzip
import io
import tarfile

import pytest
from support import optional

from dataworkers import formats
from dataworkers.formats import files


def archive(*members, format=tarfile.PAX_FORMAT):
    """A member is a path, whose file holds that path, or a path and a type."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, pax_headers={"a": "b"}) as tar:
        for member in members:
            path, kind = (member, tarfile.REGTYPE) if isinstance(member, str) else member
            info, data = tarfile.TarInfo(path), path.encode() * (kind == tarfile.REGTYPE)
            info.type, info.size = kind, len(data)
            info.linkname = "x" * 120 * (kind in (tarfile.SYMTYPE, tarfile.LNKTYPE))
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def sample(key, *extensions):
    return {"__key__": key} | {end.lower(): f"{key}.{end}".encode() for end in extensions}


LONG = "folder" * 15 + "/" + "\u00e9" * 30
MEMBERS = [
    "__meta__/a.json", ("./v1.2", tarfile.DIRTYPE), "./v1.2/a.jpg", "./v1.2/a.seg.PNG", "b.cls",
    "._b.txt", "b.txt", f"{LONG}.txt", f"{LONG}.cls", "c/b.txt",
]  # fmt: skip
SAMPLES = [
    sample("./v1.2/a", "jpg", "seg.PNG"),
    sample("b", "cls", "txt"),
    sample(LONG, "txt", "cls"),
    sample("c/b", "txt"),
]


@pytest.mark.parametrize("read_bytes", [100, 512, 2**18])
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names(format, read_bytes, save, caplog, monkeypatch):
    monkeypatch.setattr(files, "_READ_BYTES", read_bytes)
    assert list(formats.tar(save("a.tar", archive(*MEMBERS, format=format)))) == SAMPLES
    assert caplog.messages == []


def test_the_same_samples_as_webdataset(save):
    iterators = optional("webdataset.tariterators")
    data = archive(*MEMBERS, "README", "d.", "e.tar.gz")
    members = iterators.tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])
    theirs = list(iterators.group_by_keys(members))
    ours = formats.tar(save("a.tgz", gzip.compress(data)))
    assert [{**one, "__url__": ""} for one in ours] == theirs


def test_neighbours_with_one_stem_in_two_folders_are_two_samples(save):
    path = save("a.tar", archive("cat/0.x", "dog/0.y"))
    assert list(formats.tar(path)) == [sample("cat/0", "x"), sample("dog/0", "y")]


def test_what_macos_adds_splits_no_sample(save, caplog):
    data = archive("d/._a.x", "d/a.x", "d/._a.y", "d/.DS_Store", "d/a.y", "__MACOSX/d/a.x")
    assert list(formats.tar(save("a.tar", data))) == [sample("d/a", "x", "y")]
    assert caplog.messages == []


def test_data_with_no_extension_is_a_bad_sample(save, as_loader):
    path = save("a.tar", archive("a.x", "v1.2/49960", "b.x"))
    with pytest.raises(ValueError, match=r"v1\.2/49960 in .* has no extension.*max_skips"):
        list(formats.tar(path))
    skipped = as_loader()
    assert list(formats.tar(path)) == [sample("a", "x"), sample("b", "x")] and len(skipped) == 1


def test_notes_are_left_out_with_one_warning(save, caplog):
    path = save("a.tar", archive("v1.2/README", "a.x", "LICENSE", "a.y"))
    assert list(formats.tar(path)) == [sample("a", "x", "y")]
    assert [text.split(" is left out")[0] for text in caplog.messages] == [f"v1.2/README in {path}"]


@pytest.mark.parametrize(("sound", "scattered"), [(0, 2), (0, 1500), (1500, 100)])
def test_an_unsorted_archive_is_refused(sound, scattered, save, as_loader):
    members = [f"sound{n}.jpg" for n in range(sound)]
    members += [f"{n}.{end}" for end in ("jpg", "cls") for n in range(scattered)]
    skipped = as_loader()
    with pytest.raises(ValueError, match=r"not next to each other in .*a\.tar.*--sort=name"):
        list(formats.tar(save("a.tar", archive(*members))))
    assert skipped == []


def test_numbered_files_are_not_taken_for_one_sample(save):
    cats = [f"cat.{n}.jpg" for n in range(100)]
    with pytest.raises(ValueError, match=r"100 numbered files in .*a\.tar, such as cat\.0\.jpg"):
        next(formats.tar(save("a.tar", archive(*cats))))
    for members in (cats[:32], [*cats, "cat.json"]):
        (one,) = formats.tar(save("a.tar", archive(*members)))
        assert len(one) == len(members) + 1


def test_the_samples_before_a_bad_one_or_a_cut_come_first(save, as_loader):
    data = archive("a.x", "b.x", "b.X", "c.x", "d.x", "e.x", format=tarfile.GNU_FORMAT)
    skipped = as_loader()
    blocks = formats.tar(save("a.tar", data[:5120] + b"?" * 9000)).blocks(0)
    assert (next(blocks)[:2], len(skipped)) == ((0, [sample("a", "x")]), 0)
    assert (next(blocks)[:2], len(skipped)) == ((1, [sample("c", "x")]), 1)
    with pytest.raises(ValueError, match="no valid tar header at byte 5120"):
        next(blocks)


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        ("b.X", "repeats an extension"),
        (("b.y", tarfile.SYMTYPE), "is a link"),
        (("b.y", tarfile.LNKTYPE), "is a link"),
    ],
)
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_bad_sample_is_named_and_skipped_whole(member, cause, format, save, as_loader):
    path = save("a.tar", archive("a.x", "b.x", member, "b.z", "c.x", format=format))
    with pytest.raises(ValueError, match=rf"b\.\w in .*a\.tar {cause}"):
        list(formats.tar(path))
    skipped = as_loader()
    assert list(formats.tar(path)) == [sample("a", "x"), sample("c", "x")]
    assert len(skipped) == 1


def test_a_sparse_file_with_many_holes_is_skipped(save, as_loader):
    info = tarfile.TarInfo("a.x")
    info.type, info.size = tarfile.GNUTYPE_SPARSE, 512
    header = bytearray(info.tobuf(tarfile.GNU_FORMAT))
    header[482] = 1  # the list of holes goes on in the next block
    header[148:155] = b"%06o\0" % (int(header[148:154], 8) + 1)
    holes = bytes(504) + b"\1" + bytes(7 + 512)
    skipped = as_loader()
    path = save("a.tar", header + holes + b"x" * 512 + archive("b.x"))
    assert list(formats.tar(path)) == [sample("b", "x")]
    assert ["is a sparse file" in str(error) for error in skipped] == [True]


def test_joined_archives(save):
    data = archive("a.x", "b.x") + archive() + archive("b.x")
    assert list(formats.tar(save("a.tar", data))) == [sample(key, "x") for key in "abb"]


def test_a_cut_anywhere_is_an_error_and_gives_no_partial_sample(save, as_loader):
    data, skipped = archive(*MEMBERS), as_loader(retries=3)
    end = -(-len(data.rstrip(b"\0")) // 512) * 512 + 1024
    cuts = [edge + step for edge in range(0, end, 512) for step in (0, 1, 511)]
    for cut in cuts:
        samples = []
        with pytest.raises(ValueError, match=r"a\.tar is truncated or damaged"):
            samples.extend(formats.tar(save("a.tar", data[:cut])))
        assert samples == SAMPLES[: len(samples)]
    assert skipped == []
    assert list(formats.tar(save("a.tar", data[:end]))) == SAMPLES
    with pytest.raises(ValueError, match="truncated"):
        list(formats.tar(save("a.tar", data + data[:100])))


@pytest.mark.parametrize("damage", [b"?", b"\xff" * 512, bytes(512), bytes(1000) + b"?"], ids=len)
def test_a_damaged_header_in_the_middle(damage, save):
    data = bytearray(archive("a.x", "b.x", "c.x", format=tarfile.GNU_FORMAT))
    data[1024 : 1024 + len(damage)] = damage
    with pytest.raises(ValueError, match=r"a\.tar is truncated or damaged: there is no valid tar"):
        list(formats.tar(save("a.tar", data)))


def test_a_wrong_gzip_checksum_after_the_end_marker(save):
    data = bytearray(gzip.compress(archive("a.x") + bytes(2**21)))
    data[-6] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        list(formats.tar(save("a.tgz", data)))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_huge_member_is_refused_from_its_header(format, save):
    info = tarfile.TarInfo("a.mp4")
    info.size = 2**40
    with pytest.raises(ValueError, match=r"a\.mp4 in .* has 1,099,511,627,776 bytes"):
        next(formats.tar(save("a.tar", info.tobuf(format))))
