"""Any corpus, read in any way and resumed on any ranks, against what the docs promise."""

import itertools
import logging
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, examples, through_json

import dataworkers as dw

pytestmark = pytest.mark.threads_too

WIDTH = 6  # of a row of Pack, and the longest that Buckets takes
GLOBAL_ROWS = 12
LAST = 63  # a token's low bits are its step in its sample


class Phase(NamedTuple):
    world: int
    steps: int
    workers: int
    backend: str
    tuning: tuple  # options that change no batch
    resume: str  # if the world is as before: from the "merged" state, its "own", or "restart"


@dataclass(frozen=True)
class Job:
    sources: tuple  # of each, the sizes of its shards, or its length if it is indexed
    lengths: tuple  # of the samples that a record gives, in a cycle. None fails.
    expands: bool
    stages: tuple | None
    by: str
    until: str | None
    shuffle: int
    batching: tuple
    rows: int | None  # None shares GLOBAL_ROWS among the ranks
    last: str
    splits: int
    loop: str
    phases: tuple

    # The reference

    def records(self, source):
        sizes = self.sources[source]
        sizes = [sizes] if isinstance(sizes, int) else sizes
        return [(source, shard, n) for shard, size in enumerate(sizes) for n in range(size)]

    def made_of(self, record):
        source, shard, number = record
        lengths = self.lengths[(5 * source + 3 * shard + number) % len(self.lengths)]
        if lengths is None:
            return None
        lengths = lengths if self.expands else (*lengths, 2)[:1]
        if self.batching[1:] == ("error",):
            lengths = [min(length, WIDTH) for length in lengths]
        firsts = itertools.count((source + 1) << 24 | shard << 16 | number << 8, LAST + 1)
        return [tuple(range(a, a + n)) for n, a in zip(lengths, firsts, strict=False)]

    def samples(self, source):
        """Those that batching keeps, in file order."""
        made = [sample for record in self.records(source) for sample in self.made_of(record) or ()]
        if self.batching[1:] == ("skip",):
            return [sample for sample in made if len(sample) <= WIDTH]
        return [sample[:WIDTH] for sample in made] if self.batching[1:] == ("cut",) else made

    def tokens(self):
        stages = self.stages or [(0, [1] * len(self.sources))]
        used = [n for n in range(len(self.sources)) if any(weights[n] for _, weights in stages)]
        return Counter(token for n in used for sample in self.samples(n) for token in sample)

    @property
    def is_scheduled(self):
        return len(self.stages or ()) > 1

    @property
    def gives_all(self):
        used = {tuple(map(bool, weights)) for _, weights in self.stages or ()}
        return self.until in (None, "all") and len(used) <= 1

    # The loader

    def read(self, file):
        return (record for record in self.records(file[0]) if record[1] == file[1])

    def expand(self, record):
        made = self.made_of(record)
        for sample in made or ():
            yield np.array(sample, np.int64) + (int(dw.rng().integers(1000)) << 32)
        if made is None:
            raise ValueError("a bad record")

    def convert(self, record):
        (sample,) = self.expand(record)
        return sample

    def source(self):
        members = {
            f"s{n}": self.records(n)
            if isinstance(sizes, int)
            else dw.Shards([(n, shard) for shard in range(len(sizes))], self.read)
            for n, sizes in enumerate(self.sources)
        }
        if self.stages is None:
            return members["s0"] if len(members) == 1 else dw.Mix(members)
        stages = [(step, dict(zip(members, shares, strict=True))) for step, shares in self.stages]
        return dw.Mix(members, stages, by=self.by, until=self.until)

    def loader(self, rank, world, workers=0, backend="thread", **changes):
        kind, rows = self.batching[0], self.rows or GLOBAL_ROWS // world
        options = {}
        if kind == "rows":
            options = {"batch_size": rows, "collate": dw.Pad(), "last": self.last}
        elif kind == "pack":
            options = {"batching": dw.Pack(rows, WIDTH, self.batching[1]), "last": self.last}
        elif kind == "lanes":
            options = {"batching": dw.Lanes(rows, 3)}
        elif kind in ("buckets", "edges"):
            budget, edges = (WIDTH, None) if kind == "buckets" else (2 * WIDTH, (2, WIDTH))
            options = {"batching": dw.Buckets(len, budget, edges, self.batching[1], pool=4)}
        if "last" not in options:
            changes.pop("last", None)
        return dw.Loader(
            self.source(),
            map=self.expand if self.expands else self.convert,
            shuffle=self.shuffle if self.shuffle > 1 else bool(self.shuffle),
            shard=(rank, world),
            splits=self.splits,
            workers=workers,
            backend=backend,
            max_skips=10**6 if None in self.lengths else 0,
            timeout=10,
            **options | changes,
        )

    def rows_of(self, batch, info, draws=False):
        """The tokens of each row that has any. Their `draws` tell a sample's repeats apart."""
        kind = self.batching[0]
        if kind == "none":
            rows = [batch]
        elif kind in ("pack", "lanes"):
            real = batch.segments > 0 if kind == "pack" else batch.mask
            rows = [row[cells] for row, cells in zip(batch.values, real, strict=True)]
        else:
            rows = [batch.values[n][batch.mask[n]] for n in np.flatnonzero(info.mask)]
        return [tuple((row if draws else row & 0xFFFFFFFF).tolist()) for row in rows if len(row)]


