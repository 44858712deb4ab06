import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
from support import Items, lists, rows, through_json

import dataworkers as dw

A, B = range(1000), range(1000, 2000)


def shards(numbers, count=4):
    return dw.Shards([tuple(numbers[n::count]) for n in range(count)], iter)


def keep(sample):
    yield sample


def share_of_b(numbers):
    return sum(number >= 1000 for number in numbers) / len(numbers)


@pytest.fixture(params=["indexed", "shards"])
def members(request):
    return {"a": A, "b": B} if request.param == "indexed" else {"a": shards(A), "b": shards(B)}


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({"a": -1, "b": 1}, ValueError, "'a' must be finite and not negative"),
        ({"a": math.nan, "b": 1}, ValueError, "finite"),
        ({"a": math.inf, "b": 1}, ValueError, "finite"),
        ({"a": 0, "b": 0.0}, ValueError, "all zero"),
        ({"a": 1, "b": 1, "c": 1}, ValueError, "names 'c'"),
        ({"a": 1}, ValueError, "none for 'b'"),
        ({"a": "1", "b": 1}, TypeError, "must be a number"),
        ({"a": True, "b": 1}, TypeError, "must be a number"),
        ([0.5, 0.5], TypeError, "dict by name"),
        ([], ValueError, "from step 0"),
        ([(1, {"a": 1, "b": 1})], ValueError, "from step 0"),
        ([(0, {"a": 1, "b": 1})] * 2, ValueError, "must rise"),
        ([(0, {"a": 1, "b": 1}), (5, {"a": 0, "b": 0})], ValueError, "all zero"),
    ],
)
def test_bad_weights_are_refused(weights, error, message):
    with pytest.raises(error, match=message):
        dw.Mix({"a": A, "b": B}, weights, until="all")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: dw.Mix([A, B]), TypeError, "dict by name"),
        (lambda: dw.Mix({}), ValueError, "empty"),
        (lambda: dw.Mix({"a": iter(A)}), TypeError, "'a' is a range_iterator"),
        (lambda: dw.Mix({"a": A}, by="bytes"), ValueError, "by must be"),
        (lambda: dw.Mix({"a": A}, {"a": 1}), ValueError, "when a source runs out"),
        (lambda: dw.Mix({"a": A}, {"a": 1}, until="last"), ValueError, "until must be"),
        (lambda: dw.Mix({"a": A}, until="never"), ValueError, "needs weights"),
        (lambda: dw.Mix({"a": []}, {"a": 1}, until="never"), ValueError, "cannot repeat"),
        (lambda: dw.Shards([], iter), ValueError, "empty"),
        (lambda: dw.Shards({1, 2}, range), TypeError, "sorted"),
        (lambda: dw.Shards([1], None), TypeError, "read"),
        (lambda: dw.Loader(shards(A), splits=0), ValueError, "splits"),
        (lambda: dw.Loader(shards(A), splits=2, shard=(0, 3)), ValueError, "splits"),
        (lambda: dw.Loader(shards(A), sampler=[0]), ValueError, "sampler"),
        (lambda: dw.Loader(shards(A), batching=dw.Buckets([1], 4)), ValueError, "function"),
        (lambda: dw.Loader(dw.Chunks(np.arange), splits=2), ValueError, "splits"),
        (
            lambda: dw.Loader(dw.Mix({"a": dw.Chunks(np.eye, 2)}), 2, batch_axes=1),
            ValueError,
            "rows on axis 0",
        ),
        (lambda: dw.Loader(dw.Fetcher(lambda _, size: [0]), splits=2), ValueError, "splits"),
    ],
)
def test_other_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_that_yields_nothing_is_refused(workers):
    sources = {"a": shards(range(4), 1), "void": dw.Shards([0, 0], range)}
    mix = dw.Mix(sources, {"a": 1, "void": 9}, until="never")
    with pytest.raises(ValueError, match="'void' gives a split no sample"):
        list(dw.Loader(mix, workers=workers).steps(10))


