"""Tar archives in WebDataset's convention: neighbouring files with one stem make a sample."""

from __future__ import annotations

import io
import logging
import re
import tarfile
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from dataworkers.core.reading import skip_or_raise
from dataworkers.formats.files import open_content
from dataworkers.formats.problems import File, damaged
from dataworkers.formats.records import Blocks, RecordBlock, Records

_log = logging.getLogger("dataworkers")

MAX_MEMBER_BYTES = 2**30

_METADATA = re.compile(r"__[^/]*__($|/)|__MACOSX/")  # WebDataset's own names, and a Mac's
_NOTES = re.compile(r"(?i)\.|(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|VERSION|\w+SUMS)$")
_BLOCK = tarfile.BLOCKSIZE
_ZeroHeaderError = tarfile.EOFHeaderError  # type: ignore[attr-defined]
_HEADER_BYTES = 4 * _BLOCK  # enough for padding, and a header with its pax preface
_MOST_NUMBERED = 32  # files in a sample, such as the views "a.0.jpg" and "a.1.jpg" of one object
# The first keys and a few of the rest show that an archive is not sorted, and take little memory.
_KEYS_WATCHED, _WATCH_EVERY = 1000, 64


def tar(file: File, compression: str | None = None) -> Records:
    """A dict for each sample, with its `"__key__"` and the bytes of its files by extension.

    The key is the path up to the first dot of the file's name, and the extension is the rest in
    lower case: `a/b.seg.PNG` is `"seg.png"` of `"a/b"`. A sample with a link, or a missing or
    repeated extension, is a `ValueError`, and a loader can skip it under `max_skips`.
    `compression` is a suffix such as "gz", for a file whose name lacks it.
    """
    return Records(lambda query: _read(file, compression))


def _read(file: File, compression: str | None) -> Blocks:
    block = _BlockBuilder()
    with open_content(file, compression) as (name, content, _):
        try:
            yield from _blocks(_TarStream(name, content), block)
        except Exception:
            yield from block.flush()  # The samples before the damage are sound.
            raise


def _blocks(stream: _TarStream, block: _BlockBuilder) -> Blocks:
    name, checksum, problem = stream.name, 0, None
    sample: dict[str, Any] = {}
    watched: dict[str, set[str]] = {}
    for member, key, extension in _named(name, stream.members()):
        if sample and key != sample["__key__"]:
            if problem is None:
                _check_grouping(name, sample, watched, block.first + len(block.records))
                block.records.append(sample)
                block.checksums.append(checksum)
            else:
                yield from block.flush()
                skip_or_raise(ValueError(f"{problem}, or let the loader skip it with max_skips"))
            sample, problem = {}, None
        if member is None or not stream.has_arrived(member.size + _HEADER_BYTES):
            yield from block.flush()
        if member is None:
            continue
        sample = sample or {"__key__": key}
        if fault := _fault_of(member):
            problem = f"{member.name} in {name} {fault}"
            continue
        if extension in sample:
            problem = f"{member.name} in {name} repeats an extension of its sample. Rename it"
        sample[extension] = stream.read(member.size)
        checksum = crc32(sample[extension], crc32(b"%a%d" % (member.name, member.size), checksum))


def _fault_of(member: tarfile.TarInfo) -> str | None:
    """Return why the data of a member cannot be had, if it cannot."""
    if "." not in member.name.rpartition("/")[2]:
        return "has no extension, so it is no field of a sample. Name it key.extension"
    if member.issparse():
        return "is a sparse file. Write the archive without --sparse"
    if member.issym() or member.islnk():
        fix = "Write the archive with `tar --dereference --hard-dereference`"
        return f"is a link, which a stream cannot follow. {fix}"
    return None if member.isreg() else f"has the unknown type {member.type!r}. Store it as a file"


def _named(
    name: str, members: Iterator[tarfile.TarInfo | None]
) -> Iterator[tuple[tarfile.TarInfo | None, str, str]]:
    """Give each member that belongs to a sample its key and extension. An end has neither."""
    has_warned = False
    for member in members:
        if member is None:
            yield None, "", ""
            continue
        folder, slash, base = member.name.rpartition("/")
        is_file = member.isreg() or member.issym() or member.islnk() or member.size
        is_metadata = base.startswith(("._", ".DS_Store")) or _METADATA.match(member.name)
        # The type "D" is GNU's listing of a folder.
        if not is_file or is_metadata or member.isdir() or member.type == b"D":
            continue
        stem, dot, extension = base.partition(".")
        if (stem and dot) or not _NOTES.match(base):
            yield member, folder + slash + stem, extension.lower()
        elif not has_warned:
            has_warned = True
            _log.warning(
                "%s in %s is left out, as are other notes and hidden files", member.name, name
            )


