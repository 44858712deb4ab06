"""`dw.batched`: a `map` of several records at once."""

import itertools
import json
import os
import signal

import pytest
from support import lists, rows, through_json

import dataworkers as dw


def doubled(numbers):
    return [2 * number if number % 7 else None for number in numbers]


def doubled_singly(number):
    if number % 7:
        yield 2 * number


def with_its_group(numbers):
    draw = int(dw.rng().integers(10**9))
    return [[number, sum(numbers), draw] if number % 7 else None for number in numbers]


@pytest.fixture(params=["indexed", "stream", "shards", "one shard"])
def source(request, tmp_path):
    if request.param in ("indexed", "stream"):
        return range(700) if request.param == "indexed" else lambda: iter(range(700))
    count = 1 if request.param == "one shard" else 10
    for shard in range(count):
        lines = map(json.dumps, range(shard, 700, count))
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(lines) + "\n")
    return dw.Shards(tmp_path)


@pytest.mark.parametrize("where", ["thread", "auto"])
def test_it_gives_the_batches_of_a_map_of_single_records(source, where):
    expected = lists(dw.Loader(source, 16, map=doubled_singly, workers=0))
    assert lists(dw.Loader(source, 16, map=dw.batched(doubled), backend=where)) == expected


@pytest.mark.parametrize("saved", [3, 25])
def test_groups_are_the_same_for_any_workers_and_after_a_resume(source, saved):
    def make(workers):
        return dw.Loader(
            source, 16, map=dw.batched(with_its_group), workers=workers, backend="thread"
        )

    expected, loader, resumed = lists(make(0)), make(3), make(1)
    assert any(number != total for batch in expected for number, total, _ in batch)
    batches = iter(loader)
    found = lists(itertools.islice(batches, saved))
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert found + lists(resumed) == expected
    loader.stop()
    loader.start()
    assert found + lists(batches) == expected


def test_groups_are_the_same_on_any_ranks(source):
    def groups(rank, world):
        options = {"shard": (rank, world), "splits": 2, "last": "keep", "workers": 0}
        return rows(dw.Loader(source, 16, map=dw.batched(with_its_group), **options))

    assert sorted(groups(0, 2) + groups(1, 2)) == sorted(groups(0, 1))


def test_a_record_that_is_mapped_alone_draws_the_same_whether_or_not_it_is_retried():
    def samples(*passing_errors):
        errors = list(passing_errors)

        def draw(numbers):
            draws = dw.rng().integers(10**9, size=len(numbers)).tolist()
            if numbers == [0] and errors:
                raise errors.pop()
            return [own // (number != 2) for own, number in zip(draws, numbers, strict=True)]

        return list(dw.Loader(range(4), map=dw.batched(draw), max_skips=1, retries=1, workers=0))

    assert samples(ConnectionResetError()) == samples()


def test_only_the_records_that_fail_alone_are_skipped():
    halved = dw.batched(
        lambda numbers: [number * (number - 5) // (number - 5) for number in numbers]
    )
    loader = dw.Loader(range(100), 8, map=halved, max_skips=1)
    assert rows(loader) == [number for number in range(100) if number != 5]
    assert [skipped.index for skipped in loader.stats().skipped] == [5]
    with pytest.raises(ZeroDivisionError, match="gave it 64 records"):
        list(dw.Loader(range(100), 8, map=halved))


@pytest.mark.parametrize(
    ("fn", "found"), [(lambda rows: rows[1:], "9 samples"), (lambda rows: {"ids": rows}, "a dict")]
)
def test_anything_but_a_sample_for_each_record_is_refused(fn, found):
    with pytest.raises(dw.BatchError, match=f"returned {found} for 10 records"):
        list(dw.Loader(range(10), 4, map=dw.batched(fn), max_skips=10))


def test_chunks_are_batched_already():
    with pytest.raises(ValueError, match="whole chunk"):
        dw.Loader(dw.Chunks(range, 3), 4, map=dw.batched(doubled))


def test_groups_of_one_of_three_ranks_are_the_same_after_a_resume(source):
    def make():
        options = {"shard": (0, 3), "splits": 12, "last": "keep", "workers": 0}
        return dw.Loader(source, 10, map=dw.batched(with_its_group), **options)

    loader, resumed = make(), make()
    found = lists(loader.steps(7))
    resumed.load_state_dict(loader.state_dict())
    assert found + lists(resumed) == lists(make())


def test_a_stream_keeps_its_lists_if_it_restarts_straight_after_a_resume():
    def make():
        with_first = dw.batched(lambda records: [100 * records[0] + each for each in records])
        return dw.Loader(lambda: iter(range(40)), 4, map=with_first, backend="thread", workers=1)

    saved, resumed = make(), make()
    saved.get()
    resumed.load_state_dict(saved.state_dict())
    resumed.peek()
    assert resumed.stop()
    resumed.start()
    assert rows(resumed) == list(range(4, 40))


@pytest.mark.parametrize("source", [range(20), dw.Shards([20], range)], ids=["indexed", "shards"])
def test_only_the_record_that_kills_its_worker_is_skipped(source):
    def deadly(numbers):
        if {0, 7, 8} & set(numbers):
            os.kill(os.getpid(), signal.SIGKILL)
        return numbers

    loader = dw.Loader(source, 4, map=dw.batched(deadly), backend="fork", max_skips=3, splits=1)
    assert rows(loader) == [*range(1, 7), *range(9, 20)]
