"""JSON Lines: one JSON value on each line."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from dataworkers.core.reading import skip_or_raise
from dataworkers.formats.files import Content, open_content
from dataworkers.formats.problems import File
from dataworkers.formats.records import BlockBuilder, Blocks, Records

MAX_LINE_BYTES = 256 * 2**20
_PIECE_BYTES = 2**19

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
    # One parse of many lines is slower, as a single wide character widens all of their text.
    parse = json.JSONDecoder().raw_decode
    block, checksum, blank_lines = BlockBuilder(), 0, 0
    with open_content(file, compression) as content:
        for numbered_lines in _lines_as_they_arrive(content):
            for number, line in numbered_lines:
                checksum = crc32(line, checksum)
                try:
                    text = line.decode()
                    value, end = parse(text)
                    if text[end:] in ("\n", "\r\n"):
                        block.records.append(value)
                        block.checksums.append(checksum)
                        continue
                except (ValueError, RecursionError):
                    pass
                if not line.endswith(b"\n"):  # Appending to a file must not change its checksums.
                    checksum = crc32(b"\n", checksum)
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
            # On a single line, a whole array of records would pass for one record.
            if block.first or not _is_one_array(block.records):
                yield from block.flush()
        if block.records:
            raise ValueError(f"{content.name} is one JSON array, not JSON Lines. {_CONVERT}")


def _is_one_array(values: list[Any]) -> bool:
    match values:
        case [[dict(), *_]]:
            return True
    return False


def _lines_as_they_arrive(content: Content) -> Iterator[enumerate[bytes]]:
    """Yield the numbered lines that each read completes, or raise at one that is over the limit."""
    number, unfinished = 1, bytearray()
    while piece := content.file.read1(_PIECE_BYTES):
        lines = io.BytesIO(piece).readlines()
        unfinished += lines[0]
        if len(unfinished) - unfinished.endswith(b"\n") > MAX_LINE_BYTES:
            unfinished.clear()  # The error's traceback would keep it all.
            raise ValueError(
                f"{content.name}, line {number}, is longer than the limit of {MAX_LINE_BYTES:,} "
                f"bytes; the file may be one JSON array. {_CONVERT}"
            )
        if unfinished.endswith(b"\n"):
            lines[0] = bytes(unfinished)
            unfinished = bytearray(b"" if piece.endswith(b"\n") else lines.pop())
            yield enumerate(lines, number)
            number += len(lines)
    if unfinished:
        yield enumerate([bytes(unfinished)], number)


def _parse_with_care(line: bytes) -> list[Any]:
    """The values of a line that is blank, padded, or the seam of two files that were joined."""
    text, parse = line.decode().rstrip(_BLANK), json.JSONDecoder().raw_decode
    values: list[Any] = []
    end = 0
    while end < len(text):
        blank = _BLANK_RUN.match(text, end)
        start = blank.end() if blank else end
        # A file with no last newline runs into the next one. Only objects show that beyond doubt.
        if values and text[end - 1] + text[start] != "}{":
            raise json.JSONDecodeError("Extra data", text, start)
        value, end = parse(text, start)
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
