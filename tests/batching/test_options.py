"""Fill values, sides, named fields, and sequences that are split or cut."""

import numpy as np
import pytest

import dataworkers as dw

SAMPLES = [
    {"ids": np.array([1, 2, 3]), "labels": np.array([4, 5, 6])},
    {"ids": np.array([7]), "labels": np.array([8])},
]
WITH_SPEAKER = [sample | {"speaker": np.full(2, n + 1)} for n, sample in enumerate(SAMPLES)]


@pytest.fixture(params=[None, 1], ids=["plain", "splits"])
def splits(request):
    return request.param


def test_pad_has_a_value_for_each_field(splits):
    (batch,) = dw.Loader(SAMPLES, 2, collate=dw.Pad(value={"labels": -100}), splits=splits)
    assert batch["ids"].values.tolist() == [[1, 2, 3], [7, 0, 0]]
    assert batch["labels"].values.tolist() == [[4, 5, 6], [8, -100, -100]]


@pytest.mark.parametrize("axis", [0, 1])
def test_pad_on_the_left(axis):
    pad = dw.Pad(side="left", value=9, multiple=4)
    (batch,) = dw.Loader([sample["ids"] for sample in SAMPLES], 2, collate=pad, batch_axes=axis)
    assert np.moveaxis(batch.values, axis, 0).tolist() == [[9, 1, 2, 3], [9, 9, 9, 7]]
    assert np.array_equal(batch.mask, batch.values != 9)
    assert batch.lengths.tolist() == [3, 1]


def test_pad_on_the_left_with_features_and_an_empty_sequence():
    batch = dw.Pad(side="left")([np.ones((2, 2)), np.ones((0, 2)), np.ones((1, 2))])
    assert batch.mask.tolist() == [[True, True], [False, False], [False, True]]
    assert np.array_equal(batch.values.sum(axis=2), 2 * batch.mask)


def test_pack_has_a_value_for_each_field(splits):
    (batch,) = dw.Loader(SAMPLES, batching=dw.Pack(1, 5, value={"labels": -100}), splits=splits)
    assert batch.values["ids"].tolist() == [[1, 2, 3, 7, 0]]
    assert batch.values["labels"].tolist() == [[4, 5, 6, 8, -100]]


def test_packs_value_fills_whole_rows_of_filler(splits):
    (batch,) = dw.Loader(SAMPLES, batching=dw.Pack(2, 4, value=-1), last="pad", splits=splits)
    assert batch.values["ids"].tolist() == [[1, 2, 3, 7], [-1] * 4]


def test_pack_takes_only_named_fields_for_sequences(splits):
    pack = dw.Pack(1, 5, fields=("ids", "labels"))
    (batch,) = dw.Loader(WITH_SPEAKER, batching=pack, splits=splits)
    assert batch.values["ids"].tolist() == [[1, 2, 3, 7, 0]]
    assert np.asarray(batch.values["speaker"]).tolist() == [[[1, 1], [2, 2]]]


def test_lanes_take_only_named_fields_for_sequences(splits):
    lanes = dw.Lanes(2, 2, fields=("ids", "labels"))
    first, second = dw.Loader(WITH_SPEAKER, batching=lanes, splits=splits)
    assert first.values["ids"].tolist() == [[1, 2], [7, 0]]
    assert first.values["speaker"].tolist() == [[1, 1], [2, 2]]
    assert second.values["labels"][second.mask].tolist() == [6]
    assert second.values["speaker"][0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: dw.Pad(side="middle"), ValueError, "side"),
        (lambda: dw.Pad(value={"ids": [0]}), TypeError, "value"),
        (lambda: dw.Pack(1, 4, value=None), TypeError, "value"),
        (lambda: dw.Pack(1, 4, fields=()), ValueError, "at least one"),
        (lambda: dw.Lanes(1, 4, fields=[1.5]), TypeError, "keys or positions"),
        (lambda: dw.Buckets(len, 4, too_long="split"), ValueError, "too_long"),
        (lambda: dw.Buckets([1], 4, pool=2), ValueError, "pool"),
    ],
)
def test_bad_options_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "collate": dw.Pad(value={"label": -100})},
        {"batching": dw.Pack(1, 4, value={"label": -100})},
        {"batching": dw.Pack(1, 4, fields="label")},
        {"batching": dw.Lanes(1, 4, fields="label")},
    ],
)
def test_an_unknown_field_is_named(options):
    with pytest.raises(dw.BatchError, match="'label'"):
        list(dw.Loader(SAMPLES, **options))


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"batching": dw.Pack(1, 5, value=-100)}])
def test_a_value_that_the_dtype_cannot_hold_is_an_error(options):
    samples = [np.ones(length, np.uint8) for length in (1, 2)]
    collate = dw.Pad(value=-100) if "batch_size" in options else None
    with pytest.raises(dw.BatchError, match="-100"):
        list(dw.Loader(samples, collate=collate, **options))


def test_split_cuts_every_field_alike():
    sample = {"ids": np.arange(10), "labels": -np.arange(10), "topic": 5}
    ((batch, info),) = dw.Loader([sample], batching=dw.Pack(3, 4, "split")).with_info()
    assert batch.values["ids"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 0]]
    assert np.array_equal(batch.values["labels"], -batch.values["ids"])
    assert np.asarray(batch.values["topic"]).tolist() == [[5]] * 3
    assert batch.segments.tolist() == [[1] * 4, [1] * 4, [1, 1, 0, 0]]
    assert info.origins == [[(None, None, 0)]] * 3


@pytest.mark.parametrize(("mean", "length"), [(4.5, 512), (6, 512)])
def test_split_fills_99_percent_and_loses_nothing(mean, length):
    lengths = np.random.default_rng(0).lognormal(mean, 0.8, 1000).astype(int) + 1
    sequences = [np.full(size, n, np.int16) for n, size in enumerate(lengths)]
    batches = list(dw.Loader(sequences, batching=dw.Pack(8, length, "split"), workers=0))
    real = np.concatenate([batch.segments > 0 for batch in batches])
    assert real[:-16].mean() >= 0.99  # the last rows take what is left
    values = np.concatenate([batch.values for batch in batches])
    assert np.array_equal(np.bincount(values[real]), lengths)


@pytest.mark.parametrize(
    "options",
    [
        {"batching": dw.Pack(1, 4, "cut")},
        {"batching": dw.Pack(1, 4, "cut"), "splits": 2},
        {"batching": dw.Buckets([9, 2, 5], 4, too_long="cut")},
        {"batching": dw.Buckets(len, 4, too_long="cut")},
    ],
)
def test_stats_count_the_tokens_that_were_cut(options):
    loader = dw.Loader([np.ones(length) for length in (9, 2, 5)], **options)
    assert sum(batch.values.sum() for batch in loader) == 10
    assert loader.stats().cut_tokens == 6


@pytest.mark.parametrize(
    ("batching", "tokens"),
    [(dw.Pack(2, 4, "split"), 18), (dw.Pack(2, 4, "cut"), 8), (dw.Lanes(2, 4), 18)],
)
def test_stats_count_a_sequence_in_pieces_as_one_row(batching, tokens):
    loader = dw.Loader(dw.Mix({"long": [np.ones(9)] * 2, "short": [np.ones(2)]}), batching=batching)
    list(loader)
    assert loader.stats().sources == {"long": (2, tokens), "short": (1, 2)}
