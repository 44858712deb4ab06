"""Opens a path or a URL, and undoes the compression that its name states."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dataworkers.formats.compression import COMPRESSED_START, COMPRESSION_OF_SUFFIX, Decompressed
from dataworkers.formats.problems import File, name_of
from dataworkers.formats.remote import RemoteFile
from dataworkers.formats.web import is_web

_READ_BYTES = 2**19


class Content(NamedTuple):
    name: str  # for messages
    file: io.BufferedReader
    is_compressed: bool


def open_stored(file: File, *, streaming: bool) -> io.BufferedReader:
    """Open the bytes as they are stored. `streaming` says that they will be read in order."""
    location = os.fspath(file)
    is_url = "://" in location
    raw = RemoteFile(location, streaming) if is_url else io.FileIO(os.path.expanduser(location))
    return io.BufferedReader(raw, _READ_BYTES if streaming else 1)


def stored_bytes(file: File) -> int:
    """Return the size of a file, or 0 if its server does not say."""
    if "://" not in (location := os.fspath(file)):
        return os.path.getsize(os.path.expanduser(location))
    with RemoteFile(location, streaming=is_web(location)) as remote:
        remote.read(1)
        return remote.seek(0, io.SEEK_END)


def _suffixes(file: File) -> list[str]:
    # In "zip://a.gz::s3://bucket/all.zip", the name that counts is the first.
    return re.sub(r"(://.*?)::\w+:.*", r"\1", name_of(file)).lower().split(".")[1:]


def compression_of(file: File, suffix: str | None) -> str | None:
    return COMPRESSION_OF_SUFFIX.get(suffix or "".join(_suffixes(file)[-1:]))


def extension_of(file: File) -> str:
    """Return a file's extension in lower case: "csv" for "a.CSV.gz", and "tgz" for "a.tgz"."""
    *_, before, last = "", "", *_suffixes(file)
    return before if last in COMPRESSION_OF_SUFFIX and not last.startswith("t") else last


@contextmanager
def open_content(file: File, compression: str | None) -> Iterator[Content]:
    """Open a file to be read in order. `compression` is a suffix that overrules the file's own."""
    name, kind = name_of(file), compression_of(file, compression)
    with open_stored(file, streaming=True) as stored:
        if kind is not None:
            unpacked = Decompressed(name, kind, stored)
            yield Content(name, io.BufferedReader(unpacked, _READ_BYTES), True)
        elif COMPRESSED_START.match(stored.peek()):
            raise ValueError(
                f"{name} is compressed, but its name does not say how. End the name in .gz, "
                '.bz2, .xz or .zst, or give the reader that suffix, as in compression="gz"'
            )
        else:
            yield Content(name, stored, False)
