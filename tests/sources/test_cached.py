import asyncio
import base64
import copy
import io
import json
import os
import pickle
import random
import threading
import time

import numpy as np
import pytest
from support import ENVIRONMENT, ROOT, Items, assert_same, optional, rows, run_script

import dataworkers as dw


def sample(index):
    return {"x": np.full(2000, index, np.float32), "small": np.arange(3) + index, "y": str(index)}


def augment(item):
    item["x"] += dw.rng().random()
    item["small"] *= 2
    return item


def epochs(source, count=3, **options):
    loader = dw.Loader(source, 4, shuffle=True, **options)
    return [list(loader) for _ in range(count)]


class Logged:
    """Writes down each fetch, whichever process makes it."""

    def __init__(self, path, make=sample, length=24):
        self.path, self.make, self.length = path, make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with open(self.path, "a") as file:
            file.write(f"{index}\n")
        return self.make(index)

    def asked(self):
        """The items that were fetched since the last call."""
        found = self.path.read_text().split() if self.path.exists() else []
        self.path.write_text("")
        return sorted(map(int, found))


def test_each_item_is_fetched_once_and_map_never_changes_it(backend, tmp_path):
    source = Logged(tmp_path / "log")
    found = epochs(dw.Cached(source, 1e9), map=augment, backend=backend, workers=2)
    assert_same(found, epochs(Items(24, sample), map=augment))
    assert source.asked() == list(range(24))


def test_each_use_of_an_item_gets_its_own_copy():
    cached = dw.Cached(Items(1, sample), 10**6)
    uses = []
    for change in range(3):
        uses.append(cached[0]["x"])
        uses[-1] += change
    assert [set(use.tolist()) for use in uses] == [{0}, {1}, {2}]


@pytest.mark.threads
def test_it_fills_up_and_never_evicts(tmp_path):
    source = Logged(tmp_path / "log", length=100)
    cached = dw.Cached(source, 250_000, tmp_path)
    epochs(cached, 1, workers=4)
    missed = []
    for _ in range(2):
        source.asked()
        epochs(cached, 1)
        missed.append(source.asked())
    assert missed[0] == missed[1]
    assert len(missed[0]) == 70
    assert 240_000 < next(tmp_path.glob("*.cache")).stat().st_size <= 250_000


@pytest.mark.threads
def test_an_item_that_is_too_large_does_not_close_the_cache():
    source = Items(4, lambda index: np.zeros(10 if index else 10**6))
    cached = dw.Cached(source, 10_000)
    assert [len(cached[index]) for index in (0, 1, 0, 1)] == [10**6, 10] * 2
    assert source.asked == [0, 1, 0]


@pytest.mark.threads
@pytest.mark.parametrize("count", [5, None])
def test_chunks(count, tmp_path):
    source = Logged(tmp_path / "log", lambda index: np.arange(3 * index, 3 * index + 3))

    def chunk(index):
        if index >= 5:
            raise dw.EndOfData
        return source[index]

    loader = dw.Loader(dw.Cached(dw.Chunks(chunk, count, copy=False), 10**6), 4)
    assert rows(loader) == rows(loader) == list(range(15))
    assert source.asked() == list(range(5))


@pytest.mark.threads
def test_an_async_source_and_a_member_of_a_mix():
    class Remote(Items):
        async def __getitem__(self, index):
            return await asyncio.sleep(0, super().__getitem__(index))

    source = Remote(10)
    loader = dw.Loader(dw.Mix({"a": dw.Cached(source, 10**6), "b": range(10, 14)}), 4)
    assert sorted(rows(loader)) == sorted(rows(loader)) == list(range(14))
    assert sorted(source.asked) == list(range(10))


def test_a_state_does_not_depend_on_the_cache():
    plain, cached = (dw.Loader(s, 4, shuffle=True) for s in (range(12), dw.Cached(range(12), 9999)))
    plain.get()
    cached.load_state_dict(plain.state_dict())
    assert rows(cached) == rows(plain)


def stored_at(path):
    """A source whose data lies behind a path, where the key does not see it."""
    return Logged(path.with_name("log"), lambda index: np.load(path)[index])


