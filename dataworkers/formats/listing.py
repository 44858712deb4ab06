"""Finds the files that a path or a URL means, by the rules of Python's `glob`.

fsspec lists each folder of a store, but its own search would lose shards silently. It treats a
folder that fails to be listed as empty, and it misses a web page's links if they begin with "http",
have an apostrophe or have no quotes.
"""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from html.parser import HTMLParser
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from dataworkers.core.reading import OWN_RETRIES
from dataworkers.core.retries import retrying
from dataworkers.core.scope import Scope
from dataworkers.formats.problems import File, name_of
from dataworkers.formats.remote import filesystem_of, is_one_of, request, with_options
from dataworkers.formats.web import is_web, plain_errors

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

_MOST_LOOKED_AT = 1000  # paths of a list, as each look may wait for a disk
_UNFINISHED = "/_temporary/"  # Spark leaves copies of rows there, which a glob would find.
# The brackets of an IPv6 host are no wildcard.
_GLOB = re.compile(r"(?P<folder>(\w+://[^/]*/)?+([^*?\[/]*/)*)(?P<rest>.*[*?\[].*)")


def list_files(
    given: File, storage_options: Mapping[str, Any] | None = None
) -> list[str] | list[Path]:
    """Return the sorted files that a path or a URL means, be it one file, a folder or a glob.

    A folder means the files at any depth, without names that begin with "." or "_". A listing that
    fails is an error, and never a shorter list; so is one that finds nothing.
    A `Path` gives `Path`s.
    """
    pattern = os.fspath(with_options(given, storage_options))
    names = _list_url(pattern) if "://" in pattern else _list_local(os.path.expanduser(pattern))
    if _UNFINISHED not in pattern:
        names = [name for name in names if _UNFINISHED not in name]
    if not names:
        hint = "; braces are not expanded, so use * or a list" if "{" in pattern else ""
        raise FileNotFoundError(f"found no files at {name_of(given)!r}{hint}")
    return names if isinstance(given, str) else [Path(name) for name in names]


def expand_listed(
    given: Sequence[Any], storage_options: Mapping[str, Any] | None = None
) -> list[Any]:
    """Put the files of each folder or glob of a list in its place.

    A folder needs a last "/" if it is a URL, or is in a long list that begins with a file.
    """
    names = [os.fspath(each) if isinstance(each, (str, os.PathLike)) else "" for each in given]
    looks = len(names) <= _MOST_LOOKED_AT or os.path.isdir(os.path.expanduser(names[0]))
    files: list[Any] = []
    for each, name in zip(given, names, strict=True):
        is_folder = name.endswith("/") or (looks and os.path.isdir(os.path.expanduser(name)))
        is_glob = "*" in name.partition("?")[0]
        files += list_files(each, storage_options) if is_folder or is_glob else [each]
    return files


def _files_below(folder: str) -> Iterator[str]:
    _check_readable(os.path.join(folder, ""))
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not entry.name.startswith((".", "_"))]
    for entry in entries:
        if entry.is_dir():
            yield from _files_below(entry.path)
        else:
            yield entry.path


def _check_readable(folder: str) -> None:
    if not os.access(folder, os.R_OK | os.X_OK):
        raise PermissionError(
            f"cannot read {folder}; allow that, or narrow the glob to leave it out"
        )


