"""Cuts a rank's batches from its splits, and notes where the splits stood after each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from dataworkers.core.position import Position
from dataworkers.core.results import Dropped, Failure, Skip
from dataworkers.errors import StateError
from dataworkers.options import Options
from dataworkers.splits.cutters import Cut, Cutter, Turns
from dataworkers.splits.progress import SplitProgress
from dataworkers.splits.records import Broken, Deal, Sample
from dataworkers.splits.split import Split, SplitConfig
from dataworkers.splits.step import Step
from dataworkers.splits.supply import SavedSupplyPlace, Starved, Supply
from dataworkers.splits.weights import Shares

MakeCutter = Callable[[Turns, list[Skip | Dropped]], Cutter]

_UNEVEN = 1.25
_EMPTY_SOURCE = (
    "the source {!r} gives some split no sample at all, so it gets less than its weight; check its "
    "files and your filter, or state fewer splits"
)
_REPEATS_UNEVENLY = (
    "the source {!r} has begun to repeat, and some of its rows will come about {:.1f} times as "
    "often as others, as each of the {} splits repeats its own. For an even share, make its shards "
    "a multiple of splits, and splits a multiple of the ranks"
)


class Assembler:
    """It knows nothing of workers: it takes what has come, or raises `Starved`."""

    def __init__(
        self, config: SplitConfig, position: Position, options: Options, make_cutter: MakeCutter
    ) -> None:
        progress = position.progress
        assert isinstance(progress, SplitProgress)
        self.ended = False
        self.wanted: list[Supply] = []  # those that are worth reading ahead
        self._config = config
        self._progress = progress
        self._step, self._total_step = position.step, position.total_step
        self._skips_left = options.max_skips - position.skips
        self._notices: list[Skip | Dropped] = []
        own = range(options.rank, progress.splits, options.world_size)
        saved = {number: progress.saved(number) for number in own}
        self._splits = [
            Split(number, config, mark, self._notices)
            for number, mark in saved.items()
            if mark.epoch == config.epoch
        ]
        self._unrestored = deque(self._splits)
        self._turns = Turns(self._splits, progress.waiting)
        self._cutter = make_cutter(self._turns, self._notices)
        self._stage: Shares | None = None
        self._has_run_out = False
        self._even, self._world_size = options.even, options.world_size
        self._repeated: set[int] = set()
        others = (number for number in range(progress.splits) if number not in own)
        self._filler_supplies = self._supplies_of([*own, *others] if options.even else [])
        self._model: Sample | None = None
        self._spent: list[object] = []

    @property
    def lacking(self) -> int:
        return self._cutter.lacking

    def next_step(self) -> Step:
        try:
            cut = self._cut()
        except Starved:
            if sum(isinstance(notice, Skip) for notice in self._notices) <= self._skips_left:
                raise
            return self._last_step()  # the buffer ends the epoch at the skip that is too many
        except Broken as broken:
            return self._last_step(broken.failure)
        except StateError as error:
            return self._last_step(Failure.caught(error, "resuming"))
        if cut is None:
            return self._last_step()
        warnings = self._warnings(self._turns.touched)
        step = Step(self._config, self._notices.copy(), cut, self._note_progress(), warnings)
        step.spent, self._spent = self._spent, []
        self._skips_left -= sum(isinstance(notice, Skip) for notice in self._notices)
        self._notices.clear()
        self._step, self._total_step = self._step + 1, self._total_step + 1
        return step

    def _last_step(self, *failure: Failure) -> Step:
        self.ended, self.wanted = True, []
        return Step(self._config, [*self._notices, *failure], warnings=self._warnings(self._splits))

    def _cut(self) -> Cut | None:
        if not self._has_run_out:
            if (stage := self._config.terms.at(self._total_step)) is not self._stage:
                self._use(stage)
            while self._unrestored:
                split = self._unrestored[0]
                self._cutter.restore(split, split.restore(), self._progress.moved)
                self._unrestored.popleft()
                for supply in split.supplies:
                    self._spent.append(supply.passed)
                    supply.passed = []
            if (cut := self._cutter.cut(self._step)) is not None:
                return cut
            self._has_run_out, self.wanted = True, []
        model = self._find_model() if self._even else None
        return model and Cut(self._cutter.filler(self._step, model), [], [])

    def _use(self, stage: Shares) -> None:
        self._stage, self.wanted = stage, []
        self._turns.run_out.clear()
        for split in self._splits:
            if split.mixer is not None:
                split.mixer.use(stage)
            pairs = zip(split.supplies, stage.weights, strict=True)
            self.wanted += [supply for supply, weight in pairs if weight or supply.is_restoring]

    def _note_progress(self) -> SplitProgress:
        turns, marks = self._turns, dict(self._progress.marks)
        for split in turns.touched:
            marks[split.number] = split.mark(self._cutter.held(split))
        turns.touched.clear()
        waiting = [split.number for split in turns.waiting]
        self._progress = SplitProgress(self._progress.splits, self._config.epoch, marks, waiting)
        return self._progress

    def _warnings(self, splits: Iterable[Split]) -> list[str]:
        warnings = []
        for split in splits if self._config.terms.until == "never" else ():
            for source, supply in enumerate(split.supplies):
                name = self._config.terms.names[source]
                if split.mixer is not None and source in split.mixer.empty_sources:
                    warnings.append(_EMPTY_SOURCE.format(name))
                elif supply.round and source not in self._repeated:
                    self._repeated.add(source)
                    if (ratio := self._unevenness(supply.deal)) > _UNEVEN:
                        warnings.append(
                            _REPEATS_UNEVENLY.format(name, ratio, self._progress.splits)
                        )
        return warnings

    def _unevenness(self, deal: Deal) -> float:
        """A split repeats sooner if it has less data, or if its rank has fewer splits."""
        splits, world = self._progress.splits, self._world_size
        periods = [deal.share(n) * len(range(n % world, splits, world)) for n in range(splits)]
        return max(periods) / min(filter(None, periods))

    # A batch of filler needs one sample to take its form from. It is fetched anew, as those that
    # were delivered may have been changed, and from another rank's split if need be.

    def _supplies_of(self, splits: list[int]) -> Iterator[Supply]:
        for split in splits:
            for deal in self._config.deals:
                supply = Supply(deal, split, False, [])
                supply.begin(SavedSupplyPlace(), ())
                yield supply

    def _find_model(self) -> Sample | None:
        while self._model is None:
            if not self.wanted:
                if (supply := next(self._filler_supplies, None)) is None:
                    break
                self.wanted = [supply]
            self._model = self.wanted[0].next()
            self._spent, self.wanted = [*self._spent, *self.wanted], []
        return self._model
