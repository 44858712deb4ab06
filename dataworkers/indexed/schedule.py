"""The schedule of a source with `__len__` and `__getitem__`, or of a `Mix` of those by rows.

Its progress is the places of the epoch's order that have been delivered, to any rank. So `len` is
exact, and one rank's state serves all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.batching.buckets import Bucketing
from dataworkers.core.functions import getitems_of
from dataworkers.core.limits import Limits
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import BEFORE, ENDLESS, Checksum, Position, Progress, Ranges
from dataworkers.core.results import Batch, Broken, Ending, Notes
from dataworkers.core.state_format import Json
from dataworkers.errors import StateError
from dataworkers.indexed import steps
from dataworkers.indexed.fetching import FetchBatches
from dataworkers.indexed.mix_order import BLOCK, MixOrder
from dataworkers.indexed.orders import Order, SamplerOrder, SeededOrder
from dataworkers.options import Options
from dataworkers.rows.deals import IndexDeal, StreamRows
from dataworkers.rows.progress import SplitProgress
from dataworkers.rows.read_ahead import Access, Deal
from dataworkers.rows.schedule import DealTerms, RowSchedule, RowSource
from dataworkers.rows.weights import MixTerms
from dataworkers.streams.log import StreamLog, Wanted
from dataworkers.work.batches import Work
from dataworkers.work.tasks import Pool, log_of
from dataworkers.work.user_code import UserCode

_MOST_FILLER_INDICES = 1024


@dataclass(frozen=True, slots=True)
class IndexProgress(Progress):
    done: Ranges[int] = field(default_factory=Ranges)
    digest: Checksum | None = None  # of a sampler's indices
    stages: Mapping[int, int] = field(default_factory=dict)  # of a Mix: the place of each, by step
    lead: int = 0  # So many places before the first that is missing may be asked for again.

    @property
    def first_needed(self) -> int:
        return max(self.done.first_gap(0) - self.lead, 0)

    @property
    def reached(self) -> int:
        """The place after the furthest that was delivered."""
        return self.done.edges[-1] if self.done.edges else 0

    def fixed_stages(self, now: int) -> dict[int, int]:
        """The stages that have shaped the order of what was delivered, and so can move no more.

        Skips and a free order may deliver a stage's first places before its step.
        """
        return {step: at for step, at in self.stages.items() if step <= now or at <= self.reached}


@dataclass(frozen=True)
class IndexSchedule:
    code: UserCode  # a weak proxy
    task: type[FetchBatches] = FetchBatches
    mix: MixTerms | None = None
    sizes: Sequence[int] = ()  # of the sources of the `mix`

    @property
    def _bucketing(self) -> Bucketing | None:
        collator = self.code.collator
        return collator if isinstance(collator, Bucketing) else None

    def check(self, options: Options) -> None:
        is_uneven = options.world_size > 1 and options.last == "keep" and not options.spreads
        if is_uneven and self.mix and len(self.mix.stages) > 1 and self.mix.until != "never":
            raise ValueError(
                "the ranks may make unequal steps, and would then change the weights at different "
                'rows; pass last="pad" or "drop"'
            )
        if options.mover and options.batch_size and isinstance(options.batch_axes, int):
            # This is checked now, since the device would refuse only at the end of the epoch.
            rows = self._rows_in_last_step(options) if options.last == "keep" else 0
            options.mover.check_rows(options.batch_size, rows, options.axis_of_rows)

    def _rows_in_last_step(self, options: Options) -> int | None:
        """Count the rows of all ranks in a short last step. None if they are not known."""
        order = self.code.source[0] if options.sampler is None else options.sampler
        if _closes_gaps(options) or not isinstance(order, Sized):
            return None
        length = len(order)
        if self.mix is not None:
            length = self._mix_order(options, Position.first(), {}).length
            if length == ENDLESS or len(self.mix.stages) > 1:
                return 0 if length == ENDLESS else None
        return length % (options.block_size * options.world_size)

    # Size

    def steps(self, options: Options, position: Position) -> int:
        if _closes_gaps(options):
            raise TypeError("this loader has no len(): with max_skips it depends on what fails")
        return self._steps_in(options, self._places(options, position))

    def _steps_in(self, options: Options, places: int) -> int:
        size = options.batch_size or 1
        whole, rest = divmod(places, size * options.world_size)
        is_shared = options.spreads or (self._bucketing and options.last != "drop")
        least = {"keep": size * options.rank, "pad": 0, "drop": rest}[options.last]
        return whole + (rest > (0 if is_shared else least))

    def _places(self, options: Options, position: Position) -> int:
        if (bucketing := self._bucketing) is not None:
            return len(bucketing.cuts) - 1
        if self.mix is not None:
            length = self._mix_order(options, position, self._stages(options, position)).length
            if length == ENDLESS:
                raise TypeError('this loader has no len(): with until="never" its epoch has no end')
            return length
        if (sampler := self.code.stream) is None:
            return len(self.code.source[0])
        if not isinstance(sampler.origin, Sized):
            raise TypeError(f"this loader has no len(), as its {sampler.role} has none")
        log = self.code.logs.get(position.closing)
        if isinstance(log, StreamLog) and log.stated_length is not None:
            return log.stated_length
        sampler.epochs.set(position.began)  # Its length may depend on that.
        return len(sampler.origin)

    def is_regular(self, options: Options, position: Position) -> bool:
        """Whether the epoch can have got to that position at this batch size."""
        taken, width = _progress_at(position).done.first_gap(0), _width(options)
        return (position.step - 1) * width < taken <= position.step * width or _closes_gaps(options)

    def skip(self, options: Options, position: Position, count: int) -> Position:
        """Where up to `count` steps lead, as far as that can be told without fetching."""
        if _closes_gaps(options):
            return position
        while True:
            progress, stages = _progress_at(position), self._stages(options, position)
            order = self._order(options, position, IndexProgress(stages=stages))
            assert order is not None
            first = progress.done.first_gap(0)
            steps = self._steps_in(options, order.known - first)
            if count < steps or not steps or len(progress.done.edges) > 2:
                break
            position = position._replace(step=position.step + steps).following()
            position, count = position._replace(length=len(self.code.source[0])), count - steps
        # With `spreads`, the last step may take rows from the one before.
        count = max(min(count, steps - 1 - options.spreads), 0) * (len(progress.done.edges) <= 2)
        done = progress.done.plus([(first, first + count * _width(options))])
        return position._replace(
            step=position.step + count, progress=IndexProgress(done, None, stages)
        )

    # States

    def identity(self, options: Options) -> dict[str, Json]:
        if self.mix is None:
            return {"source": "indexed"}
        mix: Json = {
            "names": list(self.mix.names),
            "sizes": list(self.sizes),
            "until": self.mix.until,
        }
        return {"source": "mix", "mix": mix}

    def save(self, options: Options, position: Position) -> dict[str, Json]:
        progress, is_own = _progress_at(position), options.world_size > 1 and not options.ordered
        state: dict[str, Json] = {
            "owner": _owner(options) if is_own and position.step else None,
            "skips": [options.rank, position.skips] if position.skips else None,
            "done": progress.done.spans(),
            "digest": progress.digest,
        }
        if self.mix is not None:
            progress = replace(progress, stages=self._stages(options, position))
            fixed = progress.fixed_stages(position.total_step).items()
            state["progress"] = [[step, place] for step, place in fixed]
            begun = [step + 1 for step, place in fixed if place < progress.reached]
            state["weights"] = self.mix.past(max([position.total_step, *begun]))
        return state

    def load(self, options: Options, state: Mapping[str, Any], position: Position) -> Position:
        if (owner := state["owner"]) is not None and owner[:2] != _owner(options)[:2]:
            raise StateError(
                f"the state belongs to rank {owner[0]} of {owner[1]}, not to rank {options.rank} "
                f"of {options.world_size}; with ordered=False, save one state for each rank, or "
                "save between epochs"
            )
        if owner not in (None, _owner(options)):
            raise StateError(
                f"with shard and ordered=False, the rest of an epoch needs batch_size={owner[2]}, "
                "as when the state was saved; change it between epochs"
            )
        digest = state["digest"] and Checksum(*state["digest"])
        done = Ranges[int]().plus(state["done"])
        rank, skips = state["skips"] or (None, 0)
        progress = IndexProgress(done, digest, dict(state.get("progress", ())))
        position = position._replace(progress=progress, skips=skips if rank == options.rank else 0)
        if self.mix is None:
            return position
        begun = [step + 1 for step, _ in state["weights"]]
        self.mix.check_past(state["weights"], max([position.total_step, *begun]))
        added = due = self._due(options, position)
        # A state of format 1 does not say which of the coming stages its run had.
        if not state.get("lacks_coming_stages"):
            new = [place for step, place in due.items() if step not in progress.stages]
            has_gaps = done.first_gap(0) < progress.reached
            if owner and has_gaps and min(new, default=ENDLESS) <= progress.reached:
                raise StateError(
                    "with shard and ordered=False, this rank has delivered rows beyond the start "
                    "of a new stage; begin that stage at a later step"
                )
            added = self._cut(options, position, due)
        return position._replace(progress=replace(progress, stages={**progress.stages, **added}))

    # A Mix

    def _stages(self, options: Options, position: Position) -> dict[int, int]:
        """Return the place at which each stage begins in this epoch, were it long enough."""
        progress = _progress_at(position)
        fixed = progress.fixed_stages(position.total_step)
        earliest = max([progress.reached, *fixed.values()])
        due = {step: max(place, earliest) for step, place in self._due(options, position).items()}
        return dict(sorted((due | fixed).items()))

    def _due(self, options: Options, position: Position) -> dict[int, int]:
        """Return the places to which the steps of the coming stages lead."""
        now, width = position.total_step, options.block_size * options.world_size
        taken = sum(stop - start for start, stop in _progress_at(position).done.spans())
        taken -= position.skips if _closes_gaps(options) else 0
        return {
            step: taken + (step - now) * width
            for step, _ in (self.mix.stages if self.mix else ())
            if step >= now and step > position.earlier_steps
        }

    def _cut(self, options: Options, position: Position, due: Mapping[int, int]) -> dict[int, int]:
        """If a resume adds a stage that is due, choose its place so that no delivered row moves.

        A stage that begins between two rows that are due at the same time may swap them.
        """
        progress, now = _progress_at(position), position.total_step
        stages, stop = progress.stages, progress.reached
        if max(stages, default=-1) >= now or min(due.values(), default=ENDLESS) > stop:
            return {}

        def last_delivered(cut: dict[int, int]) -> NDArray[np.int64]:
            order = self._mix_order(options, position, {**stages, **cut})
            return order.take(max(stop - BLOCK, 0), order.reach(stop))

        delivered, cuts = last_delivered({}), ({now: place} for place in itertools.count(stop))
        return next(cut for cut in cuts if np.array_equal(last_delivered(cut), delivered))

    def _mix_order(
        self, options: Options, position: Position, stages: Mapping[int, int]
    ) -> MixOrder:
        assert self.mix is not None
        starts = {position.earlier_steps: 0, **stages}
        weights = [(place, self.mix.at(step).weights) for step, place in starts.items()]
        key = (options.seed, position.began) if options.shuffle else None
        return MixOrder(self.sizes, weights, self.mix.until, key, _filler_indices(options))

    # Batches

    def batches(
        self, options: Options, start: Position, pool: Pool, limits: Limits
    ) -> Iterator[Work | Ending]:
        known, stages = _progress_at(start), self._stages(options, start)
        progress = IndexProgress(known.done, known.digest, stages)
        order = self._order(options, start, progress)
        if _closes_gaps(options) and self.task is FetchBatches:
            return self._closing_gaps(options, start, progress, order, pool, limits)
        if order is None:
            checks = [progress.digest] * start.is_checked if progress.digest else []
            head = _filler_indices(options)
            wanted = Wanted(progress.first_needed, checks=checks, head=head)
            log = log_of(self.code, start, wanted, options.workers > 0)
            order = SamplerOrder(log, pool, limits, options.block_size * options.world_size, head)
        # A slow item must hold nothing back if the order is free, and async calls overlap anyway.
        is_single = options.calls or (not options.ordered and self.task is FetchBatches)
        most = (lambda: 1) if is_single else (lambda: limits.batches_in_task)
        plan = steps.Plan(options, order, start.began, progress.done, self.task, most)
        if (bucketing := self._bucketing) is not None:
            return _work_of(steps.bucketed(plan, bucketing), plan, progress)
        planned = steps.sliced(plan) if options.batching is None else steps.listed(plan)
        return _work_of(planned, plan, progress)

    def _order(self, options: Options, start: Position, progress: IndexProgress) -> Order | None:
        """Return the epoch's order, or None if a sampler gives it."""
        if self.mix is not None:
            return self._mix_order(options, start, progress.stages)
        if self.code.stream is not None:
            return None
        length = len(self._bucketing.cuts) - 1 if self._bucketing else start.length or 0
        key = make_key(Use.ORDER, options.seed, start.began) if options.shuffle else None
        return SeededOrder(length, key, _filler_indices(options))

    def _closing_gaps(
        self,
        options: Options,
        start: Position,
        progress: IndexProgress,
        order: Order | None,
        pool: Pool,
        limits: Limits,
    ) -> Iterator[Work | Ending]:
        """Cut batches with the schedule by rows, so that later rows replace skipped ones."""
        has_it = getitems_of(self.code.source[0]) is not None
        together = has_it and options.batch_size is not None and not options.calls
        source: RowSource = StreamRows(lambda: 0) if order is None else _OrderRows(order)
        mark: dict[str, Any] = {
            "epoch": start.began,
            "done": [(0, edge, BEFORE) for edge in progress.done.edges],
        }
        if progress.digest is not None:
            mark["checks"] = [[0, progress.digest.items - 1, progress.digest.value, 0]]
        start = start._replace(progress=SplitProgress(1, 1, range(1), start.began, {0: mark}))
        schedule = RowSchedule(self.code, [source], is_plain=True, together=together)
        lead = options.block_size * together
        for work in schedule.batches(options, start, pool, limits):
            if isinstance(work, Work):
                after = partial(_by_place, work.progress, progress.stages, lead)
                work = work._replace(progress=after, annotate=partial(_by_index, work.annotate))
            yield work