def test_later_runs_use_the_folder_after_checking_two_items(tmp_path):
    source = stored_at(data := tmp_path / "data.npy")
    np.save(data, np.arange(24))
    first = epochs(dw.Cached(source, 1e9, tmp_path / "new"), 2)
    assert source.asked() == list(range(24))
    later = dw.Cached(source, 1e9, tmp_path / "new")
    assert_same(epochs(later, 2, backend="fork", workers=1), first)
    assert len(source.asked()) == 2
    data.unlink()
    assert_same(epochs(dw.Cached(source, 1e9, tmp_path / "new"), 2), first)


@pytest.mark.parametrize("other", [np.ones((24, 2)), np.zeros((24, 2, 1)), np.zeros((24, 2), "u8")])
def test_a_folder_of_other_data_is_refused_before_any_of_it_is_delivered(tmp_path, other):
    source, found = stored_at(data := tmp_path / "data.npy"), []
    np.save(data, np.zeros((24, 2)))
    list(dw.Loader(dw.Cached(source, 1e9, tmp_path), 4))
    np.save(data, other)
    with pytest.raises(dw.StateError, match="delete that file"):
        found.extend(dw.Loader(dw.Cached(source, 1e9, tmp_path), 4, max_skips=99))
    assert found == []


@pytest.mark.threads
def test_each_fold_has_its_own_file(tmp_path):
    subset, source = optional("torch.utils.data").Subset, Logged(tmp_path / "log", int, 100)
    for most_fetches in (80, 8):
        for fold in range(5):
            train = [index for index in range(100) if index // 20 != fold]
            assert rows(dw.Loader(dw.Cached(subset(source, train), 1e9, tmp_path), 8)) == train
            assert 0 < len(source.asked()) <= most_fetches


class Labelled:
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return int(self.labels[index])


HOLDERS = {
    "list": list,
    "dict": lambda labels: dict(enumerate(labels)),
    "array": np.array,
    "NumPy numbers": lambda labels: list(np.array(labels)),
    "tensor": lambda labels: optional("torch").tensor(labels),
    "series": lambda labels: optional("pandas").Series(labels),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_one_corrected_label_is_seen_in_the_next_epoch_and_run(holder, tmp_path):
    wrong, right = [0] * 600, [0] * 377 + [1] + [0] * 222
    source = Labelled(HOLDERS[holder](wrong))
    loader = dw.Loader(dw.Cached(source, 1e9, tmp_path), 100)
    assert rows(loader) == wrong
    later = dw.Cached(Labelled(HOLDERS[holder](right)), 0, tmp_path)
    source.labels[377] = 1
    assert rows(dw.Loader(later, 100)) == rows(loader) == right


def test_one_corrected_record_is_seen():
    class Label:
        def __init__(self, number):
            self.number = number

        def __int__(self):
            return self.number

    source = Labelled([Label(0) for _ in range(600)])
    loader = dw.Loader(dw.Cached(source, 1e9), 100)
    assert sum(rows(loader)) == 0
    source.labels[377].number = 1
    assert sum(rows(loader)) == 1


@pytest.mark.parametrize("name", ["auto", "thread", "fork", "process"])
@pytest.mark.parametrize("wrap", [lambda c: c, lambda c: dw.Mix({"a": c}), Labelled])
def test_a_change_reaches_every_backend_and_wrapper(name, wrap):
    source = Labelled([0] * 8)
    # Only the default drops the work ahead when the loop changes something.
    options = {"backend": name, "workers": 1, "prefetch_next_epoch": name == "auto"}
    with dw.Loader(wrap(dw.Cached(source, 1e9)), 4, **options) as loader:
        assert rows(loader) == [0] * 8
        source.labels = [1] * 8
        assert rows(loader) == [1] * 8


def test_a_change_is_seen_under_torchs_loader():
    source = Labelled([0] * 8)
    loader = optional("torch.utils.data").DataLoader(dw.Cached(source, 1e9), 8)
    assert next(iter(loader)).sum() == 0
    source.labels[5] = 1
    assert next(iter(loader)).sum() == 1


def test_items_made_after_a_change_do_not_stay_under_the_old_key(tmp_path):
    source = Labelled([0] * 4)
    cached = dw.Cached(source, 1e9, tmp_path)
    assert [cached[0], cached[1]] == [0, 0]
    source.labels[3] = 1
    assert rows(dw.Loader([cached[3]], 1)) + rows(dw.Loader(cached, 4)) == [1, 0, 0, 0, 1]
    assert rows(dw.Loader(dw.Cached(Labelled([0] * 4), 1e9, tmp_path), 4, workers=0)) == [0] * 4


PROGRAM = """
import functools
LIMIT = 99
class Scale:
    def __init__(self, by=1): self.by = by
    def __call__(self, n): return n * self.by if n > 8 else n
@functools.cache
def clip(n): return min(n, LIMIT)
class Base:
    top = 98
    @property
    def bound(self): return min(self.top, 97)
class Source(Base):
    def __len__(self): return 12
    def __getitem__(self, index): return min(Scale()(clip(index)), self.bound)
"""


@pytest.mark.parametrize(
    "edit", [("99", "9"), ("98", "9"), ("97", "9"), ("by=1", "by=2"), ("(n, LIMIT)", "(n, 9)")]
)
def test_an_edit_to_the_code_gives_new_items(edit, tmp_path):
    for text in (PROGRAM, "\n\n" + PROGRAM, PROGRAM.replace(*edit)):
        exec(text, module := {"__name__": "__main__"})
        source = module["Source"]()
        found = rows(dw.Loader(dw.Cached(source, 1e9, tmp_path), 4, workers=0))
        assert found == [source[index] for index in range(12)]
    assert len(list(tmp_path.iterdir())) == 2


def test_the_key_is_the_same_in_every_run(tmp_path, monkeypatch):
    for name in ("pandas", "h5py", "datasets"):
        optional(name)
    with optional("h5py").File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(4)
    for seed in "12":
        monkeypatch.setitem(ENVIRONMENT, "PYTHONHASHSEED", seed)
        result = run_script(f"""
            import datasets, h5py, pandas, pathlib, re, threading
            class Source:
                def __len__(self): return 4
                def __getitem__(self, index): return index if self.held else None
            source = Source()
            source.held = [
                set("abcdef"), set(map(pathlib.Path, "abcdef")), re.compile("a"), threading.Lock(),
                np.random.default_rng(), object(), pandas.DataFrame(dict(a=["x", "y"], b=[1, 2])),
                h5py.File({str(tmp_path / "data.h5")!r})["x"], source,
                dict.fromkeys(set("abcdef"), source.__len__),
                datasets.Dataset.from_dict(dict(a=[1, 2, 3])).select([2, 0]),
            ]
            dw.Cached(source, 1e9, {str(tmp_path / "cache")!r})
        """)
        assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize("options", [{"workers": 0}, {"backend": "fork", "workers": 2}])
def test_what_a_source_changes_in_itself_is_not_a_new_source(options, tmp_path):
    shared = optional("torch").zeros(24).share_memory_()

    class Lazy(Labelled):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            shared[index] += 1
            if self.labels is None:
                self.labels = [0] * 24
            return self.labels[index]

    loader = dw.Loader(dw.Cached(source := Lazy(None), 1e9, tmp_path), 4, **options)
    assert rows(loader) == rows(loader) == [0] * 24
    assert shared.tolist() == [1] * 24
    source.labels = [1] * 24
    assert rows(loader) == [1] * 24


def test_an_edited_image_is_read_again(tmp_path):
    optional("PIL")
    folder = optional("dataworkers.images").Folder
    (tmp_path / "cat").mkdir()
    for number in range(9):
        (tmp_path / f"cat/{number}.jpg").write_bytes(b"old")
    loader = dw.Loader(dw.Cached(folder(tmp_path), 1e9))
    assert [data for data, _ in loader] == [b"old"] * 9
    (tmp_path / "cat/8.jpg").write_bytes(b"new")
    os.utime(tmp_path / "cat/8.jpg", (1, 1))
    assert [data for data, _ in loader] == [b"old"] * 8 + [b"new"]


def test_a_file_that_was_replaced_is_left_alone(tmp_path):
    old = dw.Cached(Items(9), 1e9, tmp_path)
    (path,) = tmp_path.iterdir()
    path.unlink()
    list(dw.Loader(dw.Cached(Items(9), 1e9, tmp_path)))
    whole = path.read_bytes()
    assert (old[3], path.read_bytes()) == (3, whole)


def test_a_deep_copy_has_its_own_items():
    cached = dw.Cached(Items(4), 1e9)
    twin = copy.deepcopy(cached)
    twin.source.make = str
    assert (cached[1], twin[1], cached[1]) == (1, "1", 1)


def test_ranks_fill_one_folder_side_by_side(tmp_path):
    result = run_script(f"""
        class Source:
            def __len__(self): return 600
            def __getitem__(self, n): return 1 / 0 if os.getenv("FULL") else np.full(1500, n)
        def rows(rank, ranks):
            cached = dw.Cached(Source(), 1e9, {str(tmp_path)!r})
            loader = dw.Loader(cached, 4, shard=(rank, ranks), last="keep", workers=3)
            return np.concatenate(list(loader))
        for rank in range(3):
            if not os.fork():
                rows(rank % 2, 2)
                os._exit(0)
        print([os.wait()[1] for _ in range(3)])
        os.environ["FULL"] = "1"
        print((rows(0, 1) == np.arange(600)[:, None]).all())
    """)
    assert result.stdout == "[0, 0, 0]\nTrue\n", result.stderr
    assert next(tmp_path.iterdir()).stat().st_size < 601 * (12_000 + 256)


@pytest.mark.threads
@pytest.mark.parametrize("in_use", [False, True])
def test_a_damaged_file_gives_the_right_items_and_is_mended(tmp_path, in_use):
    source = Logged(tmp_path / "log", length=8)
    expected = epochs(dw.Cached(source, 1e9, tmp_path), 1, workers=0)
    (path,) = tmp_path.glob("*.cache")
    whole, draws = path.read_bytes(), random.Random(0)
    for at in [0, 9, 20, 31, 40, *draws.sample(range(len(whole)), 6)]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(whole if in_use else damaged)
            cached = dw.Cached(source, 1e9, tmp_path)
            if in_use:
                epochs(cached, 1, workers=0)
                path.write_bytes(damaged)
            assert_same(epochs(cached, 1, workers=0), expected)
            source.asked()
            assert_same(epochs(cached, 1, workers=0), expected)
            assert len(source.asked()) <= 1


@pytest.mark.parametrize("length", [10, 10_000])
def test_an_item_that_was_read_long_after_it_was_written_is_checked_again(tmp_path, length):
    cached = dw.Cached(Items(1, lambda _: b"a" * length), 1e9, tmp_path)
    cached[0]
    time.sleep(0.1)
    assert cached[0] == b"a" * length
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"aaaa", b"bbbb"))
    assert cached[0] == b"a" * length


