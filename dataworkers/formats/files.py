"""Opens a path or a URL, and undoes the compression that its name states."""

from __future__ import annotations

import importlib
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dataworkers.core.libraries import require
from dataworkers.formats.problems import File, damaged, name_of
from dataworkers.formats.remote import RemoteFile

_READ_BYTES = 2**18
_MODULES = {
    "gzip": ("gz", "gzip", "tgz"),
    "bz2": ("bz2", "tbz2"),
    "lzma": ("xz", "txz"),
    "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd": (
        "zst",
        "zstd",
        "tzst",
    ),
}
COMPRESSED_START = re.compile(
    rb"\x1f\x8b|BZh[1-9]1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd|[P-_]\x2aM\x18"
)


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


@contextmanager
def open_content(file: File, compression: str | None) -> Iterator[Content]:
    """Open a file to be read in order. `compression` is a suffix that overrules the file's own."""
    name = name_of(file)
    member = re.sub(r"(://.*?)::\w+:.*", r"\1", name)  # as in "zip://a.gz::s3://bucket/all.zip"
    suffix = compression or member.rpartition(".")[2].lower()
    module = next((module for module in _MODULES if suffix in _MODULES[module]), None)
    with open_stored(file, streaming=True) as stored:
        if module is None:
            # Under `max_skips`, compressed bytes would be skipped as bad lines.
            if COMPRESSED_START.match(stored.peek()):
                raise ValueError(
                    f"{name} is compressed, but its name does not say how. End the name in .gz, "
                    '.bz2, .xz or .zst, or give the reader that suffix, as in compression="gz"'
                )
            yield Content(name, stored, False)
            return
        if not stored.peek():  # gzip would take it for an archive of nothing
            raise damaged(name, "it is empty")
        opened, invalid = _open_compressed(module, stored)
        with opened, reporting_damage(name, stored, f".{suffix} data", (EOFError, *invalid)):
            yield Content(name, io.BufferedReader(opened._buffer.raw, _READ_BYTES), True)


def _open_compressed(module: str, stored: io.BufferedReader) -> tuple[Any, list[type[Exception]]]:
    """Return the library's file, and the errors by which it reports invalid data."""
    if module.endswith("zstd"):
        zstd = require(module, "formats", "Reading Zstandard")
        # Large dumps are often made with `zstd --long=31`, which the default would refuse.
        window = zstd.DecompressionParameter.window_log_max
        return zstd.open(stored, options={window: window.bounds()[1]}), [zstd.ZstdError]
    library = importlib.import_module(module)
    opened = library.open(stored)
    # Otherwise bz2 and lzma take a later stream whose start is damaged for the end of the file.
    opened._buffer.raw._trailing_error = ()
    return opened, [OSError, getattr(library, "LZMAError", zlib.error)]


@contextmanager
def reporting_damage(
    name: str, stored: io.BufferedReader, kind: str, errors: tuple[type[Exception], ...]
) -> Iterator[None]:
    """Turn a decoder's `errors` into one that names the file, unless it was a read that failed."""
    try:
        yield
    except errors as error:
        if failure := getattr(stored.raw, "failure", None):
            raise failure from None
        if isinstance(error, (MemoryError, NotImplementedError)) or getattr(error, "errno", None):
            error.add_note(f"while reading {name}")
            raise
        raise damaged(name, f"it is not valid {kind} ({str(error).strip()})") from None
