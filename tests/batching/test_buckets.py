import numpy as np
import pytest

import dataworkers as dw


def bucketed(sequences, max_tokens=4096, edges=None, too_long="error", **options):
    buckets = dw.Buckets([len(sequence) for sequence in sequences], max_tokens, edges, too_long)
    return dw.Loader(sequences, batching=buckets, **options)


def of_lengths(*lengths):
    return [np.arange(length) for length in lengths]


def test_shuffled_buckets_are_full_varied_and_within_the_budget(sequences):
    loader = bucketed(sequences, shuffle=True)
    mates = []
    for _ in range(2):
        batches, infos = zip(*loader.with_info(), strict=True)
        assert len(batches) == len(loader)
        assert max(batch.values.size for batch in batches) <= 4096
        assert sum(b.lengths.sum() for b in batches) >= 0.95 * sum(b.values.size for b in batches)
        widths = [batch.values.shape[1] for batch in batches]
        assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 3 / np.sqrt(len(widths))
        mates.append({frozenset(info.indices.tolist()) for info in infos})
        restored = np.zeros(len(sequences), int)
        for batch, info in zip(batches, infos, strict=True):
            restored[info.indices] += batch.lengths
        assert restored.tolist() == [len(sequence) for sequence in sequences]
    assert len(mates[0] & mates[1]) <= 0.05 * len(mates[0])


def test_all_ranks_make_equal_steps_with_no_filler(sequences):
    loaders = [bucketed(sequences, shuffle=True, shard=(rank, 4)) for rank in range(4)]
    for _ in range(3):
        runs = [[info.indices for _, info in loader.with_info()] for loader in loaders]
        assert len({*map(len, runs), *map(len, loaders)}) == 1
        assert np.sort(np.concatenate([i for run in runs for i in run])).tolist() == list(
            range(len(sequences))
        )


def test_a_state_serves_another_world_size():
    sequences = of_lengths(*range(1, 60))
    old = [bucketed(sequences, 100, shuffle=True, shard=(rank, 4)) for rank in range(4)]
    found = [length for loader in old for length in loader.get().lengths]
    for rank in range(3):
        loader = bucketed(sequences, 100, shuffle=True, shard=(rank, 3))
        loader.load_state_dict(old[0].state_dict())
        found += [
            length for batch, info in loader.with_info() for length in batch.lengths[info.mask]
        ]
    assert sorted(found) == list(range(1, 60))
    with pytest.raises(dw.StateError, match="max_tokens=100"):
        bucketed(sequences, 200, shuffle=True).load_state_dict(old[0].state_dict())


@pytest.mark.parametrize("shard", [None, (2, 3)])
def test_edges_give_one_shape_each(shard):
    loader = bucketed(of_lengths(*range(129)), 512, [32, 64, 128], shuffle=True, shard=shard)
    shapes = {batch.values.shape for _ in range(3) for batch in loader}
    assert shapes == {(16, 32), (8, 64), (4, 128)}


def test_the_budget_counts_what_pad_adds():
    loader = bucketed(of_lengths(*range(1, 33)), 40, collate=dw.Pad(multiple=8), shuffle=True)
    assert all(b.values.size <= 40 and b.values.shape[1] % 8 == 0 for b in loader)


def test_a_collate_of_ones_own_gets_the_samples():
    assert list(bucketed(["abc", "d", "efg", "h"], 6, collate="".join)) == ["abcefg", "dh"]


@pytest.mark.parametrize("edges", [None, [4, 8]])
def test_too_long(edges):
    sequences = of_lengths(3, 20, 4)

    def lengths(too_long):
        loader = bucketed(sequences, 8, edges, too_long, shuffle=True)
        return sorted(
            sorted(batch.lengths.tolist()) for batch in loader
        ), loader.stats().dropped_rows

    with pytest.raises(dw.BatchError, match="item 1 has length 20"):
        lengths("error")
    assert lengths("alone") == ([[3, 4], [20]], 0)
    assert lengths("skip") == ([[3, 4]], 1)
    assert lengths("cut") == ([[3, 4], [8]], 0)


def test_a_cut_applies_to_every_padded_field():
    source = [(np.arange(9), np.arange(1, 10), np.arange(6), np.arange(2))]
    batch = dw.Loader(source, batching=dw.Buckets([9], 4, too_long="cut")).get()
    assert [field.lengths[0] for field in batch] == [4, 4, 4, 2]


@pytest.mark.parametrize(
    ("lengths", "options", "shapes"),
    [
        ([128, 3], {"edges": [4, 128]}, {(1, 128), (32, 4)}),
        ([4, 32, 4], {"edges": [4, 32]}, {(4, 32), (32, 4)}),
        ([1000, 3, 128], {"too_long": "skip"}, {(1, 128)}),
    ],
)
def test_a_batch_of_filler_alone_keeps_to_the_budget_and_the_edges(lengths, options, shapes):
    def make(index):
        return np.ones(lengths[index]) if index != 1 else 1 / 0

    buckets = dw.Buckets(lengths, 128, **options)
    loader = dw.Loader(range(len(lengths)), map=make, batching=buckets, max_skips=1)
    found = [batch.values.shape for batch in loader]
    assert len(found) == 2
    assert set(found) <= shapes


