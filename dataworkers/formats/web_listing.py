"""Finds files on a web server by following the links of its index pages.

fsspec's own search treats a page that fails to load as empty, which would lose shards silently.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from html import unescape
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from dataworkers.formats.filesystems import retry_listing
from dataworkers.formats.web import WebBytes

_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(["'])(.*?)\1""", re.IGNORECASE)
_WILDCARD = re.compile(r"[*\[]")  # in a URL, "?" begins the query


def find_on_web(pattern: str) -> list[str]:
    try:
        names = _names_in(pattern)
    except FileNotFoundError:
        parts = urlsplit(pattern)
        if not _WILDCARD.search(parts.path):
            return []
        segments = parts.path.split("/")[1:]
        return list(_matches(f"{parts.scheme}://{parts.netloc}/", segments))
    if names is None:
        return [pattern]
    folder = pattern.partition("?")[0].rstrip("/")
    return [f"{folder}/{name}" for name in names if not name.endswith("/") and name[0] != "."]


def _matches(folder: str, segments: list[str]) -> Iterator[str]:
    segment, rest = segments[0], segments[1:]
    if rest and not _WILDCARD.search(segment):
        yield from _matches(f"{folder}{segment}/", rest)
        return
    try:
        names = _names_in(folder) or set()
    except FileNotFoundError:
        return
    if segment == "**":
        yield from _matches(folder, rest or ["*"])
        segment, rest = "*", segments
    for name in names:
        is_hidden = name.startswith(".") and not segment.startswith(".")
        if is_hidden or not fnmatchcase(unquote(name.rstrip("/")), unquote(segment)):
            continue
        if name.endswith("/") and rest:
            yield from _matches(folder + name, rest)
        elif not name.endswith("/") and not rest:
            yield folder + name


def _names_in(url: str) -> set[str] | None:
    """What an index page lists, with a "/" after each folder. None if `url` is not a page."""
    with closing(WebBytes(url, streaming=True)) as source:
        page = bytearray(retry_listing(partial(source.read, 0, 2**16)))
        if source.media_type != "text/html":
            return None
        while data := retry_listing(partial(source.read, len(page), 2**20)):
            page += data
    folder = source.final_url.partition("?")[0].rstrip("/") + "/"
    names = set()
    for _, link in _LINK.findall(page.decode(errors="replace")):
        target = urldefrag(urljoin(folder, unescape(link))).url
        name = target.removeprefix(folder)
        if name != target and re.fullmatch(r"[^/?]+/?", name):
            names.add(name)
    return names
