"""Recognises and undoes the compression of a whole file.

The standard library's file classes are not used: they work in pieces of a few kilobytes, each of
which hands over the GIL, and those for xz and bzip2 ignore a later stream whose start is damaged.
"""

from __future__ import annotations

import importlib
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from dataworkers.core.libraries import require
from dataworkers.formats.problems import damaged

MAGIC_BYTES = 10  # enough to recognise any of them
_OUTPUT_BYTES = 2**20


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class Compression(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic: bytes  # a regular expression
    start: Callable[[], tuple[Decompressor, type[Exception]]]  # and the error that it raises


def _gzip() -> tuple[Decompressor, type[Exception]]:
    return zlib.decompressobj(wbits=31), zlib.error


def _bzip2() -> tuple[Decompressor, type[Exception]]:
    return importlib.import_module("bz2").BZ2Decompressor(), OSError


def _xz() -> tuple[Decompressor, type[Exception]]:
    lzma = importlib.import_module("lzma")
    return lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError


def _zstd() -> tuple[Decompressor, type[Exception]]:
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    zstd = require(f"{package}.zstd", "formats", "Reading Zstandard")
    # Large dumps are often made with `zstd --long=31`, which the default would refuse.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]}), zstd.ZstdError


_COMPRESSIONS = (
    Compression("gzip", (".gz", ".gzip", ".tgz"), rb"\x1f\x8b", _gzip),
    Compression("bzip2", (".bz2", ".tbz2"), rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", _bzip2),
    Compression("xz", (".xz", ".txz"), rb"\xfd7zXZ\x00", _xz),
    # The second form is a frame to be skipped, with which pzstd begins.
    Compression("zstd", (".zst", ".zstd", ".tzst"), rb"\x28\xb5\x2f\xfd|[P-_]\x2aM\x18", _zstd),
)


def compression_of(name: str, head: bytes) -> Compression | None:
    """The first bytes decide, as a URL may have no suffix. A suffix only shows up damage."""
    for compression in _COMPRESSIONS:
        if re.match(compression.magic, head):
            return compression
    for compression in _COMPRESSIONS:
        if name.lower().endswith(compression.suffixes):
            raise damaged(name, f"its name says {compression.name}, but it begins with {head!r}")
    return None


def decompress(name: str, compression: Compression, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The content of all the streams that are joined in `chunks`, in pieces of bounded size."""
    data = b""
    while data or (data := next(chunks, b"")):
        if not (data := data.lstrip(b"\0")):  # gzip and xz allow padding after a stream
            continue
        stream, corrupt = compression.start()
        while True:
            try:
                output = stream.decompress(data, _OUTPUT_BYTES)
            except corrupt as error:
                raise damaged(name, f"its {compression.name} data is invalid ({error})") from None
            if output:
                yield output
            if stream.eof:
                break
            # zlib hands back the input that it has not used, whereas the others keep it.
            data = getattr(stream, "unconsumed_tail", b"")
            if not data and not output and not (data := next(chunks, b"")):
                raise damaged(name, f"it ends in the middle of its {compression.name} data")
        data = stream.unused_data
