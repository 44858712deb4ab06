"""An epoch's global order: which index, or which list of indices, stands at each place."""

from __future__ import annotations

from collections import deque
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dataworkers.core.limits import Limits
from dataworkers.core.permutation import Permutation
from dataworkers.core.position import Checksum
from dataworkers.core.results import Abandoned, Broken, Failure
from dataworkers.streams.log import StreamLog
from dataworkers.work.tasks import READER, Future, Pool, ReadStream

_BLOCK = 32768  # places that are shuffled at a time: enough to vectorise, and within the cache


class Order(Protocol):
    def reach(self, stop: int) -> int:
        """`stop`, or the order's end if that comes first."""

    @property
    def known(self) -> int:
        """The places that can be reached without a wait."""

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        """The indices at some places that `reach` has confirmed."""

    def first_indices(self) -> NDArray[np.int64]:
        """A few indices from the start of the order, to fill batches that have no real row."""

    def digest(self, stop: int) -> Checksum | None:
        """A checksum of the order up to `stop`, if it might be different when made again."""
        return None


class SeededOrder(Order):
    """`range(length)`, shuffled or not."""

    def __init__(self, length: int, shuffle_key: int | None, head: int) -> None:
        self.length = length
        self._permutation = None if shuffle_key is None else Permutation(length, shuffle_key)
        self._head = head
        self._start = 0
        self._block = np.zeros(0, np.int64)

    def reach(self, stop: int) -> int:
        return stop if stop < self.length else self.length

    @property
    def known(self) -> int:
        return self.length

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        if self._permutation is None:
            return np.arange(start, stop, dtype=np.int64)
        if start < self._start or stop > self._start + len(self._block):
            self._block = self._permutation.take(start, self.reach(max(stop, start + _BLOCK)))
            self._start = start
        return self._block[start - self._start : stop - self._start]

    def first_indices(self) -> NDArray[np.int64]:
        return self.take(0, self.reach(self._head))


class SamplerOrder(Order):
    """The indices of a sampler, or the lists of them that a `batching` gives, one at each place."""

    def __init__(self, log: StreamLog, pool: Pool, limits: Limits, width: int, head: int) -> None:
        """A step has `width` places."""
        self._log, self._pool, self._limits = log, pool, limits
        self._width, self._head = width, head
        self._reads: deque[Future] = deque()
        self._asked = 0

    @property
    def known(self) -> int:
        return self._log.stop

    def reach(self, stop: int) -> int:
        if (reached := self._read(stop)) < stop and self._log.failure is not None:
            raise Broken(self._log.failure)
        return reached

    def _read(self, stop: int) -> int:
        """Read up to `stop`, and on only while there is room, as a sampler may watch training."""
        log, limits = self._log, self._limits
        each = self._width * limits.batches_in_task
        furthest = stop + (limits.room * each - self._width if limits.workers else 0)
        while not log.has_ended and (self._asked < stop or self._asked + each <= furthest):
            self._asked = max(stop, min(self._asked + each, furthest))
            self._reads.append(self._pool.submit(ReadStream(log, self._asked), READER))
        while self._reads and (self._reads[0].outcome or (log.stop < stop and not log.has_ended)):
            self._pool.wait(lambda: self._reads[0].outcome)
            if isinstance(outcome := self._reads.popleft().outcome, Failure):
                raise Broken(outcome)
        if log.stop < stop and not log.has_ended:
            raise Abandoned
        return min(stop, log.stop)

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        items = list(map(self._log.items.__getitem__, range(start, stop)))
        is_of_lists = items and isinstance(items[0], np.ndarray)
        return np.concatenate(items) if is_of_lists else np.array(items, np.int64)

    def first_indices(self) -> NDArray[np.int64]:
        return self.take(0, self._read(self._head))[: self._head]

    def digest(self, stop: int) -> Checksum:
        return Checksum(stop, self._log.checksums[stop - 1])
