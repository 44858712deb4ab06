"""The epoch that a stream or sampler keeps for itself, which must not part from the loader's."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dataworkers.assembly.kinds import attributes
from dataworkers.hazards.reach import Reach

# By id, the epoch at which any loader left an object, so that it is not taken for the user's wish.
_left_at: dict[int, int | None] = {}


@dataclass(frozen=True)
class PassCounter:
    """An attribute in which an object counts its own passes, as WebDataset's detshuffle does."""

    owner: Any
    name: str

    @property
    def count(self) -> int:
        return int(getattr(self.owner, self.name))

    def set(self, count: int) -> None:
        setattr(self.owner, self.name, count)


def pass_counters(reach: Reach) -> dict[str, PassCounter]:
    """The attributes named `epoch` of the objects that have no other way to learn it, by path."""
    return {
        f"{path}.{name}": PassCounter(value, name)
        for path, value, *_ in reach.parts
        if not hasattr(type(value), "set_epoch") and not hasattr(type(value), "load_state_dict")
        if any(hasattr(type(value), method) for method in ("__iter__", "__call__", "run"))
        for name, held in attributes(value).items()
        if name.lstrip("_") == "epoch" and type(held) is int
    }


class StreamEpochs:
    """Tells one stream or sampler its epoch, and notices if the user has done so."""

    def __init__(self, origin: Any) -> None:
        self._origin = origin
        self._asked: int | None = None
        self._counters = pass_counters(Reach({"": origin}, every_attribute=True))
        self._at_start: dict[int, Mapping[str, int]] = {}  # their counts, for the latest epochs

    def set(self, epoch: int) -> None:
        origin = self._origin
        if not hasattr(origin, "set_epoch"):
            return
        self._note_wish()
        origin.set_epoch(epoch)
        with contextlib.suppress(TypeError):  # It has slots, and takes no weak reference.
            if id(origin) not in _left_at:
                weakref.finalize(origin, _left_at.pop, id(origin), None).atexit = False
            _left_at[id(origin)] = _epoch_of(origin)

    def begin(self, epoch: int) -> None:
        """Prepare it for a pass, which is the same however often that epoch is begun."""
        self.set(epoch)
        self._asked, counts = None, self.counts(epoch)
        for path in counts.keys() & self._counters.keys():
            self._counters[path].set(counts[path])
        self._at_start = dict(list(self._at_start.items())[-1:]) | {epoch: counts}

    def counts(self, epoch: int) -> Mapping[str, int]:
        """Return the pass counts with which that epoch began, or will begin."""
        now = {path: counter.count for path, counter in self._counters.items()}
        return self._at_start.get(epoch, now)

    def load_counts(self, epoch: int, counts: Mapping[str, int]) -> None:
        self._at_start = {epoch: counts} if counts else {}

    def take_wish(self) -> int | None:
        """The epoch that the user has set it to since its last pass, if any."""
        self._note_wish()
        asked, self._asked = self._asked, None
        return asked

    def _note_wish(self) -> None:
        epoch = _epoch_of(self._origin)
        if epoch is not None and epoch >= 0 and epoch != _left_at.get(id(self._origin), 0):
            self._asked = epoch


def _epoch_of(origin: Any, depth: int = 2) -> int | None:
    """The number that its `set_epoch` keeps, in itself or in the sampler that it wraps."""
    code = getattr(getattr(origin, "set_epoch", None), "__code__", None)
    held = attributes(origin)
    for name in [name for name in (code.co_names if code and depth else ()) if name in held]:
        if name.lstrip("_") in ("epoch", "current_epoch", "cur_epoch"):
            with contextlib.suppress(TypeError):
                return operator.index(held[name])
        elif (inner := _epoch_of(held[name], depth - 1)) is not None:
            return inner
    return None