FIXTURE_ITEMS = [("a", 1), (bytes(5000), None)]


def unpack(fixture, folder):
    for name, data in json.loads((ROOT / "tests/fixtures" / fixture).read_text()).items():
        (folder / name).write_bytes(base64.b64decode(data))


@pytest.mark.parametrize("second", [FIXTURE_ITEMS[1], "corrected"])
def test_a_file_of_format_1_is_adopted_if_it_agrees(tmp_path, second):
    unpack("cache-1.json", tmp_path)
    source = Items(2, [FIXTURE_ITEMS[0], second].__getitem__)
    cached = dw.Cached(source, 0, tmp_path)
    assert [cached[0], cached[1]] == [FIXTURE_ITEMS[0], second]
    is_adopted = next(tmp_path.glob("*.2.cache")).stat().st_size > 0
    assert is_adopted == (second != "corrected") != (tmp_path / "Items-2.1.cache").exists()


def test_adoption_takes_a_wide_sample(tmp_path):
    source = Labelled([0] * 2000)
    list(dw.Loader(dw.Cached(source, 1e9, tmp_path), 500, workers=0))
    next(tmp_path.iterdir()).rename(tmp_path / "Labelled-2000.1.cache")
    source.labels[1200:1300] = [1] * 100
    assert rows(dw.Loader(dw.Cached(source, 0, tmp_path), 500, workers=0)) == source.labels


