"""Finds files in a store such as S3, through the file system that fsspec has for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from dataworkers.formats.filesystems import filesystem_of, retry_listing
from dataworkers.formats.patterns import WILDCARD, matching_files

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# These list a whole tree by one series of requests, which is far faster and fails as a whole.
_OBJECT_STORES = {"s3", "gs", "abfs"}


def find_in_store(pattern: str) -> list[str]:
    filesystem, path = retry_listing(partial(filesystem_of, pattern))
    filesystem.invalidate_cache()  # an earlier listing may lack files that were written since
    try:
        is_folder = retry_listing(partial(filesystem.info, path))["type"] == "directory"
    except FileNotFoundError:
        folder, segments = "", path.split("/")
    else:
        if not is_folder:
            return [pattern]
        folder, segments = path and path.rstrip("/") + "/", ["*"]
    names_in: Callable[[str], set[str]] = partial(_names_in, filesystem)
    protocols = filesystem.protocol
    if "**" in segments and _OBJECT_STORES & {protocols, *protocols}:
        root = "/".join(takewhile(lambda segment: not WILDCARD.search(segment), segments))
        names_in = _tree_of(retry_listing(partial(filesystem.find, root))).__getitem__
    paths = matching_files(names_in, folder, segments)
    # The readers would each drop this listing, and fsspec's cache is not safe for threads.
    filesystem.invalidate_cache()
    return [_url_like(pattern, path, one) or filesystem.unstrip_protocol(one) for one in paths]


def _names_in(filesystem: AbstractFileSystem, folder: str) -> set[str]:
    names = set()
    for entry in retry_listing(partial(filesystem.ls, folder.rstrip("/") or folder, detail=True)):
        path, kind = entry["name"].rstrip("/"), entry["type"]
        if path.lstrip("/") == folder.strip("/"):  # S3's console marks a folder by an empty object
            continue
        # Any other kind is a link, which may lead to a folder.
        is_folder = kind == "directory" or (kind != "file" and filesystem.isdir(path))
        names.add(path.rpartition("/")[2] + "/" * is_folder)
    return names


def _tree_of(paths: list[str]) -> defaultdict[str, set[str]]:
    """The names in each folder, given the paths of all files."""
    tree = defaultdict(set)
    for path in paths:
        *parents, name = path.split("/")
        folder = ""
        for parent in parents:
            tree[folder].add(f"{parent}/")
            folder += f"{parent}/"
        if name:  # else it only marks a folder
            tree[folder].add(name)
    return tree


def _url_like(pattern: str, path: str, found: str) -> str | None:
    """`found` with what fsspec stripped from `pattern` to get `path`, such as a host or a chain."""
    first, chain, rest = pattern.partition("::")
    if chain and "://" not in first:  # as in "simplecache::s3://bucket/*"
        first, chain, rest = pattern, "", ""
    if not path.strip("/"):  # the root, as in "zip://::all.zip"
        return first + found.lstrip("/") + chain + rest if first.endswith("/") else None
    first, path = first.rstrip("/"), path.rstrip("/")
    return first.removesuffix(path) + found + chain + rest if first.endswith(path) else None
