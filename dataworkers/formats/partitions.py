"""Folders named `key=value`, which stand for columns that their files leave out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from dataworkers.formats.problems import File, name_of

Partitions = dict[str, dict[str, int | str | None]]  # each folder's value of each key

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"-?[0-9]{1,18}")


def folder_of(file: File) -> str:
    name = os.fspath(file)
    return (name_of(name) if "?" in name else name).replace(os.sep, "/").rpartition("/")[0]


def find_partitions(files: Iterable[File], given: File) -> Partitions:
    """Read the values in the files' folders. As in pyarrow, a key of whole numbers has ints.

    Folders that are spelt out in `given`, which is the folder or glob of the files, do not count.
    """
    above = re.split(r"[*?\[]", os.fspath(given))[0].replace(os.sep, "/").split("/")
    found: dict[str, dict[str, str]] = {}
    for folder in sorted({folder_of(file) for file in files if "=" in os.fspath(file)}):
        pairs = (part.partition("=") for part in folder.split("/") if part not in above)
        found[folder] = {unquote(key): unquote(value) for key, sign, value in pairs if key and sign}
    partitions: Partitions = {folder: {} for folder in found}
    for key in {key: None for own in found.values() for key in own}:
        values = {folder: own[key] for folder, own in found.items() if own.get(key, _NULL) != _NULL}
        convert = int if all(map(_WHOLE.fullmatch, values.values())) else str
        for folder, own_values in partitions.items():
            own_values[key] = convert(values[folder]) if folder in values else None
    return partitions
