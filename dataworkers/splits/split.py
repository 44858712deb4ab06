"""One split: its sources' supplies, each through a shuffle buffer, into a mixer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dataworkers.core.permutation import Use, make_key
from dataworkers.core.results import Dropped, Skip
from dataworkers.errors import StateError
from dataworkers.splits.marks import Held, SavedSplit, SplitMark, SupplyMark
from dataworkers.splits.mixer import Mixer
from dataworkers.splits.records import Deal, Sample
from dataworkers.splits.shuffle import Shuffler
from dataworkers.splits.supply import CHANGED, Supply
from dataworkers.splits.weights import MixTerms


@dataclass(frozen=True)
class SplitConfig:
    """What all the splits of an epoch share."""

    epoch: int
    seed: int
    deals: Sequence[Deal]
    terms: MixTerms
    slots: int  # of each shuffle buffer
    pool: int  # the samples in each split's pool, if that is large
    most_tokens: float  # that a batch keeps of a sample
    has_indices: bool  # whether a sample's index tells it from those of all other records


class Piece(NamedTuple):
    """Some steps of a sample."""

    sample: Sample
    start: int
    stop: int


class Split:
    """What it gives depends on its number and the data, and on neither workers nor ranks."""

    def __init__(
        self, number: int, config: SplitConfig, saved: SavedSplit, notices: list[Skip | Dropped]
    ) -> None:
        self.number = number
        self.supplies = [
            Supply(deal, number, config.terms.until == "never", notices) for deal in config.deals
        ]
        self._epoch = config.epoch
        self._saved = [saved.supply(source) for source in range(len(config.deals))]
        self._held = saved.held()
        self._buffers: list[Shuffler] = []
        for source, (supply, own) in enumerate(zip(self.supplies, self._saved, strict=True)):
            held = [piece.key for piece in self._held if piece.source == source]
            supply.begin(own.bookmark, [*own.buffer, *held])
            supply.reserve = config.slots + config.pool // len(config.deals)
            if config.slots > 1:
                key = make_key(Use.SPLIT_BUFFER, config.seed, config.epoch, number, source)
                self._buffers.append(Shuffler(supply.next, config.slots, key))
        pulls = [stage.next for stage in self._buffers or self.supplies]
        self.mixer: Mixer | None = None
        if config.terms.names:
            self.mixer = Mixer(
                number, config.terms, self.supplies, pulls, config.most_tokens, saved.mixer()
            )
        self.next: Callable[[], Sample | None] = self.mixer.next if self.mixer else pulls[0]

    def restore(self) -> list[tuple[Piece, int]]:
        """Refill the buffers, and give back what the batching held, each with its lane."""
        for supply in self.supplies:
            supply.restore()
        for buffer, supply, own in zip(self._buffers, self.supplies, self._saved, strict=False):
            buffer.restore([supply.restored[key] for key in own.buffer], own.drawn)
        pieces = []
        for source, key, length, start, lane in self._held:
            sample = self.supplies[source].restored[key]
            if sample[1] != length:
                record = self.supplies[source].deal.describe(*sample[3][:2])
                raise StateError(f"{record} had length {length}, and has {sample[1]}. {CHANGED}")
            pieces.append((Piece(sample, start, length), lane))
        for supply in self.supplies:
            supply.restored = {}
        self._saved, self._held = [], []
        return pieces

    def mark(self, held: Sequence[Held]) -> SplitMark:
        buffers = self._buffers
        supplies = [
            SupplyMark(own.round, own.at_end, own.last, buffers[n].mark() if buffers else None)
            for n, own in enumerate(self.supplies)
        ]
        return SplitMark(self._epoch, supplies, self.mixer.mark() if self.mixer else None, held)
