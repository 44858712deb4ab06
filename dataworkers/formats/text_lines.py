"""Plain text: a record for each line."""

from __future__ import annotations

from functools import partial
from zlib import crc32

from dataworkers.formats.lines import LineFile, Parsed
from dataworkers.formats.problems import File
from dataworkers.formats.records import Blocks, Query, Records


def text(file: File, compression: str | None = None) -> Records:
    """Each line of a UTF-8 file, blank ones too, as a `str` without its LF or CRLF.

    `compression` is a suffix such as "gz", for a file whose name lacks it.
    """
    lines = LineFile(file, compression)
    return Records(partial(_read, lines), lines.measure)


def _read(lines: LineFile, query: Query) -> Blocks:
    with lines.open() as content:
        yield from lines.blocks(content, query, partial(_parse, lines))


def _parse(lines: LineFile, offset: int, data: bytes, crc: int) -> Parsed:
    try:
        decoded = data.decode()
    except UnicodeDecodeError as error:
        where = lines.where(offset + error.start)
        raise ValueError(f"{where}, is not UTF-8. Save the file as UTF-8") from None
    if decoded := decoded.removeprefix("\ufeff").replace("\r\n", "\n"):
        yield decoded.removesuffix("\n").split("\n"), [crc32(data, crc)]