@st.composite
def jobs(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    def several(strategy, fewest, most):
        return st.lists(strategy, min_size=fewest, max_size=most).map(tuple)

    shards = several(st.sampled_from([5, 0, 1, 2, 9, 17, one_of(3, 3, 3, 90)]), 1, 7)
    sources = draw(several(shards | st.sampled_from([23, 1, 4, 50]), 1, 3))
    outputs = several(st.sampled_from([3, 1, 2, 5, 6, 7, 15, one_of(4, 4, 0)]), 0, 3)
    lengths = (*draw(several(outputs, 0, 5)), (2,), *one_of((), (), (None,)))
    until, stages = one_of(None, "all", "first", "never"), None
    if until:
        weights = several(st.sampled_from([1, 3, 0.25, 0]), len(sources), len(sources)).filter(any)
        stages = tuple((step, draw(weights)) for step in one_of([0], [0], [0, 3], [0, 1, 6]))
    too_long = ("error", "cut", "skip", "alone")
    kind = one_of("pack", "rows", "lanes", "none", "pack", "buckets", "edges")
    batching = (kind, one_of("split", *too_long)) if kind == "pack" else (kind,)
    batching = (kind, one_of(*too_long)) if kind in ("buckets", "edges") else batching
    splits, rows = one_of(4, 1, 2, 3, 6), one_of(None, 1, 2, 3, 4)
    worlds = [n for n in range(1, splits + 1) if rows or not splits % n]
    worlds = one_of(worlds, worlds, [one_of(*worlds)])
    phases = tuple(
        Phase(
            one_of(*worlds),
            one_of(2, 0, 1, 3, 5, 9),
            one_of(0, 0, 1, 3),
            one_of(*["thread"] * 20, "fork"),
            one_of((), (("buffer_batches", 1),), (("buffer_bytes", 1),), (("ordered", False),)),
            one_of("merged", "own", "restart"),
        )
        for _ in range(one_of(2, 3, 4))
    )
    return Job(
        sources,
        lengths,
        one_of(True, True, False),
        stages,
        one_of("rows", "tokens"),
        until,
        one_of(0, 1, 12, 60),
        batching,
        rows,
        one_of("keep", "pad", "drop") if kind in ("rows", "pack") else "keep",
        splits,
        "steps" if until == "never" else one_of("for", "steps"),
        phases,
    )


class Delivery(NamedTuple):
    rank: int
    batch: object
    info: dw.Info


def run(job):
    """What the phases delivered, and then the rest of every epoch that some rank had begun."""
    loaders, got = [], []
    for phase in job.phases:
        states = [through_json(loader.state_dict()) for loader in loaders]
        assert all(loader.stop() for loader in loaders)
        resume = phase.resume if phase.world == len(loaders) else "merged"
        if resume == "restart":
            for loader in loaders:
                loader.start()
        else:
            if states and resume == "merged":
                states = [through_json(dw.merge_states(states[::-1]))] * phase.world
            loaders = [
                job.loader(rank, phase.world, phase.workers, phase.backend, **dict(phase.tuning))
                for rank in range(phase.world)
            ]
            for loader, state in zip(loaders, states, strict=False):
                loader.load_state_dict(state)
        for rank, loader in enumerate(loaders):
            if job.loop == "steps":
                pairs = list(loader.steps(phase.steps, info=True))
            else:
                pairs = list(itertools.islice(in_first_epoch(loader, resume), phase.steps))
            got += [Delivery(rank, *pair) for pair in pairs]
    rest, epochs = [], 1 + max((each.info.epoch for each in got), default=0)
    for rank, loader in enumerate(loaders):
        state, loader = loader.state_dict(), job.loader(rank, len(loaders))
        loader.load_state_dict(state)
        while job.until != "never" and loader.epoch < epochs:
            rest += [Delivery(rank, *pair) for pair in loader.with_info()]
    assert all(loader.stop() for loader in loaders)
    return got, rest


def in_first_epoch(loader, resume):
    if resume == "restart":  # a new loop would take the earlier one for a break
        loader.load_state_dict(loader.state_dict())
    return loader.with_info() if loader.epoch == 0 else ()


def check_every_token_once(job, got):
    epochs = defaultdict(Counter, {0: Counter()})
    for _, batch, info in got:
        epochs[info.epoch].update(token for row in job.rows_of(batch, info) for token in row)
    expected = job.tokens()
    for epoch in range(max(epochs) + 1):
        tokens = epochs[epoch]
        assert tokens.keys() <= expected.keys()
        assert job.until == "never" or not tokens - expected, f"repeated in epoch {epoch}"
        if job.gives_all and job.last != "drop":
            assert not expected - tokens, f"lost in epoch {epoch}"
        elif job.gives_all:
            short = sum(job.rows * p.world if job.rows else GLOBAL_ROWS for p in job.phases)
            assert (expected - tokens).total() <= 15 * short


def check_origins(job, got):
    for _, batch, info in got:
        origins = info.origins
        origins = list(itertools.chain(*origins)) if job.batching[0] == "pack" else origins
        assert [origin is not None for origin in origins] == info.mask.ravel().tolist()
        named = {
            (int((source or "s0")[1:]), shard[1] if shard else 0, record)
            for source, shard, record in filter(None, origins)
        }
        tokens = [token for row in job.rows_of(batch, info) for token in row]
        found = {((token >> 24) - 1, token >> 16 & 255, token >> 8 & 255) for token in tokens}
        assert found <= named if has_empty_samples(job) else found == named


def has_empty_samples(job):
    return any(0 in (lengths or ()) for lengths in job.lengths)


def check_same_bytes(job, got, rest):
    world = job.phases[0].world
    for rank in range(world):
        loader = job.loader(rank, world)
        own = [each for each in got + rest if each.rank == rank]
        expected = loader.steps(len(own), info=True)
        for (_, batch, info), (same_batch, same_info) in zip(own, expected, strict=True):
            assert_same((batch, info), (same_batch, same_info))
            assert (info.total_step, info.origins) == (same_info.total_step, same_info.origins)


def rows_of_split(job, split, draws=False):
    loop = job.loader(split, job.splits, last="keep").with_info()
    # An endless split may have only empty samples.
    for pair in itertools.islice(loop, 500 if job.until == "never" else None):
        yield from job.rows_of(*pair, draws)


def check_each_split_goes_on(job, got):
    """Whatever the ranks, every row is the next of some split."""
    splits = [rows_of_split(job, split, draws=True) for split in range(job.splits)]
    heads = [next(rows, None) for rows in splits]
    for _, batch, info in got:
        for row in job.rows_of(batch, info, draws=True) if info.epoch == 0 else ():
            split = heads.index(row)
            heads[split] = next(splits[split], None)
    if job.until != "never" and job.last != "drop":
        assert heads == [None] * job.splits


def check_global_steps(job, got):
    steps = defaultdict(list)
    for _, batch, info in got:
        steps[info.total_step] += job.rows_of(batch, info)
    loops = [job.loader(split, job.splits).with_info() for split in range(job.splits)]
    for step, pairs in zip(range(len(steps)), zip(*loops, strict=False), strict=False):
        rows = [row for pair in pairs for row in job.rows_of(*pair)]
        if len(rows) < GLOBAL_ROWS:  # a split has run out
            break
        assert sorted(steps[step]) == sorted(rows), f"step {step}"


def check_splits(job):
    """Shares, repeats and order, in each split's own samples."""
    plain = Job(**vars(job) | {"batching": ("none",)})
    sources = range(len(job.sources))
    for split in range(job.splits):
        samples = list(itertools.islice(rows_of_split(plain, split), 60))
        own = [[sample for sample in samples if sample[0] >> 24 == n + 1] for n in sources]
        for source, found in enumerate(own):
            size = len(set(found))
            for start in range(0, len(found), size or 1):
                assert len(set(found[start : start + size])) == len(found[start : start + size])
            if job.splits == 1 and not job.shuffle:
                in_order = itertools.cycle(filter(None, plain.samples(source)))
                assert found == list(itertools.islice(in_order, len(found)))
        if job.until in ("first", "never") and not has_empty_samples(job):
            check_shares(job, samples, own)


def check_shares(job, samples, own):
    size_of = len if job.by == "tokens" else lambda sample: 1
    slack = 2 * (15 if job.by == "tokens" else 1)
    for (start, weights), (stop, _) in itertools.pairwise([*job.stages, (None, None)]):
        counts = [0] * len(own)
        for sample in samples[start:stop]:
            counts[(sample[0] >> 24) - 1] += size_of(sample)
            for count, weight in zip(counts, weights, strict=True):
                assert abs(count - sum(counts) * weight / sum(weights)) <= slack * bool(weight)


def has_an_empty_epoch(job):
    """On some rank, so that `steps` cannot go on."""
    stages = [None] if job.stages is None else [((0, weights),) for _, weights in job.stages]
    for stage, world in itertools.product(stages, {phase.world for phase in job.phases}):
        for rank, epoch in itertools.product(range(world), range(40 if job.shuffle else 1)):
            loader = Job(**vars(job) | {"stages": stage}).loader(rank, world)
            loader.set_epoch(epoch)
            if next(iter(loader), None) is None:
                return True
    return job.is_scheduled and job.last == "drop"


def may_give_a_split_nothing(job, source):
    """Shards go round the splits, but each split keeps its own part of an indexed source."""
    records = job.records(source)
    part = len(records) // job.splits if isinstance(job.sources[source], int) else 0
    return sum(not job.made_of(record) for record in records) >= (part or len(records))


def check(job):
    kind, worlds = job.batching[0], {phase.world for phase in job.phases}
    try:
        got, rest = run(job)
    except dw.EndOfData:
        assert has_an_empty_epoch(job)
        return
    check_every_token_once(job, got + rest)
    check_origins(job, got + rest)
    check_splits(job)
    if len(worlds) == 1:
        check_same_bytes(job, got, rest)
    if kind != "lanes" and not job.is_scheduled:
        check_each_split_goes_on(job, got + rest)
    if job.rows is None and kind in ("rows", "pack", "lanes") and "alone" not in job.batching:
        check_global_steps(job, got)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
# Shrinking a job takes minutes.
@settings(max_examples=examples(40), phases=[hypothesis.Phase.generate])
@given(jobs())
def test_every_token_comes_once_and_the_same_bytes_where_promised(job):
    logging.disable(logging.WARNING)  # of every skip
    try:
        check(job)
    except ValueError as error:
        if not (named := re.match(r"the source 's(\d+)' gives a split no sample", str(error))):
            raise
        assert may_give_a_split_nothing(job, int(named[1]))
    finally:
        logging.disable(logging.NOTSET)