def _check_grouping(
    name: str, sample: dict[str, Any], watched: dict[str, set[str]], number: int
) -> None:
    """Refuse an archive whose names join many samples into one, or break one into several."""
    key, extensions = sample["__key__"], sample.keys() - {"__key__"}
    if len(extensions) > _MOST_NUMBERED and all(re.search(r"\d.*\.", end) for end in extensions):
        raise ValueError(
            f"{len(extensions)} numbered files in {name}, such as {key}.{min(extensions)}, would "
            "make one sample, as a key ends at the first dot. Put _ in place of that dot, or, if "
            f"they are one sample, add a file with no number, such as {key}.json"
        )
    if key in watched and watched[key].isdisjoint(extensions):
        raise ValueError(
            f"the files of {key} are not next to each other in {name}, so each would be a part of "
            "a sample. Write the archive with `tar --sort=name`"
        )
    if number < _KEYS_WATCHED or number % _WATCH_EVERY == 0:
        watched[key] = extensions


class _TarStream:
    """Feeds `tarfile` from a file that cannot seek, and refuses one that is cut or damaged.

    `TarFile`'s own loop takes a cut or a damaged header for the end, stops at the first of several
    joined archives, and keeps every header. So this asks it for one header at a time.
    """

    def __init__(self, name: str, file: io.BufferedReader) -> None:
        self.name, self._file = name, file
        self._position = self._arrived = 0

    def members(self) -> Iterator[tarfile.TarInfo | None]:
        """Yield each header, whose data can then be read, and None at the end of each archive."""
        # It has to be opened on an empty archive, or it would read the first header by itself.
        archive = tarfile.TarFile(fileobj=io.BytesIO(bytes(_BLOCK)), encoding="utf-8")
        archive.fileobj = self  # type: ignore[assignment]
        while True:
            start = self._position
            if start >= self._arrived:
                self._arrived = start + len(self._file.peek())
            try:
                member = tarfile.TarInfo.fromtarfile(archive)
            except (tarfile.TarError, RecursionError) as error:
                # An archive with no members may have a global pax header before its end.
                causes = (error, error.__context__ if archive.pax_headers else None)
                is_zeros = any(isinstance(cause, _ZeroHeaderError) for cause in causes)
                # The end is two blocks of zeros, whereas one alone is a header that was wiped.
                if not is_zeros or any(self.read(_BLOCK)):
                    raise self._no_header(start) from None
                archive.pax_headers = {}
                yield None
                if not self._skip_padding():
                    return
            else:
                self._check_size(member.name, archive.offset - self._position)
                yield member
                self.read(archive.offset - self._position)

    def has_arrived(self, count: int) -> bool:
        """Whether so many more bytes can be read without waiting for the store."""
        return self._position + count <= self._arrived

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        self._check_size("a member", count)
        data = self._file.read(count)
        self._position += len(data)
        if len(data) < count:
            raise damaged(self.name, f"it ends at byte {self._position} with no tar end marker")
        return data

    def _skip_padding(self) -> bool:
        """Read the zeros after an archive, and return whether another archive follows them."""
        while ahead := self._file.peek():
            zeros = len(ahead) - len(ahead.lstrip(b"\0"))
            self.read(zeros)
            if zeros < len(ahead):
                return True
        return False

    def _check_size(self, what: str, size: int) -> None:
        if size < 0:
            raise self._no_header(self._position - _BLOCK)
        if size > MAX_MEMBER_BYTES:
            raise ValueError(
                f"{what} in {self.name} has {size:,} bytes, which is over the limit of "
                f"{MAX_MEMBER_BYTES:,}. Split it, or store its path in its place"
            )

    def _no_header(self, position: int) -> ValueError:
        doubt = "" if position else ", so it may not be a tar file"
        return damaged(self.name, f"there is no valid tar header at byte {position}{doubt}")


class _BlockBuilder:
    """Gathers a file's records with their checksums, and numbers the blocks that they make."""

    def __init__(self) -> None:
        self.first = 0
        self.records: list[Any] = []
        self.checksums: list[int] = []

    def flush(self) -> Iterator[RecordBlock]:
        """Yield what has been gathered as one block, unless that is nothing."""
        if self.records:
            block = RecordBlock(self.first, self.records, self.checksums)
            self.first, self.records, self.checksums = self.first + len(self.records), [], []
            yield block