def _by_place(
    after: Any, stages: Mapping[int, int], lead: int, before: object, count: int
) -> IndexProgress:
    mark = after(before, count).settled().mark_of(0)
    checks = [Checksum(record + 1, crc) for _, record, crc, _ in mark["checks"]]
    done = Ranges[int]().plus((low[1], high[1]) for low, high in Ranges(mark["done"]).spans())
    return IndexProgress(done, max(checks, default=None), stages, lead)


def _by_index(annotate: Any, batch: Batch, number: int) -> None:
    """Annotate a batch, but keep its collator's counts, and let its indices tell the origins."""
    own = batch.notes
    annotate(batch, number)
    batch.origins = None
    if own is not None and batch.notes is not None:
        batch.notes.sources = own.sources


@dataclass(frozen=True)
class _OrderRows:
    order: Order
    access = Access.BY_INDEX

    def identity(self) -> Json:
        return None

    def deal(self, terms: DealTerms) -> Deal:
        deal, take = IndexDeal(terms, self.order.known), self.order.take
        deal.index_at = lambda places: take(int(places[0]), int(places[-1]) + 1)[places - places[0]]
        return deal


def _work_of(
    planned: Iterator[steps.Step | int], plan: steps.Plan, start: IndexProgress
) -> Iterator[Work | Ending]:
    notes, failure = Notes(), None
    try:
        for step in planned:
            if isinstance(step, int):
                notes.dropped_rows += step
                continue
            (task, spans), (first, last) = step, step.spans[-1]
            stops = range(last, first, -((last - first) // task.count))[::-1]
            digests = (
                list(map(plan.order.digest, stops)) if isinstance(plan.order, SamplerOrder) else ()
            )
            yield Work(
                task, partial(_after, start, spans, stops, digests), in_order=plan.options.ordered
            )
    except Broken as broken:
        failure = broken.failure
    yield Ending(notes, failure)


def _after(
    start: IndexProgress,
    spans: list[steps.Span],
    stops: Sequence[int],
    digests: Sequence[Checksum | None],
    before: IndexProgress | None,
    count: int,
) -> IndexProgress:
    before = before or start
    done = before.done.plus([*spans[:-1], (spans[-1][0], stops[count - 1])])
    digest = max(filter(None, [before.digest, *digests[count - 1 : count]]), default=None)
    return IndexProgress(done, digest, start.stages)


def _progress_at(position: Position) -> IndexProgress:
    return position.progress if isinstance(position.progress, IndexProgress) else IndexProgress()


def _width(options: Options) -> int:
    """The places that one step of all ranks takes."""
    return options.world_size * (options.batch_size or 1)


def _closes_gaps(options: Options) -> bool:
    """Whether later rows take the place of skipped ones, rather than filler."""
    return options.max_skips > 0 and not options.sharded and options.batching is None


def _filler_indices(options: Options) -> int:
    return min(options.max_skips * options.world_size + 1, _MOST_FILLER_INDICES)


def _owner(options: Options) -> list[int | None]:
    """Whose position it is, if it means something only to the rank that reached it."""
    return [options.rank, options.world_size, options.batch_size]
