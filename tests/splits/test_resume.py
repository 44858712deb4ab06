import json
import lzma
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, lists, rows, through_json

import dataworkers as dw

FIXTURES = Path(__file__).parent.parent / "fixtures"
STORED = FIXTURES / "split-states-2.json"


def ten_from(first):
    return range(first, first + 10)


def make(rank=0, world=1, files=range(0, 80, 10), **options):
    options = {"batch_size": 2, "last": "keep", "workers": 0} | options
    return dw.Loader(dw.Shards(files, ten_from), shard=(rank, world), **options)


def state_after(steps, loader):
    list(loader.steps(steps))
    return through_json(loader.state_dict())


def states_after(steps, world, **options):
    return [state_after(steps, make(rank, world, **options)) for rank in range(world)]


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


# merge_states


def test_merging_is_pure_and_takes_any_order():
    states = states_after(3, 3)
    before = through_json(states)
    merged = dw.merge_states(states)
    assert merged == dw.merge_states(iter(states[::-1])) == dw.merge_states([merged])
    assert merged == dw.merge_states(states * 2)  # as from ranks that share a model
    assert states == before


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (list, "rank 1 is missing"),
        (lambda: states_after(4, 2), "rank 0 is repeated"),
        (lambda: states_after(4, 2)[1:], "out of step"),
        (lambda: states_after(23, 2)[1:], "out of step"),
        (lambda: states_after(3, 2, seed=1)[1:], "different runs"),
        (lambda: states_after(3, 2, splits=4)[1:], "different runs"),
        (lambda: states_after(3, 4, splits=8)[1:], "different runs"),
        (lambda: states_after(3, 2, files=range(8))[1:], "different runs"),
        (lambda: [state_after(3, dw.Loader(range(80), 2))], "different runs"),
        (lambda: [states_after(3, 2)[1] | {"step": 4}], "damaged|changed"),
    ],
)
def test_states_that_do_not_belong_together_are_refused(others, message):
    with pytest.raises(dw.StateError, match=message):
        dw.merge_states([states_after(3, 2)[0], *others()])


def test_states_with_other_weights_are_not_merged():
    def state(rank, weight):
        sources = {"a": dw.Shards([0], ten_from), "b": dw.Shards([10], ten_from)}
        mix = dw.Mix(sources, {"a": 1, "b": weight}, until="never")
        return state_after(3, dw.Loader(mix, shard=(rank, 2), workers=0))

    with pytest.raises(dw.StateError, match="different runs"):
        dw.merge_states([state(0, 1), state(1, 5)])


def test_steps_after_an_unequal_loop_cannot_be_told_from_ranks_out_of_step():
    def loader(rank, world):
        shards = dw.Shards([range(2), range(10, 20)], iter)
        return dw.Loader(shards, shard=(rank, world), splits=2, workers=0)

    loaders = [loader(rank, 2) for rank in range(2)]
    assert [len(list(each)) for each in loaders] == [2, 10]
    with pytest.raises(dw.StateError, match="after 5 steps, and rank 1 after 13"):
        dw.merge_states([state_after(3, each) for each in loaders])


def test_merging_needs_a_list_of_states():
    with pytest.raises(TypeError, match="a list"):
        dw.merge_states(make().state_dict())
    with pytest.raises(dw.StateError, match="no states"):
        dw.merge_states([])


def test_states_of_an_indexed_source_merge_if_they_are_in_step():
    def indexed(rank, world):
        return dw.Loader(range(20), 2, shard=(rank, world), last="drop", workers=0)

    merged = dw.merge_states([state_after(2, indexed(rank, 2)) for rank in range(2)])
    assert rows(resumed(indexed(0, 1), merged)) == list(range(8, 20))
    with pytest.raises(dw.StateError, match="out of step"):
        dw.merge_states([state_after(1 + rank, indexed(rank, 2)) for rank in range(2)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world": 9}, "too few for 9 ranks"),
        ({"splits": 4}, "saved with splits=8"),
        ({"files": range(10, 90, 10)}, "files"),
        ({"files": range(70, -10, -10)}, "files"),
    ],
)
def test_a_merged_state_is_refused_where_it_does_not_fit(options, message):
    with pytest.raises(dw.StateError, match=message):
        make(**options).load_state_dict(dw.merge_states(states_after(3, 2)))


