import asyncio
import base64
import copy
import io
import json
import pickle
import random
import threading

import numpy as np
import pytest
from support import ROOT, Items, assert_same, optional, rows, run_script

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

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 24

    def __getitem__(self, index):
        with open(self.path, "a") as file:
            file.write(f"{index}\n")
        return sample(index)

    def asked(self):
        return sorted(map(int, self.path.read_text().split()))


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


def test_it_fills_up_and_never_evicts(tmp_path):
    source = Items(100, sample)
    cached = dw.Cached(source, 250_000, tmp_path)
    epochs(cached, 1, workers=4)
    missed = []
    for _ in range(2):
        source.asked.clear()
        epochs(cached, 1)
        missed.append(sorted(source.asked))
    assert missed[0] == missed[1]
    assert len(missed[0]) == 70
    assert 240_000 < next(tmp_path.iterdir()).stat().st_size <= 250_000


def test_an_item_that_is_too_large_does_not_close_the_cache():
    source = Items(4, lambda index: np.zeros(10 if index else 10**6))
    cached = dw.Cached(source, 10_000)
    assert [len(cached[index]) for index in (0, 1, 0, 1)] == [10**6, 10] * 2
    assert source.asked == [0, 1, 0]


@pytest.mark.parametrize("count", [5, None])
def test_chunks(count):
    asked = []

    def chunk(index):
        if index >= 5:
            raise dw.EndOfData
        asked.append(index)
        return np.arange(3 * index, 3 * index + 3)

    loader = dw.Loader(dw.Cached(dw.Chunks(chunk, count, copy=False), 10**6), 4)
    assert rows(loader) == rows(loader) == list(range(15))
    assert sorted(asked) == list(range(5))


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


def test_later_runs_use_the_folder_after_checking_two_items(tmp_path):
    first = epochs(dw.Cached(Items(24, sample), 1e9, tmp_path / "new"), 1)
    source = Items(24, sample)
    assert_same(epochs(dw.Cached(source, 1e9, tmp_path / "new"), 1, workers=0), first)
    assert len(source.asked) == 2
    out_of_reach = Items(24, lambda index: open(tmp_path / "absent").read())  # noqa: SIM115
    assert_same(epochs(dw.Cached(out_of_reach, 1e9, tmp_path / "new"), 1), first)


@pytest.mark.parametrize(
    "other", [float, lambda n: np.full((2, 1), n), lambda n: np.full(2, n, "u8")]
)
def test_a_folder_of_other_data_is_refused_before_any_of_it_is_delivered(tmp_path, other):
    list(dw.Loader(dw.Cached(Items(24, lambda n: np.full(2, n)), 1e9, tmp_path), 4))
    found = []
    with pytest.raises(dw.StateError, match="delete that file"):
        found.extend(dw.Loader(dw.Cached(Items(24, other), 1e9, tmp_path), 4, max_skips=99))
    assert found == []
    assert rows(dw.Loader(dw.Cached(Items(9, float), 1e9, tmp_path), 4)) == list(range(9))


def test_a_file_that_was_replaced_is_left_alone(tmp_path):
    old = dw.Cached(Items(9), 1e9, tmp_path)
    (path,) = tmp_path.iterdir()
    path.unlink()
    list(dw.Loader(dw.Cached(Items(9, float), 1e9, tmp_path)))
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
            def __getitem__(self, index): return np.full(1500, index) if fills else 1 / 0
        def rows(rank, ranks):
            cached = dw.Cached(Source(), 1e9, {str(tmp_path)!r})
            loader = dw.Loader(cached, 4, shard=(rank, ranks), last="keep", workers=3)
            return np.concatenate(list(loader))
        fills = True
        for rank in range(3):
            if not os.fork():
                rows(rank % 2, 2)
                os._exit(0)
        print([os.wait()[1] for _ in range(3)])
        fills = False
        print((rows(0, 1) == np.arange(600)[:, None]).all())
    """)
    assert result.stdout == "[0, 0, 0]\nTrue\n", result.stderr
    assert next(tmp_path.iterdir()).stat().st_size < 601 * (12_000 + 256)


def test_a_damaged_file_gives_the_right_items_and_is_mended(tmp_path):
    expected = epochs(dw.Cached(Items(8, sample), 1e9, tmp_path), 1)
    (path,) = tmp_path.iterdir()
    whole, draws = path.read_bytes(), random.Random(0)
    for at in [0, 9, 20, 31, 40, *draws.sample(range(len(whole)), 6)]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert_same(epochs(dw.Cached(Items(8, sample), 1e9, tmp_path), 1), expected)
            assert_same(epochs(dw.Cached(Items(8, None), 1e9, tmp_path), 1), expected)


def test_a_file_of_format_1_is_still_read(tmp_path):
    for name, data in json.loads((ROOT / "tests/fixtures/cache-1.json").read_text()).items():
        (tmp_path / name).write_bytes(base64.b64decode(data))
    cached = dw.Cached(Items(2, None), 0, tmp_path)
    assert [cached[0], cached[1]] == [("a", 1), (bytes(5000), None)]


@pytest.mark.parametrize("draw", [lambda: dw.rng().random(), random.random, np.random.random])
def test_a_random_source_is_warned_of(draw, caplog):
    epochs(dw.Cached(Items(8, lambda _: draw()), 1e9), workers=0)
    assert caplog.text.count("repeats the draws") == 1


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


def test_tensors_and_images(tmp_path, caplog):
    torch, image = optional("torch"), optional("PIL.Image")
    table, file = torch.arange(10**6).reshape(1000, 1000), io.BytesIO()
    image.new("P", (4, 3), 5).save(file, "PNG")

    def opened():
        return image.open(io.BytesIO(file.getvalue()))

    source = Items(4, lambda index: (table[index], opened().convert("RGB")))
    for _ in range(2):
        cached = dw.Cached(source, 50_000, tmp_path)
        for index in [*range(4), *range(4)]:
            row, picture = cached[index]
            assert torch.equal(row, table[index])
            assert picture.tobytes() == opened().convert("RGB").tobytes()
    assert (len(source.asked), caplog.text) == (6, "")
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
