"""`dw.Shards`: every sample of every file, once."""

import dataclasses
import os
import threading
from pathlib import Path

import pytest
from support import PATIENCE, failing_at, lists, rows, through_json

import dataworkers as dw

# A file is its first sample and its length.
FILES = [(0, 4), (10, 0), (20, 7), (30, 1), (40, 3), (50, 5)]
SHUFFLES = [False, True, 5]


def read(file):
    first, length = file
    yield from range(first, first + length)


def samples_of(files):
    return [sample for file in files for sample in read(file)]


def loader_of(files=FILES, read=read, batch_size=3, **options):
    options.setdefault("splits", None if options.get("shard") else 1)
    return dw.Loader(dw.Shards(files, read), batch_size, **options)


def draw(sample):
    return sample + dw.rng().random()


def as_sequence(sample):
    return [sample + 1] * (1 + sample % 4)


SAMPLES = samples_of(FILES)


def test_samples_come_in_file_order():
    loader = loader_of()
    assert rows(loader) == rows(loader) == SAMPLES


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    ("pattern", "names"),
    [("", "abc"), ("*.txt", "ac"), ("**/*.txt", "ac"), ("b[1].csv", "b")],
)
def test_matches_are_sorted(tmp_path, kind, pattern, names):
    for name in ("c.txt", "a.txt", "b[1].csv", ".hidden"):
        (tmp_path / name).write_text(name[0])

    def read_text(file):
        assert isinstance(file, kind)
        yield Path(file).read_text()

    assert list(loader_of(kind(tmp_path / pattern), read_text, None)) == list(names)


def test_bad_arguments_are_refused(tmp_path):
    for nothing in (tmp_path, tmp_path / "*.txt", "", str(tmp_path / "missing")):
        with pytest.raises(FileNotFoundError, match="no files"):
            dw.Shards(nothing, read)
    with pytest.raises(ValueError, match="empty"):
        dw.Shards([], read)
    for unordered in ({"a", "b"}, tmp_path.glob("*")):
        with pytest.raises(TypeError, match="sorted"):
            dw.Shards(unordered, read)
    with pytest.raises(TypeError, match="read must be a function"):
        dw.Shards(FILES, lambda: ())
    with pytest.raises(TypeError, match="must yield samples"):
        list(loader_of(read=str))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0]}, "gives indices"),
        ({"batch_size": None, "batching": [[0]]}, "gives indices"),
        ({"shard": (0, 2)}, "short final batch"),
    ],
)
def test_options_that_it_would_ignore_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        loader_of(**options)


@pytest.mark.threads
def test_a_file_is_read_lazily_and_closed_on_drop(gate):
    closed = threading.Event()

    def endless(file):
        try:
            yield from range(3)
            gate.hold()
            while True:
                yield 0
        finally:
            closed.set()

    loader = loader_of(read=endless, workers=2)
    assert loader.get().tolist() == [0, 1, 2]
    gate.open()
    assert loader.stop()
    del loader
    assert closed.wait(PATIENCE)


def test_shuffle_permutes_whole_files_by_seed_and_epoch():
    loader = loader_of(shuffle=1)  # A window of one row leaves the files' own order.
    orders = [rows(loader), rows(loader), rows(loader_of(shuffle=1, seed=1))]
    assert len({*map(tuple, orders), tuple(SAMPLES)}) == 4
    for order in orders:
        files = sorted((file for file in FILES if file[1]), key=lambda file: order.index(file[0]))
        assert order == samples_of(files)


