"""JSON Lines: one JSON value on each line."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from zlib import crc32

from dataworkers.formats.files import Content, extension_of
from dataworkers.formats.lines import LineFile, Parsed
from dataworkers.formats.problems import File
from dataworkers.formats.records import Blocks, Query, Records

_PARSED_BYTES = 2**16  # One odd line slows down only so much text.

_parse = json.JSONDecoder().raw_decode

_BLANK = " \t\r\n\ufeff"  # A byte-order mark can begin any of several files that were joined.
_BLANK_RUN = re.compile(f"[{_BLANK}]*")
_CONVERT = (
    "Read an array with formats.json, or write one record on each line, as `jq -c .` does for "
    "objects and `jq -c '.data[]'` for an array within one"
)


def jsonl(file: File, compression: str | None = None) -> Records:
    """The value of each line of a UTF-8 file, as `json.loads` gives it. Blank lines are ignored.

    A bad line is a `ValueError` that names it, and a loader can skip it under `max_skips`.
    `compression` is a suffix such as "gz", for a file whose name lacks it.
    """
    lines = LineFile(file, compression, is_eager=True)
    return Records(partial(_read, lines), lines.measure)


def _read(lines: LineFile, query: Query) -> Blocks:
    with lines.open() as content:
        yield from lines.blocks(content, query, _JsonParser(lines, content).parse)


class _JsonParser:
    """Parses the pieces of one file in order, and counts their lines for its errors."""

    def __init__(self, file: LineFile, content: Content) -> None:
        self._file, self._content = file, content
        self._start = self._lines = self._blank_lines = 0  # Lines count from the offset `_start`.

    @cached_property
    def _lines_before(self) -> int:
        return self._file.lines_before(self._start)

    def parse(self, offset: int, data: bytes, crc: int) -> Parsed:
        self._start = self._start if self._lines else offset
        piece, records, crcs = io.BytesIO(data), list[Any](), list[int]()
        while lines := piece.readlines(_PARSED_BYTES):
            if values := _parse_plain(lines):
                self._lines += len(lines)
                records += values
                crcs += [crc := crc32(line, crc) for line in lines]
                continue
            for line in lines:
                self._lines += 1
                try:
                    values = _parse_with_care(line)
                except (ValueError, RecursionError) as error:
                    cause = _describe(error)
                else:
                    self._blank_lines += not values
                    records += values
                    # A last line keeps its checksum when more is appended to the file.
                    crcs += [crc := crc32(line.removesuffix(b"\n") + b"\n", crc) for _ in values]
                    continue
                if records:
                    yield records, crcs
                    records, crcs = [], []
                number = self._lines_before + self._lines
                yield _bad_line(self._content, line, number, cause, number == self._blank_lines + 1)
        if not offset and self._is_one_array(records):
            raise ValueError(f"{self._content.name} is one JSON array, not JSON Lines. {_CONVERT}")
        if records:
            yield records, crcs

    def _is_one_array(self, records: list[Any]) -> bool:
        """Whether the file is one array of records.

        Only its name can tell a file of one record that is a list from an array of records.
        """
        match records:
            case [[dict(), *_]] if extension_of(self._file.file) not in ("jsonl", "ndjson"):
                return not self._content.file.peek().strip()
        return False


def _parse_plain(lines: list[bytes]) -> list[Any] | None:
    """Return the value of each line quickly, or None if any of them needs care."""
    try:
        return list(map(_quick_parser(), lines)) if lines[-1].endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None


@cache
def _quick_parser() -> Callable[[bytes], Any]:
    """Return msgspec's parser if it is installed, and otherwise that of `json`.

    msgspec is several times faster. It refuses NaN, and otherwise agrees with `json`.
    """
    if find_spec("msgspec") is None:
        return lambda line: json.loads(line.decode())
    decode: Callable[[bytes], Any] = import_module("msgspec.json").decode
    return decode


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


def _bad_line(content: Content, line: bytes, number: int, cause: str, is_first: bool) -> ValueError:
    """Return the error by which a line is skipped, or raise if the whole file is at fault."""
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
    return ValueError(f"{name}, line {number}, {cause}, or let the loader skip it with max_skips")
