"""Deals sources to splits, joins each split's stages, and cuts a rank's batches from them.

    reader -> shuffle -> notices -> mixer -> turns -> cutter

Workers only read and map. All that decides the order is here, and depends on neither their number
nor their timing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from dataworkers.assembly.chunk import LayoutCheck
from dataworkers.batching.buckets import BucketCollator
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.core.batched import GROUP, Batched
from dataworkers.core.limits import Limits
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import FIRST_KEY, Edge, Position, Progress
from dataworkers.core.results import Batch, Broken, Ending, Failure, Notes, Origin, origins_in
from dataworkers.core.state_format import Json
from dataworkers.core.unfit import Doubts
from dataworkers.errors import StateError
from dataworkers.options import MAX_SPLITS, Options
from dataworkers.rows import progress
from dataworkers.rows.blocks import Block, Notice, Provenance, Sample
from dataworkers.rows.buckets import BucketCutter
from dataworkers.rows.cutter import ChunkTerms, Cutter, CutterTerms, RowCutter
from dataworkers.rows.lanes import LaneCutter
from dataworkers.rows.mapping import Form
from dataworkers.rows.mixer import Mixer
from dataworkers.rows.notices import Notices
from dataworkers.rows.pack import PackCutter
from dataworkers.rows.progress import SplitProgress
from dataworkers.rows.queue import LazyMark, Mark, RowQueue
from dataworkers.rows.read_ahead import Access, Deal, ReadAhead, WorkerShards
from dataworkers.rows.reader import Reader, Remainder, SourceReaders, changed
from dataworkers.rows.sequences import SequenceCutter
from dataworkers.rows.shuffle import Shuffle, WindowSize
from dataworkers.rows.turns import Turns
from dataworkers.rows.weights import MixTerms
from dataworkers.work.batches import Work
from dataworkers.work.tasks import Pool
from dataworkers.work.user_code import UserCode

_GROWTH, _FEWEST_BY_DEFAULT = 4, 8
_MOST_GRAIN, _MOST_GRAIN_OF_COLUMNS = 256, 2048


class DealTerms(NamedTuple):
    """What one source is dealt by, in the epoch of `start`."""

    options: Options
    code: UserCode
    start: Position
    progress: SplitProgress
    source: int  # its number in a `Mix`, and its name there
    name: str | None


class RowSource(Protocol):
    """One source of a schedule by rows. Its tasks find the user's part in `code.source`."""

    access: Access

    def identity(self) -> Json:
        """What a state must agree in."""

    def deal(self, terms: DealTerms) -> Deal: ...


def needs_splits(options: Options) -> bool:
    """Whether these options make any source's rows unknown until they are read."""
    is_split = isinstance(options.batching, Pack) and options.batching.too_long == "split"
    return bool(options.splits or options.expands or options.pooled_buckets or is_split)