@pytest.mark.parametrize("shard", [(1, 2), (0, 1), (0, 4)])
def test_one_ranks_state_serves_no_other(shard):
    with pytest.raises(dw.StateError, match="merge_states"):
        make(*shard).load_state_dict(states_after(3, 2)[0])


def test_a_loader_takes_the_splits_of_its_state_for_later_epochs_too():
    loader = make(splits=3)
    other = resumed(make(), state_after(3, loader))
    assert lists(other.steps(90)) == lists(loader.steps(90))


def test_steps_go_on_when_a_new_rank_gets_only_splits_that_have_just_run_out():
    def loader(rank, world):
        return dw.Loader(dw.Shards(list("abc"), iter), shard=(rank, world), splits=3, workers=0)

    merged = dw.merge_states([state_after(2, loader(rank, 2)) for rank in range(2)])
    pairs = resumed(loader(1, 3), merged).steps(2, info=True)
    assert [(batch, info.epoch) for batch, info in pairs] == [("b", 2), ("b", 3)]


def test_a_rank_whose_new_splits_are_in_different_epochs_finishes_the_earlier():
    def loader(rank, world):
        shards = dw.Shards([range(2), range(10, 16)], iter)
        return dw.Loader(shards, shard=(rank, world), splits=2, workers=0)

    merged = dw.merge_states([state_after(5, loader(rank, 2)) for rank in range(2)])
    alone = resumed(loader(0, 1), merged)
    assert list(alone) == [15]
    assert list(alone) == list(range(10, 16))
    assert sorted(alone) == [1, *range(10, 16)]


