"""How far a rank's splits have been delivered, and how the states of all ranks become one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dataworkers.core.position import OwnProgress, Position
from dataworkers.core.state_format import Json
from dataworkers.errors import StateError
from dataworkers.splits.marks import SavedSplit, SplitMark

_GROWTH, _FEWEST_BY_DEFAULT = 4, 8


def default_splits(world_size: int) -> int:
    return world_size * max(_GROWTH, -(-_FEWEST_BY_DEFAULT // world_size))


@dataclass(frozen=True, slots=True)
class SplitProgress(OwnProgress):
    """Ranks that loop by `steps` end their epochs apart, so a merged split may be in a later one.

    It then rests until its new rank gets there.
    """

    splits: int
    epoch: int
    marks: Mapping[int, SplitMark | SavedSplit]  # of the splits that have begun
    waiting: Sequence[int] = ()  # whose turn has yet to come, of those in this epoch
    moved: bool = False  # whether no batch has come since the ranks changed

    @property
    def has_head_start(self) -> bool:
        return bool(self.marks)

    def in_epoch(self, epoch: int) -> SplitProgress:
        marks = self.marks.items() if epoch > self.epoch else ()
        ahead = {number: mark for number, mark in marks if mark.epoch >= epoch}
        return SplitProgress(self.splits, epoch, ahead, moved=bool(ahead))

    def saved(self, split: int) -> SavedSplit:
        mark = self.marks.get(split)
        return SavedSplit({"epoch": self.epoch} if mark is None else mark.to_json())


def to_json(progress: SplitProgress, position: Position, rank: int, world: int) -> dict[str, Json]:
    steps = [position.epoch, position.step, position.total_step]
    return {
        "splits": progress.splits,
        "world_size": world,
        "ranks": [[rank, *steps, position.skips, progress.moved]],
        "waiting": sorted(progress.waiting),
        "marks": [[n, progress.saved(n).stored] for n in range(rank, progress.splits, world)],
    }


def load(stored: Mapping[str, Any], position: Position, rank: int, world: int) -> None:
    """Put this rank's part of a state into `position`."""
    splits, ranks = stored["splits"], {row[0]: row[1:] for row in stored["ranks"]}
    marks = {number: SavedSplit(mark) for number, mark in stored["marks"]}
    if world > splits:
        raise StateError(
            f"the state has splits={splits}, too few for {world} ranks; resume on at most "
            f"{splits}, and begin a run that may grow with a larger splits"
        )
    is_same_rank = stored["world_size"] == world and rank in ranks
    if not is_same_rank and len(ranks) < stored["world_size"]:
        if any(mark.stored != {"epoch": position.epoch} for mark in marks.values()):
            raise StateError(
                f"the state belongs to rank {min(ranks)} of {stored['world_size']}, not to rank "
                f"{rank} of {world}; save every rank's, and load dw.merge_states(states)"
            )
        position.progress = SplitProgress(splits, position.epoch, {})  # saved between epochs
        return
    own = {number: marks[number] for number in range(rank, splits, world)}
    if is_same_rank:
        epoch, step, total_step, position.skips, moved = ranks[rank]
        has_begun = step > 0
    else:
        epoch, position.skips, moved = min(mark.epoch for mark in own.values()), 0, True
        has_begun, total_step = False, position.total_step
    # A loop over the rest of the others' epoch must not give this rank's next one.
    if not has_begun and epoch > min(mark.epoch for mark in marks.values()):
        epoch -= 1
    if not has_begun:
        step = max((row[1] for row in ranks.values() if row[0] == epoch), default=0)
    position.epoch = position.began = epoch
    position.step, position.earlier_steps = step, total_step - step
    waiting = [n for n in stored["waiting"] if n in own and own[n].epoch == epoch]
    position.progress = SplitProgress(splits, epoch, own, waiting, moved)


def merged(parts: Sequence[Mapping[str, Any]]) -> dict[str, Json]:
    first = parts[0]
    for key in ("splits", "world_size"):
        if len(values := {part[key] for part in parts}) > 1:
            raise StateError(f"the states are of different runs: they have {key} {sorted(values)}")
    ranks = sorted(row for part in parts for row in part["ranks"])
    found = [row[0] for row in ranks]
    if found != list(range(first["world_size"])):
        repeated = [rank for rank, count in Counter(found).items() if count > 1]
        missing = sorted(set(range(first["world_size"])) - set(found))
        faults = [f"rank {rank} is repeated" for rank in repeated[:8]]
        faults += [f"rank {rank} is missing" for rank in missing[:8]]
        raise StateError(
            f"{', '.join(faults)}; pass one state from each of the {first['world_size']} ranks"
        )
    _check_in_step(ranks)
    return {
        **first,
        "ranks": ranks,
        "waiting": sorted(number for part in parts for number in part["waiting"]),
        "marks": sorted((pair for part in parts for pair in part["marks"]), key=lambda p: p[0]),
    }


def _check_in_step(ranks: Sequence[Sequence[int]]) -> None:
    """Ranks that loop by `steps` agree in their total. In other loops, some may have run out."""
    earliest = min(row[1] for row in ranks)
    under_way = {(row[1], row[2]) for row in ranks if (row[1], row[2]) != (earliest + 1, 0)}
    if len({row[3] for row in ranks}) > 1 and len(under_way) > 1:
        low, high = (pick(ranks, key=lambda row: (row[3], row[1], row[2])) for pick in (min, max))
        raise StateError(
            f"the ranks are out of step: rank {low[0]} saved after {low[3]} steps, and rank "
            f"{high[0]} after {high[3]}; pass states that were saved at the same step"
        )
