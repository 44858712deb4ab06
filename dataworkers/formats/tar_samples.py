"""Tar archives in WebDataset's convention: neighbouring files with one stem make a sample."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from dataworkers.core.reading import skip_or_raise
from dataworkers.formats.files import open_content
from dataworkers.formats.problems import File
from dataworkers.formats.records import BlockBuilder, Blocks, Records
from dataworkers.formats.tar_members import TarMember, tar_members

_log = logging.getLogger("dataworkers")

_METADATA = re.compile(r"__[^/]*__($|/)|__MACOSX/")  # WebDataset's own names, and a Mac's
_KEYS_WATCHED = 1000  # the first of an archive are enough to show that it is not sorted


def tar(file: File, compression: str | None = None) -> Records:
    """A dict for each sample, with its `"__key__"` and the bytes of its files by extension.

    The key is the path up to the first dot of the file's name, and the extension is the rest in
    lower case: `a/b.seg.PNG` is `"seg.png"` of `"a/b"`. A sample that has a link or repeats an
    extension is a `ValueError`, and a loader can skip it under `max_skips`.
    `compression` is a suffix such as "gz", for a file whose name lacks it.
    """
    return Records(lambda start: _read(file, compression))


def _read(file: File, compression: str | None) -> Blocks:
    block, checksum, size = BlockBuilder(), 0, 0
    with open_content(file, compression) as (name, content, _):
        for sample in _warn_if_scattered(name, _samples(name, tar_members(name, content))):
            if isinstance(sample, ValueError):
                yield from block.flush()
                skip_or_raise(sample)
                continue
            for extension, data in sample.items():
                data = ascii(data).encode() if extension == "__key__" else data
                checksum = crc32(data, crc32(ascii((extension, len(data))).encode(), checksum))
                size += 512 + len(data)
            block.records.append(sample)
            block.checksums.append(checksum)
            if size >= 2**18:
                size = 0
                yield from block.flush()
        yield from block.flush()


def _samples(name: str, members: Iterator[TarMember | None]) -> Iterator[Any]:
    sample: dict[str, Any] = {}
    problem: str | None = None
    has_warned = False
    for member in members:
        key = extension = None
        if member is not None:
            folder, slash, base = member.path.rpartition("/")
            if base.startswith(("._", ".DS_Store")) or _METADATA.match(member.path):
                continue
            stem, dot, extension = base.partition(".")
            if not stem or not dot:
                if not has_warned:
                    _log.warning(
                        "%s in %s is left out, as is any other file there whose name is not of "
                        "the form key.extension", member.path, name,
                    )  # fmt: skip
                has_warned = True
                continue
            key, extension = folder + slash + stem, extension.lower()
        if sample and key != sample["__key__"]:
            if problem is None:
                yield sample
            else:
                yield ValueError(f"{problem}, or let the loader skip it with max_skips")
            sample, problem = {}, None
        if member is None or extension is None:
            continue
        sample = sample or {"__key__": key}
        if member.problem:
            problem = f"{member.path} in {name} {member.problem}"
        elif extension in sample:
            problem = f"{member.path} in {name} repeats an extension of its sample. Rename it"
        sample[extension] = member.data


def _warn_if_scattered(name: str, samples: Iterator[Any]) -> Iterator[Any]:
    """Plain `tar` stores a folder in no order, which breaks each sample into several."""
    seen: dict[str, set[str]] = {}
    for sample in samples:
        if isinstance(sample, ValueError):
            yield sample
            continue
        key, extensions = sample["__key__"], sample.keys() - {"__key__"}
        is_scattered = key in seen and seen[key].isdisjoint(extensions)
        if is_scattered:
            _log.warning(
                "the files of %s are not next to each other in %s, so they come as separate "
                "samples. Write the archive with `tar --sort=name`", key, name,
            )  # fmt: skip
        seen[key] = extensions
        yield sample
        if is_scattered or len(seen) == _KEYS_WATCHED:
            break
    seen.clear()
    yield from samples
