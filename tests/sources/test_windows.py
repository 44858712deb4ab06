import gc
import os
import pickle
import shutil
import tempfile
import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import optional, through_json

import dataworkers as dw


def make_series(lengths):
    """Step t of series n holds 1000 n + t, so a window tells where it is from."""
    return [1000 * number + np.arange(length) for number, length in enumerate(lengths)]


def saved(series, folder, extension="bin"):
    folder.mkdir(exist_ok=True)
    files = [str(folder / f"{number:04}.{extension}") for number in range(len(series))]
    for file, steps in zip(files, series, strict=True):
        np.save(file, steps) if extension == "npy" else steps.tofile(file)
    return files


def in_form(form, series, folder):
    """The source's `series` and options, and the name of each series."""
    if form == "arrays":
        return series, {}, range(len(series))
    if form != "table":
        files = saved(series, folder, form)
        return f"{folder}/*", {"dtype": "int64"} if form == "bin" else {}, files
    values = np.random.default_rng(0).permutation(np.concatenate(series))
    table = optional("pyarrow").table({"id": values // 1000, "t": values % 1000, "x": values})
    parts = [table[: len(table) // 2], table[len(table) // 2 :]]
    return parts, {"by": "id", "time": "t", "columns": "x"}, range(len(series))


def whole(sample):
    return (np.concatenate(sample, -1) if isinstance(sample, tuple) else sample).tolist()


def plain_windows(series, width, stride):
    return [
        s[at : at + width].tolist() for s in series for at in range(0, len(s) - width + 1, stride)
    ]


shapes = {
    "lengths": st.lists(st.integers(0, 40), max_size=5).map(lambda some: [*some, 30]),
    "length": st.integers(1, 6),
    "horizon": st.integers(0, 3),
    "stride": st.integers(1, 4),
}


@given(
    **shapes,
    form=st.sampled_from(["arrays", "npy", "bin", "table"]),
    size=st.integers(1, 9),
    ranks=st.integers(1, 3),
    shuffle=st.booleans(),
    stop=st.integers(0, 3),
)
def test_the_windows_are_those_of_a_plain_loop_on_any_ranks_and_after_a_resume(
    lengths, length, horizon, stride, form, size, ranks, shuffle, stop
):
    series = make_series(lengths)
    expected = plain_windows(series, length + horizon, stride)
    with tempfile.TemporaryDirectory() as folder:
        given, options, names = in_form(form, series, Path(folder))
        source = dw.SlidingWindows(given, length, horizon=horizon, stride=stride, **options)
        assert list(map(whole, source)) == expected
        found = []
        for rank in range(ranks):
            options = {"shuffle": shuffle, "shard": (rank, ranks), "last": "pad"}
            with dw.Loader(source, size, **options) as first:
                steps = list(first.steps(min(stop, len(first) - 1), info=True))
                second = dw.Loader(source, size, **options)
                second.load_state_dict(through_json(first.state_dict()))
            for batch, info in [*steps, *second.with_info()]:
                for row, index, origin in zip(
                    whole(batch), info.indices, info.origins, strict=True
                ):
                    if origin is not None:
                        assert row == expected[index]
                        assert origin == (None, names[row[0] // 1000], row[0] % 1000)
                        found.append(row)
    assert sorted(found) == expected
    short = [n for n in lengths if n < length + horizon and (n or form != "table")]
    assert second.stats().short_series == len(short)


@given(**shapes, fractions=st.sampled_from([[0.5, 0.5], [0.7, 0.3], [0.4, 0.3, 0.3]]))
def test_a_split_in_time_keeps_every_window_that_does_not_leak(
    lengths, length, horizon, stride, fractions
):
    series = make_series([*lengths, 100])
    source = dw.SlidingWindows(series, length, horizon=horizon, stride=stride)
    windows, seen, before = plain_windows(series, length + horizon, stride), set(), 0
    for part, share in zip(dw.split(source, fractions, shuffle=False), fractions, strict=True):
        own = {
            n for s in series for n in s[round(before * len(s)) : round((before + share) * len(s))]
        }
        found = [row for batch in dw.Loader(part, 7) for row in whole(batch)]
        assert found == [window for window in windows if own.issuperset(window[-horizon:])]
        assert seen.isdisjoint(step for window in found for step in window[-horizon:])
        used = {window[0] // 1000 for window in found}
        assert part.values().tolist() == sorted(step for step in own if step // 1000 in used)
        assert dw.Loader(part).stats().short_series == len(series) - len(used)
        seen.update(step for window in found for step in window)
        before += share


def test_a_part_in_time_is_split_again_within_its_own_steps():
    source = dw.SlidingWindows(np.arange(100), 10, horizon=2)
    later = dw.split(dw.split(source, [0.6, 0.4], shuffle=False)[1], [0.5, 0.5], shuffle=False)
    futures = [(part[0][1].tolist(), part[-1][1].tolist()) for part in later]
    assert futures == [([60, 61], [78, 79]), ([80, 81], [98, 99])]


def test_a_shuffled_split_holds_out_whole_series():
    source = dw.SlidingWindows(make_series([20] * 20), 5)

    def held_out(**options):
        train, test = dw.split(source, [0.8, 0.2], **options)
        assert sorted(map(whole, [*train, *test])) == list(map(whole, source))
        assert len(test) == 4 * 16
        return {int(window[0]) // 1000 for window in test}

    assert len(held_out()) == 4
    assert held_out() == held_out(seed=0) != held_out(seed=1)
    assert len({number // 4 for number in held_out(by=lambda name: name // 4)}) == 1
    with pytest.raises(ValueError, match="to split in time, pass shuffle=False"):
        dw.split(dw.SlidingWindows(np.arange(1000), 5), [0.8, 0.2])
    with pytest.raises(ValueError, match=r"part of 0\.1 would get no window"):
        dw.split(source, [0.9, 0.1], shuffle=False)
    with pytest.raises(ValueError, match="not 'user'"):
        dw.split(source, [0.5, 0.5], by="user")


def test_map_may_work_in_place_on_any_back_end(backend, tmp_path):
    def doubled(window):
        window *= 2
        return window

    series = make_series([9, 12])
    source = dw.SlidingWindows(saved(series, tmp_path, "npy"), 4, stride=2)
    loader = dw.Loader(source, 3, map=doubled, backend=backend, workers=1)
    assert (np.concatenate(list(loader)) // 2).tolist() == plain_windows(series, 4, 2)


def test_it_runs_on_threads_and_a_transform_in_a_process(tmp_path):
    source = dw.SlidingWindows(saved(make_series([50, 50]), tmp_path), 4, dtype="int64")
    with dw.Loader(source, 8) as loader:
        assert (loader.get().shape, loader.stats().backend) == ((8, 4), "thread")
    loader = dw.Loader(source, 8, transform=lambda batch: (batch, os.getpid()), workers=1)
    batches, processes = zip(*loader, strict=True)
    assert np.concatenate(batches).tolist() == list(map(whole, source))
    assert os.getpid() not in processes


@pytest.mark.parametrize("options", [{}, {"splits": 2}])
def test_origins_name_the_series_in_a_mix(options):
    series = make_series([3, 9, 12])
    mix = dw.Mix({"a": dw.SlidingWindows(series, 4), "b": dw.SlidingWindows(series, 4, stride=3)})
    loader = dw.Loader(mix, 5, shuffle=True, **options)
    pairs = [p for batch, info in loader.with_info() for p in zip(batch, info.origins, strict=True)]
    assert [origin.source for _, origin in pairs].count("b") == 5 == len(pairs) - 15
    assert all(row[0] == 1000 * origin.shard + origin.record for row, origin in pairs)
    assert "2 series, too short" in str(loader.stats())


def test_torchs_loader_gives_the_same_batches():
    torch = optional("torch")
    source = dw.SlidingWindows(make_series([9, 12]), 4, horizon=2)
    theirs = [[half.tolist() for half in batch] for batch in torch.utils.data.DataLoader(source, 4)]
    assert theirs == [[half.tolist() for half in batch] for batch in dw.Loader(source, 4)]


@pytest.mark.parametrize("form", ["fortran", "strided", "big-endian", "npy", "maps"])
def test_any_layout_gives_plain_time_major_batches(form, tmp_path):
    steps = np.arange(60.0).reshape(20, 3)
    (file,) = saved([np.asfortranarray(steps)], tmp_path, "npy")
    series = {
        "fortran": np.asfortranarray(steps),
        "strided": steps.repeat(2, 0)[::2],
        "big-endian": steps.astype(">f8"),
        "npy": file,
        "maps": [np.load(file, "r"), np.load(file, "r")[:0]],
    }[form]
    past, future = next(iter(dw.Loader(dw.SlidingWindows(series, 4, horizon=1), 5, batch_axes=1)))
    assert past.tolist() == np.stack([steps[n : n + 4] for n in range(5)], 1).tolist()
    assert future.tolist() == [steps[4:9].tolist()]
    assert past.flags.c_contiguous and past.flags.writeable and past.dtype == np.float64


def test_a_trillion_tokens_need_no_table_and_no_copy(tmp_path):
    for name in ("a.bin", "b.bin"):
        with (tmp_path / name).open("wb") as file:
            file.seek(10**12 - 2)
            file.write(np.uint16(7).tobytes())
    tracemalloc.start()
    try:
        source = dw.SlidingWindows(tmp_path, 2049, dtype="uint16")
        train, test = dw.split(source, [0.9, 0.1], shuffle=False)
        with dw.Loader(train, 8, shuffle=True, workers=0) as loader:
            assert loader.get().shape == (8, 2049)
            assert loader.state_dict()["length"] == 9 * 10**11 - 2 * 2048
        mapped = dw.SlidingWindows(
            [np.memmap(file, "uint16", "r") for file in tmp_path.iterdir()], 4
        )
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert len(pickle.dumps(source)) < 5000
    assert test[-1][-1] == mapped[-1][-1] == 7


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="it counts descriptors on Linux")
def test_many_files_hold_few_descriptors_and_none_afterwards(tmp_path):
    series = make_series([3] * 400)
    files, before = saved(series, tmp_path), len(os.listdir("/proc/self/fd"))
    source = dw.SlidingWindows(files, 3, dtype="int64")
    rows = np.concatenate(list(dw.Loader(source, 64, shuffle=True, workers=0)))
    assert sorted(rows.tolist()) == plain_windows(series, 3, 1)
    assert len(os.listdir("/proc/self/fd")) <= before + 140
    del source
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_state_survives_a_move_and_refuses_other_data(tmp_path):
    def make(folder, length=4):
        windows = dw.SlidingWindows(tmp_path / folder, length, stride=8, dtype="int64")
        return dw.Loader(windows, 2, shuffle=True)

    series = make_series([8] * 10)
    saved(series, tmp_path / "old")
    with make("old") as loader:
        loader.get()
        state, rest = through_json(loader.state_dict()), list(map(whole, loader.steps(4)))
    shutil.move(tmp_path / "old", tmp_path / "new")
    (loader := make("new")).load_state_dict(state)
    assert list(map(whole, loader)) == rest
    saved([series[1], series[0], *series[2:]], tmp_path / "swapped")
    for other in (make("swapped"), make("new", 5)):
        with pytest.raises(dw.StateError, match="other rows"):
            other.load_state_dict(state)


def test_a_series_is_joined_from_unsorted_files_whose_types_differ(tmp_path):
    optional("pyarrow")
    (tmp_path / "a.csv").write_text("id,when,x,y\nb,2024-01-10,3,\na,2024-01-02,1,\n")
    (tmp_path / "b.csv").write_text("y,x,when,id\n7,2.5,2024-01-09,b\n8,0.5,2024-01-01,a\n")
    (tmp_path / "c.csv").write_text("id,when,x,y\n")
    source = dw.SlidingWindows(tmp_path, 2, by="id", time="when", dtype="float32")
    batch, info = next(iter(dw.Loader(source, 2).with_info()))
    np.testing.assert_equal(batch, [[[0.5, 8], [1, np.nan]], [[2.5, 7], [3, np.nan]]])
    assert batch.dtype == np.float32
    assert info.origins == [(None, "a", 0), (None, "b", 0)]
    assert len(dw.split(source, [0.5, 0.5], by="id")[0]) == 1
    _, info = next(iter(dw.Loader(dw.SlidingWindows(f"{tmp_path}/*", 2), 2).with_info()))
    assert [Path(origin.shard).name for origin in info.origins] == ["a.csv", "b.csv"]


def test_dates_join_times_and_ids_join_padded_ones(tmp_path):
    optional("pyarrow")
    (tmp_path / "a.csv").write_text("id,when,x\n100,2024-01-02,2\n")
    (tmp_path / "b.csv").write_text("id,when,x\n007,2024-01-01 23:00,0\n100,2024-01-01 23:00,1\n")
    source = dw.SlidingWindows(tmp_path, 2, by="id", time="when", columns="x")
    batch, info = next(iter(dw.Loader(source, 2).with_info()))
    assert batch.tolist() == [[1, 2]] and info.origins == [(None, "100", 0)]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_index_that_pandas_saves_is_no_feature(kind, tmp_path):
    optional("pyarrow")
    frame = optional("pandas").DataFrame({"x": [1, 2, 3]}, index=[7, 5, 6])
    getattr(frame, f"to_{kind}")(tmp_path / f"a.{kind}")
    assert dw.SlidingWindows(tmp_path, 3, dtype="float32")[0].tolist() == [[1], [2], [3]]
    index = "" if kind == "csv" else "__index_level_0__"
    assert dw.SlidingWindows(tmp_path, 3, time=index)[0]["x"].tolist() == [2, 3, 1]


def test_shards_bring_their_options(tmp_path, monkeypatch):
    optional("pyarrow")
    (tmp_path / "a.csv").write_text("t;x;y;z\n2;1,500;1;a\n1;;0,5;b\n")
    read = partial(dw.formats.csv, decimal=",")
    shards = dw.Shards(tmp_path, read, columns=["t", "x", "y"], fill={"x": -1})
    monkeypatch.setattr("dataworkers.formats.csv_rows._HEAD_BYTES", 22)  # y's type shows late.
    with pytest.raises(ValueError, match=r"decimal=.* dw\.Shards\(files, partial"):
        dw.SlidingWindows(tmp_path, 2)
    assert dw.SlidingWindows(shards, 2, time="t", dtype="f4")[0].tolist() == [[-1, 0.5], [1.5, 1]]
    own = dw.Shards([2, 3], lambda count: ({"x": n} for n in range(count)))
    assert dw.SlidingWindows(own, 2, columns="x").values().tolist() == [0, 1, 0, 1, 2]
    with pytest.raises(ValueError, match="split the windows"):
        dw.SlidingWindows(dw.split(own, [0.5, 0.5])[0], 2)


@pytest.mark.parametrize("columns", [None, ["x"]])
def test_the_id_may_be_in_the_names_of_folders(columns, tmp_path):
    table = optional("pyarrow").table({"id": list("abab"), "t": [2, 1, 1, 2], "x": [2, 3, 1, 4]})
    optional("pyarrow.parquet").write_to_dataset(table, tmp_path, ["id", "t"])
    source = dw.SlidingWindows(tmp_path, 2, by="id", time="t", columns=columns)
    batch, info = next(iter(dw.Loader(source, 2).with_info()))
    assert {key: own.tolist() for key, own in batch.items()} == {"x": [[1, 2], [3, 4]]}
    assert [origin.shard for origin in info.origins] == ["a", "b"]


def test_columns_keep_their_types_whether_gathered_or_stacked():
    arrow = optional("pyarrow")
    times = [datetime(2024, 1, day) for day in (3, 1, 2)]
    table = arrow.table(
        {
            "when": times,
            "small": arrow.array([3, 1, 2], "int8"),
            "gap": [3, None, 2],
            "word": arrow.array(["c", None, "b"]).dictionary_encode(),
            "pair": [[3, 3], [1, 1], [2, 2]],
        }
    )
    source = dw.SlidingWindows(table, 2, time="when", columns=table.column_names)
    for options in ({}, {"map": dict}):
        (batch,) = dw.Loader(source, 2, **options)
        assert batch["when"][0].tolist() == sorted(times)[:2]
        assert (batch["small"].dtype, batch["small"].tolist()) == (np.int8, [[1, 2], [2, 3]])
        np.testing.assert_equal(batch["gap"], [[np.nan, 2], [2, 3]])
        assert batch["word"].tolist() == [[None, "b"], ["b", "c"]]
        assert batch["pair"].shape == (2, 2, 2)
    prices = arrow.table({"price": [Decimal("1.5"), None], "open": [True, None]})
    np.testing.assert_equal(dw.SlidingWindows(prices, 2, dtype=float)[0], [[1.5, 1], [np.nan] * 2])


def test_a_frame_is_sorted_by_several_ids_and_by_instants():
    pandas = optional("pandas")
    # The clocks go back in this night, so two of these read 02:30.
    when = pandas.date_range(datetime(2024, 10, 26, 23, 30, tzinfo=UTC), periods=3, freq="h")
    frame = pandas.DataFrame({"when": when.tz_convert("Europe/Paris").repeat(2), "x": range(6)})
    frame = frame.assign(shop="s", item=pandas.Categorical(["a", "b"] * 3))[::-1]
    source = dw.SlidingWindows(frame, 3, by=["shop", "item"], time="when")
    batch, info = next(iter(dw.Loader(source, 2).with_info()))
    assert {key: own.tolist() for key, own in batch.items()} == {"x": [[0, 2, 4], [1, 3, 5]]}
    assert [origin.shard for origin in info.origins] == [("s", "a"), ("s", "b")]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ([{"x": [1]}], {"by": "id"}, r"no column 'id', only \['x'\]"),
        ([{"x": [1]}], {"columns": ["y"]}, "no column 'y'"),
        ([{"x": [1]}, {"y": [1]}], {}, "table 0 has no column 'y'"),
        ([{"x": [1]}], {"time": "x"}, "no column is left"),
        ([{"x": []}], {}, "no rows"),
        ([{"x": [1]}, {"x": ["a"]}], {}, "'x' cannot be .* int64 in table 0 and string in table 1"),
        ([{"x": [1, 2], "t": [1, 1]}], {"time": "t"}, "several rows whose 't' is 1.* by"),
        ([{"x": [1, 2], "t": [1, None]}], {"time": "t"}, "'t' is null in 1 rows"),
        ([{"x": [1, 2], "id": [1, np.nan]}], {"by": "id"}, "'id' is null in 1 rows"),
        ([{"x": [1, 2], "t": ["9/1/24", "10/1/24"]}], {"time": "t"}, "'t' holds text"),
        ([{"x": [1, 2], "t": ["2024-01", "NaT"]}], {"time": "t"}, "'t' holds text"),
        ([{"x": [1, 2], "id": ["a", ""]}], {"by": "id"}, "'id' is null in 1 rows"),
        ([{"x": ["a"]}], {"dtype": "float32"}, "'x' of string cannot become float32"),
        ([{"x": ["1,5", "NA", "-", "2,5"]}], {"dtype": "float32"}, "'-' is no number"),
        ([{"x": [1, None]}], {"dtype": "int64"}, "it has nulls"),
        ([{"x": [300]}], {"dtype": "uint8"}, "cannot become uint8"),
        ([{"x": [2**60 + 1, None]}], {}, "would round"),
        ([{"x": [[1], [1, 2]]}], {}, "no one shape"),
    ],
)
def test_bad_tables_are_refused_at_once(columns, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dw.SlidingWindows(list(map(optional("pyarrow").table, columns)), 1, **options)


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        ([], {}, "series is empty"),
        (
            [np.ones(1), np.ones(2)],
            {"horizon": 2},
            "3 steps, but the longest of the 2 series has 2",
        ),
        ([np.ones((5, 2)), np.ones((5, 3))], {}, r"series 1 has shape \(5, 3\)"),
        ([np.ones(5), np.arange(5)], {}, "pass a dtype"),
        (np.ones(5), {"dtype": "int32"}, "would change"),
        (np.ones(5), {"by": "id"}, "are for tables"),
        (np.ones(5), {"stride": 0}, "stride"),
        ({"x": [1, 2]}, {}, "not an array of steps"),
        (["s3://bucket/a.npy"], {}, "not on a disk"),
    ],
)
def test_bad_arrays_are_refused_at_once(series, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dw.SlidingWindows(series, 1, **options)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("a.bin", None, "a.bin holds raw numbers"),
        ("a.BIN", "uint16", "a.BIN has 7 bytes, which is no whole number of uint16"),
        ("a.npy", None, "a.npy is truncated or damaged"),
        ("a.idx", "uint8", "a.idx ends in none of .npy"),
    ],
)
def test_bad_files_are_refused_at_once(name, dtype, message, tmp_path):
    (tmp_path / name).write_bytes(b"1234567")
    with pytest.raises(ValueError, match=message):
        dw.SlidingWindows(tmp_path, 1, dtype=dtype)


def test_a_file_that_was_cut_is_named(tmp_path):
    (file,) = saved([np.arange(100)], tmp_path, "npy")
    in_worker = pickle.loads(pickle.dumps(dw.SlidingWindows(file, 4)))
    os.truncate(file, 500)
    with pytest.raises(ValueError, match=r"0000\.npy is truncated"):
        dw.Loader(in_worker, 4).get()
    with pytest.raises(ValueError, match=r"0000\.npy is truncated"):
        dw.SlidingWindows(file, 4)