@pytest.mark.parametrize("shuffle", [5, True])
def test_a_shuffle_also_mixes_samples(shuffle):
    mixed = rows(loader_of(shuffle=shuffle))
    assert sorted(mixed) == SAMPLES
    assert [sample for sample in mixed if sample // 10 == 2] != list(range(20, 27))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("ranks", [1, 2, 7])
@pytest.mark.parametrize(
    "options",
    [
        {"map": draw, "last": "keep"},
        {"map": failing_at({2, 41}), "max_skips": 2, "last": "pad"},
        {"map": as_sequence, "batch_size": None, "batching": dw.Pack(2, 6)},
    ],
    ids=["draws", "skips", "Pack"],
)
@pytest.mark.slow
def test_it_is_reproducible_and_resumable(options, ranks, shuffle):
    shard = "auto" if ranks > 1 else None
    dw.testing.check_loader(
        lambda workers: loader_of(workers=workers, shuffle=shuffle, shard=shard, **options),
        ranks=ranks,
    )


@pytest.mark.parametrize("where", ["thread", "process"])
def test_back_ends_give_the_same_batches(where):
    options = {"map": draw, "shuffle": 5, "shard": (1, 2), "last": "keep"}
    expected = lists(loader_of(workers=0, **options))
    with loader_of(workers=2, backend=where, **options) as loader:
        first, state = loader.get().tolist(), through_json(loader.state_dict())
        assert [first, *lists(loader)] == expected
        loader.load_state_dict(state)
        assert lists(loader) == expected[1:]


def test_pack_and_skips_lose_nothing_else():
    packed = loader_of(batch_size=None, batching=dw.Pack(2, 6), map=as_sequence, shuffle=True)
    cells = [cell for batch in packed for cell in batch.values[batch.segments > 0].tolist()]
    assert sorted(cells) == [cell for sample in SAMPLES for cell in as_sequence(sample)]
    skipping = loader_of(map=failing_at({2, 41}), max_skips=2)
    assert rows(skipping) == [sample for sample in SAMPLES if sample not in (2, 41)]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("world", [2, 4, 6, 7])
def test_ranks_give_every_sample_once_with_its_own_draws(world, shuffle):
    opened = []

    def recording(file):
        opened.append(file)
        return read(file)

    options = {"read": recording, "shuffle": shuffle, "last": "keep", "splits": world}
    options["map"] = lambda sample: [sample, dw.rng().integers(2**62).item()]
    loaders = [loader_of(shard=(rank, world), **options) for rank in range(world)]
    for _ in range(2):
        opened.clear()
        parts = [rows(loader) for loader in loaders]
        samples, draws = zip(*(row for part in parts for row in part), strict=True)
        assert sorted(samples) == SAMPLES
        assert len(set(draws)) == len(SAMPLES)
        if world <= len(FILES):
            assert sorted(opened) == FILES
        else:
            assert len(opened) == world


def state_after_a_batch(loader):
    loader.get()
    return through_json(loader.state_dict())


@pytest.mark.parametrize("files", [FILES[:-1], FILES[::-1], [*FILES[:-1], (60, 5)]])
def test_a_state_from_other_files_is_refused(files):
    with pytest.raises(dw.StateError, match="files"):
        loader_of(files).load_state_dict(state_after_a_batch(loader_of()))


def test_a_path_is_the_same_file_as_its_name():
    def letters(file):
        return iter(os.fsencode(file))

    resumed = loader_of([Path("abcd")], letters)
    resumed.load_state_dict(state_after_a_batch(loader_of(["abcd"], letters)))
    assert rows(resumed) == [ord("d")]


def test_a_state_from_other_samples_or_ranks_is_refused():
    changed = loader_of(read=lambda file: (sample + 1 for sample in read(file)))
    changed.load_state_dict(state_after_a_batch(loader_of()))
    with pytest.raises(dw.StateError, match="not as it was"):
        changed.get()
    state = state_after_a_batch(loader_of(shard=(0, 2), last="keep"))
    for shard in ((1, 2), (0, 3)):
        with pytest.raises(dw.StateError, match="belongs to rank 0 of 2"):
            loader_of(shard=shard, last="keep").load_state_dict(state)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    pass


@pytest.mark.parametrize("kind", [OSError, FrozenError])
def test_an_error_in_read_names_the_file_and_is_not_skipped(kind):
    def failing(file):
        yield from read(file)
        if file == (20, 7):
            raise kind

    loader = loader_of(read=failing, map=int, max_skips=5)
    assert [loader.get().tolist() for _ in range(3)] == [[0, 1, 2], [3, 20, 21], [22, 23, 24]]
    try:
        loader.get()
    except kind as error:
        assert "while reading the shard (20, 7)" in error.__notes__
    else:
        pytest.fail("the error was lost")


@pytest.mark.parametrize("pattern", ["*/*.txt", "**/*.txt", "**"])
def test_a_folder_that_cannot_be_searched_is_refused(pattern, tmp_path, monkeypatch):
    for name in ("open", "locked"):
        (tmp_path / name).mkdir()
    (tmp_path / "open" / "a.txt").touch()
    monkeypatch.setattr("os.access", lambda path, mode: "locked" not in path)  # root reads all
    with pytest.raises(PermissionError, match=f"cannot read {tmp_path}/locked/"):
        dw.Shards(tmp_path / pattern, read)


def test_a_glob_may_begin_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").touch()
    assert dw.Shards("~/*.txt", open).files == (str(tmp_path / "a.txt"),)


def test_no_message_shows_the_keys_in_a_url(caplog):
    def read(url):
        yield from range(32)
        raise ValueError("cut short")

    shards = dw.Shards(["https://me:secret@127.0.0.1/a.txt?key=secret"], read)
    loader = dw.Loader(shards, 1, map=lambda n: 1 // n, max_skips=1)
    with pytest.raises(ValueError, match="cut short") as caught:
        list(loader)
    for text in (caplog.text, str(caught.value.__notes__), str(loader.stats().skipped)):
        assert "127.0.0.1/a.txt" in text and "secret" not in text
