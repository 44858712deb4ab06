"""Matches a glob against folders that are listed one at a time, by the rules of Python's `glob`.

fsspec's own search treats a folder that fails to be listed as empty, which would lose shards
silently. It also looks into hidden folders, and so would find a notebook's copies of them.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cache

log = logging.getLogger("dataworkers")

WILDCARD = re.compile(r"[*?\[]")


def matching_files(
    names_in: Callable[[str], set[str]],
    folder: str,
    segments: list[str],
    unquote: Callable[[str], str] = str,
) -> list[str]:
    """The paths below `folder` that match `segments`, which are a pattern split at each "/".

    `names_in(folder)` gives what is in a folder. Its argument, unless empty, and the names of
    folders end in "/". A path may come more than once.
    """

    def search(folder: str, segments: list[str], *, is_listed: bool) -> Iterator[str]:
        segment, rest = segments[0], segments[1:]
        if rest and not WILDCARD.search(segment):
            yield from search(f"{folder}{segment}/", rest, is_listed=False)
            return
        try:
            names = names_in(folder)
        except (FileNotFoundError, NotADirectoryError):
            if is_listed:  # its parent shows that it exists, so it may hold shards
                raise
            return
        if segment == "**":
            yield from search(folder, rest or ["*"], is_listed=is_listed)
            segment, rest = "*", segments
        for name in names:
            # In many archives, every path begins with "./".
            is_hidden = name.startswith(".") and name != "./" and not segment.startswith(".")
            if is_hidden or not fnmatchcase(unquote(name.rstrip("/")), unquote(segment)):
                continue
            if name.endswith("/") and rest:
                yield from search(folder + name, rest, is_listed=True)
            elif not rest:
                yield folder + name

    names_in = cache(names_in)  # "**" visits each folder twice
    paths = list(search(folder, segments, is_listed=False))
    folders = sorted(path for path in paths if path.endswith("/"))
    if folders and "**" not in segments:
        log.warning(
            "the URL matches %d folders, such as %s, whose files are left out; end it in /**/* to "
            "read those too, or narrow it to the files that you want",
            *(len(folders), folders[0].split("/")[-2]),
        )
    return [path for path in paths if not path.endswith("/")]