def test_a_file_of_format_2_is_found_by_its_key(tmp_path):
    unpack("cache-2.json", tmp_path)
    cached = dw.Cached(FIXTURE_ITEMS, 0, tmp_path)
    assert [cached[0], cached[1]] == FIXTURE_ITEMS
    assert len(list(tmp_path.iterdir())) == 1


def draws_of(kind):
    held = np.random.default_rng(0)
    return {
        "ours": lambda _: dw.rng().random(),
        "random": lambda _: random.random(),
        "numpy": lambda _: np.random.random(),
        "torch": lambda _: float(optional("torch").rand(1)),
        "held": lambda _: held.random(),
        "unseeded": lambda _: np.random.default_rng().random(),
        "a coin": lambda _: float(held.random() < 0.3),
        "one late item": lambda index: held.random() if index == 90 else 0.0,
    }[kind]


@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"backend": "fork", "workers": 2}])
@pytest.mark.parametrize(
    "kind", ["ours", "random", "numpy", "torch", "held", "unseeded", "a coin", "one late item"]
)
def test_a_source_that_augments_is_refused(kind, options, tmp_path):
    optional("torch")
    cached = dw.Cached(Logged(tmp_path / "log", draws_of(kind), 100), 1e9)
    with pytest.raises(dw.StateError, match="Move that work into the loader's map"):
        epochs(cached, 1, **options)


