import numpy as np
import pytest
from support import assert_same, optional

import dataworkers as dw


def pad(samples, collate, **options):
    return dw.Loader(samples, len(samples), collate=collate, **options).get()


def test_each_array_is_padded_to_its_own_longest():
    first, second, label = pad([([1, 2, 3], [4], 0), ([], [5, 6], 1)], dw.Pad(value=-1))
    assert_same(
        first,
        dw.Padded(
            np.array([[1, 2, 3], [-1] * 3]), np.array([3, 0]), np.array([[True] * 3, [False] * 3])
        ),
    )
    assert second.values.tolist() == [[4, -1], [5, 6]]
    assert label.tolist() == [0, 1]


@pytest.mark.parametrize("field", ["text", 1, -1])
def test_only_named_fields_are_padded(field):
    batch = pad([{"box": np.ones(2), "text": [1] * n} for n in (1, 3)], dw.Pad(field))
    assert (batch["box"].shape, batch["text"].values.shape) == ((2, 2), (2, 3))


def test_edges_apply_to_the_first_field_named_and_multiple_to_the_rest():
    samples = [{"a": [1] * 3, "b": [1] * 5}]
    batch = pad(samples, dw.Pad("b", "a", multiple=4, edges=[2, 6, 9]))
    assert (batch["a"].values.shape, batch["b"].values.shape) == ((1, 4), (1, 6))


def test_it_can_be_called_by_itself():
    assert dw.Pad()([[1], [2, 3]]).values.tolist() == [[1, 0], [2, 3]]
    assert dw.Pad()([[], []]).values.shape == (2, 0)


@pytest.mark.parametrize(
    ("samples", "collate", "message"),
    [
        ([{"a": [1]}], dw.Pad("b"), r"names the field 'b'.*\['a'\]"),
        ([{"a": "text"}], dw.Pad("a"), "np.frombuffer"),
        ([[1], [1, 2, 3]], dw.Pad(edges=[2]), "item 1 has length 3"),
        (
            [np.ones((1, 2)), np.ones((2, 3))],
            dw.Pad(),
            r"\(1, 2\) in item 0 but \(2, 3\) in item 1",
        ),
        ([np.ones(1), 1.0], dw.Pad(), "only axis 0"),
        ([np.ones(1, "u1")], dw.Pad(value=-1), "uint8.*cannot hold"),
        ([[1]], dw.Pad(value=0.5), "int64.*cannot hold"),
        ([np.ones(1, "f2")], dw.Pad(value=-1e9), "float16.*cannot hold"),
    ],
)
def test_bad_input_is_named(samples, collate, message):
    with pytest.raises(dw.BatchError, match=message):
        pad(samples, collate)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("tensors", [False, True])
def test_padded_goes_straight_into_pack_padded_sequence(axis, tensors):
    torch = optional("torch")
    rnn = torch.nn.utils.rnn
    sequences = [torch.rand(length, 3) for length in (2, 5, 1)]
    batch = pad(
        sequences if tensors else [s.numpy() for s in sequences], dw.Pad(value=0.1), batch_axes=axis
    )
    assert all(torch.is_tensor(part) == tensors for part in batch)
    packed = rnn.pack_padded_sequence(
        torch.as_tensor(batch.values), batch.lengths, batch_first=not axis, enforce_sorted=False
    )
    assert all(map(torch.equal, rnn.unpack_sequence(packed), sequences))


def test_a_list_of_frames_is_pointed_to_an_array():
    with pytest.raises(dw.BatchError, match=r"np\.array"):
        dw.Pad()([[[0.0, 1.0]] * 2, [[0.0, 1.0]] * 3])


def test_empty_lists_take_a_float_padding():
    assert np.isnan(dw.Pad(value=float("nan"), edges=[2])([[], []]).values).all()


@pytest.mark.parametrize("batches", [{"batch_size": 2}, {"batching": dw.Buckets([2, 1], 4)}])
def test_a_subclass_that_overrides_the_call_is_called(batches):
    class Values(dw.Pad):
        def __call__(self, samples):
            return super().__call__(samples).values

    (batch,) = dw.Loader([[1, 2], [3]], collate=Values(value=-1), **batches)
    assert batch.tolist() == [[1, 2], [3, -1]]
    with pytest.raises(ValueError, match="leave out batch_axes"):
        dw.Loader([[1, 2], [3]], collate=Values(), batch_axes=1, **batches)


def test_a_tokenisers_leading_axis_is_pointed_out():
    with pytest.raises(dw.BatchError, match=r"take \[0\]"):
        dw.Loader([np.ones((1, 3)), np.ones((1, 4))], 2, collate=dw.Pad()).get()


