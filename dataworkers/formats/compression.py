"""Undoes the compression of a whole file.

The standard library's file classes would lose records silently: those for xz and bzip2 take a later
stream whose start is damaged for the end, and that for gzip accepts a file that is cut to nothing.
"""

from __future__ import annotations

import importlib
import io
import re
import sys
import zlib
from typing import Any

from dataworkers.core.libraries import require
from dataworkers.formats.problems import damaged

COMPRESSION_OF_SUFFIX = {
    **dict.fromkeys(["gz", "gzip", "tgz"], "gzip"),
    **dict.fromkeys(["bz2", "tbz2"], "bzip2"),
    **dict.fromkeys(["xz", "txz"], "xz"),
    **dict.fromkeys(["zst", "zstd", "tzst"], "zstd"),
}
# This serves only to refuse a file, which `max_skips` would otherwise skip as bad lines.
COMPRESSED_START = re.compile(
    rb"\x1f\x8b|BZh[1-9]1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd|[P-_]\x2aM\x18"
)
_OUTPUT_BYTES = 2**20


def _decompressor(compression: str) -> tuple[Any, type[Exception]]:
    """Return a decompressor for one stream, and the error by which it reports invalid data."""
    if compression == "gzip":
        return zlib.decompressobj(wbits=31), zlib.error
    if compression == "bzip2":
        return importlib.import_module("bz2").BZ2Decompressor(), OSError
    if compression == "xz":
        lzma = importlib.import_module("lzma")
        return lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    zstd = require(f"{package}.zstd", "formats", "Reading Zstandard")
    # Large dumps are often made with `zstd --long=31`, which the default would refuse.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]}), zstd.ZstdError


class Decompressed(io.RawIOBase):
    """The content of all the streams that are joined in `stored`."""

    def __init__(self, name: str, compression: str, stored: io.BufferedReader) -> None:
        self._name, self._compression, self._stored = name, compression, stored
        self._stream, self._invalid = _decompressor(compression)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        name, kind = self._name, self._compression
        # zlib hands back the input that it has not used, whereas the others keep it.
        data = getattr(self._stream, "unconsumed_tail", b"")
        while True:
            if self._stream.eof:
                data = self._stream.unused_data
                while not (data := data.lstrip(b"\0")):  # gzip and xz allow padding after a stream.
                    if not (data := self._stored.read1()):
                        return 0
                self._stream, _ = _decompressor(kind)
            try:
                output = self._stream.decompress(data, min(len(buffer), _OUTPUT_BYTES))
            except self._invalid as error:
                raise damaged(name, f"its {kind} data is invalid ({error})") from None
            if output:
                buffer[: len(output)] = output
                return len(output)
            if not self._stream.eof and not (data := self._stored.read1()):
                raise damaged(name, f"it ends in the middle of its {kind} data")
