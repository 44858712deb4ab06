"""Has the ranks that divide some data check that they see the same data.

The first rank to reach a point leaves a note in the group's store, and each later one compares its
own with that. So no rank waits, and the cost does not grow with the job. Ranks meet only if they
made the loader at the same lines of the program, so one may have loaders and loops of its own.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dataworkers.core.callers import call_site
from dataworkers.environment.group import first_note, own_group
from dataworkers.environment.mesh import Shard
from dataworkers.hazards.fingerprint import Fingerprint, difference

_SAME_DATA = (
    "With shard, every rank must see all of the data in the same order: seed any split, shuffle or "
    "sampler alike on all ranks, and sort sets and lists of files. If each rank has its own part "
    "already, pass shard=(0, 1)"
)
_SAME_PLACE = (
    "A loop or a load on only some ranks moves only those; do the same on all of them, look at a "
    "batch through a second loader, or call set_epoch on every rank"
)
_FIXES = {"length": _SAME_DATA, "epoch": _SAME_PLACE, "step": _SAME_PLACE}

_loaders: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)


def new_loader_key() -> str:
    site = call_site()
    return f"{site}.{next(_loaders[site])}"


class Agreement:
    """Compares one loader with its counterparts on the other ranks."""

    def __init__(self, name: str, key: str, shard: Shard) -> None:
        self._name, self._key, self._shard = name, key, shard
        self._visits: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._point: str | None = None  # the key of the latest, if the ranks can meet
        self._rank = 0  # in the group

    def begin(self, point: str, values: dict[str, Any], data: Fingerprint) -> None:
        """Compare with the ranks that have come to `point` as often. None equals any value."""
        group, shard = own_group(), self._shard
        if group is None or (shard.members is None and shard.world_size != group[1]):
            return  # Which ranks divide this data is not known, and others may have other data.
        team = f"{self._key}/{shard.members[0] if shard.members else 0}"
        is_first, self._rank = self._point is None, group[0]
        self._point = f"{team}/{point}.{next(self._visits[point])}"
        if is_first and (owner := self._first(f"{team}/part {shard.rank}")["rank"]) != self._rank:
            raise ValueError(
                f"{self._name}: ranks {owner} and {self._rank} both have shard={shard[:2]}, so "
                'another part is never read; pass shard="auto"'
            )
        self._compare(self._point, values, data)

    def go_on(self, stage: str, data: Fingerprint) -> None:
        """Compare what has been read since `begin`."""
        if self._point is not None:
            self._compare(f"{self._point}/{stage}", {}, data)

    def _first(self, key: str, **note: Any) -> dict[str, Any]:
        return first_note(key, {"rank": self._rank, **note})

    def _compare(self, key: str, values: dict[str, Any], data: Fingerprint) -> None:
        first = self._first(key, values=values, data=data)
        ranks = f"{self._name}: ranks {first['rank']} and {self._rank}"
        for name, own in values.items():
            other = first["values"][name]
            if own != other and None not in (own, other):
                fix = _FIXES.get(name, f"Give every rank the same {name}")
                raise ValueError(f"{ranks} differ in their {name}, {other} and {own}. {fix}")
        if (path := difference(first["data"], data)) is not None:
            raise ValueError(f"{ranks} differ in their data: {path} is not the same. {_SAME_DATA}")
