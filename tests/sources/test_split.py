import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Items, optional, rows

import dataworkers as dw

FRACTIONS = st.sampled_from([[1.0], [0.5, 0.5], [0.8, 0.2], [0.2, 0.3, 0.5]])


@given(st.integers(10, 200), FRACTIONS, st.booleans(), st.sampled_from([list, np.array, dw.Arrays]))
def test_the_parts_have_their_shares_and_every_row_once(count, fractions, shuffle, kind):
    parts = dw.split(kind(list(range(count))), fractions, shuffle=shuffle)
    for part, share in zip(parts, fractions, strict=True):
        assert abs(len(part) - share * count) <= 1
        assert rows(dw.Loader(part, 7)) == list(part) == part.indices.tolist()
        for batch, info in dw.Loader(part, 7, shuffle=True).with_info():
            assert [origin.record for origin in info.origins] == batch.tolist()
    found = [row for part in parts for row in part]
    assert sorted(found) == list(range(count))
    assert (found == sorted(found)) != shuffle


@given(st.lists(st.integers(1, 4), min_size=30, max_size=60), FRACTIONS, st.booleans())
def test_the_rows_of_a_key_stay_together(sizes, fractions, shuffle):
    users = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    source = dw.Arrays(user=users, row=np.arange(len(users)))
    parts = dw.split(source, fractions, by="user", shuffle=shuffle)
    assert sorted(row["row"] for part in parts for row in part) == list(range(len(users)))
    assert sum(len({row["user"] for row in part}) for part in parts) == len(sizes)
    for part, share in zip(parts, fractions, strict=True):
        assert abs(len(part) - share * len(users)) <= max(sizes)


@given(st.lists(st.integers(1, 30), max_size=8), FRACTIONS, st.booleans(), st.integers(0, 9))
def test_each_part_gets_its_share_of_each_class(sizes, fractions, shuffle, seed):
    labels = [label for label, size in enumerate([*sizes, 10]) for _ in range(size)]
    parts = dw.split(labels, fractions, stratify=labels, shuffle=shuffle, seed=seed)
    assert sorted(n for part in parts for n in part.indices) == list(range(len(labels)))
    for part, share in zip(parts, fractions, strict=True):
        found = Counter(part)
        assert all(abs(found[label] - share * n) <= 1 for label, n in Counter(labels).items())


def test_many_small_classes_still_fill_the_small_part():
    labels = np.arange(200) // 2
    assert len(dw.split(labels, [0.9, 0.1], stratify=labels)[1]) == 20


def test_keys_and_classes_go_together():
    patients = np.arange(120) // 3
    test = dw.split(patients, [0.8, 0.2], by=patients, stratify=patients < 10)[1]
    assert set(Counter(test).values()) == {3}
    assert Counter(patient < 10 for patient in test) == {True: 6, False: 18}


def test_every_way_to_give_keys_makes_the_same_parts():
    torch, pandas = optional("torch"), optional("pandas")
    keys = np.arange(60) % 12
    samples = [(torch.tensor(key), [key, 1], float(key or "nan")) for key in keys]
    ways = [0, 1, 2, lambda sample: sample[0], keys, torch.tensor(keys), pandas.Series(keys)[::1]]
    found = {tuple(dw.split(samples, [0.5, 0.5], by=way)[0].indices) for way in ways}
    frame = pandas.DataFrame({"user": keys.astype(str)})
    assert found == {tuple(dw.split(frame, [0.5, 0.5], by="user")[0].indices)}


def test_shards_are_split_by_a_column(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"user": {n % 50}}}\n' for n in range(100)))
    parts = dw.split(dw.Shards(tmp_path), [0.5, 0.5], by="user")
    train, test = (Counter(rows(b["user"] for b in dw.Loader(part, 16))) for part in parts)
    assert train and test and train.keys().isdisjoint(test)
    assert train + test == dict.fromkeys(range(50), 2)


