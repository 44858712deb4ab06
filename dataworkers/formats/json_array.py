"""JSON: one array of records."""

from __future__ import annotations

import codecs
from contextlib import closing
from json import loads
from zlib import crc32

import numpy as np

from dataworkers.formats.files import open_content
from dataworkers.formats.json_lines import jsonl
from dataworkers.formats.problems import File, name_of
from dataworkers.formats.records import Blocks, FileExtent, Query, RecordBlock, Records


def json(file: File, compression: str | None = None) -> Records:
    """The members of a JSON array, which is loaded whole.

    Spark and others give the name ".json" to JSON Lines, so a file that begins with an object is
    read as that. `compression` is a suffix such as "gz", for a file whose name lacks it.
    """

    def measure() -> FileExtent:
        return jsonl(file, compression).measure() if _has_lines(file, compression) else FileExtent()

    return Records(lambda query: _read(file, compression, query), measure)


def _has_lines(file: File, compression: str | None) -> bool:
    with open_content(file, compression) as content:
        return content.file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()[:1] in b"{"


def _is_frame(record: object) -> bool:
    """Whether it has a form in which pandas writes a whole data frame."""
    match record:
        case {"columns": list(), "data": list()} | {"schema": {"fields": _}, "data": list()}:
            return True
        case dict() if set(map(type, record.values())) == {dict}:
            return len(set(map(tuple, record.values()))) == 1
    return False


def _has_line_break(file: File, compression: str | None) -> bool:
    with open_content(file, compression) as content:
        return content.file.readline().endswith(b"\n")


def _read(file: File, compression: str | None, query: Query) -> Blocks:
    if _has_lines(file, compression):
        with closing(jsonl(file, compression)) as lines:
            for block in lines.blocks(*query):
                may_be_frame = not block.first and _is_frame(block.records[0])
                if may_be_frame and not _has_line_break(file, compression):
                    raise ValueError(
                        f"{name_of(file)} is a whole table in one JSON object. Write it with "
                        'to_json(orient="records"), or if it is one record, use formats.jsonl'
                    )
                yield block
        return
    with open_content(file, compression) as (name, content, _):
        data = content.read()
    try:
        records = loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} is not one JSON array ({error}). It may be truncated; if it has a value on "
            "each line, use formats.jsonl"
        ) from None
    if type(records) is not list:
        raise ValueError(f"{name} is one JSON value; write an array of records, or JSON Lines")
    if records:
        yield RecordBlock(0, records, np.broadcast_to(crc32(data), len(records)))