@dataclass(frozen=True)
class RowSchedule:
    code: UserCode  # a weak proxy
    sources: Sequence[RowSource]
    mix: MixTerms = field(default_factory=MixTerms)
    may_grow: bool = False  # whether it has more splits than ranks by default
    is_plain: bool = False  # whether each record is one row or chunk, and so may come out of turn
    chunks: ChunkTerms | None = None
    together: bool = False  # whether a source's `__getitems__` is used
    count: int | None = None  # of the chunks, if each is a batch
    # It gives the records that each of some splits has in an epoch, if those are known.
    count_rows: Callable[[DealTerms, Sequence[int]], list[int] | None] | None = None

    def check(self, options: Options) -> None:
        if options.world_size > MAX_SPLITS:
            raise ValueError(f"this source is dealt to at most {MAX_SPLITS} ranks")
        if options.buckets or options.index_lists is not None:
            raise ValueError(
                "this batching gives indices, but the rows are not known until they are read; use "
                "a source with __getitem__, or dw.Buckets(fn, ...) with a function of the sample"
            )
        if options.mover and options.batch_size and isinstance(options.batch_axes, int):
            last_rows = None if options.last == "keep" else 0
            options.mover.check_rows(options.batch_size, last_rows, options.axis_of_rows)
        stream = self.code.stream
        if options.sampler is not None and (stream is None or stream.role != "sampler"):
            raise ValueError("sampler gives indices, so it needs a source with __getitem__")
        if options.even and stream is not None and stream.one_shot:
            raise ValueError(
                'last="even" reads one sample again to shape its filler, which a one-shot iterator '
                "cannot give; pass a generator function"
            )

    def steps(self, options: Options, position: Position) -> int:
        if self.count_rows and not (options.expands or options.batching or options.max_skips):
            known, size = self.progress_at(options, position), options.batch_size or 1
            splits = range(known.splits) if options.even else known.own
            terms = DealTerms(options, self.code, position, known, 0, None)
            if (counts := self.count_rows(terms, splits)) is not None:
                ranks = options.world_size if options.even else 1
                rows = max(sum(counts[rank::ranks]) for rank in range(ranks))
                return rows // size if options.last == "drop" else -(-rows // size)
        if self.count is None or options.batch_size or not self.is_plain:
            raise TypeError("this loader has no len(): its rows are not known until they are read")
        if options.max_skips:
            raise TypeError("this loader has no len(): with max_skips it depends on what fails")
        return len(range(options.rank, self.count, options.world_size))

    def identity(self, options: Options) -> dict[str, Json]:
        mix: Json = {"names": list(self.mix.names), "by": self.mix.by, "until": self.mix.until}
        data = [source.identity() for source in self.sources]
        return {"source": "splits", "mix": mix if self.mix.names else None, "data": data}

    def save(self, options: Options, position: Position) -> dict[str, Json]:
        own = self.progress_at(options, position).to_json(position)
        return {"progress": own, "weights": self.mix.past(position.total_step)}

    def load(self, options: Options, state: Mapping[str, Any], position: Position) -> Position:
        stored = state["progress"]
        self.mix.check_past(state["weights"], position.total_step)
        keeps_splits = options.splits or (self.may_grow and options.world_size <= stored["splits"])
        if not keeps_splits and not progress.has_begun(stored, position.began):
            return position
        if options.splits not in (None, stored["splits"]):
            raise StateError(
                f"the state was saved with splits={stored['splits']}, but this loader has "
                f"splits={options.splits}; leave that out, and it takes the state's"
            )
        return progress.loaded(stored, position, options.rank, options.world_size)

    def progress_at(self, options: Options, position: Position) -> SplitProgress:
        if isinstance(position.progress, SplitProgress):
            return position.progress
        world = options.world_size
        each = max(_GROWTH, -(-_FEWEST_BY_DEFAULT // world)) if self.may_grow else 1
        each = min(each, MAX_SPLITS // world)
        splits = options.splits or each * world
        # Splits that are stated give the same rows on any ranks, so those cannot count here.
        own = range(options.rank, splits, world)
        sharers, divisions = options.splits or each, options.splits or world
        return SplitProgress(splits, sharers, own, position.began, divisions=divisions)

    def items_together(self, options: Options) -> int:
        return options.block_size * (self.together and not options.calls)

    def batches(
        self, options: Options, start: Position, pool: Pool, limits: Limits
    ) -> Iterator[Work | Ending]:
        group = GROUP if type(self.code.map) is Batched else self.items_together(options)
        known = replace(self.progress_at(options, start).settled(), group=group)
        return _Epoch(self, options, start, known, pool, limits).batches()


class _Epoch:
    """One rank's stages for the rest of an epoch."""

    def __init__(
        self,
        schedule: RowSchedule,
        options: Options,
        start: Position,
        known: SplitProgress,
        pool: Pool,
        limits: Limits,
    ) -> None:
        self._schedule, self._options, self._start, self._known = schedule, options, start, known
        self._pool, self._limits, self._code, self._mix = pool, limits, schedule.code, schedule.mix
        marks = {split: known.mark_of(split) for split in known.own}
        self._marks = {split: mark for split, mark in marks.items() if mark["epoch"] == known.epoch}
        self._notices = Notices(options.max_skips, schedule.code.doubts)
        self._window = self._window_size()
        self._form = self._choose_form()
        self._readers: dict[tuple[int, int], Reader] = {}  # that have held samples to fetch again
        self._queues: dict[tuple[int, int], RowQueue] = {}
        self._workers = WorkerShards(limits.workers)
        self._sources = [self._open(source) for source in range(len(schedule.sources))]

    def _window_size(self) -> WindowSize | None:
        options, schedule, pack = self._options, self._schedule, self._options.batching
        has_runs = any(source.access is Access.IN_ORDER for source in schedule.sources)
        has_runs |= bool(schedule.chunks and options.batch_size)
        has_runs |= isinstance(pack, Pack) and pack.too_long == "split"
        if not options.shuffle_buffer and not (options.shuffle and has_runs):
            return None
        return WindowSize(options.shuffle_buffer, self._known.sharers, len(schedule.sources))

    def _choose_form(self) -> Form:
        """Choose the rows' form. A `map` that changes neither their number nor turn runs last."""
        options, code, stream = self._options, self._code, self._code.stream
        if self._mix.names or options.batching is not None:
            return Form.TOKENS if self._mix.by == "tokens" else Form.MEASURED
        is_read = self._schedule.sources[0].access is Access.IN_ORDER and self._window is not None
        is_read |= stream is not None and stream.role == "source" and options.ordered
        is_plain = not (code.map_yields or options.max_skips or options.calls)
        return Form.RECORDS if code.map is not None and is_plain and is_read else Form.SAMPLES

    def _open(self, source: int) -> SourceReaders:
        options, limits, known = self._options, self._limits, self._known
        name = self._mix.names[source] if self._mix.names else None
        deal = self._schedule.sources[source].deal(
            DealTerms(options, self._code, self._start, known, source, name)
        )
        deal.together = self._schedule.items_together(options)
        count, window = len(self._schedule.sources), self._window
        batch_records = 1 if self._schedule.chunks else options.block_size
        ahead = ReadAhead(
            deal,
            self._pool,
            limits,
            self._workers,
            self._form,
            max(len(self._marks), 1) * count,
            batch_records,
        )
        ahead.is_async, ahead.sources, ahead.group = bool(options.calls), count, known.group
        if not self._schedule.chunks:
            pool = options.pooled_buckets.pool if options.pooled_buckets else 0
            ahead.window = window.of(window.rows) or 1 if window else 0
            ahead.reserve = ahead.window + (pool or 0) // count
        # A stream may wait for the loop, which must not hold up the only worker.
        is_alone = not limits.workers or (limits.workers == 1 and limits.first_worker_reads)
        ahead.is_exact = is_alone and deal.access is not Access.IN_ORDER
        remainders = {split: self._remainder(split, source) for split in self._marks}
        # An epoch that is begun again is still held to its first chunk's layout.
        return SourceReaders(
            ahead, remainders, self._code.layouts.setdefault(self._start.closing, LayoutCheck())
        )

    def _source_mark(self, split: int, source: int) -> Mark:
        mark = self._marks[split]
        return mark["sources"][source] if "sources" in mark else {} if self._mix.names else mark

    def _remainder(self, split: int, source: int, round: int | None = None) -> Remainder:
        """What is left of its saved round, or of an earlier one, of which only held samples are."""
        mark = self._source_mark(split, source)
        if round is not None:
            mark = {"round": round, "done": [FIRST_KEY, (2**30, 0, 0)]}
        own = [source, mark.get("round", 0)]
        held = {
            tuple(h[2:5]): h[5] for h in self._marks[split].get("held", ()) if list(h[:2]) == own
        }
        return Remainder(mark, held, self._start.is_checked)

    def _rows_of(self, split: int, source: int, round: int | None) -> RowQueue:
        """The stages of one source in a round, or with None from its saved mark on."""
        if round is None and (split, source) in self._queues:
            return self._queues[split, source]
        options, readers, chunks = self._options, self._sources[source], self._schedule.chunks
        left = (
            readers.remainders[split] if round is None else Remainder({"round": round}, {}, False)
        )
        in_order = options.ordered or not self._schedule.is_plain or self._window is not None
        reader = Reader(readers, split, left, in_order)
        stage, without = reader.read, partial(self._notices.without, owner=(split, source))
        if self._window is not None:
            # A failed sample keeps its place, so that a window is the same wherever `map` runs.
            rows = RowQueue(without(stage) if chunks else stage, left.mark)
            key = partial(
                make_key, Use.WINDOW, options.seed, self._known.epoch, split, source, left.round
            )
            pack = options.batching
            cut_at = pack.length if isinstance(pack, Pack) and pack.too_long == "split" else 0
            stage = Shuffle(rows, self._window, key, left.mark, cut_at, self._notices).read
        queue = RowQueue(stage if chunks and self._window else without(stage), left.mark)
        if round is None:
            self._readers[split, source], self._queues[split, source] = reader, queue
        return queue

    def _restore(self, cutter: SequenceCutter, split: int) -> None:
        """Fetch again the samples that the cutter held."""
        listed = self._marks[split].get("held", ())
        found: dict[tuple[int, ...], Sample | Notice] = {}
        for source, round in sorted({(held[0], held[1]) for held in listed}):
            self._rows_of(split, source, None)
            reader = self._readers[split, source]
            if round != self._sources[source].remainders[split].round:
                reader = Reader(
                    self._sources[source], split, self._remainder(split, source, round), True
                )
            found |= {(source, round, *key): sample for key, sample in reader.restore().items()}
        held = []
        for *key, _, length, start, stop, lane in listed:
            if isinstance(sample := found[tuple(key)], Notice):  # It did not fail before.
                cutter.notes.skips += filter(None, [sample.skip])
                continue
            if sample.length != length if length is not None else sample.length <= start:
                raise changed(
                    sample.provenance, sample.row, f"had length {length}, and has {sample.length}"
                )
            held.append(
                (sample._replace(start=start, stop=sample.length if stop is None else stop), lane)
            )
        cutter.restore(split, held, self._known.moved)

    def batches(self) -> Iterator[Work | Ending]:
        mix, known, mixers = self._mix, self._known, {}
        for split, mark in self._marks.items() if mix.names else ():
            opener = partial(self._rows_of, split)
            mixers[split] = Mixer(split, known.splits, mix, opener, mark, self._most_tokens())
        queues = {
            split: RowQueue(mixers[split].read, mark) if mixers else self._rows_of(split, 0, None)
            for split, mark in self._marks.items()
        }
        turns = Turns(queues, known.waiting)
        cutter, progress_of = self._cutter(turns)
        stage = None

        def before_step(total_step: int) -> int:
            """Follow the weights, and say how many batches may be cut at once."""
            nonlocal stage
            is_first = stage is None
            if stage is not (stage := mix.at(total_step)):
                turns.run_out.clear()
                for mixer in mixers.values():
                    mixer.use(stage)
            for split in queues if is_first and isinstance(cutter, SequenceCutter) else ():
                self._restore(cutter, split)  # type: ignore[arg-type]
            return self._limits.batches_in_task

        filler = self._find_model if self._options.even else None
        yield from cut_epoch(cutter, self._start, before_step, progress_of, filler)

    def _most_tokens(self) -> float:
        collator, batching = self._code.collator, self._options.batching
        if isinstance(batching, Pack) and batching.too_long == "cut":
            return batching.length
        if isinstance(collator, BucketCollator) and collator.buckets.too_long == "cut":
            return collator.limit
        return math.inf

    def _cutter(self, turns: Turns) -> tuple[Cutter, Callable[[LazyMark], Progress]]:
        options, schedule, known = self._options, self._schedule, self._known
        batching = options.batching
        deals = [source.ahead.deal for source in self._sources]
        in_order = any(source.access is Access.IN_ORDER for source in schedule.sources)
        terms = CutterTerms(
            known.epoch,
            options.last,
            self._notices,
            partial(_origin, deals, list(map(origins_in, self._code.source))),
            not (self._mix.names or in_order or schedule.chunks),
            options.collates,
            self._mix.names,
            self._most_tokens(),
        )
        if isinstance(batching, Pack):
            return PackCutter(terms, turns, batching), known.after
        if isinstance(batching, Lanes):
            return LaneCutter(terms, turns, batching), known.after
        if isinstance(collator := self._code.collator, BucketCollator):
            room = options.buffer_bytes / 2 / known.sharers
            return BucketCutter(terms, turns, collator, room), known.after
        chunks = schedule.chunks and schedule.chunks._replace(
            are_interleaved=known.splits > options.world_size and self._window is None
        )
        maps = self._form is Form.RECORDS
        cutter = partial(RowCutter, terms, size=options.batch_size, maps=maps, chunks=chunks)
        if len(turns.queues) != 1:
            return cutter(RowQueue(partial(turns.interleave, self._grain), {})), known.after
        ((split, queue),) = turns.queues.items()
        return cutter(queue), lambda mark: known.after(
            lambda: {"splits": {split: mark()}, "waiting": []}
        )

    def _grain(self) -> int:
        """How many rows each split can be asked for beyond the next batch at no real delay."""
        ahead = self._sources[0].ahead
        if self._mix.names or ahead.is_exact or ahead.deal.access is Access.STREAM:
            return 0
        return min(ahead.count // 2, _MOST_GRAIN_OF_COLUMNS if ahead.has_columns else _MOST_GRAIN)

    def _find_model(self) -> Block | None:
        """Fetch one row, from which filler takes its form.

        It is fetched anew, as those that were delivered may have been changed, and from another
        rank's split if need be.
        """
        known, options = self._known, self._options
        for split in [*known.own, *(n for n in range(known.splits) if n not in known.own)]:
            alone = SplitProgress(known.splits, known.sharers, range(split, split + 1), known.epoch)
            start = self._start._replace(closing=Edge(), bookmarks=())
            epoch = _Epoch(self._schedule, options, start, alone, self._pool, self._limits)
            epoch._window, epoch._notices = None, Notices(2**30, Doubts())
            for source in range(len(self._sources)):
                if (queue := epoch._rows_of(split, source, None)).require(1):
                    return queue.take(1)[0]
        return None


def _origin(
    deals: Sequence[Deal],
    inner: Sequence[Callable[[int], Origin]],
    provenance: Provenance,
    row: int,
) -> Origin:
    origin = deals[source := provenance.visit.source].origin(provenance, row)
    if origin.shard is not None or not inner:
        return origin
    return inner[source](origin.record)._replace(source=origin.source)


def cut_epoch(
    cutter: Cutter,
    start: Position,
    before_step: Callable[[int], int],
    progress_of: Callable[[LazyMark], Progress],
    find_model: Callable[[], Block | None] | None = None,
) -> Iterator[Work | Ending]:
    """The batches of `cutter`. With `find_model`, filler follows them without end.

    `before_step` is given each `total_step`, and says how many batches may be cut at once.
    """
    step, failure = start.step, None
    try:
        while (cut := cutter.cut(step, before_step(start.earlier_steps + step))) is not None:
            step += cut.task.count
            yield Work(
                cut.task, partial(_progress, progress_of, cut.mark), cut.annotate, cut.weight
            )
            del cut  # Otherwise its rows would stay in memory until the next have come.
        model = find_model and find_model()
        while model is not None:
            cutter.terms.notices.add_rest(notes := cutter.notes)
            cutter.notes, step = Notes(), step + 1
            annotate = partial(_as_filler, notes, cutter.terms.has_indices)
            yield Work(cutter.filler(step - 1, model), lambda before, _: before, annotate)
    except Broken as broken:
        failure = broken.failure
    except StateError as error:
        failure = Failure.caught(error, "resuming")
    cutter.terms.notices.add_rest(cutter.notes)
    yield Ending(cutter.notes, failure)


def _progress(
    progress_of: Callable[[LazyMark], Progress], mark: Callable[[int], Mark], _: object, count: int
) -> Progress:
    return progress_of(partial(mark, count))


def _as_filler(notes: Notes, has_indices: bool, batch: Batch, _: int) -> None:
    shape = (batch.slots,) if batch.indices is None else np.shape(batch.indices)
    batch.rows, batch.notes, batch.has_indices = 0, notes, has_indices
    batch.indices = np.full(shape, -1, np.int64)
