"""The errors that all formats share."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

File = str | os.PathLike[str]


def name_of(file: File) -> str:
    """How a message names a file. A URL's password and query are left out, as they may be keys."""
    name = re.sub(r"(https?://)(?:[^/]*@)?([^?]*).*", r"\1\2", os.fspath(file), flags=re.DOTALL)
    return re.sub(r"://[^/@]*:[^/@]*@", "://", name)


def checked_names(option: str, names: Sequence[str] | None) -> list[str] | None:
    if isinstance(names, str) or (names is not None and not len(names)):
        raise ValueError(f"{option} must be a list of one or more names, or None, not {names!r}")
    return None if names is None else list(dict.fromkeys(names))


def check_columns(name: str, found: Sequence[str], wanted: Iterable[str]) -> None:
    """Refuse a wanted column that is missing or repeated.

    pyarrow ignores an unknown column, and a dict would hide one that has another's name.
    """
    counts = Counter(found)
    for column in wanted:
        if counts[column] > 1:
            raise ValueError(f"{name} has several columns called {column!r}; rename them")
        if column not in counts:
            raise ValueError(f"{name} has no column {column!r}; its columns are {found}")


def damaged(name: str, evidence: str) -> ValueError:
    """Return the error for a damaged file. It is no `OSError`, as a retry would not help."""
    return ValueError(f"{name} is truncated or damaged: {evidence}. Copy or write it again")


def changed(name: str) -> ValueError:
    """Return the error for a file that was replaced while it was being read."""
    return ValueError(
        f"{name} changed on the server while it was being read. Give new data a new name"
    )
