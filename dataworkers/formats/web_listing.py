"""Finds files on a web server by following the links of its index pages."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from dataworkers.formats.filesystems import retry_listing
from dataworkers.formats.patterns import WILDCARD, matching_files
from dataworkers.formats.web import WebBytes


def find_on_web(pattern: str) -> list[str]:
    try:
        names = _names_in(pattern)
    except FileNotFoundError:
        parts = urlsplit(pattern)  # so a "?" begins the query, and is no wildcard
        if not WILDCARD.search(parts.path):
            return []
        root, segments = f"{parts.scheme}://{parts.netloc}/", parts.path.split("/")[1:]
        return matching_files(lambda url: _names_in(url) or set(), root, segments, unquote)
    if names is None:
        return [pattern]
    return matching_files(lambda _: names, pattern.partition("?")[0].rstrip("/") + "/", ["*"])


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)


def _names_in(url: str) -> set[str] | None:
    """What an index page lists, with a "/" after each folder. None if `url` is not a page."""
    with closing(WebBytes(url, streaming=True)) as source:
        page = bytearray(retry_listing(partial(source.read, 0, 2**16)))
        if source.media_type != "text/html":
            return None
        while data := retry_listing(partial(source.read, len(page), 2**20)):
            page += data
    parser = _LinkParser()
    parser.feed(page.decode(errors="replace"))
    folder = source.final_url.partition("?")[0].rstrip("/") + "/"
    here, names = urlsplit(folder), set()
    for link in parser.links:
        target = urlsplit(urljoin(folder, link))
        parent, _, name = target.path.removesuffix("/").rpartition("/")
        # The page may quote its own path in another way than the request did.
        is_inside = target.hostname == here.hostname and unquote(f"{parent}/") == unquote(here.path)
        if is_inside and name and not target.query:
            names.add(name + "/" * target.path.endswith("/"))
    return names