def test_the_parts_of_a_seed_never_change():
    assert dw.split(range(10), [0.7, 0.3])[1].indices.tolist() == [0, 6, 5]
    assert dw.split(range(10**6), [0.7, 0.3], seed=1)[1][0] == 922439
    assert list(dw.split(range(10), [0.7, 0.3], by=lambda n: n // 2)[1]) == [0, 1, 8, 9]


@pytest.mark.parametrize("count", [2**18 + 1, 2**19 + 1, 10**12])
def test_a_large_split_has_no_table_and_gathers_what_it_fetches(count):
    source = dw.Arrays(np.broadcast_to(0, count))
    test = dw.split(dw.split(source, [0.5, 0.5])[1], [0.5, 0.5])[1]
    with dw.Loader(test, 50, workers=0) as loader:
        origins = next(iter(loader.with_info()))[1].origins
    located = test.__dataworkers_locate__(np.arange(50)).tolist()
    assert [origin.record for origin in origins] == located
    assert len(set(located)) == 50 and max(located) < count


def test_parts_of_arrays_are_gathered_on_threads(monkeypatch):
    part = dw.split(dw.Arrays(x=np.arange(100)), [0.5, 0.5])[1]
    monkeypatch.delattr(dw.Arrays, "__getitem__")
    loader = dw.Loader(part, 8)
    assert rows(batch["x"] for batch in loader) == part.indices.tolist()
    assert loader.stats().backend == "thread"


class Together(Items):
    def __getitems__(self, indices):
        return [(index, len(indices), os.getpid()) for index in indices]


def test_parts_of_a_users_dataset_run_in_processes_through_its_getitems():
    part = dw.split(Together(40), [0.5, 0.5])[0]
    indices, sizes, processes = map(rows, zip(*dw.Loader(part, 5, workers=1), strict=True))
    assert (indices, set(sizes)) == (part.indices.tolist(), {5})
    assert os.getpid() not in processes


class Counting(Items):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


def test_a_dataset_that_changes_itself_is_noticed_within_a_part():
    loader = dw.Loader(dw.split(Counting(40), [0.5, 0.5])[0], 5, workers=2)
    assert rows(loader) == list(range(1, 21))


def test_parts_of_an_async_dataset_are_awaited():
    class Remote(Items):
        async def __getitem__(self, index):
            return index

    part = dw.split(Remote(20), [0.5, 0.5])[0]
    assert rows(dw.Loader(part, 4)) == part.indices.tolist()


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_state_refuses_another_split_or_other_rows(kind):
    def make(first=0, part=0, **options):
        source = kind(range(first, first + 100))
        return dw.Loader(dw.split(source, [0.5, 0.5], **options)[part], 5)

    state = make().state_dict()
    make().load_state_dict(state)
    for other in (make(seed=1), make(part=1), make(first=500)):
        with pytest.raises(dw.StateError, match="other rows"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("source", "fractions", "options", "message"),
    [
        (range(9), [0.8, 0.1], {}, r"sum to 1, .* not \[0.8, 0.1\]"),
        (range(9), [1.5, -0.5], {}, "above 0"),
        (range(9), 0.8, {}, "sum to 1"),
        (range(9), [0.99, 0.01], {}, "part of 0.01 would be empty"),
        (range(9), [0.5, 0.5], {"by": [0] * 9}, "would be empty"),
        (range(9), [0.5, 0.5], {"by": [0] * 8}, "by has 8 keys, but the source has 9"),
        (range(9), [0.5, 0.5], {"seed": -1}, "seed"),
        (range(9), [0.5, 0.5], {"shuffle": 100}, "shuffle"),
        (dw.Arrays(x=[1, 2]), [0.5, 0.5], {"by": "user"}, "by='user' names no field .*x"),
        (range(2), [0.5, 0.5], {"by": [0, 0], "stratify": [0, 1]}, "row of another class"),
        (iter([]), [0.5, 0.5], {}, "not a list_iterator"),
        (dw.Shards(["a"], list), [0.5, 0.5], {"by": len}, "name of a column"),
        (dw.Shards(["a"], list), [0.5, 0.5], {"stratify": "y"}, "stratify is not for Shards"),
    ],
)
def test_bad_input_is_refused_at_once(source, fractions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dw.split(source, fractions, **options)


def test_cached_windows_are_not_split_one_by_one():
    with pytest.raises(TypeError, match="split it first"):
        dw.split(dw.Cached(dw.SlidingWindows(np.arange(100.0), 10), 10**6), [0.8, 0.2])
