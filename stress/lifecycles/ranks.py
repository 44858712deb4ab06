"""A job of several epochs, on ranks that stop, fail, resume and change in number.

Each epoch must give every token once. Where the docs promise more, the batches must also equal
those of an undisturbed run with no workers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dataworkers as dw
from dataworkers.formats import lines
from dataworkers.sources import shard_deal
from lifecycles.corpus import MOST_RANKS, NOTES, TOKEN, AsyncIndexed, Corpus, Indexed
from lifecycles.troubles import Troubles, choose_workers

_WIDTH = 6  # of a row of Pack, and the longest that Buckets takes
_GLOBAL_ROWS = 12
_MOST_BATCHES = 20_000
_SECTION_BYTES = lines.SECTION_BYTES


class Job:
    """What is the same for all the loaders of a lifecycle."""

    def __init__(self, rng: random.Random, backend: str, folder: Path) -> None:
        self.backend = backend
        kinds = ["shards", "table", "mix", "mix", "indexed", "chunks", "stream"]
        self.kind = kind = rng.choice(kinds)
        self.has_sequences = kind not in ("chunks", "table")  # or else a row is one token
        self.batching = rng.choice(["rows", "pack"]) if self.has_sequences else "rows"
        if self.has_sequences and rng.random() < 0.3:
            self.batching = rng.choice(["lanes", "buckets"])
        count = rng.randint(2, 3) if kind == "mix" else 1
        self.sharded = [kind in ("shards", "table") or (count > 1 and rng.random() < 0.6)] * count
        self.sharded[-1] &= count == 1 or rng.random() < 0.7
        # With this, the shards are files that the library reads by itself.
        self.suffix = rng.choice([".parquet", ".csv", ".jsonl"])
        self.suffix *= kind == "table" or (self.sharded[0] and rng.random() < 0.3)
        # Small files count as large, so that they are divided and a resume seeks in them.
        is_divided = backend not in ("process", "ray") and rng.random() < 0.7  # Those import anew.
        lines.SECTION_BYTES = 64 if is_divided else _SECTION_BYTES
        shard_deal.SPAN_BYTES = 3 * lines.SECTION_BYTES
        self.until = rng.choice([None, "all", "never"]) if kind == "mix" else None
        self.by = rng.choice(["rows", "tokens"]) if self.until else "rows"
        self.has_splits = (
            any(self.sharded)
            or self.by == "tokens"
            or self.batching == "buckets"
            or (kind == "mix" and self.batching != "rows")
            or rng.random() < 0.4
        )
        self.corpus = self._new_corpus(rng, count)
        self.concat = self.has_splits and rng.random() < 0.4
        self.is_batched = self.has_splits and not self.corpus.expands and rng.random() < 0.5
        self.is_async = backend in ("thread", "auto") and not self.is_batched and rng.random() < 0.2
        self.async_parts = {p for p in ("source", "map") if self.is_async and rng.random() < 0.7}
        self.cache_bytes = rng.choice([None, None, 1500, 2**20])
        self.folder = folder if self.suffix or rng.random() < 0.25 else None  # for files or a cache
        self.weights = [rng.choice([1, 3, 0.25]) for _ in range(count)]
        self.ordered = self.has_splits or rng.random() < 0.8 or self.until == "never"
        self.shuffle = self._new_shuffle(rng)
        self.seed = rng.getrandbits(32)
        self.epochs = rng.randint(2, 3) if self.backend in ("thread", "fork") else 2
        self.by_steps = self.until == "never" or rng.random() < 0.4
        self.retries = 12 if self.corpus.flakiness and rng.random() < 0.7 else 0
        # A skip would hide a fault that is not retried, and a worker that is killed from outside.
        if self.corpus.has_bad_records and self.corpus.flakiness:
            self.retries = 12
        self.source = self._new_source()

    def _new_corpus(self, rng: random.Random, count: int) -> Corpus:
        shards = rng.randint(MOST_RANKS, 9) if self.kind == "chunks" else rng.randint(1, 7)
        sizes = [[rng.randint(MOST_RANKS, 9) for _ in range(shards)]]
        if self.suffix:
            sizes = [[rng.randint(30, 50) for _ in range(rng.randint(1, 2))]]
        sizes += [rng.choices([1, 2, 9], k=rng.randint(1, 5)) for _ in range(count - 1)]
        has_bad_records = count > 1 and rng.random() < 0.4
        return Corpus(
            tuple(map(tuple, sizes)),
            rng.getrandbits(32),
            longest=15 if self.has_splits and self.batching != "buckets" else _WIDTH,
            expands=self.has_splits and self.has_sequences and rng.random() < 0.6,
            has_bad_records=has_bad_records,
            bad_records_kill=self.backend == "fork" and self.until != "never",
            flakiness=rng.choice([0, 0, 0, 0.003]),
            is_slow=rng.random() < 0.3,
        )

    def _new_shuffle(self, rng: random.Random) -> bool | int:
        choices: list[bool | int] = [False]
        choices += [True] * (self.kind != "stream")
        choices += [12, 60] * (self.has_splits or self.kind in ("stream", "chunks"))
        return rng.choice(choices)

    @property
    def is_elastic(self) -> bool:
        """Whether it can change its ranks within an epoch."""
        is_sliced = self.kind in ("indexed", "mix") and self.batching == "rows"
        return self.has_splits or (is_sliced and self.ordered)

    def worlds(self) -> list[int]:
        """An endless mix is checked by its global steps, which only some worlds keep."""
        if self.until == "never":
            return [1, 2, 3]
        return [1, 2, 3, 4] if self.backend == "thread" else [1, 2]

    def may_give_a_split_nothing(self) -> bool:
        """Shards go round the splits, but each split keeps its own part of an indexed source."""
        for source, is_sharded in enumerate(self.sharded):
            records = self.corpus.records(source)
            part = 0 if is_sharded else len(records) // MOST_RANKS
            if sum(not self.corpus.samples(each) for each in records) >= (part or len(records)):
                return True
        return False

    def _new_source(self) -> Any:
        corpus = self.corpus
        if self.kind == "stream":
            return lambda: iter(corpus.records(0))
        if self.kind == "chunks":
            fetch = corpus.chunk_async if "source" in self.async_parts else corpus.chunk
            return self._cached(dw.Chunks(fetch, len(corpus.sizes[0])), 0)
        members = {f"s{number}": self._member(number) for number in range(len(corpus.sizes))}
        if self.kind != "mix":
            return members["s0"]
        weights = self.until and dict(zip(members, self.weights, strict=True))
        return dw.Mix(members, weights, by=self.by, until=self.until)

    def _member(self, source: int) -> Any:
        corpus, is_async = self.corpus, "source" in self.async_parts
        if not self.sharded[source]:
            return self._cached((AsyncIndexed if is_async else Indexed)(corpus, source), source)
        files: list[Any] = [(source, shard) for shard in range(len(corpus.sizes[source]))]
        if self.folder is not None:
            files = [corpus.write(*file, self.folder, self.suffix or ".jsonl.gz") for file in files]
        read = corpus.read_async if is_async else corpus.read
        return dw.Shards(files, None if self.suffix else read)

    def _cached(self, source: Any, number: int) -> Any:
        if self.cache_bytes is None:
            return source
        return dw.Cached(source, self.cache_bytes, self.folder and self.folder / str(number))

    def undisturbed(self) -> Job:
        twin = object.__new__(Job)
        calm = dataclasses.replace(self.corpus, bad_records_kill=False, flakiness=0, is_slow=False)
        vars(twin).update(vars(self), corpus=calm, async_parts=(), cache_bytes=None)
        twin.folder = self.folder if self.suffix else None
        twin.source = twin._new_source()
        return twin

    def loader(self, rank: int, world: int, **tuning: Any) -> dw.Loader:
        corpus, rows = self.corpus, _GLOBAL_ROWS // world
        rows = rows if self.has_splits or self.batching == "rows" else 3  # a state holds those
        name = "expand" if corpus.expands else "convert"
        mapper = getattr(corpus, name + "_async" * ("map" in self.async_parts))
        mapper = dw.batched(corpus.convert_all) if self.is_batched else mapper
        too_long = "split" if self.has_splits else "error"
        layout = {
            "rows": {"batch_size": rows, "collate": dw.Pad(), "last": "pad"},
            "pack": {"batching": dw.Pack(rows, _WIDTH, too_long, concat=self.concat)},
            "lanes": {"batching": dw.Lanes(rows, 3)},
            "buckets": {"batching": dw.Buckets(len, 2 * _WIDTH, pool=4)},
        }[self.batching]
        if not self.has_sequences:
            mapper = corpus.with_draw if self.kind == "chunks" else None
            layout = {"batch_size": rows, "last": "pad"}
        return dw.Loader(
            self.source,
            map=mapper,
            shuffle=self.shuffle,
            seed=self.seed,
            ordered=self.ordered,
            shard=(rank, world),
            splits=MOST_RANKS if self.has_splits else None,
            max_skips=10**6 if corpus.has_bad_records else 0,
            retries=self.retries,
            **layout,
            **tuning,
        )

    def rows_of(self, batch: Any, info: dw.Info) -> list[tuple[int, ...]]:
        """The values of each row that is not filler."""
        if self.kind == "table":
            notes = [NOTES[(value >> 8) % 4] for value in batch["id"].tolist()]
            assert list(batch["note"]) == notes, "a row has the columns of two"
            batch = batch["id"]
        if not self.has_sequences:
            return [(value,) for value in batch[info.mask].tolist()]
        real = batch.segments > 0 if self.batching == "pack" else batch.mask
        if self.batching in ("rows", "buckets"):
            real = real & info.mask[:, None]
        rows = (row[cells].tolist() for row, cells in zip(batch.values, real, strict=True))
        return [tuple(row) for row in rows if row]

    def tokens(self) -> Counter[int]:
        tokens = self.corpus.tokens()
        return tokens if self.has_sequences else Counter(t for t in tokens if not t & 255)


class Delivery(NamedTuple):
    rank: int
    epoch: int
    total_step: int
    rows: list[tuple[int, ...]]


class Rank:
    def __init__(self, run: Run, number: int, world: int, state: Any) -> None:
        self.run, self.number, self.world = run, number, world
        self.latest_epoch = -1  # of its batches
        self.peeked: dict[int, Delivery] = {}  # by total_step
        self.build(state)

    def build(self, state: Any) -> None:
        rng, job = self.run.rng, self.run.job
        self.loader = job.loader(
            self.number,
            self.world,
            backend=job.backend,
            workers=choose_workers(rng, job.backend),
            buffer_batches=rng.choice([None, None, 1, 3]),
            buffer_bytes=rng.choice([2**30, 2**30, 64]),
            timeout=rng.choice([30, 30, 30, 1e-3]),
            prefetch_next_epoch=job.kind != "stream" and rng.random() < 0.2,
        )
        self.run.totals["loaders"] += 1
        self.load(state)

    def load(self, state: Any) -> None:
        self.loop: Iterator[Any] | None = None
        if state is not None:
            self.loader.load_state_dict(state)

    def state(self) -> Any:
        return json.loads(json.dumps(self.loader.state_dict()))

    def read(self, epoch: int) -> Delivery | None:
        """None if its loop over `epoch` has ended."""
        run, job, began = self.run, self.run.job, time.monotonic()
        while True:
            if self.loop is None:
                if not job.by_steps and self.loader.epoch > epoch:
                    return None
                self.loop = (
                    self.loader.steps(info=True) if job.by_steps else self.loader.with_info()
                )
            delay = 10 ** run.rng.uniform(-5.5, -2) if run.rng.random() < 0.05 else None
            before = delay and self.state()
            try:
                with run.troubles.ctrl_c(delay):
                    batch, info = next(self.loop)
            except StopIteration:
                self.loop = None
            except dw.FetchTimeout as timeout:
                run.troubles.note_timeout(timeout, began)
            except KeyboardInterrupt:
                self._go_on_after_ctrl_c(before)
            except (ConnectionResetError, dw.WorkerError) as error:
                self._go_on_after(error)
            else:
                self.latest_epoch = info.epoch
                found = self._delivery(batch, info)
                assert self.peeked.pop(info.total_step, found) == found, "peek gave another batch"
                return found

    def _delivery(self, batch: Any, info: dw.Info) -> Delivery:
        rows = self.run.job.rows_of(batch, info)
        return Delivery(self.number, info.epoch, info.total_step, rows)

    def peek(self) -> None:
        ahead = 0 if self.run.job.kind == "stream" else self.run.rng.randrange(4)
        with contextlib.suppress(dw.FetchTimeout):
            found = self._delivery(*self.loader.peek(self.state()["total_step"] + ahead))
            self.peeked[found.total_step] = found
            self.run.totals["peeks"] += 1

    def _go_on_after_ctrl_c(self, before: Any) -> None:
        if self.state()["total_step"] != before["total_step"]:
            assert not self.run.troubles.struck_a_wait, "Ctrl-C during the wait lost a batch"
            self.run.totals["Ctrl-Cs after a batch was taken"] += 1
            self.load(before)

    def _go_on_after(self, error: Exception) -> None:
        """A failure ends the epoch, and a state from then on has the rest of it."""
        run = self.run
        if isinstance(error, ConnectionResetError):
            is_due = run.job.corpus.flakiness and not run.job.retries
        else:
            is_due = "Ctrl-C" in str(error) or (run.has_killed and "killed by" in str(error))
        if not is_due:
            raise error
        run.totals["errors raised"] += 1
        run.rng.choice([self.load, self.build])(self.state())


class Run:
    def __init__(self, rng: random.Random, troubles: Troubles, job: Job) -> None:
        self.rng, self.troubles, self.totals, self.job = rng, troubles, troubles.totals, job
        self.has_killed = self._has_lent_state = False
        self.worlds: list[int] = []
        self.found: list[Delivery] = []
        self._start_ranks(rng.choice(job.worlds()), None)
        self._keeps_world = rng.random() < 0.5 or (job.until, job.batching) in _NO_GLOBAL_STEPS

    def _start_ranks(self, world: int, state: Any) -> None:
        self.worlds.append(world)
        self.ranks = [Rank(self, number, world, state) for number in range(world)]

    def deliver(self) -> None:
        job = self.job
        if job.until == "never":
            for _ in range(self.rng.randint(5, 25)):
                self._step(0)
        elif job.by_steps:  # an epoch is whole once every rank has gone beyond it
            while min(rank.latest_epoch for rank in self.ranks) < job.epochs:
                self._step(0)
        else:
            for epoch in range(job.epochs):
                while self._step(epoch):
                    pass
                if not self._keeps_world and self.rng.random() < 0.3:  # any state serves here
                    self._has_lent_state = not job.is_elastic  # and with it rank 0's total_step
                    self._change_world(self._merged() if job.is_elastic else self.ranks[0].state())
        for rank in self.ranks:
            assert self.rng.random() < 0.5 or rank.loader.stop(30)  # or else it is dropped

    def _step(self, epoch: int) -> bool:
        self._disturb()
        found = list(filter(None, [rank.read(epoch) for rank in self.ranks]))
        self.found += found
        assert len(self.found) < _MOST_BATCHES, f"the epochs never end: {self.found[-5:]}"
        return bool(found)

    def _disturb(self) -> None:
        rng, job = self.rng, self.job
        rank, chance = rng.choice(self.ranks), rng.random() * (job.backend == "thread" or 3)
        if chance < 0.05:
            assert rank.loader.stop(30)
            rank.loader.start()
            self.totals["restarts"] += 1
        elif chance < 0.12:
            rng.choice([rank.load, rank.build])(rank.state())
            self.totals["resumes"] += 1
        elif chance < 0.2 and job.is_elastic:
            self._change_world(self._merged())
        elif chance < 0.26 and job.ordered and not (job.corpus.flakiness or self.has_killed):
            rank.peek()
        elif chance > 2.8:  # so only with processes. With max_skips, a kill would be a skip.
            may_kill = not job.corpus.has_bad_records and rng.random() < 0.7
            self.has_killed |= self.troubles.signal_a_worker(rng, may_kill)

    def _merged(self) -> Any:
        states = [rank.state() for rank in self.ranks]
        return json.loads(json.dumps(dw.merge_states(self.rng.sample(states, len(states)))))

    def _change_world(self, state: Any) -> None:
        world = len(self.ranks) if self._keeps_world else self.rng.choice(self.job.worlds())
        self.totals["changes of world size" if world != len(self.ranks) else "resumes"] += 1
        self._start_ranks(world, state)

    def check(self) -> None:
        job = self.job
        if job.until != "never":
            self._check_every_token_once()
        if len(set(self.worlds)) == 1 and job.ordered and not self._has_lent_state:
            self._check_same_batches()
        elif job.until == "never":
            self._check_global_steps()
        self.totals["rows"] += sum(len(each.rows) for each in self.found)

    def _check_every_token_once(self) -> None:
        expected, epochs = self.job.tokens(), defaultdict(Counter)
        for each in self.found:
            epochs[each.epoch].update(value & TOKEN for row in each.rows for value in row)
        for epoch, tokens in epochs.items():
            assert not tokens - expected, f"a token came twice in epoch {epoch}"
        for epoch in range(self.job.epochs):
            assert not expected - epochs[epoch], f"a token was lost in epoch {epoch}"

    def _check_same_batches(self) -> None:
        calm, world = self.job.undisturbed(), self.worlds[0]
        for rank in range(world):
            own = [each for each in self.found if each.rank == rank]
            expected = calm.loader(rank, world, workers=0).steps(len(own), info=True)
            for found, (batch, info) in zip(own, expected, strict=True):
                wanted = (rank, info.epoch, info.total_step, calm.rows_of(batch, info))
                assert found == wanted, f"{found} came in place of {wanted}"

    def _check_global_steps(self) -> None:
        calm, steps = self.job.undisturbed(), defaultdict(list)
        for each in self.found:
            steps[each.total_step] += each.rows
        for batch, info in calm.loader(0, 1, workers=0).steps(len(steps), info=True):
            assert sorted(steps[info.total_step]) == sorted(calm.rows_of(batch, info))


_NO_GLOBAL_STEPS = {("never", "buckets"), ("never", "lanes")}


def run(rng: random.Random, troubles: Troubles) -> str:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(rng, troubles.choose_backend(rng), Path(folder))
        try:
            lifecycle = Run(rng, troubles, job)
            lifecycle.deliver()
            lifecycle.check()
        except BaseException as error:
            if "gives a split no sample" in str(error) and job.may_give_a_split_nothing():
                return "a refused mix"
            error.add_note(f"the job was {vars(job)}")
            raise
        backend = lifecycle.ranks[0].loader.stats().backend
        lifecycle.ranks.clear()
    is_cached = job.cache_bytes and job.kind != "stream" and not all(job.sharded)
    features = {"async": job.async_parts, "a cache": is_cached, "shards": any(job.sharded)}
    features |= {"a mix": job.kind == "mix", "packing": job.batching == "pack"}
    features |= {"files of a format": job.suffix, "batched": job.is_batched and job.has_sequences}
    troubles.totals.update(f"with {name}" for name, is_used in features.items() if is_used)
    return backend
