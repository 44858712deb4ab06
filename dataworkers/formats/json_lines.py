"""JSON Lines: one JSON value on each line."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from dataworkers.core.reading import skip_or_raise
from dataworkers.formats.files import Content, open_content
from dataworkers.formats.problems import File
from dataworkers.formats.records import BlockBuilder, Blocks, Records

MAX_LINE_BYTES = 256 * 2**20
_PIECE_BYTES = 2**18
_PARSED_BYTES = 2**16  # The copies of so much text stay in the processor's cache.

# Lines are joined by a number that no file holds. If all of these come out at the top level, with
# one value between each two, then no value spanned two lines and no line held two values.
_MARK = int.from_bytes(os.urandom(7))
_SEPARATOR = b",%d," % _MARK
_parse = json.JSONDecoder().raw_decode

_BLANK = " \t\r\n\ufeff"  # a byte-order mark can begin any of several files that were joined
_BLANK_RUN = re.compile(f"[{_BLANK}]*")
_CONVERT = (
    "Write one record on each line, as `jq -c '.[]'` does for an array and `jq -c .` for objects"
)


def jsonl(file: File, compression: str | None = None) -> Records:
    """The value of each line of a UTF-8 file, as `json.loads` gives it. Blank lines are ignored.

    A bad line is a `ValueError` that names it, and a loader can skip it under `max_skips`.
    `compression` is a suffix such as "gz", for a file whose name lacks it.
    """
    return Records(lambda start: _read(file, compression))


def _read(file: File, compression: str | None) -> Blocks:
    block, checksum, number, blank_lines = BlockBuilder(), 0, 0, 0
    with open_content(file, compression) as content:
        for piece in _whole_lines(content):
            if piece is None:
                raise ValueError(
                    f"{content.name}, line {number + 1}, is longer than the limit of "
                    f"{MAX_LINE_BYTES:,} bytes; the file may be one JSON array. {_CONVERT}"
                )
            while lines := piece.readlines(_PARSED_BYTES):
                if values := _parse_plain(lines):
                    number += len(lines)
                    block.records += values
                    block.checksums += [checksum := crc32(line, checksum) for line in lines]
                    continue
                for line in lines:
                    number += 1
                    # A last line keeps its checksum when more is appended to the file.
                    checksum = crc32(line.removesuffix(b"\n") + b"\n", checksum)
                    try:
                        values = _parse_with_care(line)
                    except (ValueError, RecursionError) as error:
                        cause = _describe(error)
                    else:
                        blank_lines += not values
                        block.records += values
                        block.checksums += [checksum] * len(values)
                        continue
                    yield from block.flush()
                    _report(content, line, number, cause, is_first=number == blank_lines + 1)
            match block.first, block.records:
                case 0, [[dict(), *_]]:
                    pass  # If nothing follows, this is a whole array of records, and not one.
                case _:
                    yield from block.flush()
        if block.records:
            raise ValueError(f"{content.name} is one JSON array, not JSON Lines. {_CONVERT}")


def _whole_lines(content: Content) -> Iterator[io.BytesIO | None]:
    """Yield the lines that each read completes, or None in place of one that is over the limit."""
    unfinished = bytearray()
    while piece := content.file.read1(_PIECE_BYTES):
        whole = piece.rfind(b"\n") + 1
        if len(unfinished) + (piece.find(b"\n") if whole else len(piece)) > MAX_LINE_BYTES:
            unfinished.clear()  # The error's traceback would keep it all.
            yield None
        if whole:
            lines = io.BytesIO(b"".join([unfinished, memoryview(piece)[:whole]]))
            # Memory that is freed before the parse is used again, which saves page faults.
            unfinished, piece = bytearray(piece[whole:]), b""
            yield lines
        unfinished += piece
    yield io.BytesIO(unfinished)


def _parse_plain(lines: list[bytes]) -> list[Any] | None:
    """Return the value of each line quickly, or None if any of them needs care."""
    if not lines[-1].endswith(b"\n"):
        return None
    try:
        # One parse is the fastest, unless a wide character would widen the text of all lines.
        if all(map(bytes.isascii, lines)):
            items: list[Any] = json.loads((b"[%b]" % _SEPARATOR.join(lines)).decode())
            is_plain = (
                len(items) == 2 * len(lines) - 1 and items[1::2].count(_MARK) == len(lines) - 1
            )
            return items[::2] if is_plain else None
        values = []
        for text in map(bytes.decode, lines):
            value, end = _parse(text)
            if text[end:] not in ("\n", "\r\n"):
                return None
            values.append(value)
    except (ValueError, RecursionError):
        return None
    return values


def _parse_with_care(line: bytes) -> list[Any]:
    """The values of a line that is blank, padded, or the seam of two files that were joined."""
    text = line.decode().rstrip(_BLANK)
    values: list[Any] = []
    end = 0
    while end < len(text):
        blank = _BLANK_RUN.match(text, end)
        start = blank.end() if blank else end
        # A file with no last newline runs into the next one. Only objects show that beyond doubt.
        if values and text[end - 1] + text[start] != "}{":
            raise json.JSONDecodeError("Extra data", text, start)
        value, end = _parse(text, start)
        values.append(value)
    return values


def _describe(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"is not UTF-8 (at byte {error.start + 1}). Save the file as UTF-8"
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        detail = f"{error.msg}: column {error.pos + 1}, near {near!r}"
    else:
        detail = str(error)
    return f"is not valid JSON ({detail}). Make it one whole JSON value"


def _report(content: Content, line: bytes, number: int, cause: str, *, is_first: bool) -> None:
    """Skip a bad line, unless it shows that the whole file is at fault."""
    name = content.name
    if is_first:
        if line.startswith(b"PAR1"):
            raise ValueError(f"{name} is Parquet, not JSON Lines. Read it with formats.parquet")
        text = line.decode(errors="replace").strip(_BLANK)
        if text == "{" or (text.startswith("[") and text.endswith(("[", "{", "}", ","))):
            kind = "pretty-printed JSON" if text == "{" else "a JSON array over several lines"
            raise ValueError(f"{name} is {kind}, not JSON Lines. {_CONVERT}")
    # Compressed data has an end marker of its own, which has been seen by now.
    if not line.endswith(b"\n") and not content.is_compressed:
        raise ValueError(
            f"{name} is truncated or damaged: its last line, line {number}, has no newline and "
            f"{cause}, or copy the file again"
        )
    skip_or_raise(
        ValueError(f"{name}, line {number}, {cause}, or let the loader skip it with max_skips")
    )
