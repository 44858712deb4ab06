"""`Shards`: the samples of many files, read one file after another as a stream."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dataworkers.assembly.checksums import checksum
from dataworkers.core.checks import check_callable
from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.results import add_note
from dataworkers.core.scope import context
from dataworkers.core.state_format import Json
from dataworkers.options import Options
from dataworkers.sources.source import Source
from dataworkers.sources.stream import StreamSource


class Shards:
    """The samples that `read(file)` yields for each of `files`.

    `files` is a list of anything, or a glob or a folder, whose matches are taken in sorted order.
    `shuffle=True` permutes the files each epoch, and `shuffle=N` also mixes their samples.
    """

    def __init__(
        self, files: Sequence[Any] | str | os.PathLike[str], read: Callable[[Any], Iterable[Any]]
    ) -> None:
        check_callable("Shards' read", read, "file")
        if isinstance(files, (str, os.PathLike)):
            files = _matches(files)
        elif not isinstance(files, Sequence) or isinstance(files, bytes):
            # A set or `Path.glob` may have another order on each rank, which would lose samples.
            raise TypeError(
                f"files must be a list, a glob or a folder, not {type(files).__name__}; "
                "pass sorted(files)"
            )
        if not files:
            raise ValueError("files is empty; Shards needs at least one")
        self.files = tuple(files)
        self.read = read
        # Taken now, since reading may change an object that stands for a file.
        self._checksum = checksum([checksum(_plain(file)) for file in self.files])

    def __dataworkers_source__(self, options: Options) -> Source:
        return ShardSource(options, self, self._checksum)


class ShardSource(StreamSource):
    kind = "shards"
    advice = "Shards are read by one thread at a time, so move the slow part of read into map."
    shuffles_itself = True

    def __init__(self, options: Options, shards: Shards, files_checksum: int) -> None:
        # With too few files, a rank would get no batch at all. So then they split the samples.
        self.splits_itself = len(shards.files) >= options.world_size
        self._files = f"{len(shards.files)} with checksum {files_checksum:08x}"
        super().__init__(options, partial(_samples, shards, options, self.splits_itself))

    def check(self, options: Options) -> None:
        if options.max_skips and options.map is None:
            raise ValueError(
                "max_skips steps over failures in map, and cannot skip one in Shards' read; "
                "yield raw records and parse them in map, or leave it out"
            )
        super().check(options)

    def identity(self) -> dict[str, Json]:
        return {**super().identity(), "files": self._files}


def _samples(shards: Shards, options: Options, splits_files: bool) -> Iterator[Any]:
    files = shards.files
    if options.shuffle:
        # The key leaves out the rank, as all ranks must take their files from the same order.
        key = make_key(Use.ORDER, options.seed, context().epoch)
        files = tuple(files[at] for at in Permutation(len(files), key).take(0, len(files)))
    if splits_files:
        files = files[options.rank :: options.world_size]
    for file in files:
        try:
            samples = shards.read(file)
            if isinstance(samples, (str, bytes, Mapping)):  # these would give letters or keys
                raise TypeError(f"read must yield samples, not return {type(samples).__name__}")
            yield from samples
        except Exception as error:
            add_note(error, f"while reading the shard {_plain(file)!r:.500}")
            raise


def _matches(given: str | os.PathLike[str]) -> list[str] | list[Path]:
    pattern = os.fspath(given)
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "*")
    elif os.path.exists(pattern):  # its name may have brackets
        pattern = glob.escape(pattern)
    names = sorted(set(glob.glob(pattern, recursive=True)))  # `**` can find a file twice
    if not names:
        raise FileNotFoundError(f"Shards found no files at {os.fspath(given)!r}")
    return names if isinstance(given, str) else [Path(name) for name in names]


def _plain(file: Any) -> Any:
    """A path is the same file whether it is a `str` or a `Path`."""
    return os.fspath(file) if isinstance(file, os.PathLike) else file
