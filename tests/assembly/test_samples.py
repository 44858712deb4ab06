import collections
import dataclasses

import numpy as np
import pytest
from support import assert_same, optional

import dataworkers as dw

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Example:
    image: object
    name: object


@pytest.fixture(params=["indexed", "stream"])
def join(request):
    """Indexed samples are written straight into the batch, and a stream's are stacked later."""

    def join(*samples, **options):
        source = list(samples) if request.param == "indexed" else iter(samples)
        return dw.Loader(source, len(samples), workers=0, **options).get()

    return join


@pytest.mark.parametrize(
    ("samples", "batch"),
    [
        ([1, 2], np.array([1, 2], np.int64)),
        ([1, 0.5], np.array([1, 0.5])),
        ([True, False], np.array([True, False])),
        ([True, 2], np.array([1, 2])),
        ([1, 2j], np.array([1, 2j])),
        ([np.float32(1), np.float32(2)], np.array([1, 2], "f4")),
        ([[1, 2], [3, 4.5]], np.array([[1, 2], [3, 4.5]])),
        ([np.zeros(0, "i2"), []], np.zeros((2, 0), "i2")),
        (["a", "bc"], ["a", "bc"]),
        ([b"a", None], [b"a", None]),
        ([["a", "b"], ["c"]], [["a", "b"], ["c"]]),
        ([np.array("a"), np.array("long")], np.array(["a", "long"])),
        ([(1, "a"), (2, "b")], (np.array([1, 2]), ["a", "b"])),
        ([(np.ones(1), 1), (np.ones(1), 0.5)], (np.ones((2, 1)), np.array([1, 0.5]))),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": np.array([1, 3]), "b": np.array([2, 4])}),
        ([Pair(1, None), Pair(2, None)], Pair(np.array([1, 2]), [None, None])),
        ([Example(np.ones(2), "a")] * 2, Example(np.ones((2, 2)), ["a", "a"])),
        ([[np.ones(2), 1]] * 2, [np.ones((2, 2)), np.array([1, 1])]),
    ],
)
def test_a_batch_keeps_the_structure_and_every_value(join, samples, batch):
    assert_same(join(*samples), batch)


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        ([{"x": np.ones(2)}, {"x": np.ones(3)}], ["field 'x'", "(2,)", "(3,)", "item 1", "dw.Pad"]),
        ([(np.ones(2), 0), (np.ones(1), 0)], ["field 0", "(2,)", "(1,)"]),
        ([(np.ones(2), 0), (1.0, 0)], ["field 0", "(2,)", "()"]),
        ([(np.ones(2), 0), (np.ones((1, 2)), 0)], ["field 0", "(2,)", "(1, 2)"]),
        ([np.ones(2, "f4"), np.ones(2)], ["float32", "float64", "item 0", "item 1"]),
        ([{"x": 1}, {"y": 1}], ["['x']", "['y']"]),
        ([{"x": 1}, {"x": 1, "y": 1}], ["['x']", "['x', 'y']"]),
        ([(1, 2), (1, 2, 3)], ["2 fields", "3 fields"]),
        ([(1, 2), {0: 1, 1: 2}], ["tuple", "dict"]),
        ([1, None], ["int", "NoneType"]),
        ([1, "2"], ["int", "str"]),
        ([2**53 + 1, 0.5], ["round"]),
        ([2**63, 1], ["int64"]),
        ([np.ma.ones(2)] * 2, ["masked"]),
    ],
)
def test_nothing_is_silently_narrowed_or_broadcast(join, samples, words):
    with pytest.raises(dw.BatchError) as caught:
        join(*samples)
    for word in words:
        assert word in str(caught.value)


def test_time_major_samples_beside_a_label(join):
    batch = join((np.arange(3), 7), (np.arange(3, 6), 8), batch_axes=1)
    assert_same(batch, (np.array([[0, 3], [1, 4], [2, 5]]), np.array([7, 8])))


def test_a_sample_that_contains_itself_is_refused(join):
    sample = {}
    sample["self"] = sample
    with pytest.raises(dw.BatchError, match="contains itself"):
        join(sample)


def test_tensors_stay_tensors(join):
    torch = optional("torch")
    x, y = join((torch.ones(2), 1), (torch.zeros(2), 2))
    assert torch.equal(x, torch.tensor([[1.0, 1], [0, 0]]))
    assert y.tolist() == [1, 2]
    with pytest.raises(dw.BatchError, match="dtype"):
        join(torch.ones(2), torch.ones(2).double())
