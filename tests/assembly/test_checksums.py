"""A checksum follows a sample's own data, and nothing else."""

import collections
import dataclasses
import enum
import io
import types

import numpy as np
import pytest
from support import optional

import dataworkers as dw
from dataworkers.assembly.checksums import checksum


class Holder:
    def __init__(self, **held):
        vars(self).update(held)


def one_hot(place):
    row = np.zeros(50_000, np.int64)
    row[place] = 1
    return row


def encoded(shade):
    file = io.BytesIO()
    optional("PIL.Image").new("L", (4, 4), shade).save(file, "PNG")
    return optional("PIL.Image").open(file)


def quantized(n):
    torch = optional("torch")
    return torch.quantize_per_tensor(torch.full((2,), float(n)), 0.1, 0, torch.qint8)


MAKERS = {
    "one-hot": one_hot,
    "one-hot in an object": lambda n: Holder(x=one_hot(n)),
    "JAX": lambda n: optional("jax.numpy").asarray(one_hot(500 + n), "int32"),
    "Arrow": lambda n: optional("pyarrow").table({"x": one_hot(500 + n)}),
    "BytesIO": lambda n: io.BytesIO(bytes([n])),
    "private": lambda n: Holder(_n=n, split="train"),
    "wrapped": lambda n: Holder(inner=Holder(n=n)),
    "image": encoded,
    "quantized": quantized,
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_resume_notices_other_samples(kind):
    def make(first):
        return dw.Loader(map(MAKERS[kind], range(first, 9)), 2, map=lambda _: 0, workers=0)

    saved, same, other = make(1), make(1), make(2)
    saved.get()
    with np.printoptions(precision=1, threshold=3):
        same.load_state_dict(saved.state_dict())
        same.get()
    other.load_state_dict(saved.state_dict())
    with pytest.raises(dw.StateError):
        other.get()


@dataclasses.dataclass
class Node:
    value: object
    other: object = None


def child(holder):
    """A record whose parent holds it in a container of this class."""
    node = Node(1)
    node.other = Node(holder([node]))
    return node


SAVED = {
    "nests": (lambda: {"a": (1, 2.5, None), "b": ["x", b"y"], "c": [1] * 9}, 0x7F8C38A6),
    "array": (lambda: np.arange(9000, dtype="<i4"), 0xAAEC3475),
    "enum": (lambda: enum.IntEnum("Colour", "RED").RED, 0x90DCB1FC),
    "deque and set": (lambda: collections.deque([{1, 2}, frozenset("ab")]), 0xB9DFCF6E),
    "namespace": (lambda: types.SimpleNamespace(a=1, b=[2]), 0xC5B98237),
    "object": (lambda: Holder(n=1, x=np.ones(2), reader=Holder(n=2)), 0xFE05DD9F),
    "parent": (lambda: child(list), 0xB55C79AE),
    "parent in an object": (lambda: child(lambda nodes: Holder(nodes=nodes)), 0x5FBA8031),
    "tensor": (lambda: optional("torch").ones(3), 0xDC7C4E94),
    "frame": (lambda: optional("pandas").DataFrame({"a": [1.0, 2.0]}), 0x7BA3895F),
    "Arrow": (lambda: optional("pyarrow").table({"a": [1, 2]}), 0x00F6DDB9),
    "image": (lambda: optional("PIL.Image").new("L", (4, 4), 7), 0xD249F1CB),
}


@pytest.mark.parametrize("kind", SAVED)
def test_the_checksums_that_states_hold_stay_the_same(kind):
    make, saved = SAVED[kind]
    assert checksum(make()) == saved


def test_an_open_file_is_told_by_its_contents_and_is_not_moved(tmp_path):
    sums = []
    for name, text in ("a1", "b1", "c2"):
        (tmp_path / name).write_text(text)
        with (tmp_path / name).open() as file:
            sums.append(checksum(file))
            assert file.read() == text
    assert sums[0] == sums[1] != sums[2]


def test_state_that_samples_share_is_left_out():
    reader = Holder(seen={}, reads=0)
    sample = Holder(reader=reader, n=1, _cache=None)
    before = checksum(sample)
    reader.seen[1], reader.reads, sample._cache = 1, 1, 1
    assert checksum(sample) == before


def test_a_resume_holds_after_map_has_decoded_the_images():
    def make():
        images = list(map(encoded, range(6)))
        return dw.Loader(lambda: iter(images), 2, map=lambda image: image.getpixel((0, 0)))

    saved, resumed = make(), make()
    list(saved.steps(4))
    resumed.load_state_dict(saved.state_dict())
    assert resumed.get().tolist() == [2, 3]
