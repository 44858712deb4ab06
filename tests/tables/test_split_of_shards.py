import itertools

import pytest
from table_files import loader_of, numbers, resumed, small_sections, state_of, write

import dataworkers as dw

ALL = list(range(600))


def members(shards, world=1, **options):
    ranks = [loader_of(shards, 64, rank, world, **options) for rank in range(world)]
    return sorted(n for loader in ranks for n in numbers(loader))


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_the_parts_share_no_row_and_are_the_same_on_any_ranks(kind, tmp_path):
    shards = dw.Shards(write(tmp_path / f"a.{kind}", {"n": ALL}))
    with small_sections():
        train, test = dw.split(shards, [0.8, 0.2])
        assert sorted(members(train) + members(test)) == ALL
        assert 90 < len(members(test)) < 150
        assert members(test) == members(test, 3, shuffle=True, seed=5)
        assert members(test) != members(dw.split(shards, [0.8, 0.2], seed=1)[1])
        halves = [members(half) for half in dw.split(test, [0.5, 0.5])]
        assert sorted(halves[0] + halves[1]) == members(test) and min(map(len, halves)) > 30
        loader = loader_of(test)
        batch, info = next(iter(loader.with_info()))
        assert [origin.record for origin in info.origins] == numbers([batch])
        list(loader.steps(4))
        state, rest = state_of(loader), numbers(loader)
        assert numbers(resumed(loader_of(test), state)) == rest
    with pytest.raises(dw.StateError, match="part"):
        resumed(loader_of(train), state)


def test_the_rows_of_a_key_stay_together_whatever_type_a_file_gives_it(tmp_path):
    forms = [("parquet", int), ("csv", int), ("jsonl", str), ("arrow", float), ("arrows", str)]
    for number, (kind, form) in enumerate(forms):
        own = ALL[number * 120 :][:120]
        write(tmp_path / f"a.{kind}", {"n": own, "user": [form(n % 40 - 9) for n in own]})
    parts = dw.split(dw.Shards(tmp_path, columns=["n"]), [0.5, 0.5], by="user")
    one, other = ({n % 40 for n in members(part)} for part in parts)
    assert len(one) + len(other) == len(one | other) == 40 and min(len(one), len(other)) > 10
    assert list(loader_of(parts[0]).get()) == ["n"]


@pytest.mark.parametrize("by", [None, "user"])
def test_a_read_of_ones_own(by):
    shards = dw.Shards([0, 1], lambda first: ({"n": n, "user": f"u{n % 9}"} for n in ALL[first::2]))
    one, other = map(members, dw.split(shards, [0.5, 0.5], by=by))
    assert sorted(one + other) == ALL and one and other
    assert {n % 9 for n in one}.isdisjoint(n % 9 for n in other) == bool(by)


@pytest.mark.parametrize("edges", [(0, 480, 600), (0, 200, 230, 600)])
def test_without_shuffle_the_parts_are_consecutive(edges, tmp_path):
    for first in range(0, 600, 200):
        write(tmp_path / f"{first}.parquet", {"n": ALL[first:][:200]}, 10)
    spans = list(itertools.pairwise(edges))
    parts = dw.split(dw.Shards(tmp_path), [(b - a) / 600 for a, b in spans], shuffle=False)
    for part, (start, stop) in zip(parts, spans, strict=True):
        assert numbers(loader_of(part, splits=1)) == ALL[start:stop]
        assert len(loader_of(part, 1)) == stop - start
        with small_sections():
            assert members(part, 2) == ALL[start:stop]
    assert members(dw.split(parts[-1], [0.5, 0.5], shuffle=False)[1]) == ALL[(start + stop) // 2 :]


def test_what_cannot_be_exact_is_refused(tmp_path):
    shards = dw.Shards(write(tmp_path / "a.csv", {"n": ALL}))
    with pytest.raises(ValueError, match="no column 'user'"):
        dw.split(shards, [0.5, 0.5], by="user")
    with pytest.raises(ValueError, match="only Parquet and Arrow"):
        dw.split(shards, [0.5, 0.5], shuffle=False)
    with pytest.raises(ValueError, match="by needs shuffle=True"):
        dw.split(shards, [0.5, 0.5], shuffle=False, by="n")


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_an_empty_part_is_refused(kind, tmp_path):
    shards = dw.Shards(write(tmp_path / f"a.{kind}", {"n": ALL, "geo": ["US"] * 599 + ["FR"]}, 10))
    sizes = set()
    with small_sections():
        for seed in range(6):
            try:
                parts = dw.split(shards, [0.5, 0.5], by="geo", seed=seed)
            except ValueError as error:
                assert "would be empty, as the keys are too few" in str(error)
                sizes.add(0)
            else:
                sizes |= {len(members(part)) for part in parts}
    assert sizes == {0, 1, 599}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("fractions", [[0.999, 0.001], [0.001, 0.999]])
def test_too_few_rows_for_a_part(fractions, shuffle, tmp_path):
    write(tmp_path / "a.parquet", {"n": [1]}), write(tmp_path / "b.parquet", {"n": [2]})
    with pytest.raises(ValueError, match=r"0\.001 would be empty"):
        dw.split(dw.Shards(tmp_path), fractions, shuffle=shuffle)
