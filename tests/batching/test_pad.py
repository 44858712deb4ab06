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
