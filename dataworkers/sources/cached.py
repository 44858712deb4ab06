"""`Cached`: a source whose items are kept after their first fetch."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import dis
import io
import itertools
import operator
import os
import pickle
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

from dataworkers.assembly.checksums import are_alike, checksum
from dataworkers.assembly.copies import snapshot
from dataworkers.core.checks import whole_number
from dataworkers.core.functions import is_async
from dataworkers.core.libraries import is_kind_of
from dataworkers.core.scope import scope_in_hand
from dataworkers.environment.generators import global_generators, is_generator, marks_of
from dataworkers.errors import EndOfData, StateError
from dataworkers.hazards.alerts import Alerts
from dataworkers.hazards.reach import Reach
from dataworkers.options import Options
from dataworkers.sources.cache_file import CacheFile
from dataworkers.sources.cache_key import Digests, changes_between, differ, digests_of, key_of
from dataworkers.sources.chunks import Chunks
from dataworkers.sources.indexed import indexed_pipeline
from dataworkers.sources.pipeline import Pipeline
from dataworkers.sources.recognise import indexed_form

_CHECKS = 2  # of the first items that a process keeps, and of each other writer's
_SECOND_FETCHES = 64  # that must agree before a source's draws count as harmless
_FEWEST_TO_ADOPT, _MOST_TO_ADOPT = 64, 1024  # items of a format 1 file that are fetched again
_LARGE_BUFFER = 4096  # bytes; a smaller one is cheaper inside the pickle
_MISFITS_UNTIL_FULL = 16
_TIME_SHARE, _CREDIT = 0.02, 5.0  # for the checks that `len` makes, and the seconds it can save up
_OWN_CHANGES = -1  # the note of what fetching changes; each other note names a checked writer
_TRUSTED = object()  # stands for a writer whose items need no check
_GENERATOR_MAKERS = ("default_rng", "RandomState", "Random", "SystemRandom")
_RANDOM = (
    "dw.Cached cannot keep a source that draws random numbers, as every epoch would repeat the "
    "draws of the first. Move that work into the loader's map"
)


class Cached:
    """An indexed source or `Chunks` whose items are kept, until they take `max_bytes`.

    Nothing is evicted, as that is best for shuffled epochs. Each use of an item gets a copy. Items
    are fetched again once the source's attributes or code change. A source that draws random
    numbers is refused: that work belongs in the loader's `map`. Workers share the cache; with a
    `folder`, so do ranks and later runs. Items are pickled, so use only a folder that you trust.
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
        origin: Any
        if isinstance(source, Chunks):
            origin, name = source.fn, f"{_name_of(source.fn)}-{source.count}"
        elif self._dataset is not None:
            origin, name = self._dataset, f"{_name_of(source)}-{len(self._dataset)}"
            if folder is not None and hasattr(type(source), "__dataworkers_contents__"):
                name += f"-{checksum(source.__dataworkers_contents__()):08x}"
        else:
            raise TypeError(
                f"Cached takes an indexed source or dw.Chunks, but a {type(source).__name__} has "
                "no numbered items to keep; cache the members of a Mix, and number other data"
            )
        stem = None if folder is None else (Path(folder).expanduser() / name).absolute()
        fetch = origin if self._dataset is None else origin.__getitem__
        self._items = _KeyedCache(origin, fetch, stem, most)

    @property
    def __dataworkers_wrapped__(self) -> Callable[[int], Any]:
        return self._items

    def __deepcopy__(self, memo: dict[int, object]) -> Cached:
        """Make a new cache of a copy of the source, since that copy may then be changed."""
        return Cached(copy.deepcopy(self.source, memo), *self._terms)

    def __len__(self) -> int:
        if self._dataset is None:
            raise TypeError("cached Chunks are not an indexed source; give them to a Loader")
        # Other loaders and plain loops give no sign of a new epoch but this call.
        self._items.check_key_if_cheap()
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._items(operator.index(index))

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        if self._dataset is not None:
            return indexed_pipeline(options, self)
        chunks: Chunks = dataclasses.replace(self.source, fn=self._items)
        return chunks.__dataworkers_source__(options)


def _name_of(code: Any) -> str:
    return re.sub(r"\W", "", getattr(code, "__name__", type(code).__name__))[:100]


