"""Image files: their extensions, and their bytes, which keep the path for error messages."""

from __future__ import annotations

import os

from dataworkers.core.libraries import require

# Pillow has names for these formats, but they hold documents, videos or arrays.
_NOT_IMAGES = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF")
# These need a plugin. Without one, it is better to fail on such a file than to leave it out.
_OF_PLUGINS = (".heic", ".heif", ".jxl")


class FileBytes(bytes):
    """The path is pickled with the bytes, so a later step on any worker can name the file."""

    path: str


def read_file(path: str | os.PathLike[str]) -> FileBytes:
    with open(path, "rb", buffering=0) as file:
        data = FileBytes(file.readall())
    data.path = os.fspath(path)
    return data


def image_extensions() -> tuple[str, ...]:
    formats = require("PIL.Image", "images", "dataworkers.images").registered_extensions()
    return (*(ending for ending, name in formats.items() if name not in _NOT_IMAGES), *_OF_PLUGINS)
