"""An epoch's global order: which index, or which list of indices, stands at each place."""

from __future__ import annotations

import itertools
import operator
import zlib
from array import array
from collections.abc import Sized
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.position import Position
from dataworkers.core.results import Digest
from dataworkers.environment.settings import Isolation
from dataworkers.errors import StateError, WorkerError
from dataworkers.options import Options
from dataworkers.sources.iteration import END, Iteration, Stream

_BLOCK = 32768  # places shuffled or replayed at a time: enough to vectorise, and within the cache


class Order(Protocol):
    runs_user_code: bool

    def reach(self, stop: int) -> int:
        """`stop`, or the order's end if that comes first."""

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        """The indices at some places that `reach` has confirmed."""

    def first_indices(self) -> NDArray[np.int64]:
        """A few indices from the start of the order, to fill batches that have no real row."""

    def digest(self, stop: int) -> Digest | None:
        """A checksum of the order up to `stop`, if it might be different when made again."""
        return None

    def resume(self, position: Position, needed_from: int) -> None:
        """Go to `position`, and raise `StateError` if the order is not as it was there."""
        return

    def forget(self, before: int) -> None:
        """Earlier places will not be asked for again."""
        return


class SeededOrder(Order):
    """`range(length)`, shuffled or not."""

    runs_user_code = False

    def __init__(self, length: int, shuffle_key: int | None, head: int) -> None:
        self.length = length
        self._permutation = None if shuffle_key is None else Permutation(length, shuffle_key)
        self._head = head
        self._start = 0
        self._block = np.zeros(0, np.int64)

    def reach(self, stop: int) -> int:
        return stop if stop < self.length else self.length

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        if self._permutation is None:
            return np.arange(start, stop, dtype=np.int64)
        if start < self._start or stop > self._start + len(self._block):
            self._block = self._permutation.take(start, self.reach(max(stop, start + _BLOCK)))
            self._start = start
        return self._block[start - self._start : stop - self._start]

    def first_indices(self) -> NDArray[np.int64]:
        return self.take(0, self.reach(self._head))


def seeded_order(options: Options, position: Position, length: int, head: int = 0) -> SeededOrder:
    key = make_key(Use.ORDER, options.seed, position.began) if options.shuffle else None
    return SeededOrder(length, key, head)