@pytest.mark.parametrize("kind", [dw.Pack, dw.Lanes])
def test_rows_of_sequences_may_change_so_that_a_global_step_keeps_its_size(kind):
    def ranks(world):
        options = {"map": lambda n: np.full(3, n), "batch_size": None, "last": None}
        return [make(n, world, batching=kind(8 // world, 3), **options) for n in range(world)]

    def step(loaders):
        return sorted(rows(loader.get().values for loader in loaders))

    two = ranks(2)
    merged = dw.merge_states([state_after(2, loader) for loader in two])
    assert step([resumed(loader, merged) for loader in ranks(4)]) == step(two)


# What a resume costs


@pytest.mark.parametrize("shuffle", [False, 16])
def test_a_resume_maps_only_undelivered_records_and_the_windows_in_hand(shuffle):
    opened, mapped = [], []

    def read(first):
        opened.append(first)
        return ten_from(first)

    def twice(number):
        mapped.append(number)
        yield from (number, number)

    def loader():
        return dw.Loader(dw.Shards(range(0, 400, 10), read), map=twice, shuffle=shuffle, splits=2)

    with loader() as first:
        delivered = Counter(first.steps(301))
    opened.clear()
    mapped.clear()
    assert delivered + Counter(resumed(loader(), first.state_dict())) == Counter([*range(400)] * 2)
    undelivered = [number for number in range(400) if delivered[number] < 2]
    assert sorted(set(mapped) & set(undelivered)) == undelivered
    assert len(mapped) <= len(undelivered) + shuffle // 2
    assert len(opened) <= len({number // 10 for number in undelivered}) + 2  # one for each split


@pytest.mark.parametrize(("files", "expected"), [(8, [1, 5]), (1, [0])])
def test_a_rank_opens_only_its_own_shards_and_each_once(files, expected):
    opened = []
    shards = dw.Shards(range(files), lambda file: opened.append(file) or range(40))
    assert len(list(dw.Loader(shards, shard=(1, 4), workers=2))) == 10 * files
    assert sorted(opened) == expected


def test_a_state_does_not_grow_with_the_steps():
    mix = dw.Mix({"a": dw.Shards(range(50), ten_from)}, {"a": 1}, until="never")
    loader = dw.Loader(mix, 50, shuffle=200, workers=0)
    early, late = (len(json.dumps(state_after(steps, loader))) for steps in (6, 60))
    assert late < 1.2 * early


# Changed data


@pytest.mark.parametrize("shuffle", [False, 8])
@pytest.mark.parametrize(
    "changed",
    [[-1, *range(100)], range(1, 100), range(5), [], [1, 0, *range(2, 100)]],
    ids=["inserted", "removed", "cut", "emptied", "swapped"],
)
def test_a_shard_whose_records_moved_is_refused(changed, shuffle):
    def loader(records, **options):
        return dw.Loader(dw.Shards(["a"], lambda _: records), 5, shuffle=shuffle, **options)

    state = state_after(4, loader(range(100), splits=1))
    with pytest.raises(dw.StateError, match="same data"):
        list(resumed(loader(changed), state))


@pytest.mark.parametrize("lengths", [(), (9,), (9, 9, 9), (8, 8)])
def test_a_map_that_gives_other_samples_is_refused(lengths):
    def loader(lengths):
        def expand(_):
            yield from map(np.ones, lengths)

        return dw.Loader(range(99), map=expand, batching=dw.Pack(1, 4, "split"), workers=0)

    with pytest.raises(dw.StateError, match="same data"):
        list(resumed(loader(lengths), state_after(5, loader((9, 9)))))


# rewind and Info


@pytest.mark.parametrize("source", [range(9), dw.Shards([4, 5], range), dw.Mix({"a": range(9)})])
@pytest.mark.parametrize("leave", ["steps", "break", "end"])
def test_rewind_starts_the_current_epoch_afresh(source, leave):
    loader, other = (dw.Loader(source, 3, shuffle=True) for _ in range(2))
    expected = lists(other.steps(6))[3:]
    list(loader)
    if leave == "steps":
        list(loader.steps(2))
    elif leave == "break":
        next(iter(loader))
    else:
        assert lists(loader) == expected
    loader.rewind()
    pairs = list(loader.with_info())
    assert lists(batch for batch, _ in pairs) == expected
    assert [(info.epoch, info.step) for _, info in pairs] == [(1, 0), (1, 1), (1, 2)]


def test_rewind_forgets_a_loaded_position():
    loader = resumed(make(), dw.merge_states(states_after(3, 2)))
    loader.rewind()
    assert lists(loader) == lists(make())


@pytest.mark.parametrize(
    "source", [range(6), dw.Shards([6], range), lambda: iter(range(6)), dw.Chunks(np.arange, 4)]
)
def test_total_step_counts_over_epochs_and_resumes(source):
    loader = resumed(dw.Loader(source, 2), state_after(4, dw.Loader(source, 2)))
    steps = [(info.epoch, info.step, info.total_step) for _, info in loader.steps(3, info=True)]
    assert steps == [(1, 1, 4), (1, 2, 5), (2, 0, 6)]


@pytest.mark.parametrize(
    ("source", "origins"),
    [
        ([7, 8, 9], [(None, None, 0), (None, None, 1), (None, None, 2)]),
        (dw.Shards(["x", "yz"], iter), [(None, "x", 0), (None, "yz", 0), (None, "yz", 1)]),
        (dw.Mix({"a": [7, 8], "b": [9]}), [("a", None, 0), ("b", None, 0), ("a", None, 1)]),
    ],
)
def test_origins_name_each_row_and_survive_pickling(source, origins):
    loader = dw.Loader(source, 4, last="pad", collate=list)
    _, (_, info) = loader.steps(2, info=True)
    copy = pickle.loads(pickle.dumps(info))
    assert copy.origins == info.origins == [*origins, None]
    assert copy.total_step == 1
    assert_same(copy, info)


def test_a_net_stores_the_info():
    net, workspace = dw.Net("model"), dw.Workspace()
    net.dequeue(dw.Loader(dw.Shards([10], ten_from), 2, splits=1), "x", info="info")
    for step in range(2):
        workspace.run(net)
        assert workspace["x"].tolist() == [10 + 2 * step, 11 + 2 * step]
        assert workspace["info"].total_step == step
        assert workspace["info"].origins == [(None, 10, 2 * step), (None, 10, 2 * step + 1)]
    with pytest.raises(ValueError, match="'x'"):
        net.dequeue(dw.Loader(range(2)), "x", info="x")


# Stored states


def tokenise(number):
    if number % 5:
        yield np.full(1 + number % 11, number + 1000 * dw.rng().integers(9))


def packed_mix(rank, world):
    sources = {"a": dw.Shards(range(0, 90, 10), ten_from), "b": dw.Shards([100, 110], ten_from)}
    mix = dw.Mix(sources, {"a": 0.7, "b": 0.3}, by="tokens", until="never")
    pack = dw.Pack(2, 6, too_long="split")
    return dw.Loader(mix, map=tokenise, shuffle=16, batching=pack, shard=(rank, world), splits=4)


def indexed_mix(rank, world):
    stages = [(0, {"a": 3, "b": 1}), (2, {"a": 1, "b": 1}), (7, {"a": 0.1, "b": 0.9})]
    mix = dw.Mix({"a": range(50), "b": range(100, 107)}, stages, until="never")
    return dw.Loader(mix, 4, shuffle=True, seed=3, shard=(rank, world))


CASES = {
    "packed mix": (packed_mix, 1, 1),
    "packed mix, merged": (packed_mix, 2, 3),
    "indexed mix with a schedule": (indexed_mix, 2, 3),
}


def batches_after(state, make, world):
    loaders = [resumed(make(rank, world), state) for rank in range(world)]
    return [lists(getattr(b, "values", b) for b in loader.steps(40 // world)) for loader in loaders]


def write_stored_states():
    """Only for a new version of the format, in a file of its own: old states must still load."""
    stored = {}
    for name, (make, before, after) in CASES.items():
        state = dw.merge_states([state_after(5, make(rank, before)) for rank in range(before)])
        stored[name] = {"state": state, "batches": batches_after(state, make, after)}
    STORED.write_text(json.dumps(stored, separators=(",", ":")) + "\n")


@pytest.mark.parametrize("name", CASES)
def test_stored_states_go_on_with_the_same_batches(name):
    stored, (make, _, world) = json.loads(STORED.read_text())[name], CASES[name]
    assert batches_after(stored["state"], make, world) == stored["batches"]


@pytest.mark.parametrize("name", CASES)
def test_states_of_format_1_go_on(name):
    stored, (make, _, world) = (
        json.loads((FIXTURES / "split-states-1.json").read_text())[name],
        CASES[name],
    )
    found = batches_after(stored["state"], make, world)
    if "packed" in name:  # Its shuffle has changed, and it never ends, so only its documents stay.
        assert np.shape(found) == np.shape(stored["batches"])
        documents = {n % 1000 for n in np.ravel(found)}
        assert len(documents) > 50 and all(n % 5 for n in documents - {0})
    else:
        assert found == stored["batches"]


def finite_corpus(case, rank, world):
    batching, is_mixed, shuffle = case
    files = dw.Shards(range(0, 90, 10), ten_from)
    source = dw.Mix({"a": files, "b": range(100, 130)}) if is_mixed else files
    options = {
        "rows": {"batch_size": 3, "last": "keep", "collate": dw.Pad()},
        "pack": {"batching": dw.Pack(2, 6, too_long="split")},
        "lanes": {"batching": dw.Lanes(2, 3)},
        "buckets": {"batching": dw.Buckets(len, 24, pool=5)},
    }[batching]

    def tokens(number):
        for copy in range(number % 3):
            yield 1000 * number + 100 * copy + np.arange(1 + number % 11)

    return dw.Loader(
        source, map=tokens, shuffle=shuffle, shard=(rank, world), splits=4, workers=0, **options
    )


def tokens_in(batches):
    cells = [b.values[b.segments > 0 if hasattr(b, "segments") else b.mask] for b in batches]
    return [int(token) for own in cells for token in own]


def test_merged_states_of_format_1_go_on_with_each_remaining_token_once():
    """Release 579bb06 saved them on two ranks, and gave the rest."""
    stored = json.loads(lzma.decompress((FIXTURES / "corpus-states-1.json.xz").read_bytes()))
    assert len(stored) == 32
    for case, states, rest in stored:
        loaders = [
            resumed(finite_corpus(case, rank, 3), dw.merge_states(states)) for rank in range(3)
        ]
        assert sorted(token for loader in loaders for token in tokens_in(loader)) == rest, case