@pytest.mark.threads
def test_draws_that_change_no_item_are_not_refused(tmp_path):
    held = random.Random(0)
    source = Logged(tmp_path / "log", lambda index: index if held.random() < 1 else None)
    loader = dw.Loader(dw.Cached(source, 1e9), 4)
    assert rows(loader) == list(range(24))
    source.asked()
    assert (rows(loader), source.asked()) == (list(range(24)), [])


def test_what_cannot_be_kept_is_still_delivered(caplog):
    cached = dw.Cached(Items(6, lambda index: (index, threading.Lock())), 1e9)
    assert rows(dw.Loader(cached, 2, map=lambda pair: pair[0], workers=0)) == list(range(6))
    assert caplog.text.count("cannot be kept") == 1


def test_a_copy_that_outlives_its_maker_starts_empty():
    cached = dw.Cached(Items(4), 1e9)
    assert cached[1] == 1
    saved = pickle.dumps(cached)
    assert pickle.loads(saved)[1] == 1
    del cached
    other = dw.Cached(Items(4, str), 1e9)  # it has the same descriptor
    assert (other[1], pickle.loads(saved)[1]) == ("1", 1)


@pytest.mark.threads
def test_tensors_and_images(tmp_path, caplog):
    torch, image = optional("torch"), optional("PIL.Image")
    table, file = torch.arange(10**6).reshape(1000, 1000), io.BytesIO()
    image.new("P", (4, 3), 5).save(file, "PNG")

    def opened():
        return image.open(io.BytesIO(file.getvalue()))

    source = Logged(tmp_path / "log", lambda n: (table[n], opened().convert("RGB")), 4)
    for _ in range(2):
        cached = dw.Cached(source, 50_000, tmp_path)
        for index in [*range(4), *range(4)]:
            row, picture = cached[index]
            assert torch.equal(row, table[index])
            assert picture.tobytes() == opened().convert("RGB").tobytes()
    assert (len(source.asked()), caplog.text) == (6, "")
    assert dw.Cached(Items(1, lambda _: opened()), 1e6)[0].format == "PNG"
    assert "an opened image" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((iter([1]), 9), TypeError, "indexed source or dw.Chunks"),
        (([1], -1), ValueError, "max_bytes"),
        (([1], "1 GB"), TypeError, "max_bytes"),
        (([1], 9, 3), TypeError, "folder"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        dw.Cached(*arguments)
