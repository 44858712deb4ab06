"""The bytes of an image file, which keep its path for error messages."""

from __future__ import annotations

import os


class FileBytes(bytes):
    """The path is pickled with the bytes, so a later step on any worker can name the file."""

    path: str


def read_file(path: str | os.PathLike[str]) -> FileBytes:
    with open(path, "rb", buffering=0) as file:
        data = FileBytes(file.readall())
    data.path = os.fspath(path)
    return data
