"""Reads the members of a tar archive in order: ustar, GNU and pax.

`tarfile` is not used, because it takes a cut or a damaged header for the end of the archive, stops
at the first of several that were joined, and spends longer on a header than we do on a sample.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from dataworkers.formats.problems import damaged

MAX_MEMBER_BYTES = 2**30

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_FILES, _LINKS, _SPARSE = b"0\x007", b"12", ord("S")
_WITHOUT_DATA = b"123456"  # links, devices, folders and pipes
_LONG_NAME, _PAX, _OTHER_PREFACES = ord("L"), b"xX", b"Kg"


class TarMember(NamedTuple):
    path: str
    data: bytes
    problem: str | None = None  # why its data cannot be had


def tar_members(name: str, file: BinaryIO) -> Iterator[TarMember | None]:
    """Files and links, and None at the end of each of the archives that are joined in `file`."""
    take = file.read
    position = zero_blocks = 0
    stated: dict[bytes, bytes] = {}  # about the next member, by the headers before it
    while True:
        header = take(_BLOCK)
        if header == _ZEROS and not stated:
            position += _BLOCK
            zero_blocks += 1
            if zero_blocks == 2:
                yield None
            continue
        if len(header) < _BLOCK:
            if zero_blocks >= 2 and not any(header):
                return
            raise damaged(name, f"it ends at byte {position + len(header)} with no tar end marker")
        try:
            if zero_blocks == 1:
                raise ValueError("a header has been wiped")
            size, kind = _checked_size(header), header[156]
            is_preface = kind == _LONG_NAME or kind in _PAX or kind in _OTHER_PREFACES
            if stated and not is_preface:
                size = int(stated.get(b"size", size))
            if size < 0:
                raise ValueError("a negative size")
        except ValueError:
            doubt = "" if position else ", so it may not be a tar file"
            raise damaged(name, f"there is no valid tar header at byte {position}{doubt}") from None
        path = (stated.get(b"path") or _path(header)).decode(errors="surrogateescape")
        if kind in _WITHOUT_DATA:
            size = 0
        if size > MAX_MEMBER_BYTES:
            raise ValueError(
                f"{path} in {name} has {size:,} bytes, which is over the limit of "
                f"{MAX_MEMBER_BYTES:,}. Split it, or store its path in its place"
            )
        has_more_holes = kind == _SPARSE and header[482]
        while has_more_holes:  # GNU lists them in blocks that the size does not count
            has_more_holes = any(take(_BLOCK)[504:505])
            position += _BLOCK
        data, padding = take(size), -size % _BLOCK
        if len(data) < size or len(take(padding)) < padding:
            raise damaged(name, f"it ends in the middle of {path}")
        position += _BLOCK + size + padding
        zero_blocks = 0
        if is_preface:
            try:
                stated.update(_statements(kind, data))
            except ValueError:
                raise damaged(name, f"the pax header before byte {position} is invalid") from None
            continue
        if kind == _SPARSE or (stated and any(key.startswith(b"GNU.sparse.") for key in stated)):
            path = stated.get(b"GNU.sparse.name", b"").decode(errors="surrogateescape") or path
            yield TarMember(path, b"", "is a sparse file. Write the archive without --sparse")
        elif kind in _FILES:
            if not path.endswith("/"):  # which is how old archives mark a folder
                yield TarMember(path, data)
        elif kind in _LINKS:
            fix = "Write the archive with `tar --dereference --hard-dereference`"
            yield TarMember(path, b"", f"is a link, which a stream cannot follow. {fix}")
        elif size and kind != ord("D"):  # GNU's listing of a folder
            yield TarMember(path, b"", f"has the unknown type {chr(kind)!r}. Store it as a file")
        stated.clear()


def _checked_size(header: bytes) -> int:
    checksum = _number(header[148:156])
    # The sum is defined with spaces in its own field. Some old writers added signed bytes.
    excess = sum(header.translate(None, b"\0")) - sum(header[148:156]) + 8 * ord(" ") - checksum
    if excess and excess != 256 * sum(byte > 127 for byte in header):
        raise ValueError("a wrong checksum")
    return _number(header[124:136])


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for what octal cannot hold
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _path(header: bytes) -> bytes:
    path = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + path
    return path


def _statements(kind: int, data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """What a header that is no member itself says about the member after it."""
    if kind == _LONG_NAME:
        yield b"path", data.partition(b"\0")[0]
    start = 0
    while kind in _PAX and start < len(data) and data[start]:
        space = data.index(b" ", start)  # each record is "length key=value\n"
        end = start + int(data[start:space])
        if end <= space or data[end - 1 : end] != b"\n":
            raise ValueError("a wrong length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key, value
        start = end
