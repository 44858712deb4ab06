"""`Cached`: a source whose items are kept after their first fetch."""

from __future__ import annotations

import copy
import dataclasses
import io
import operator
import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.likeness import are_alike
from dataworkers.core.checks import whole_number
from dataworkers.core.functions import is_async
from dataworkers.core.libraries import is_kind_of
from dataworkers.core.scope import scope_in_hand
from dataworkers.environment.global_generators import fingerprints
from dataworkers.errors import EndOfData, StateError
from dataworkers.hazards.alerts import Alerts
from dataworkers.options import Options
from dataworkers.sources.cache_file import CacheFile
from dataworkers.sources.chunks import Chunks
from dataworkers.sources.indexed import IndexedSource
from dataworkers.sources.recognise import indexed_form
from dataworkers.sources.source import Source

_CHECKS = 2  # of the first items that a process keeps, and of each other writer's
_LARGE_BUFFER = 4096  # bytes; a smaller one is cheaper inside the pickle
_MISFITS_UNTIL_FULL = 16
_RANDOM = (
    "the source draws random numbers, so every epoch repeats the draws of the first. Move that "
    "work into the loader's map"
)


class Cached:
    """An indexed source or `Chunks` whose items are kept, until they take `max_bytes`.

    Nothing is evicted, as that is best for shuffled epochs. Each use of an item gets a copy. Random
    work belongs in the loader's `map`. Workers share the cache; with a `folder`, so do ranks and
    later runs. Items are pickled, so use only a folder that you trust.
    """

    def __init__(
        self, source: Any, max_bytes: float, folder: str | os.PathLike[str] | None = None
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError("Cached needs the file locks of Linux or macOS")
        if isinstance(max_bytes, float) and max_bytes.is_integer():  # as in 8e9
            max_bytes = int(max_bytes)
        most = whole_number("max_bytes", max_bytes, 0)
        if not isinstance(folder, str | os.PathLike | None):
            raise TypeError(f"folder must be a path or None, not {folder!r}")
        self.source, self._terms = source, (most, folder)
        self._dataset = None if isinstance(source, Chunks) else indexed_form(source)
        if isinstance(source, Chunks):
            fetch, name = source.fn, f"{_name_of(source.fn)}-{source.count}"
        elif self._dataset is not None:
            fetch, name = self._dataset.__getitem__, f"{_name_of(source)}-{len(self._dataset)}"
            if folder is not None and hasattr(type(source), "__dataworkers_contents__"):
                name += f"-{checksum(source.__dataworkers_contents__()):08x}"
        else:
            raise TypeError(
                f"Cached takes an indexed source or dw.Chunks, but a {type(source).__name__} has "
                "no numbered items to keep; cache the members of a Mix, and number other data"
            )
        path = None if folder is None else Path(folder).expanduser() / f"{name}.1.cache"
        self._items = _ItemCache(fetch, CacheFile(path, most))

    @property
    def __dataworkers_wrapped__(self) -> Callable[[int], Any]:
        return self._items

    def __deepcopy__(self, memo: dict[int, object]) -> Cached:
        """The copy's source may then be changed, so it does not take this one's items on trust."""
        return Cached(copy.deepcopy(self.source, memo), *self._terms)

    def __len__(self) -> int:
        if self._dataset is None:
            raise TypeError("cached Chunks are not an indexed source; give them to a Loader")
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._items(operator.index(index))

    def __dataworkers_source__(self, options: Options) -> Source:
        if self._dataset is not None:
            return IndexedSource(options, self)
        chunks: Chunks = dataclasses.replace(self.source, fn=self._items)
        return chunks.__dataworkers_source__(options)


def _name_of(code: Any) -> str:
    return re.sub(r"\W", "", getattr(code, "__name__", type(code).__name__))[:100]


class _Kept(NamedTuple):
    value: Any
    unchecked_writer: int | None


class _ItemCache:
    """A function of an index. Threads share it without a lock, and at worst repeat a check."""

    def __init__(self, fetch: Callable[[int], Any], file: CacheFile) -> None:
        self._fetch = fetch
        self._is_async = is_async(fetch)
        self._file = file
        self._alerts = Alerts("dw.Cached")
        self._checks: Counter[int | None] = Counter()  # by writer, with None for its own
        self._misfits = 0
        self._refusal: str | None = None
        self._keeps = True

    @property
    def __dataworkers_wrapped__(self) -> Callable[[int], Any]:
        return self._fetch

    def __reduce__(self) -> tuple[Any, ...]:
        return _ItemCache, (self._fetch, self._file)

    def __call__(self, index: int) -> Any:
        if self._is_async:
            return self._awaited(index)
        kept = self._look_up(index)
        if kept is not None and kept.unchecked_writer is None:
            return kept.value
        try:
            fresh = self._fetch_watching_draws(index) if kept is None else self._fetch(index)
        except Exception as error:
            fresh = _in_place_of(error, kept)
        return self._take(index, fresh, kept)

    async def _awaited(self, index: int) -> Any:
        kept = self._look_up(index)
        if kept is not None and kept.unchecked_writer is None:
            return kept.value
        try:
            fresh = await self._fetch(index)
        except Exception as error:
            fresh = _in_place_of(error, kept)
        return self._take(index, fresh, kept)

    def _look_up(self, index: int) -> _Kept | None:
        if self._refusal is not None:
            raise StateError(self._refusal)
        if (stored := self._file.read(index)) is None:
            return None
        try:
            value = _unpickled(stored.parts)
        except Exception as error:
            self._alerts.warn("load", f"an item in {self._file.name} cannot be loaded: {error!r}")
            return None
        is_checked = stored.writer is None or self._checks[stored.writer] >= _CHECKS
        return _Kept(value, None if is_checked else stored.writer)

    def _fetch_watching_draws(self, index: int) -> Any:
        if self._checks[None] >= _CHECKS or not self._keeps:
            return self._fetch(index)
        before, fresh = fingerprints(), self._fetch(index)
        if fingerprints() != before:  # which may have been another thread's doing
            fresh = snapshot(fresh)
            if not are_alike(fresh, self._fetch(index)):
                self._alerts.warn("draws", _RANDOM)
        return fresh

    def _take(self, index: int, fresh: Any, kept: _Kept | None) -> Any:
        if kept is None:
            if self._keeps:
                self._keep(index, fresh)
        elif are_alike(fresh, kept.value):
            self._checks[kept.unchecked_writer] += 1
        else:
            self._refusal = (
                f"item {index} in {self._file.name} is not what the source gives now. If the data "
                "or its code has changed, delete that file; give each dataset a folder of its own; "
                "and move any random work into the loader's map"
            )
            raise StateError(self._refusal)
        return fresh

    def _keep(self, index: int, item: Any) -> None:
        if (scope := scope_in_hand()) is not None and scope.has_drawn:
            self._alerts.warn("draws", _RANDOM)
        try:
            item = snapshot(item)  # a view of a tensor would take all its storage along
            parts = _pickled(item)
            if self._checks[None] < _CHECKS:
                if not are_alike(_unpickled(parts), item):
                    raise pickle.PicklingError("it is not the same after pickling")
                self._checks[None] += 1
            self._misfits = 0 if self._file.add(index, parts) else self._misfits + 1
            self._keeps &= self._misfits < _MISFITS_UNTIL_FULL
        except Exception as error:
            self._keeps = False
            self._alerts.warn(
                "keep", f"item {index} cannot be kept ({error!r}), so no more will be added"
            )


def _in_place_of(error: Exception, kept: _Kept | None) -> Any:
    """What to compare a kept item with, if fetching it for a check has failed.

    The source may be out of reach, so that is the item itself. But `EndOfData` is a real answer.
    """
    if kept is None:
        raise error
    return error if isinstance(error, EndOfData) else kept.value


class _ItemPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if is_kind_of(type(value), "PIL.ImageFile", "ImageFile"):
            raise pickle.PicklingError(
                'an opened image loses its frames and tags; return its bytes, or convert("RGB")'
            )
        return NotImplemented


def _unpickled(parts: Sequence[bytes | memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _pickled(item: Any) -> list[bytes | memoryview]:
    """The pickle, and then its large buffers."""
    buffers: list[bytes | memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if len(view := buffer.raw()) >= _LARGE_BUFFER:
            buffers.append(view)
        return len(view) < _LARGE_BUFFER

    file = io.BytesIO()
    _ItemPickler(file, 5, buffer_callback=is_small).dump(item)
    return [file.getvalue(), *buffers]