def test_shares_hold_if_most_shards_of_a_source_yield_nothing():
    rare = dw.Shards([0] * 7 + [9], lambda count: range(1000, 1000 + count))
    mix = dw.Mix({"a": shards(range(80), 8), "b": rare}, {"a": 1, "b": 1}, until="never")
    assert share_of_b(rows(dw.Loader(mix, 16).steps(10))) == 0.5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_filter_that_leaves_nothing_is_refused(members, workers):
    mix = dw.Mix(members, {"a": 1, "b": 1}, until="never")
    loader = dw.Loader(mix, 2, map=lambda _: (yield from ()), workers=workers)
    with pytest.raises(ValueError, match="gives a split no sample"):
        next(loader.steps())


def test_a_source_of_empty_samples_does_not_starve_a_mix_by_tokens():
    sources = {"empty": [np.zeros(0, int)], "full": [np.ones(2, int)]}
    mix = dw.Mix(sources, {"empty": 1, "full": 1}, by="tokens", until="never")
    for batch in dw.Loader(mix, batching=dw.Pack(1, 4), splits=1, workers=0).steps(3):
        assert batch.values.any()


def test_tokens_that_are_cut_count_for_no_share():
    sources = {"long": [np.zeros(40, int)], "short": [np.ones(4, int)]}
    mix = dw.Mix(sources, {"long": 1, "short": 1}, by="tokens", until="never")
    loader = dw.Loader(mix, batching=dw.Pack(20, 4, "cut"), splits=1, workers=0)
    assert loader.get().values.mean() == 0.5


def test_a_resume_keeps_the_counts_of_tokens_and_the_pool_of_buckets():
    def make():
        mix = dw.Mix({"a": A, "b": B}, {"a": 3, "b": 1}, by="tokens", until="never")
        buckets = dw.Buckets(len, 16, pool=4)
        return dw.Loader(mix, map=lambda n: [n] * (1 + n % 7), batching=buckets, workers=0)

    loader, resumed = make(), make()
    list(loader.steps(21))
    resumed.load_state_dict(through_json(loader.state_dict()))
    for batch, expected in zip(resumed.steps(30), loader.steps(30), strict=True):
        assert batch.values.tolist() == expected.values.tolist()


def test_tokens_need_a_sequence():
    with pytest.raises(dw.BatchError, match="holds no sequence"):
        list(dw.Loader(dw.Mix({"a": A}, {"a": 1}, by="tokens", until="all")))


@pytest.mark.threads
def test_a_source_without_weight_is_never_read():
    unused = Items(10)
    mix = dw.Mix({"a": range(9), "b": unused}, {"a": 1, "b": 0}, until="all")
    assert sorted(dw.Loader(mix)) == sorted(dw.Loader(mix, map=keep)) == list(range(9))
    assert unused.asked == []


def test_shares_are_of_what_is_left_after_the_filter(members):
    def thin_out_b(number):
        if number < 1000 or not number % 7:
            yield number

    mix = dw.Mix(members, {"a": 1, "b": 3}, until="never")
    assert share_of_b(rows(dw.Loader(mix, 32, map=thin_out_b).steps(5))) == 0.75


