"""How far a rank's splits have been delivered, and that as a part of a state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dataworkers.core.position import FIRST_KEY, Position, Progress, Ranges
from dataworkers.core.state_format import Json
from dataworkers.errors import StateError
from dataworkers.rows.queue import LazyMark, Mark


@dataclass(frozen=True, slots=True)
class SplitProgress(Progress):
    """How far each of a rank's splits has been delivered.

    Ranks that loop by `steps` end their epochs apart, so a merged split may be in a later one.

    It then rests until its new rank gets there.
    """

    splits: int
    sharers: int  # So many splits share the rows of a shuffle, and the buffer's bytes.
    own: range
    epoch: int
    saved: Mapping[int, Mark] = field(default_factory=dict)  # of those that had begun
    waiting: Sequence[int] = ()  # whose turn had yet to come
    moved: bool = False  # whether no batch has come since the ranks changed
    steady_rounds: int = 0  # A repeated source gives each split the same shards up to this round.
    latest: LazyMark | None = None  # what has changed since `saved`
    divisions: int = 1  # A large file is divided as if for so many ranks.
    group: int = 0  # So many of a split's records are read together, and so also read again.

    def settled(self) -> SplitProgress:
        """Return this progress with all its marks worked out."""
        if self.latest is None:
            return self
        latest = self.latest()
        marks = {split: {**mark, "epoch": self.epoch} for split, mark in latest["splits"].items()}
        return replace(self, saved={**self.saved, **marks}, waiting=latest["waiting"], latest=None)

    def after(self, latest: LazyMark) -> SplitProgress:
        same = self.splits, self.sharers, self.own, self.epoch, self.saved
        rest = self.steady_rounds, latest, self.divisions, self.group
        return SplitProgress(*same, (), False, *rest)

    def mark_of(self, split: int) -> Mark:
        return self.saved.get(split) or {"epoch": self.epoch}

    @property
    def has_head_start(self) -> bool:
        return bool(self.saved)

    @property
    def first_needed(self) -> int:
        settled, firsts = self.settled(), []
        for mark in map(settled.mark_of, self.own):
            if mark["epoch"] == self.epoch:
                firsts.append(Ranges(map(tuple, mark.get("done", ()))).first_gap(FIRST_KEY)[1])
                firsts += [held[3] for held in mark.get("held", ())]
        first = min(firsts, default=0)
        return first - first % (self.group * self.splits or 1)

    def in_epoch(self, epoch: int) -> SplitProgress:
        marks = self.saved.items() if epoch > self.epoch else ()
        ahead = {split: mark for split, mark in marks if mark["epoch"] >= epoch}
        same = self.splits, self.sharers, self.own
        return SplitProgress(*same, epoch, ahead, moved=bool(ahead), divisions=self.divisions)

    def to_json(self, position: Position) -> dict[str, Json]:
        settled, steps = self.settled(), [position.epoch, position.step, position.total_step]
        return {
            "splits": self.splits,
            "sharers": self.sharers,
            "divisions": self.divisions,
            "steady_rounds": self.steady_rounds,
            "world_size": self.own.step,
            "ranks": [[self.own.start, *steps, position.skips, self.moved]],
            "waiting": sorted(settled.waiting),
            "marks": [[split, settled.mark_of(split)] for split in self.own],
        }


def has_begun(stored: Mapping[str, Any], epoch: int) -> bool:
    """Whether a state was saved within that epoch, rather than before it."""
    return any(mark != {"epoch": epoch} for _, mark in stored["marks"])


def loaded(stored: Mapping[str, Any], position: Position, rank: int, world: int) -> Position:
    """`position` with this rank's part of a state."""
    splits, ranks = stored["splits"], {row[0]: row[1:] for row in stored["ranks"]}
    marks: dict[int, Mark] = dict(stored["marks"])
    fresh = SplitProgress(splits, stored["sharers"], range(rank, splits, world), position.began)
    fresh = replace(fresh, divisions=stored.get("divisions", 1))
    is_same_rank = stored["world_size"] == world and rank in ranks
    if not is_same_rank and len(ranks) < stored["world_size"]:
        if has_begun(stored, position.began):
            raise StateError(
                f"the state belongs to rank {min(ranks)} of {stored['world_size']}, not to rank "
                f"{rank} of {world}; save every rank's, and load dw.merge_states(states)"
            )
        if world <= splits:
            return position._replace(progress=fresh)
    if world > splits:
        raise StateError(
            f"the state has splits={splits}, too few for {world} ranks; resume on at most "
            f"{splits}, and begin a run that may grow with a larger splits"
        )
    own = {split: marks[split] for split in fresh.own}
    if is_same_rank:
        epoch, step, total_step, skips, moved = ranks[rank]
    else:
        epoch, skips, moved = min(mark["epoch"] for mark in own.values()), 0, True
        step, total_step = 0, position.total_step
    if not step:
        # A loop over the rest of the others' epoch must not give this rank's next one.
        if epoch > min(mark["epoch"] for mark in marks.values()) and not _is_renumbered(position):
            epoch -= 1
        step = max((row[1] for row in ranks.values() if row[0] == epoch), default=0)
    began = position.began if _is_renumbered(position) else epoch
    waiting = [n for n in stored["waiting"] if n in own and own[n]["epoch"] == began]
    progress = replace(fresh, epoch=began, saved=own, waiting=waiting, moved=moved)
    progress = replace(progress, steady_rounds=stored["steady_rounds"])
    return position._replace(
        epoch=epoch,
        began=began,
        step=step,
        earlier_steps=total_step - step,
        skips=skips,
        progress=progress,
    )


def _is_renumbered(position: Position) -> bool:
    return position.began != position.epoch
