"""A resume is exact, or it raises."""

import dataclasses
import itertools
import json
import random
from pathlib import Path

import golden
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from libraries import tar_shards
from support import ROOT, examples, optional, rows, run_script, through_json

import dataworkers as dw
from dataworkers.assembly.checksums import checksum
from dataworkers.core import state_format

pytestmark = pytest.mark.threads_too

COUNT = 40


class Seekable:
    """With a `buffer`, it shuffles through one, which its state leaves out."""

    def __init__(self, values, buffer=0):
        self.values, self.buffer, self.at, self.saves = values, buffer, 0, 0

    def __iter__(self):
        held, generator = [], random.Random(self.at)
        while self.at < len(self.values):
            held.append(self.values[self.at])
            self.at += 1
            if len(held) > self.buffer:
                yield held.pop(generator.randrange(len(held)))
        yield from held
        self.at = 0

    def state_dict(self):
        self.saves += 1
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


SOURCES = {
    "function": lambda values: lambda: iter(values),
    "iterator": iter,
    "seekable": Seekable,
    "forgetful": lambda values: Seekable(values, 5),
}
CHANGES = {
    "none": lambda values, at: values,
    "insert": lambda values, at: [*values[:at], 99, *values[at:]],
    "remove": lambda values, at: values[:at] + values[at + 1 :],
    "swap": lambda values, at: [*values[:at], *values[at : at + 2][::-1], *values[at + 2 :]],
}
PATHS = {
    "plain": {"batch_size": 3},
    "single": {},
    "shuffle": {"batch_size": 3, "shuffle": 4},
    "skips": {"batch_size": 3, "max_skips": 1, "map": lambda n: n + 0 // (n != 4)},
    "ranks": {"batch_size": 3, "shard": (1, 2), "last": "keep"},
    "unordered": {"batch_size": 3, "ordered": False},
    "Pack": {"batching": dw.Pack(1, 7), "map": lambda n: [n + 1] * (1 + n % 4)},
    "Lanes": {"batching": dw.Lanes(2, 2), "map": lambda n: [n + 1] * (1 + n % 4)},
}


def cells(batches):
    return [int(n) for b in batches for n in np.ravel(getattr(b, "values", b)) if n]


@given(
    st.sampled_from(list(SOURCES)),
    st.sampled_from(list(CHANGES)),
    st.sampled_from(list(PATHS)),
    st.integers(0, COUNT - 2),
    st.integers(1, 6),
    st.sampled_from([0, 2]),
)
@settings(max_examples=examples(300))
def test_a_stream_gives_exactly_the_rest_of_its_data_or_raises(
    kind, change, path, at, steps, workers
):
    def make(values):
        return dw.Loader(SOURCES[kind](values), workers=workers, **PATHS[path])

    old = list(range(1, COUNT + 1))
    new, first = CHANGES[change](old, at), make(old)
    before = cells(first.get() for _ in range(steps))
    loader, after = make(new), []
    loader.load_state_dict(through_json(first.state_dict()))
    try:
        for batch in loader:
            after.append(batch)
    except dw.StateError:
        assert change != "none"
        assert not after
        return
    # A stream that seeks cannot see a change before its bookmark, unless that moves what follows.
    possible = [cells(make(values)) for values in (new, old)[: 1 + (kind == "seekable")]]
    arrange = sorted if path == "unordered" or change != "none" else list
    assert arrange(before + cells(after)) in map(arrange, possible)


def test_a_file_list_that_gained_a_file_is_refused(tmp_path):
    def lines():
        for path in sorted(tmp_path.iterdir()):
            yield from path.read_text().split()

    for name in "bcd":
        (tmp_path / name).write_text(f"{name}1 {name}2")
    first, loader = dw.Loader(lines, 3), dw.Loader(lines, 3, backend="process", workers=1)
    first.get()
    (tmp_path / "a").write_text("a1 a2")
    loader.load_state_dict(first.state_dict())
    with pytest.raises(dw.StateError, match="first 3 items are not those"):
        loader.get()


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_resumes_exactly(shuffled, workers):
    datasets = optional("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"id": range(1000)}).to_iterable_dataset(4)
        stream = stream.shuffle(seed=0, buffer_size=50) if shuffled else stream
        return dw.Loader(stream, 10, map=lambda row: row["id"], workers=workers)

    first = make()
    batches = first.steps(250)
    for stop in (13, 110):
        rows(itertools.islice(batches, stop))
        loader, reference = make(), make()
        state = through_json(first.state_dict())
        loader.load_state_dict(state)
        done = 100 * state["epoch"] + state["step"]
        assert rows(loader.steps(120)) == rows(reference.steps(done + 120))[10 * done :]


def test_a_large_state_is_seldom_taken():
    stream = Seekable(range(2000))
    big = {"rows": list(range(50_000))}
    stream.state_dict = lambda: {**Seekable.state_dict(stream), **big}
    loader = dw.Loader(stream, 4, max_skips=1)
    found = rows(loader.steps(400))
    after = dw.Loader(Seekable(range(2000)), 4, max_skips=1)
    after.load_state_dict(through_json(loader.state_dict()))
    assert found + rows(after) == list(range(2000))
    assert stream.saves < 10


def test_a_state_from_before_checksums_loads_with_a_warning(caplog):
    stored = json.loads((ROOT / "tests" / "fixtures" / "states-1.json").read_text())["stream"]
    dw.Loader(lambda: iter(range(30)), 4, shuffle=8).load_state_dict(stored["state"])
    assert "no checksum of the stream" in caplog.text


@pytest.mark.threads
@pytest.mark.parametrize("shuffle", [False, 15])
def test_a_chunk_that_changed_under_its_delivered_part_is_noticed(shuffle):
    def make():
        source = dw.Chunks(lambda index: np.random.default_rng().permutation(10) + 10 * index, 3)
        return dw.Loader(source, 4, shuffle=shuffle)

    first, loader = make(), make()
    first.get()
    loader.load_state_dict(through_json(first.state_dict()))
    with pytest.raises(dw.StateError, match="is not as it was"):
        loader.get()
    first.stop()
    with pytest.raises(dw.StateError, match="is not as it was"):
        list(first)


class Thing:
    def __init__(self, value):
        self.value, self._cache = value, object()


def distinct_values():
    large = np.zeros(10**5)
    large[77_777] = 1
    return [
        *(0, 1, -1, 2**70, 0.5, None, True, "a", "b", b"c", [1, 2], [2, 1], list(range(9))),
        *({"a": 1, "b": 2}, {"a": 2, "b": 1}, {"x", "y"}, {"x", "z"}, Path("p"), Path("q")),
        *(Thing(1), Thing(2), np.ones(3), np.ones(3, "f4"), large, np.zeros(10**5)),
        *(np.array([(1, 2)], np.dtype("i1,i8", align=True)), np.array([[5], "x"], object)),
    ]


def test_checksums_tell_values_apart_and_never_change():
    sums = list(map(checksum, distinct_values()))
    assert len(set(sums)) == len(sums)
    assert checksum(sums) == 564489140  # saved states depend on it


def test_checksums_do_not_depend_on_the_process():
    code = """
        from dataworkers.assembly.checksums import checksum
        words = set("abcdefgh")
        print(checksum((words, dict.fromkeys(words), object())))
    """
    assert run_script(code).stdout == run_script(code, "-R").stdout != ""


def test_checksums_see_into_images_frames_and_tensors():
    image, pandas, torch = optional("PIL.Image"), optional("pandas"), optional("torch")
    for make in (
        lambda n: image.new("L", (4, 4), n),
        lambda n: pandas.DataFrame({"a": [n], "b": ["x"]}),
        lambda n: torch.full((2,), n, dtype=torch.bfloat16),
    ):
        assert checksum(make(1)) == checksum(make(1)) != checksum(make(2))


class Files(dw.Chunks):
    pass


@dataclasses.dataclass(frozen=True)
class Documents(dw.Pack):
    pass


def test_a_subclass_has_the_state_of_its_base():
    records = json.loads((ROOT / "tests" / "fixtures" / "golden-1.json").read_text())
    chunks = {"source": Files(golden.chunk, 12), "batch_size": 4}
    packed = {"source": golden.Samples(True), "batching": Documents(2, 12)}
    for case, options, released in (
        ("chunks keep false bare alone", chunks, {"source": "files"}),
        ("indexed Pack false bare alone", packed, {"batching": repr(Documents(2, 12))}),
    ):
        loader, state = dw.Loader(**options, seed=5), records[case]["state"]
        assert loader.state_dict() == golden.make(case).state_dict()
        del state["checksum"]
        loader.load_state_dict(state_format.sealed(state | released))
        assert next(loader.with_info())[1].step == 2


def test_a_subclass_of_loader_stays_behind_as_its_base_does():
    class Doubling(dw.Loader):
        def __init__(self):
            super().__init__(range(2), 2, map=self.double, backend="process", workers=1)

        @staticmethod
        def double(n):
            return 2 * n

    class Source:
        def __init__(self):
            self.other = Doubling()

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

    assert rows(dw.Loader(Source(), 2, backend="process", workers=1)) == [0, 1]


@pytest.mark.parametrize("depth", [63, 64, 65])
def test_a_streams_state_may_be_nested_64_deep(depth):
    stream, nested = Seekable(range(4)), 0
    for _ in range(depth - 1):
        nested = [nested]
    stream.state_dict = lambda: {"at": 0, "nested": nested}
    loader = dw.Loader(stream, 2)
    loader.get()
    if depth <= 64:
        loader.load_state_dict(through_json(loader.state_dict()))
    else:
        with pytest.raises(dw.StateError, match="more than 64 deep"):
            loader.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [1, 2, 9])
def test_a_one_shot_iterator_resumes_by_its_own_state_from_its_first_batch_on(workers, steps):
    class Counter:
        def __init__(self, start):
            self.next = start

        def __iter__(self):
            return self

        def __next__(self):
            self.next += 1
            return self.next - 1

        def state_dict(self):
            return {"next": self.next}

        def load_state_dict(self, state):
            self.next = state["next"]

    loader, resumed = (dw.Loader(Counter(start), 2, workers=workers) for start in (1000, 0))
    list(loader.steps(steps))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.get().tolist() == [1000 + 2 * steps, 1001 + 2 * steps]


def test_a_webdataset_that_counts_its_own_epochs_goes_on_with_the_next(tmp_path):
    def make():
        paths = tar_shards(tmp_path, 4, 2)
        stream = optional("webdataset").WebDataset(paths, shardshuffle=4, detshuffle=True, seed=2)
        return dw.Loader(stream, map=lambda sample: int(sample["cls"]), workers=0)

    loader, resumed = make(), make()
    first = list(loader)
    resumed.load_state_dict(loader.state_dict())
    later = [list(loader) for _ in range(3)]
    assert [list(resumed) for _ in range(3)] == later
    assert later[0] != first


class ShufflesEachFile:
    """Its state has the rest of a file, but not the global generator that orders the next."""

    file, left = 0, ()

    def __iter__(self):
        while self.left or self.file < 3:
            if not self.left:
                self.left = random.sample(range(self.file * 60, self.file * 60 + 60), 60)
                self.file += 1
            yield self.left.pop()
        self.file = 0

    def state_dict(self):
        return {"file": self.file, "left": list(self.left)}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_stream_with_a_state_resumes_its_global_draws():
    loader, resumed = (dw.Loader(ShufflesEachFile(), 10, seed=0, backend="auto") for _ in range(2))
    list(loader.steps(3))
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert rows(resumed) == rows(loader)


@pytest.mark.parametrize("slow", [0, 1])
def test_a_merged_state_serves_ranks_that_are_far_apart_in_a_stream(slow, monkeypatch):
    def keep(number):
        if number % 2 != slow or number % 6 < 2:
            yield number

    def make(rank):
        return dw.Loader(Seekable(range(400)), 4, map=keep, shard=(rank, 2), last="keep", workers=0)

    monkeypatch.setattr("dataworkers.streams.cursor._FREE_SECONDS", 60)
    loaders = [make(0), make(1)]
    assert all(rows(loader.steps(10)) for loader in loaders)
    merged = dw.merge_states([loader.state_dict() for loader in loaders])
    assert merged["stream"] is not None
    for rank, loader in enumerate(loaders):
        (resumed := make(rank)).load_state_dict(merged)
        assert rows(resumed) == rows(loader)