class _KeyedCache:
    """Gives an item by its index, from the file that the source's key names.

    Threads share it without a lock, and at worst repeat a check.

    Workers are forked anew in each epoch, so what they learn goes into `_notes`, which they share.
    """

    def __init__(
        self, source: Any, fetch: Callable[[int], Any], stem: Path | None, max_bytes: int
    ) -> None:
        self._source, self._fetch, self._stem, self._max_bytes = source, fetch, stem, max_bytes
        self._is_async = is_async(fetch)
        self._alerts = Alerts("dw.Cached")
        self._generators: list[Any] | None = None  # those that the source holds
        self._affordable_from = 0.0
        self._fetches = self._size = 0  # since the key was last checked, and the file's size then
        self._open(digests_of(source))

    @property
    def __dataworkers_wrapped__(self) -> Callable[[int], Any]:
        return self._fetch

    @property
    def __dataworkers_holds__(self) -> dict[str, object]:
        return {"source": self._source}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what moves in each epoch, or worker processes would be sent a new copy."""
        return vars(self) | {"_fetches": 0, "_size": 0, "_affordable_from": 0, "_generators": None}

    # The key

    def __dataworkers_key__(self, credit: float = 0) -> str:
        """Move to another file if the source has changed, and give the key of the one in use.

        A loader takes no `credit`, so that its own calls of `len` do not repeat the check.
        """
        began, digests = time.monotonic(), digests_of(self._source)
        cost = time.monotonic() - began
        self._affordable_from = max(self._affordable_from, began - credit) + cost / _TIME_SHARE
        note = self._notes.read(_OWN_CHANGES)
        if differ(self._digests, digests, _unpickled(note.parts) if note else {}):
            if self._fetches:  # some of those items may have been made after the change
                self._file.cut(self._size)
            self._open(digests)
        self._fetches, self._size = 0, self._file.refresh()  # Then no fork has to catch up.
        return key_of(self._digests)

    def check_key_if_cheap(self) -> None:
        """Check the key, unless that has taken its share of the time or a worker is asking."""
        if scope_in_hand() is None and time.monotonic() >= self._affordable_from:
            self.__dataworkers_key__(_CREDIT)

    def _open(self, digests: Digests) -> None:
        self._digests, self._notes = digests, CacheFile(None, sys.maxsize)
        self._checks: Counter[int | None] = Counter()  # by writer, with None for its own
        self._misfits = self._second_fetches = 0
        self._refusal: str | None = None
        path = self._stem and Path(f"{self._stem}-{key_of(digests)}.2.cache")
        if path and not path.exists() and not self._is_async:
            # Another rank may take the old file first, or the source may be out of reach.
            with contextlib.suppress(Exception):
                self._adopt(Path(f"{self._stem}.1.cache"), path)
        self._file = CacheFile(path, self._max_bytes)
        self._fetches, self._size = 0, self._file.refresh()

    def _adopt(self, old_path: Path, path: Path) -> None:
        """Give a file of format 1 this key, if a tenth of its items are what the source gives."""
        if not old_path.exists():
            return
        old = CacheFile(old_path, 0)
        items = old.items()
        count = min(max(len(items) // 10, _FEWEST_TO_ADOPT), _MOST_TO_ADOPT, len(items))
        with self._noting_own_changes():
            for index in random.Random(0).sample(items, count):
                stored = old.read(index)
                if stored and not are_alike(_unpickled(stored.parts), self._fetch(index)):
                    return
        if items:
            old_path.replace(path)

    @contextlib.contextmanager
    def _noting_own_changes(self) -> Iterator[None]:
        """Note what the source changes in itself as it fetches, so that the key can ignore it."""
        notes, before = self._notes, digests_of(self._source)
        try:
            yield
        finally:
            changes = changes_between(before, digests_of(self._source))
            notes.add(_OWN_CHANGES, _pickled(changes))

    # Items

    def __call__(self, index: int) -> Any:
        if self._is_async:
            return self._awaited(index)
        writer, value = self._look_up(index)
        if writer is _TRUSTED:
            return value
        try:
            self._from_source(index, writer, value).send(None)  # it has nothing to wait for
        except StopIteration as end:
            return end.value

    async def _awaited(self, index: int) -> Any:
        writer, value = self._look_up(index)
        return value if writer is _TRUSTED else await self._from_source(index, writer, value)

    def _look_up(self, index: int) -> tuple[Any, Any]:
        """The writer and the value of a kept item. The writer is None if there is no such item."""
        if self._refusal is not None:
            raise StateError(self._refusal)
        if (stored := self._file.read(index)) is None:
            return None, None
        try:
            value = _unpickled(stored.parts)
        except Exception as error:
            self._alerts.warn("load", f"an item in {self._file.name} cannot be loaded: {error!r}")
            return None, None
        if (writer := stored.writer) is not None and self._checks[writer] < _CHECKS:
            if self._notes.read(writer >> 1) is None:
                return writer, value
            self._checks[writer] = _CHECKS
        return _TRUSTED, value

    async def _from_source(self, index: int, writer: int | None, kept: Any) -> Any:
        """Fetch an item to keep it, or to compare it with what another writer has kept."""
        file = self._file
        self._fetches += 1
        is_first = self._fetches == 1 and self._notes.read(_OWN_CHANGES) is None
        with self._noting_own_changes() if is_first else contextlib.nullcontext():
            try:
                fresh = await self._fetch_refusing_draws(index)
            except Exception as error:
                if writer is None or self._refusal is not None:
                    raise
                # The source may be out of reach, but `EndOfData` is a real answer.
                fresh = error if isinstance(error, EndOfData) else kept
        if file is not self._file:  # the key has changed meanwhile
            return fresh
        if writer is None:
            self._keep(index, fresh)
        elif are_alike(fresh, kept):
            self._checks[writer] += 1
            if self._checks[writer] >= _CHECKS:
                self._notes.add(writer >> 1, [])
        else:
            self._refuse(
                f"item {index} in {self._file.name} is not what the source gives now. If the data "
                "that it reads has changed, delete that file; and move any random work into the "
                "loader's map"
            )
        return fresh

    async def _fetch_refusing_draws(self, index: int) -> Any:
        """Fetch twice if a generator has moved, as another thread or a constant `p=1` can do it."""
        if self._fetches <= _CHECKS or self._generators is None:  # the first fetch may make one
            values = Reach({"source": self._source}).values
            self._makes_generators = any(map(_makes_unseeded_generator, values))
            self._generators = list(filter(is_generator, values))
        scope = scope_in_hand()
        had_drawn = scope is not None and scope.has_drawn  # A wrapper of the cache may have drawn.
        generators = [*global_generators(), *self._generators]
        generators += [scope.generator()] if scope and had_drawn else []
        is_watched = self._second_fetches < _SECOND_FETCHES and self._misfits < _MISFITS_UNTIL_FULL
        before = marks_of(generators) if is_watched else None
        fresh = await self._fetched(index)
        if scope is not None and scope.has_drawn and not had_drawn:
            self._refuse(_RANDOM)
        if is_watched and (self._makes_generators or marks_of(generators) != before):
            self._second_fetches += 1
            fresh = snapshot(fresh)
            if not are_alike(fresh, await self._fetched(index)):
                self._refuse(_RANDOM)
        return fresh

    async def _fetched(self, index: int) -> Any:
        return await self._fetch(index) if self._is_async else self._fetch(index)

    def _refuse(self, message: str) -> NoReturn:
        """Raise `StateError` for this item and all later ones, so that no skip can hide it."""
        self._refusal = message
        raise StateError(message)

    def _keep(self, index: int, item: Any) -> None:
        scope = scope_in_hand()
        # What a process makes after a change is wrong, and the loop's thread will make it again.
        if self._misfits >= _MISFITS_UNTIL_FULL or (scope is not None and scope.has_changed()):
            return
        try:
            item = snapshot(item)  # a view of a tensor would take all its storage along
            parts = _pickled(item)
            if self._checks[None] < _CHECKS:
                if not are_alike(_unpickled(parts), item):
                    raise pickle.PicklingError("it is not the same after pickling")
                self._checks[None] += 1
            self._misfits = 0 if self._file.add(index, parts) else self._misfits + 1
        except Exception as error:
            self._misfits = _MISFITS_UNTIL_FULL
            self._alerts.warn(
                "keep", f"item {index} cannot be kept ({error!r}), so no more will be added"
            )


def _makes_unseeded_generator(value: Any) -> bool:
    """Whether it is a function with a call such as `default_rng()`, which leaves no other trace."""
    if type(value) is not FunctionType or set(value.__code__.co_names).isdisjoint(
        _GENERATOR_MAKERS
    ):
        return False
    steps = [step for step in dis.get_instructions(value) if step.opname != "PUSH_NULL"]
    pairs = itertools.pairwise(steps)
    return any(a.argval in _GENERATOR_MAKERS and "CALL" in b.opname and not b.arg for a, b in pairs)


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
    """Pickle an item into parts: the pickle itself, and then its large buffers."""
    buffers: list[bytes | memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if len(view := buffer.raw()) >= _LARGE_BUFFER:
            buffers.append(view)
        return len(view) < _LARGE_BUFFER

    file = io.BytesIO()
    _ItemPickler(file, 5, buffer_callback=is_small).dump(item)
    return [file.getvalue(), *buffers]