def test_context_origins_and_stats_name_the_source(members):
    def tag(number):
        return {"name": dw.context().source, "number": number, "ids": [0] * (1 + number // 1000)}

    loader = dw.Loader(dw.Mix(members, {"a": 1, "b": 3}, until="never"), 32, map=tag, collate=list)
    for batch, info in loader.steps(2, info=True):
        for sample, (name, shard, record) in zip(batch, info.origins, strict=True):
            assert sample["name"] == name
            assert sample["number"] == (shard or members[name])[record]
    assert loader.stats().sources == {"a": (16, 16), "b": (48, 96)}


def test_context_has_no_source_outside_a_mix():
    assert (
        list(dw.Loader(dw.Shards([2], range), map=lambda _: [dw.context().source])) == [[None]] * 2
    )


# Schedules

ONLY_A, ONLY_B, EQUAL = {"a": 1, "b": 0}, {"a": 0, "b": 1}, {"a": 1, "b": 1}


def scheduled(members, stages, size=16, **options):
    return dw.Loader(dw.Mix(members, stages, until="never"), size, workers=0, **options)


def test_a_resume_may_change_and_add_stages_that_lie_ahead(members):
    first = scheduled(members, [(0, ONLY_A), (2, EQUAL), (5, ONLY_A)])
    before = lists(first.steps(3))
    stages = [(0, ONLY_A), (2, EQUAL), (3, ONLY_B), (5, EQUAL)]
    resumed = scheduled(members, stages)
    resumed.load_state_dict(through_json(first.state_dict()))
    batches = before + lists(resumed.steps(4))
    assert list(map(share_of_b, batches)) == [0, 0, 0.5, 1, 1, 0.5, 0.5]
    assert batches == lists(scheduled(members, stages).steps(7))


@pytest.mark.parametrize("stages", [EQUAL, [(0, ONLY_A), (2, EQUAL)]])
def test_a_resume_may_not_change_the_past(members, stages):
    first = scheduled(members, ONLY_A)
    list(first.steps(3))
    with pytest.raises(dw.StateError, match=r"add the new ones as a stage \(3"):
        scheduled(members, stages).load_state_dict(first.state_dict())


@pytest.mark.parametrize("size", [8, 16])
def test_a_schedule_keeps_its_steps_on_other_ranks(members, size):
    stages, states, steps = [(0, ONLY_A), (2, EQUAL), (5, ONLY_B)], [], [[] for _ in range(7)]
    for world, rows_each, count in [(2, 16, 3), (4, size, 4)]:
        loaders = [scheduled(members, stages, rows_each, shard=(n, world)) for n in range(world)]
        for loader in loaders:
            if states:
                loader.load_state_dict(through_json(dw.merge_states(states)))
            for batch, info in loader.steps(count, info=True):
                steps[info.total_step] += batch.tolist()
        states = [loader.state_dict() for loader in loaders]
    assert list(map(share_of_b, steps)) == [0, 0, 0.5, 0.5, 0.5, 1, 1]
    assert max(Counter(itertools.chain(*steps)).values()) == 1


@pytest.mark.parametrize("options", [{}, {"splits": 1}])
def test_a_schedule_counts_steps_over_epochs(options):
    mix = dw.Mix({"a": A[:4], "b": B[:4]}, [(0, ONLY_A), (3, ONLY_B)], until="first")
    expected = [[0, 1], [2, 3], [0, 1], [1000, 1001], [1002, 1003], [1000, 1001]]
    for saved in range(6):
        first, second = (dw.Loader(mix, 2, workers=0, **options) for _ in range(2))
        before = lists(first.steps(saved))
        second.load_state_dict(through_json(first.state_dict()))
        assert before + lists(second.steps(6 - saved)) == expected


def test_a_source_goes_on_where_all_earlier_stages_left_it():
    loader = scheduled({"a": A, "b": B}, [(0, ONLY_A), (1, ONLY_B), (2, ONLY_A), (3, ONLY_B)], 2)
    assert lists(loader.steps(4)) == [[0, 1], [1000, 1001], [2, 3], [1002, 1003]]


def test_a_split_that_has_nothing_for_one_stage_takes_part_in_the_next():
    sources = {"a": dw.Shards([2], range), "b": dw.Shards(B[:8], lambda file: [file])}
    loader = scheduled(sources, [(0, ONLY_A), (4, ONLY_B)], 1, splits=8)
    assert set(rows(loader.steps(40))) == {0, 1, *B[:8]}


def test_a_schedule_keeps_its_steps_when_the_batch_size_changes(members):
    loader = scheduled(members, [(0, ONLY_A), (2, EQUAL), (4, ONLY_B)])
    batches = lists(loader.steps(1))
    loader.batch_size = 32
    batches += lists(loader.steps(4))
    assert list(map(share_of_b, batches)) == [0, 0, 0.5, 0.5, 1]
    assert len(set(itertools.chain(*batches))) == 16 + 4 * 32


# The indexed Mix


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("weights", "until", "counts"),
    [
        (None, None, (30, 9)),
        ({"a": 1, "b": 5}, "all", (30, 9)),
        ({"a": 3, "b": 1}, "first", (28, 9)),
    ],
)
def test_an_indexed_mix_has_an_exact_length(weights, until, counts, shuffle):
    mix = dw.Mix({"a": A[:30], "b": B[:9]}, weights, until=until)
    loader = dw.Loader(mix, 4, shuffle=shuffle, workers=0)
    assert len(loader) == math.ceil(sum(counts) / 4)
    pairs = list(loader.with_info())
    numbers = rows(batch for batch, _ in pairs)
    assert len(set(numbers)) == len(numbers) == sum(counts)
    assert sum(number >= 1000 for number in numbers) == counts[1]
    assert rows(info.indices for _, info in pairs) == [n - 970 * (n >= 1000) for n in numbers]
    assert (numbers != rows(loader)) == shuffle


def test_an_endless_mix_has_no_length():
    with pytest.raises(TypeError, match="no end"):
        len(scheduled({"a": A, "b": B}, EQUAL))


def test_an_indexed_mix_keeps_its_shares_and_repeats_whole_rounds():
    weights = {"a": 0.7, "b": 0.299, "c": 0.001}
    sources = {"a": A[:50], "b": B, "c": range(2000, 2003)}
    numbers = np.concatenate(list(scheduled(sources, weights, 1000, shuffle=True).steps(9)))
    for source, (name, weight) in enumerate(weights.items()):
        is_own, size = numbers // 1000 == source, len(sources[name])
        assert np.abs(is_own.cumsum() - weight * np.arange(1, 9001)).max() < 2
        rounds = numbers[is_own][: is_own.sum() // size * size].reshape(-1, size)
        assert (np.sort(rounds) == list(sources[name])).all()
        assert len(np.unique(rounds, axis=0)) > 1


def test_an_indexed_mix_of_a_trillion_rows_needs_no_table():
    sources = {"a": range(10**12), "b": range(-(10**12), 0)}
    mix = dw.Mix(sources, {"a": 3, "b": 1}, until="all")
    loader, resumed = (dw.Loader(mix, 100, shuffle=True, workers=0) for _ in range(2))
    assert len(loader) == 2 * 10**10
    batch = loader.get()
    assert (batch < 0).sum() == 25
    assert batch.max() > 10**11
    assert len(json.dumps(loader.state_dict())) < 1000
    resumed.load_state_dict(loader.state_dict())
    assert resumed.get().tolist() == loader.get().tolist()


def test_any_ranks_state_of_an_indexed_mix_serves_all():
    def make(rank, world):
        mix = dw.Mix({"a": A[:40], "b": B[:21]}, {"a": 1, "b": 2}, until="all")
        return dw.Loader(mix, 4, shuffle=True, shard=(rank, world), last="pad", workers=0)

    loaders = [make(rank, 2) for rank in range(2)]
    numbers = [number for loader in loaders for number in rows(loader.steps(3))]
    for rank in range(3):
        loader = make(rank, 3)
        loader.load_state_dict(through_json(loaders[rank % 2].state_dict()))
        numbers += rows(batch[info.mask] for batch, info in loader.with_info())
    assert sorted(numbers) == [*A[:40], *B[:21]]


@pytest.mark.parametrize("shard", [None, (0, 1)])
def test_an_indexed_mix_skips_failures(shard):
    mix = dw.Mix({"a": [1, 0, 2], "b": [3, 4, 0, 6]})
    loader = dw.Loader(mix, 2, map=lambda n: 12 // n, max_skips=2, shard=shard, last="pad")
    assert sorted(rows(batch[info.mask] for batch, info in loader.with_info())) == [2, 3, 4, 6, 12]
    assert loader.stats().sources == {"a": (2, 0), "b": (3, 0)}


@pytest.mark.parametrize("options", [{}, {"splits": 2}])
def test_arrays_can_be_mixed(options):
    sources = {"a": dw.Arrays(x=[1, 2, 3], y=[-1, -2, -3]), "b": dw.Arrays(x=[4], y=[-4])}
    (batch,) = dw.Loader(dw.Mix(sources), 4, **options)
    assert sorted(batch["x"]) == sorted(-batch["y"]) == [1, 2, 3, 4]


def test_repeated_rows_get_new_draws(members):
    sources = {
        name: [0] if member in (A, B) else shards([0], 1) for name, member in members.items()
    }
    mix = dw.Mix(sources, EQUAL, until="never")
    assert len(set(dw.Loader(mix, map=lambda _: dw.rng().random(), workers=0).steps(20))) == 20


@pytest.mark.parametrize("workers", [0, 1])
def test_splits_that_repeat_a_shared_shard_out_of_step_wait_for_no_other_worker(
    workers, monkeypatch
):
    mix = dw.Mix({"a": dw.Shards([range(9)], iter)}, {"a": 1}, until="never")
    loader = dw.Loader(mix, 4, splits=4, workers=workers, buffer_bytes=64, timeout=20)
    assert {row for batch in lists(loader.steps(60)) for row in batch} == set(range(9))