@pytest.mark.parametrize("kind", ["buckets", "pack"])
def test_rows_that_were_too_long_are_counted_across_a_stop(kind):
    lengths = [99] * 3 + [4] * 400
    batching = dw.Buckets(lengths, 8, None, "skip") if kind == "buckets" else dw.Pack(1, 8, "skip")
    loader = dw.Loader(of_lengths(*lengths), batching=batching)
    loader.get()
    loader.stop()
    list(loader)
    assert loader.stats().dropped_rows == 3


def test_the_table_is_checked_against_the_right_field():
    a, b = np.ones(3), np.ones(5)
    swapped = dw.Loader([{"a": a, "b": b}, {"b": b, "a": a}], batching=dw.Buckets([3, 3], 16))
    assert swapped.get()["b"].lengths.tolist() == [5, 5]
    tagged = dw.Loader([(["x"], a), ([], a)], batching=dw.Buckets([3, 3], 16))
    assert tagged.get()[0] == [["x"], []]
    assert dw.Loader([(a, b)], batching=dw.Buckets([5], 16), collate=len).get() == 1


@pytest.mark.threads_too
@pytest.mark.parametrize("is_table", [True, False])
def test_durations_are_estimates_that_keep_the_budget_and_resume(is_table):
    durations = np.random.default_rng(0).uniform(0.1, 2, 200)
    clips = [{"audio": np.ones(int(50 * own) + 2), "seconds": own} for own in durations]

    def make():
        lengths = durations if is_table else lambda clip: clip["seconds"]
        buckets = dw.Buckets(lengths, 6.5, max_rows=12)
        return dw.Loader(clips, batching=buckets, collate=dw.Pad(multiple=16), shuffle=True)

    batches = [batch["seconds"].tolist() for batch in make()]
    assert sorted(own for batch in batches for own in batch) == sorted(durations)
    assert max(len(batch) * max(batch) for batch in batches) <= 6.5
    assert max(map(len, batches)) == 12
    assert durations.sum() > 0.85 * sum(len(batch) * max(batch) for batch in batches)
    first, second = make(), make()
    list(first.steps(5))
    second.load_state_dict(first.state_dict())
    assert [batch["seconds"].tolist() for batch in second] == batches[5:]


def test_estimates_that_fill_the_budget_exactly_fit_it():
    loader = dw.Loader(range(7), batching=dw.Buckets([0.1] * 7, 0.3), collate=len, workers=0)
    assert list(loader) == [3, 3, 1]


@pytest.mark.parametrize("lengths", [[2] * 7, len])
@pytest.mark.parametrize(("edges", "rows"), [(None, [3, 3, 1]), ([2], [3, 3, 3])])
def test_max_rows_bounds_rows_and_filler_and_is_part_of_a_state(lengths, edges, rows):
    def make(most):
        buckets = dw.Buckets(lengths, 100, edges, max_rows=most)
        return dw.Loader(of_lengths(*[2] * 7), batching=buckets)

    assert [len(batch.values) for batch in make(3)] == rows
    with pytest.raises(dw.StateError, match="max_rows=3"):
        make(None).load_state_dict(make(3).state_dict())


def test_a_table_that_disagrees_is_named():
    with pytest.raises(ValueError, match="2 lengths, but the source has 3"):
        dw.Loader(of_lengths(1, 2, 3), batching=dw.Buckets([1, 2], 8))
    with pytest.raises(dw.BatchError, match=r"item 1 has length 2, but lengths\[1\] is 3"):
        dw.Loader(of_lengths(1, 2), batching=dw.Buckets([1, 3], 8)).get()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dw.Buckets(["1.5"], 8), "one number for each sample"),
        (lambda: dw.Buckets([1.5, np.nan], 8), r"lengths\[1\] is nan"),
        (lambda: dw.Buckets([1.5], 0.0), "max_tokens must be a positive number"),
        (lambda: dw.Buckets([1.5], 8, [4]), "only estimates"),
        (lambda: dw.Buckets(len, 8.0, too_long="cut"), "only estimates"),
        (lambda: dw.Buckets([1], 8, max_rows=0), "max_rows"),
        (lambda: dw.Loader([1], batching=dw.Buckets([8.5], 8)), "length 8.5, but .* allows 8;"),
        (lambda: dw.Loader([1.5], batching=dw.Buckets(abs, 8)).get(), "float if max_tokens is"),
        (lambda: dw.Buckets([1, -2], 8), r"lengths\[1\] is -2"),
        (lambda: dw.Buckets([1], 0), "max_tokens"),
        (lambda: dw.Buckets([1], 8, [4, 2]), "rising order"),
        (lambda: dw.Buckets([1], 8, [16]), "over max_tokens"),
        (lambda: dw.Buckets([1], 8, too_long="drop"), '"skip"'),
        (lambda: dw.Loader(iter([]), batching=dw.Buckets([], 8)), "__getitem__"),
        (lambda: dw.Loader([], batching=dw.Buckets([], 8), sampler=[]), "leave out sampler"),
        (lambda: dw.Loader([], 2, collate=dw.Pad), r"dw\.Pad\(\)"),
        (lambda: dw.Loader([], batching=dw.Lanes(1, 1), collate=list), "use transform"),
        (lambda: dw.Loader([], batching=dw.Lanes(1, 1), last="drop"), "leave it out"),
        (lambda: dw.Loader(dw.Chunks(abs), batching=dw.Pack(1, 1)), "gives chunks"),
        (lambda: dw.Lanes(0, 4), "rows"),
        (lambda: dw.Pack(2, 4.0), "length"),
    ],
)
def test_wrong_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