def batchings(lengths):
    return {
        "Pad": {"batch_size": 4, "collate": dw.Pad()},
        "Buckets": {"batching": dw.Buckets(lengths, 128)},
        "pooled Buckets": {"batching": dw.Buckets(lambda sample: len(sample["x"]), 128)},
        "Lanes": {"batching": dw.Lanes(2, 1)},
        "Pack": {"batching": dw.Pack(1, 128)},
        "Pack with splits": {"batching": dw.Pack(1, 128), "splits": 2},
    }


@pytest.mark.parametrize("way", batchings([]))
@pytest.mark.parametrize("form", ["tokens", "tensor", "sound"])
def test_sequences_of_one_length_with_a_leading_axis_are_refused(way, form):
    x = np.ones((1, 16_000), "f4") if form == "sound" else np.ones((1, 100), int)
    x = optional("torch").from_numpy(x) if form == "tensor" else x
    with pytest.raises(dw.BatchError, match=r"field 'x' has shape \(1, 1\d+\).*take \[0\]"):
        dw.Loader([{"x": x, "y": 0}] * 64, **batchings([1] * 64)[way]).get()


def test_a_leading_axis_does_not_pass_the_budget_of_ones_own_collate():
    with pytest.raises(dw.BatchError, match=r"take \[0\]"):
        dw.Loader([np.ones((1, 100), int)] * 64, batching=dw.Buckets(len, 128), collate=list).get()


@pytest.mark.parametrize("way", batchings([]))
@pytest.mark.parametrize(
    ("lengths", "width", "dtype"),
    [([1] * 40, 768, "f4"), ([1] * 40, 4, int), ([1, 9, 9] + [1] * 300, 100, int)],
)
def test_sequences_of_one_step_are_accepted(way, lengths, width, dtype):
    samples = [{"x": np.ones((length, width), dtype)} for length in lengths]
    batches = dw.Loader(samples, workers=0, **batchings(lengths)[way])
    found = [b["x"].values if isinstance(b, dict) else b.values["x"] for b in batches]
    assert sum(values.sum() for values in found) == sum(lengths) * width


def test_a_leading_axis_is_accepted_in_a_field_that_is_only_stacked():
    batch = pad([{"prompt": np.ones((1, 77), int), "x": [1]}] * 2, dw.Pad("x"))
    assert batch["prompt"].shape == (2, 1, 77)


@pytest.mark.parametrize("way", batchings([]))
@pytest.mark.parametrize("form", ["pandas", "arrow", "series"])
def test_a_frame_is_a_sequence_for_each_column(way, form):
    lengths = [2, 5, 3]
    frames = [
        optional("pandas").DataFrame({"x": range(1, n + 1), "y": np.ones(n, "f4")}) for n in lengths
    ]
    make = {"arrow": optional("pyarrow").table, "series": dict}.get(form, lambda frame: frame)
    total = 0
    for batch in dw.Loader(list(map(make, frames)), **batchings(lengths)[way]):
        x, y = (batch[k].values if isinstance(batch, dict) else batch.values[k] for k in "xy")
        assert (x.dtype, y.dtype) == (np.int64, np.float32) and np.array_equal(x > 0, y)
        total += x.sum()
    assert total == 3 + 15 + 6


def test_columns_are_joined_by_name_and_other_frames_are_left_alone():
    frame = optional("pandas").DataFrame({"a": [1, 2], "b": ["x", "y"]})
    samples = [{"rows": rows, "notes": frame} for rows in (frame, frame[["b", "a"]][1:])]
    batch = pad(samples, dw.Pad("rows"))
    assert batch["rows"]["a"].values.tolist() == [[1, 2], [2, 0]]
    assert batch["rows"]["b"].values[:, 0].tolist() == ["x", "y"]
    assert all(frame.equals(notes) for notes in batch["notes"])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"batching": dw.Buckets([1, 2, 3, 4, 5], 24, edges=[4, 8])},
        {"batching": dw.Buckets(len, 24, edges=[4, 8])},
        {"batch_size": 4, "collate": dw.Pad(side="left"), "last": "pad"},
    ],
)
def test_a_fields_mask_is_false_for_filler(options, axis):
    sequences = [np.ones(length) for length in range(1, 6)]
    batches = list(dw.Loader(sequences, batch_axes=axis, **options))
    assert sum(len(batch.lengths) for batch in batches) > 5
    assert sum(batch.mask.any(1 - axis).sum() for batch in batches) == 5
    assert sum(batch.values[batch.mask].sum() for batch in batches) == 15
    assert all(batch.lengths.all() for batch in batches)  # as pack_padded_sequence requires