def _list_local(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        return sorted(_files_below(pattern))
    if os.path.exists(pattern):  # Its name may have brackets.
        return [pattern]
    # `glob` takes a folder that it cannot read for an empty one.
    deepest = Path(pattern, "*") if pattern.endswith("**") else Path(pattern)
    for path in (deepest, *deepest.parents):
        is_searched = glob.has_magic(str(path))
        for folder in glob.glob(f"{path.parent}{os.sep}", recursive=True) if is_searched else ():
            _check_readable(folder)
    return sorted(set(glob.glob(pattern, recursive=True)))  # `**` can find a file twice.


def _list_url(url: str) -> list[str]:
    filesystem, path = _ask(url, lambda: filesystem_of(url))
    filesystem.invalidate_cache()  # An earlier listing may lack files that were written since.
    if is_web(url):
        path = path.partition("?")[0]  # Here a "?" begins the query, and is no wildcard.
    is_folder = False
    try:
        if not (is_folder := _ask(url, lambda: _is_folder(filesystem, url, path))):
            return [url]
        folder, segments = path and path.rstrip("/") + "/", ["**"]
    except FileNotFoundError:
        if not (parts := _GLOB.fullmatch(path)):
            return []
        folder, segments = parts["folder"], parts["rest"].split("/")
    names_in: Callable[[str], set[str]] = cache(partial(_names_in, filesystem))
    # Such a store lists a whole tree by one series of requests, which is faster and fails whole.
    if "**" in segments and is_one_of(filesystem, "s3", "gs", "abfs"):
        names_in = _tree_of(_ask(url, lambda: filesystem.find(folder.rstrip("/")))).__getitem__

    def visible_in(folder: str) -> set[str]:
        return {name for name in names_in(folder) if not (is_folder and name.startswith("_"))}

    paths = set(_search(visible_in, folder, segments, is_listed=False))
    # The readers would each drop this listing, and fsspec's cache is not safe for threads.
    filesystem.invalidate_cache()
    folders = {one for one in paths if one.endswith("/")}
    lost = [name for one in folders if not (name := one.split("/")[-2]).startswith("_")]
    if lost and "**" not in segments:
        raise IsADirectoryError(
            f"{name_of(url)} matches the folder {min(lost)}, whose files would be left out; end it "
            "in /**/* to read those too, or narrow it to the files that you want"
        )
    if is_web(url):
        return sorted(paths - folders)
    return sorted(
        _url_like(url, path, one) or filesystem.unstrip_protocol(one) for one in paths - folders
    )


def _ask(url: str, call: Callable[[], T]) -> T:
    """Make a call to the store of `url`, and repeat it after a failure that may pass."""
    return retrying(Scope(0, 0, 0), OWN_RETRIES, plain_errors(url)(call))


def _is_folder(filesystem: AbstractFileSystem, url: str, path: str) -> bool:
    if is_web(url):  # To fsspec, every page is a file.
        with request(filesystem, url, {}) as page:
            return bool(page.r.content_type == "text/html")
    return bool(filesystem.info(path)["type"] == "directory")


def _search(
    names_in: Callable[[str], set[str]], folder: str, segments: list[str], *, is_listed: bool
) -> Iterator[str]:
    """Yield the paths below `folder` that match `segments`, a pattern that is split at each "/"."""
    segment, rest = segments[0], segments[1:]
    if rest and not glob.has_magic(segment):
        yield from _search(names_in, f"{folder}{segment}/", rest, is_listed=False)
        return
    try:
        names = names_in(folder)
    except (FileNotFoundError, NotADirectoryError):
        if is_listed:  # Its parent shows that it exists, so it may hold shards.
            raise
        return
    if segment == "**":
        yield from _search(names_in, folder, rest or ["*"], is_listed=is_listed)
        segment, rest = "*", segments
    decode = unquote if is_web(folder) else str
    for name in names:
        # In many archives, every path begins with "./".
        is_hidden = name.startswith(".") and name != "./" and not segment.startswith(".")
        if is_hidden or not fnmatchcase(decode(name.rstrip("/")), decode(segment)):
            continue
        if name.endswith("/") and rest:
            yield from _search(names_in, folder + name, rest, is_listed=True)
        elif not rest:
            yield folder + name


def _names_in(filesystem: AbstractFileSystem, folder: str) -> set[str]:
    """Return what is in `folder`, with a "/" after the name of each folder."""
    if is_web(folder):
        return _ask(folder, lambda: _linked_names(filesystem, folder))
    names = set()
    for entry in _ask(folder, lambda: filesystem.ls(folder.rstrip("/") or folder, detail=True)):
        path, kind = entry["name"].rstrip("/"), entry["type"]
        if path.lstrip("/") == folder.strip("/"):  # S3's console marks a folder by an empty object.
            continue
        # Any other kind is a link, which may lead to a folder.
        is_folder = kind == "directory" or (kind != "file" and filesystem.isdir(path))
        names.add(path.rpartition("/")[2] + "/" * is_folder)
    return names


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)


def _linked_names(filesystem: AbstractFileSystem, url: str) -> set[str]:
    """Return the names that the index page at `url` links to, within its own folder."""
    parser = _LinkParser()
    with request(filesystem, url, {}) as page:
        if page.r.content_type == "text/html":
            parser.feed(page.read().decode(errors="replace"))
        # Links are relative to where any redirects have led.
        folder = str(page.r.url).partition("?")[0].rstrip("/") + "/"
    here, names = urlsplit(folder), set()
    for link in parser.links:
        target = urlsplit(urljoin(folder, link))
        parent, _, name = target.path.removesuffix("/").rpartition("/")
        # The page may quote its own path in another way than the request did.
        is_inside = target.hostname == here.hostname and unquote(f"{parent}/") == unquote(here.path)
        if is_inside and name and not target.query:
            names.add(name + "/" * target.path.endswith("/"))
    return names


def _tree_of(paths: list[str]) -> defaultdict[str, set[str]]:
    """Return the names in each folder, given the paths of all files."""
    tree = defaultdict(set)
    for path in paths:
        for name in re.finditer(r"[^/]*/|[^/]+", path):
            tree[path[: name.start()]].add(name[0])
    return tree


def _url_like(pattern: str, path: str, found: str) -> str | None:
    """Give `found` what fsspec stripped from `pattern` to get `path`, such as a host or a chain."""
    first, chain, rest = pattern.partition("::")
    if chain and "://" not in first:  # as in "simplecache::s3://bucket/*"
        first, chain, rest = pattern, "", ""
    if not path.strip("/"):  # the root, as in "zip://::all.zip"
        return first + found.lstrip("/") + chain + rest if first.endswith("/") else None
    first, path = first.rstrip("/"), path.rstrip("/")
    return first.removesuffix(path) + found + chain + rest if first.endswith(path) else None
