"""Reads a file of lines in sections, so that a rank can take some of them and a resume can seek.

Section `n` has the records that begin in the file's `n`-th MiB. A record's checksum names the
section from which it runs, and so a state says where to go on. States and the parts of `dw.split`
depend on the constants here.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np

from dataworkers.core.libraries import require
from dataworkers.core.position import ENDLESS
from dataworkers.core.reading import skip_or_raise
from dataworkers.errors import StateError
from dataworkers.formats.files import Content, compression_of, open_content, stored_bytes
from dataworkers.formats.problems import File, name_of
from dataworkers.formats.records import Blocks, FileExtent, Query, RecordBlock

if TYPE_CHECKING:
    from pyarrow import RecordBatch

SECTION_BYTES = 2**20
MAX_LINE_BYTES = 256 * 2**20
# A resume seeks to these. Earlier ones cost little to read again, which checks all of them.
_ANCHORS = range(8, 2**21)
_CRC_BITS = 42
_TAIL_BYTES = 4096

# A parser gets the offset of some whole lines, their bytes and the CRC so far. It yields their
# records with a CRC for each or for all, and an error in place of a record that may be skipped.
Parsed = Iterator["tuple[list[Any] | RecordBatch, Sequence[int]] | ValueError"]
Parse = Callable[[int, bytes, int], Parsed]


def quoting(data: bytes, delimiter: bytes, is_inside: bool = False) -> tuple[bool, bool | None]:
    """Return whether CSV ends inside quotes, and whether that holds wherever `data` began.

    Two quotes in a row change nothing. A lone one at the start of a field opens or closes, and any
    other leaves the text outside of quotes. The second value is None if there is no lone quote.
    """
    if b'"' not in data:
        return is_inside, None
    if len(data) > _TAIL_BYTES and (tail := quoting(data[-_TAIL_BYTES:], delimiter))[1]:
        return tail
    data = data.replace(b'""', b"")
    end, turns = len(data), 0
    while (end := data.rfind(b'"', 0, end)) >= 0:
        if end and data[end - 1] not in delimiter + b"\r\n":
            return turns % 2 == 1, True
        turns += 1
    return is_inside != (turns % 2 == 1), False if turns else None


@dataclass(frozen=True)
class LineFile:
    """A file whose records end at line breaks, and how it is to be read."""

    file: File
    compression: str | None = None
    encoding: str | None = None  # if it is not UTF-8
    delimiter: bytes | None = None  # if it has fields, which may be quoted
    is_eager: bool = False  # whether lines are parsed as they arrive, and not by whole sections

    @contextmanager
    def open(self) -> Iterator[Content]:
        with open_content(self.file, self.compression) as content:
            if self.encoding is not None:
                arrow = require("pyarrow", "formats", "Reading CSV")
                recoded = arrow.transcoding_input_stream(
                    arrow.PythonFile(content.file, "r"), self.encoding, "utf-8"
                )
                content = content._replace(file=io.BufferedReader(recoded))
            yield content

    def measure(self) -> FileExtent:
        if self.encoding or compression_of(self.file, self.compression):
            return FileExtent()
        sections = -(-(size := stored_bytes(self.file)) // SECTION_BYTES)
        return FileExtent(sections, size, sections)

    def where(self, offset: int) -> str:
        """Name the line that has this byte, which takes a reading of all before it."""
        return f"{name_of(self.file)}, line {self.lines_before(offset) + 1}"

    def lines_before(self, offset: int) -> int:
        count = 0
        if offset:
            with self.open() as content:
                while data := content.file.read(min(offset, SECTION_BYTES)):
                    count, offset = count + data.count(b"\n"), offset - len(data)
        return count

    def blocks(self, content: Content, query: Query, parse: Parse) -> Blocks:
        """Parse the sections that `query` asks for, and number and checksum their records.

        A resume seeks to the section that its checksum names. `StateError` is raised if no record
        there has that checksum.
        """
        low, high = query.span or (0, ENDLESS)
        anchor = (query.checksum or 0) >> _CRC_BITS
        sought = query.checksum if anchor else None  # Until it is found, no number is known.
        crc = seed = crc32(repr(query.span).encode())
        first, place, section, has_skipped = 0, 0, -1, False
        for offset, data in self._pieces(content.file, anchor or low, high):
            if section != offset // SECTION_BYTES:
                section, place = offset // SECTION_BYTES, 0
                # Bad records count in the indices of later ones, so no resume may seek past one.
                if section in _ANCHORS and not has_skipped:
                    if sought is not None and section != anchor:
                        break
                    anchor, crc = section, seed
            for parsed in parse(offset, data, crc):
                if isinstance(parsed, ValueError):
                    has_skipped = True
                    skip_or_raise(parsed)
                    continue
                records, crcs = parsed
                # With its place in it, a checksum also tells a record from its neighbours.
                own = (np.array(crcs, np.int64) << 10) + np.arange(place, place + len(records))
                checksums = anchor << _CRC_BITS | own & (2**_CRC_BITS - 1)
                if sought is not None and len(found := np.flatnonzero(checksums == sought)):
                    first, sought = query.start - int(found[0]), None
                if sought is None and len(records):
                    yield RecordBlock(first, records, checksums, (section << 32) + place)
                first, place, crc = first + len(records), place + len(records), crcs[-1]
        if sought is not None:
            raise StateError(
                f"{content.name} is not as it was when last read; resume from the same data"
            )

    def _pieces(self, file: io.BufferedReader, low: int, high: int) -> Iterator[tuple[int, bytes]]:
        """Yield the records of these sections, some at a time, each time with their offset."""
        offset = self._seek_before(file, low) if low and file.seekable() else 0
        read, unfinished = file.read1 if self.is_eager else file.read, b""
        while offset < high * SECTION_BYTES:
            room = SECTION_BYTES - offset % SECTION_BYTES
            if not (data := unfinished + read(room - len(unfinished))):
                return
            # The lines that have arrived do not wait for the rest of the next.
            if self.is_eager and len(data) < room and (whole := data.rfind(b"\n") + 1):
                data, unfinished = data[:whole], data[whole:]
            else:
                data, unfinished = self._to_end_of_record(file, offset, data), b""
            if offset >= low * SECTION_BYTES:
                yield offset, data
            offset += len(data)

    def _seek_before(self, file: io.BufferedReader, section: int) -> int:
        """Go to a byte from which reading on shows where that section begins."""
        if self.delimiter is None:
            return file.seek(section * SECTION_BYTES - 1)
        # A section without a lone quote is outside of quotes, as no field may be as long as that.
        while section := section - 1:
            offset = file.seek(section * SECTION_BYTES)
            data = self._to_end_of_line(file, offset, file.read(SECTION_BYTES))
            if quoting(data, self.delimiter)[1] is not False:
                break
        return file.seek(section * SECTION_BYTES)

    def _to_end_of_record(self, file: io.BufferedReader, offset: int, data: bytes) -> bytes:
        parts = [self._to_end_of_line(file, offset, data)]
        is_inside, room = False, SECTION_BYTES + len(data)
        while self.delimiter and (is_inside := quoting(parts[-1], self.delimiter, is_inside)[0]):
            room -= len(parts[-1])
            if room <= 0 or not (line := self._to_end_of_line(file, offset, file.readline(room))):
                opening = b"".join(parts).replace(b'""', b"..").rfind(b'"')
                raise ValueError(
                    f"{self.where(offset + opening)}, has a quote that is not closed within "
                    f"{SECTION_BYTES:,} bytes. The file may be truncated; if not, close the quote"
                )
            parts.append(line)
        return b"".join(parts)

    def _to_end_of_line(self, file: io.BufferedReader, offset: int, data: bytes) -> bytes:
        if not (begun := len(data) - data.rfind(b"\n") - 1):
            return data
        rest = file.readline(max(MAX_LINE_BYTES + 1 - begun, 0))
        if begun + len(rest) - rest.endswith(b"\n") > MAX_LINE_BYTES:
            del rest  # The error's traceback would keep it all.
            raise ValueError(
                f"{self.where(offset + len(data))}, is longer than the limit of "
                f"{MAX_LINE_BYTES:,} bytes. If the file is one JSON array, use formats.json"
            )
        return data + rest
