"""Mixes of chunks and of other mixes, and those that gain a source on a resume."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support import Items, failing_at, lists, rows, through_json

import dataworkers as dw

pytestmark = pytest.mark.threads_too


def numbers(first, as_shards):
    if as_shards:
        return dw.Shards(range(first, first + 400, 50), lambda start: range(start, start + 50))
    return range(first, first + 400)


@pytest.mark.parametrize("as_shards", [False, True])
@pytest.mark.parametrize("shuffle", [False, 40])
def test_a_resume_may_add_a_source(as_shards, shuffle):
    sources = {name: numbers(1000 * n, as_shards) for n, name in enumerate("abc")}
    before = dw.Mix({name: sources[name] for name in "ab"}, {"a": 1, "b": 3}, until="all")
    loader = dw.Loader(before, 10, shuffle=shuffle)
    found = rows(loader.steps(13))
    stages = [(0, {"a": 1, "b": 3, "c": 0}), (13, {"a": 1, "b": 1, "c": 2})]
    resumed = dw.Loader(dw.Mix(sources, stages, until="all"), 10, shuffle=shuffle)
    resumed.load_state_dict(through_json(loader.state_dict()))
    rest = rows(resumed)
    assert sum(number >= 2000 for number in rest[:400]) == pytest.approx(200, abs=8)
    assert sorted(found + rest) == [1000 * n + row for n in range(3) for row in range(400)]
    reordered = dw.Loader(dw.Mix(dict(reversed(sources.items())), stages, until="all"), 10)
    with pytest.raises(dw.StateError, match="first, in that order"):
        reordered.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("as_shards", [False, True])
def test_an_inner_mix_shares_its_weight(as_shards):
    sources = {name: numbers(1000 * n, as_shards) for n, name in enumerate(["en", "de", "code"])}
    code, inner = sources.pop("code"), dw.Mix(sources, {"en": 3, "de": 1}, until="never")
    loader = dw.Loader(
        dw.Mix({"web": inner, "code": code}, {"web": 4, "code": 1}, until="never"), 50
    )
    counts = Counter(o.source for _, info in loader.steps(20, info=True) for o in info.origins)
    assert counts == pytest.approx({"web/en": 600, "web/de": 200, "code": 200}, abs=8)
    with pytest.raises(ValueError, match="until='never' as it has"):
        dw.Mix({"web": inner, "code": code}, {"web": 1, "code": 1}, until="first")
    with pytest.raises(ValueError, match="a second source 'web/en'"):
        dw.Mix({"web/en": code, "web": dw.Mix(sources)})


def chunk(index):
    return {"id": np.arange(5 * index, 5 * index + 5)}


async def awaited_chunk(index):
    return chunk(index)


@pytest.mark.parametrize("fn", [chunk, awaited_chunk])
def test_chunks_are_mixed_by_row(fn):
    mix = dw.Mix({"chunks": dw.Chunks(fn, 6), "rest": [{"id": np.int64(n)} for n in range(30, 40)]})
    pairs = [
        pair
        for batch, info in dw.Loader(mix, 4, shuffle=True).with_info()
        for pair in zip(batch["id"].tolist(), info.origins, strict=True)
    ]
    assert sorted(pairs)[:30] == [(n, ("chunks", n // 5, n % 5)) for n in range(30)]
    assert len(pairs) == 40


def test_max_skips_and_an_early_epoch_may_be_added_to_a_scheduled_mix():
    def make(bad, **options):
        stages = [(0, {"a": 1, "b": 1}), (3, {"a": 1, "b": 3}), (12, {"a": 3, "b": 1})]
        sources = {"a": Items(20, failing_at(bad)), "b": range(100, 120)}
        return dw.Loader(dw.Mix(sources, stages, until="all"), 4, **options)

    loader, resumed = make(()), make({15}, max_skips=1)
    found = rows(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(found + rows(resumed)) == [*range(15), *range(16, 20), *range(100, 120)]
    assert lists(make((), prefetch_next_epoch=True).steps(25)) == lists(make(()).steps(25))


def test_an_indexed_mix_takes_the_splits_of_its_state():
    mix = dw.Mix({"a": range(20), "b": range(100, 120)})
    loader, resumed = dw.Loader(mix, 4, shuffle=True, splits=3), dw.Loader(mix, 4, shuffle=True)
    list(loader.steps(3))
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed.steps(12)) == lists(loader.steps(12))


def changing_stages(before, after, size, steps, bad=(), **options):
    """The rows of an epoch whose mix gets other stages on a resume."""

    def make(stages):
        sources = {"a": Items(60, failing_at(bad)), "b": range(100, 160)}
        mix = dw.Mix(sources, [(0, {"a": 0.7, "b": 0.3}), *stages], until="all")
        return dw.Loader(mix, size, workers=0, **options)

    found = rows((loader := make(before)).steps(steps))
    for _ in range(2):  # What the first resume has settled must last.
        state, loader = through_json(loader.state_dict()), make(after)
        loader.load_state_dict(state)
    return found + rows(loader)


@pytest.mark.parametrize("bad", [(), range(3, 13)])
@pytest.mark.parametrize("steps", range(1, 9))
def test_a_resume_may_add_or_remove_the_next_stage(steps, bad):
    options = {"bad": bad, "max_skips": len(bad)}
    expected = sorted({*range(60), *range(100, 160)} - set(bad))
    for step in (steps, steps + 1):
        stage = [(step, {"a": 0.1, "b": 0.9})]
        assert sorted(changing_stages([], stage, 5, steps, **options)) == expected
        whole = changing_stages(stage, stage, 5, 0, **options)
        assert changing_stages(stage, stage, 5, steps, **options) == whole
        if not bad:
            assert sorted(changing_stages(stage, [], 5, steps)) == expected


def test_a_stage_that_skips_have_begun_early_cannot_be_removed():
    with pytest.raises(dw.StateError, match="were mixed with weights"):
        changing_stages([(5, {"a": 1, "b": 9})], [], 5, 4, range(3, 13), max_skips=10)


def test_ranks_with_unequal_steps_cannot_follow_stages():
    stages = [(0, {"a": 9, "b": 1}), (18, {"a": 1, "b": 9})]
    mix = dw.Mix({"a": range(100), "b": range(100)}, stages, until="all")
    with pytest.raises(ValueError, match="change the weights at different rows"):
        dw.Loader(mix, 8, shard=(0, 2), last="keep")


def test_an_indexed_source_that_grows_in_a_mix_is_refused():
    growing = list(range(10))
    loader = dw.Loader(dw.Mix({"a": growing, "b": [100, 101]}), 4)
    assert len(rows(loader)) == 12
    growing.append(10)
    with pytest.raises(ValueError, match="'a' had 10 items and now has 11"):
        list(loader)


def test_a_rank_that_ran_ahead_in_a_free_order_refuses_a_stage_that_it_has_passed(gate):
    def make(*stages):
        held_back = Items(60, lambda index: index or gate.hold() or 0)
        mix = dw.Mix(
            {"a": held_back, "b": range(60)}, [(0, {"a": 1, "b": 1}), *stages], until="all"
        )
        return dw.Loader(
            mix, 2, shard=(0, 2), last="drop", ordered=False, workers=2, backend="thread"
        )

    list((loader := make()).steps(4))
    with pytest.raises(dw.StateError, match="begin that stage at a later step"):
        make((4, {"a": 1, "b": 9})).load_state_dict(loader.state_dict())
    make((6, {"a": 1, "b": 9})).load_state_dict(loader.state_dict())
