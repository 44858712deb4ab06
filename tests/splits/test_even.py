"""`last="even"`, with threads for ranks."""

import threading

import numpy as np
import pytest
from support import PATIENCE, assert_same, in_thread, optional, through_json

import dataworkers as dw

SEQUENCES = [np.arange(10 * n + 1, 10 * n + 2 + n % 5) for n in range(14)]
TOKENS = np.concatenate(SEQUENCES).tolist()


@pytest.fixture
def on_ranks(monkeypatch):
    """Runs `job(rank)` on each rank, in a group that stands in for the launcher's."""

    def run(world, job):
        flags, verdict = [], []

        def decide():
            verdict[:] = [np.mean(flags)]
            flags.clear()

        class Vote:
            def __init__(self, flag, members):
                flags.append(flag)

            def share(self, timeout):
                barrier.wait()
                return verdict[0]

        def rank_job(rank):
            try:
                return job(rank)
            except Exception:
                barrier.abort()
                raise

        barrier = threading.Barrier(world, decide, PATIENCE)
        monkeypatch.setattr("dataworkers.engine.ranks.Vote", Vote)
        futures = [in_thread(rank_job, rank) for rank in range(world)]
        futures.sort(key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError))
        return [future.result() for future in futures]

    monkeypatch.setattr("dataworkers.engine.ranks.group_shard", lambda: (0, 3))
    return run


def keep(sample):
    yield sample


SHARDS = dw.Shards([(0, 11), (11, 14), (0, 0)], lambda span: SEQUENCES[slice(*span)])
PADDED = {"batch_size": 2, "collate": dw.Pad()}
CASES = {
    "rows": (SHARDS, PADDED),
    "pack": (SHARDS, {"batching": dw.Pack(2, 6)}),
    "split": (SHARDS, {"batching": dw.Pack(2, 3, "split")}),
    "lanes": (SHARDS, {"batching": dw.Lanes(2, 2)}),
    "buckets": (SHARDS, {"batching": dw.Buckets(len, 8, pool=4)}),
    "edges": (SHARDS, {"batching": dw.Buckets(len, 10, (2, 5), pool=4)}),
    "indexed": (SEQUENCES, PADDED | {"map": keep}),
    "indexed pack": (SEQUENCES, {"batching": dw.Pack(1, 6)}),
    "stream": (lambda: iter(SEQUENCES), PADDED),
    "chunks": (dw.Chunks(SEQUENCES.__getitem__, 14), {"batch_size": 4}),
    "mix": (dw.Mix({"all": SHARDS, "none": []}), PADDED),
}


def make(case, rank, world, **options):
    source, own = CASES[case]
    return dw.Loader(source, shard=(rank, world), last="even", **own, **options)


def tokens_of(batch, info):
    if isinstance(batch, np.ndarray):
        return batch[info.mask].tolist()
    if isinstance(batch, dw.Padded):
        return batch.values[batch.mask & info.mask[:, None]].tolist()
    return batch.values[batch.segments > 0 if isinstance(batch, dw.Packed) else batch.mask].tolist()


def check_one_pass(*runs):
    tokens = []
    for ranks in runs:
        for step in zip(*ranks, strict=True):
            assert any(info.mask.any() for _, info in step)
            assert len({(info.epoch, info.step, info.total_step) for _, info in step}) == 1
            for batch, info in step:
                tokens += (own := tokens_of(batch, info))
                assert bool(own) == info.mask.any() == any(map(any_origin, info.origins))
    assert sorted(tokens) == TOKENS


def any_origin(entry):
    return any(entry) if isinstance(entry, list) else entry is not None


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", CASES)
def test_ranks_make_equal_steps_in_every_epoch(on_ranks, case, workers):
    loaders = [make(case, rank, 3, workers=workers) for rank in range(3)]
    for epoch in range(2):
        ranks = on_ranks(3, lambda rank: list(loaders[rank].with_info()))
        check_one_pass(ranks)
        assert {info.epoch for pairs in ranks for _, info in pairs} == {epoch}
    steps = len(ranks[0])
    assert [loader.stats().batches for loader in loaders] == [2 * steps] * 3
    assert [info.total_step for _, info in ranks[0]] == list(range(steps, 2 * steps))


@pytest.mark.parametrize("case", ["rows", "pack", "lanes", "edges"])
def test_a_rank_with_no_rows_gets_filler_of_the_usual_form(on_ranks, case):
    ranks = on_ranks(3, lambda rank: list(make(case, rank, 3, splits=3).with_info()))
    check_one_pass(ranks)
    for (real, _), (filler, info) in zip(ranks[0], ranks[2], strict=True):
        assert not info.mask.any()
        assert (type(filler), filler.values.dtype) == (type(real), real.values.dtype)
        assert case == "edges" or len(filler.values) == 2
        assert not (filler.segments if hasattr(filler, "segments") else filler.mask).any()


@pytest.mark.parametrize("source", [dw.Shards([0, 0], range), lambda: iter(())])
def test_no_rows_at_all_give_no_batch(on_ranks, source):
    def job(rank):
        return list(dw.Loader(source, 2, shard=(rank, 2), last="even"))

    assert on_ranks(2, job) == [[], []]


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_resume_keeps_the_steps_equal(on_ranks, case, world):
    loaders = [make(case, rank, 3, splits=3, workers=0) for rank in range(3)]
    before = on_ranks(3, lambda rank: list(loaders[rank].steps(2, info=True)))
    merged = through_json(dw.merge_states(loader.state_dict() for loader in loaders))

    def finish(rank):
        loader = make(case, rank, world, splits=3, workers=1)
        loader.load_state_dict(merged)
        return list(loader.with_info())

    after = on_ranks(world, finish)
    check_one_pass(before, after)
    if world == 3:
        assert_same(after, on_ranks(3, lambda rank: list(loaders[rank].with_info())))


def test_known_rows_need_no_group():
    loaders = [dw.Loader(range(5), 2, shard=(rank, 2), last="even") for rank in range(2)]
    ranks = [[batch[info.mask].tolist() for batch, info in each.with_info()] for each in loaders]
    assert list(map(len, ranks)) == [2, 2]
    assert sorted(row for batches in ranks for batch in batches for row in batch) == [0, 1, 2, 3, 4]


def test_one_rank_needs_no_group():
    check_one_pass([list(make("rows", 0, 1).with_info())])


def test_several_ranks_need_a_group():
    with pytest.raises(ValueError, match="initialise it before"):
        make("rows", 0, 2)


def test_a_one_shot_iterator_is_refused(on_ranks):
    with pytest.raises(ValueError, match="one-shot"):
        dw.Loader(iter(range(4)), 2, shard=(0, 2), last="even")


def test_len_is_that_of_the_longest_rank(on_ranks, tmp_path):
    pa, pq = optional("pyarrow"), optional("pyarrow.parquet")
    for number, rows in enumerate((9, 30)):
        pq.write_table(pa.table({"n": range(rows)}), tmp_path / f"{number}.parquet")

    def job(rank):
        loader = dw.Loader(dw.Shards(tmp_path), 4, shard=(rank, 2), last="even")
        return len(loader), sum(1 for _ in loader)

    assert on_ranks(2, job) == [(8, 8)] * 2