class SamplerOrder(Order):
    """A sampler's indices, kept until they are delivered."""

    runs_user_code = True

    def __init__(
        self, stream: Stream, epoch: int, length: int, head: int, isolation: Isolation
    ) -> None:
        self._stream = stream
        self._isolation = isolation
        self._epoch = epoch
        self._length = length
        self._head_size = head
        self._head: list[Any] = []
        self._iteration: Iteration | None = None
        self.stated_length: int | None = None  # when its own epoch was the sampler's
        self._used = False
        self._ended = False
        self._error: BaseException | None = None  # held back until its place is asked for
        self._items: list[Any] = []
        self._base = 0  # the place of _items[0]
        self._base_checksum = 0
        self._latest_digest = (0, 0)

    def _checked(self, value: Any) -> Any:
        return checked_index(self._stream.role, self._length, value)

    def _bytes(self, items: Any) -> bytes:
        return np.array(items, "<i8").tobytes()

    def _read_more(self, count: int) -> None:
        if self._iteration is None:
            self._iteration, self._used = self._stream.open(self._epoch, self._isolation)
            if isinstance(self._stream.origin, Sized):
                self.stated_length = len(self._stream.origin)
        known = len(self._items)
        # `islice` would call `iter` again, which resets some samplers.
        items = map(next, itertools.repeat(self._iteration.iterator, count))
        self._items.extend(map(self._checked, items))
        if self._iteration.check is not None:
            for item in self._items[known:] + [END] * (len(self._items) < known + count):
                self._iteration.note(item)

    def _read(self, stop: int) -> int:
        missing = stop - self._base - len(self._items)
        if missing > 0 and not self._ended:
            try:
                self._isolation.run(self._read_more, missing)
                if self._used and not self._base + len(self._items):
                    raise self._stream.exhausted_error()
            except KeyboardInterrupt:
                self._error = WorkerError(
                    f"Ctrl-C interrupted the {self._stream.role}, which cannot go on from there; "
                    "call loader.load_state_dict(loader.state_dict()) to replay it"
                )
                raise
            except BaseException as error:
                self._error = error
            finally:
                self._ended = self._base + len(self._items) < stop
            if not self._base:
                self._head += self._items[len(self._head) : self._head_size]
        return min(stop, self._base + len(self._items))

    def reach(self, stop: int) -> int:
        reached = self._read(stop)
        if reached < stop and self._error is not None:
            raise self._error
        return reached

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        return np.array(self._items[start - self._base : stop - self._base], np.int64)

    def first_indices(self) -> NDArray[np.int64]:
        self._read(self._head_size)
        return np.array(self._head, np.int64)

    def digest(self, stop: int) -> Digest:
        start, checksum = self._latest_digest
        if not self._base <= start <= stop:
            start, checksum = self._base, self._base_checksum
        items = self._items[start - self._base : stop - self._base]
        self._latest_digest = (stop, zlib.crc32(self._bytes(items), checksum))
        return self._latest_digest

    def resume(self, position: Position, needed_from: int) -> None:
        """Replay up to `position`, and check that the same indices come."""
        if position.digest is None or position.digest[0] < self._base:
            return  # nothing was delivered, or it was from this very recording
        self._read(self._head_size)
        # Skipped items count as done, and may lie beyond the last batch's digest.
        delivered = min(needed_from, position.digest[0])
        while self._base < delivered:
            reached = self.reach(min(self._base + _BLOCK, delivered))
            if reached == self._base:
                break
            self.forget(reached)
        if self.digest(self.reach(position.digest[0])) != position.digest:
            raise StateError(
                f"the {self._stream.role} gave other indices than when the state was saved; make "
                "its order depend only on the epoch that set_epoch gives it, or use shuffle=True"
            )

    def forget(self, before: int) -> None:
        count = min(before - self._base, len(self._items))
        if count > 0:
            self._base_checksum = zlib.crc32(self._bytes(self._items[:count]), self._base_checksum)
            del self._items[:count]
            self._base += count


class ListOrder(SamplerOrder):
    """The lists of indices that an iterable `batching` gives, one at each place."""

    def _checked(self, value: Any) -> Any:
        try:
            indices = np.array(array("q", iter(value)), np.int64)
        except (TypeError, OverflowError):
            raise TypeError(
                f"the batching gave {value!r}, which is not a list of indices; pass single "
                "indices as sampler="
            ) from None
        if not len(indices):
            raise ValueError("the batching gave an empty list; leave empty batches out")
        for index in indices[(indices < 0) | (indices >= self._length)]:
            super()._checked(index)
        return indices

    def _bytes(self, items: Any) -> bytes:
        return b"".join(np.append(indices, -1).astype("<i8").tobytes() for indices in items)

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        return np.concatenate(self._items[start - self._base : stop - self._base])

    def first_indices(self) -> NDArray[np.int64]:
        self._read(self._head_size)
        return np.concatenate([np.zeros(0, np.int64), *self._head])[: self._head_size]


def checked_index(role: str, length: int, value: Any) -> int:
    """Return a sampler's `value` as an index of a source of this `length`, or raise."""
    try:
        index = operator.index(value)
    except TypeError:
        raise TypeError(
            f"the {role} gave {value!r}, which is not an index; pass lists of indices as batching="
        ) from None
    if not 0 <= index < length:
        raise IndexError(
            f"the {role} gave index {index}, but the source has {length} items; "
            f"give indices from 0 to {length - 1}"
        )
    return index
