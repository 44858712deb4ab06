"""User code gets what the source gave, and neither it nor the consumer can change the source."""

import array
import collections
import copy
import dataclasses
import pickle
import types
from collections.abc import Mapping

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import examples, optional

import dataworkers as dw


def make_kit():
    """In a function, so that worker processes get it by value."""

    class Named(dict):
        def __init__(self, x=None, y=None):
            super().__init__(x=x, y=y)

    class Noted(collections.UserDict):
        def __init__(self, data=None, note=None):
            super().__init__(data)
            self.note = note

    class Dotted(dict):
        def __init__(self, **members):
            super().__init__(members)
            self.__dict__.update(members)

    class Frozen(Mapping):
        def __init__(self, x, y):
            self._members = {"x": x, "y": y}

        def __getitem__(self, key):
            return self._members[key]

        def __iter__(self):
            return iter(self._members)

        def __len__(self):
            return 2

    class Row(list):
        pass

    @dataclasses.dataclass
    class Record:
        x: object
        y: object

        def __post_init__(self):
            self.derived = [1, 2]

    class Tagged(np.ndarray):
        pass

    def tagged(n):
        value = np.full(2, n).view(Tagged)
        value.unit = "km"
        return value

    def cells(n):
        value = np.empty(2, object)
        value[:] = [np.full(1, n), [n, n]]
        return value

    pair = collections.namedtuple("Pair", "x y")
    fields = {
        "array": lambda n: np.full((2, 3), n),
        "fortran": lambda n: np.asfortranarray(np.arange(6.0).reshape(2, 3) + n),
        "big-endian": lambda n: np.full((2, 4), n, ">i4")[:, :3],
        "subclass": tagged,
        "masked": lambda n: np.ma.array([n, n], mask=[True, False]),
        "record": lambda n: np.array([(n, 0.5)], "i8,f4")[0],
        "cells": cells,
        "numbers": lambda n: [n, n],
        "bytearray": lambda n: bytearray([n]),
        "array.array": lambda n: array.array("i", [n]),
        "set": lambda n: {n},
        "text": str,
    }
    nests = {
        "tuple": lambda x, y: (x, y),
        "list": lambda x, y: [x, y],
        "dict": lambda x, y: {"x": x, "y": y},
        "named": Named,
        "noted": lambda x, y: Noted({"x": x, "y": y}, note=["a"]),
        "dotted": lambda x, y: Dotted(x=x, y=y),
        "frozen": Frozen,
        "default": lambda x, y: collections.defaultdict(list, x=x, y=y),
        "ordered": lambda x, y: collections.OrderedDict(y=y, x=x),
        "row": lambda x, y: Row([x, y]),
        "deque": lambda x, y: collections.deque([x, y], 5),
        "namespace": lambda x, y: types.SimpleNamespace(x=x, y=y),
        "pair": pair,
        "dataclass": Record,
    }

    def build(shape, n):
        if isinstance(shape, str):
            return fields[shape](n)
        return nests[shape[0]](build(shape[1], n), build(shape[2], n))

    def inside(value):
        if isinstance(value, Mapping):
            return list(value.values())
        if isinstance(value, (list, tuple, collections.deque)):
            return list(value)
        return list(value) if isinstance(value, np.ndarray) and value.dtype == object else []

    def describe(value):
        """Its class, attributes and contents, as text."""
        if isinstance(value, (np.ndarray, np.void)) and value.dtype != object:
            own = (value.dtype.descr, value.tolist(), getattr(value, "unit", None))
        elif inside(value) or hasattr(value, "__dict__"):
            state = {name: describe(held) for name, held in getattr(value, "__dict__", {}).items()}
            keys = list(value) if isinstance(value, Mapping) else None
            extra = [getattr(value, name, None) for name in ("default_factory", "maxlen")]
            own = (keys, [describe(member) for member in inside(value)], state, extra)
        else:
            own = value
        return f"{type(value).__name__}{own}".replace("\\", "")

    def spoil(value):
        if isinstance(value, np.ndarray) and value.dtype != object:
            value[...] = 99
            return
        for member in [*inside(value), *getattr(value, "__dict__", {}).values()]:
            spoil(member)
        if isinstance(value, (np.void, array.array)):
            value[0] = 99
        elif hasattr(value, "clear"):
            value.clear()

    def look_and_spoil(value):
        seen = describe(value)
        spoil(value)
        return seen

    return types.SimpleNamespace(**locals())


KIT = make_kit()
SHAPES = st.recursive(
    st.sampled_from(list(KIT.fields)),
    lambda inner: st.tuples(st.sampled_from(list(KIT.nests)), inner, inner),
    max_leaves=4,
)
SOURCES = ["list", "getitems", "stream", "shuffled stream", "chunks", "fetcher"]
PATHS = ["map", "map with skips", "collate", "transform", "consumer"]
COUNT = 3


def source_over(kind, samples):
    class Batched(list):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    left = list(range(len(samples)))

    def fetch(worker_id, batch_size):
        if worker_id or not left:
            raise dw.EndOfData
        return samples[left.pop(0)]

    return {
        "list": samples,
        "getitems": Batched(samples),
        "chunks": dw.Chunks(samples.__getitem__, len(samples)),
        "fetcher": dw.Fetcher(fetch),
    }.get(kind, lambda: iter(samples))


def check(samples, kind, path, **options):
    look, chunked = KIT.look_and_spoil, kind in ("chunks", "fetcher")
    expected = [KIT.describe(sample) for sample in samples]
    options["shuffle"] = 2 if kind == "shuffled stream" else False
    if path == "collate" and not chunked:
        options |= {"batch_size": 2, "collate": lambda rows: [look(row) for row in rows]}
    elif path.startswith("map"):
        options |= {"map": lambda s: [look(s)], "max_skips": int(path != "map")}
        options["batch_size"] = 2
    elif path != "consumer":
        options["transform"] = lambda sample: [look(sample)]
    with dw.Loader(source_over(kind, samples), **options) as loader:
        for _ in range(1 if kind == "fetcher" else 2):  # a worker's copy serves the next epoch too
            batches = [[look(item)] for item in loader] if path == "consumer" else list(loader)
            seen = [row if isinstance(row, str) else row[0] for batch in batches for row in batch]
            assert sorted(seen) == sorted(expected)
    assert [KIT.describe(sample) for sample in samples] == expected


@given(SHAPES, st.sampled_from(SOURCES), st.sampled_from(PATHS), st.sampled_from([0, 2]))
@example(("dotted", "array", "numbers"), "list", "map", 0)
@settings(max_examples=examples(250))
def test_on_every_source_and_path(shape, kind, path, workers):
    check([KIT.build(shape, n) for n in range(COUNT)], kind, path, workers=workers)


@pytest.mark.parametrize(
    ("kind", "path"), list(zip(SOURCES, [*PATHS[2:], *PATHS[:3]], strict=True))
)
def test_on_every_back_end(kind, path, backend):
    shapes = [(nest, field, "array") for nest in KIT.nests for field in KIT.fields][::5]
    check([KIT.build(shape, 1) for shape in shapes], kind, path, workers=1, backend=backend)


def test_the_check_can_fail():
    for name in KIT.fields.keys() - {"text"}:
        sample = KIT.build(("dict", name, "text"), 1)["x"]
        assert KIT.look_and_spoil(sample) != KIT.describe(sample), name


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("name", ["record", "bytearray", "array.array", "cells"])
def test_a_generator_may_refill_what_it_yields(name, batch_size):
    def stream():
        buffer = KIT.fields[name](0)
        for n in range(8):
            (buffer[0] if name == "cells" else buffer)[0] = n
            yield buffer

    def first(sample):
        return int(np.ravel(sample[0])[0])

    options = {"collate": lambda rows: list(map(first, rows))} if batch_size else {}
    batches = list(dw.Loader(stream, batch_size, **options))
    assert (np.ravel(batches).tolist() if batch_size else list(map(first, batches))) == list(
        range(8)
    )


@pytest.mark.parametrize("mapped", [False, True])
def test_a_map_that_works_in_place_leaves_an_array_source_alone(mapped, backend, tmp_path):
    def double(row):
        row *= 2
        return row

    data = np.arange(12.0).reshape(6, 2)
    if mapped:
        np.save(tmp_path / "data.npy", data)
        data = np.load(tmp_path / "data.npy", mmap_mode="r+")
    with dw.Loader(data, 3, map=double, workers=1, backend=backend) as loader:
        for _ in range(2):
            assert np.concatenate(list(loader)).ravel().tolist() == list(range(0, 24, 2))
    assert data.ravel().tolist() == list(range(12))


def test_a_transform_leaves_chunks_alone_that_need_no_copy():
    data = np.arange(8)
    list(dw.Loader(dw.Chunks(lambda _: data, 1, copy=False), 4, transform=lambda b: b.fill(0)))
    assert data.tolist() == list(range(8))


def test_a_read_only_array_reaches_map_without_a_copy():
    data = np.ones((2, 3))
    data.flags.writeable = False
    assert dw.Loader(data, 2, map=lambda row: np.shares_memory(row, data)).get().all()


def test_views_keep_their_byte_order_and_their_sums(backend):
    table = np.random.default_rng(0).random((300, 200), np.float32)
    views = [
        table.astype(">f4")[:, :3],
        table.astype(">f4")[:4].T,
        np.asfortranarray(table)[:250],
        np.asfortranarray(table)[:20, :30],
        table[::-2, ::3],
        table.reshape(30, 10, 200).transpose(2, 0, 1)[::2, 1:],
        np.broadcast_to(table[:5, :1], (5, 7)),
        np.arange(6).astype(">M8[s]"),
    ]

    def look(number):
        view = views[number]
        sums = [view.sum(axis).tobytes() for axis in (None, 0, -1) if view.dtype.kind == "f"]
        return view.dtype.str, view.flags.writeable, view.tobytes(), sums, view[:2]

    loader = dw.Loader(range(len(views)), map=look, workers=1, backend=backend)
    for number, (*found, rows) in enumerate(loader):
        assert found == list(look(number)[:-1]), number
        assert (rows.dtype.str, rows.tobytes()) == (found[0], views[number][:2].tobytes())


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_pillow_pandas_scipy_and_torch_values_are_copied_whole(kind, tmp_path):
    image_module, pandas = optional("PIL.Image"), optional("pandas")
    sparse, torch = optional("scipy.sparse"), optional("torch")
    image_module.new("RGB", (4, 4), "red").save(tmp_path / "red.png", dpi=(72, 72))
    with image_module.open(tmp_path / "red.png") as image:
        image.load()
    tensor = torch.ones(2)
    tensor.origin = ["here"]
    sample = (image, pandas.DataFrame({"a": [1]}), sparse.csr_array(np.eye(2)), tensor)
    before = pickle.dumps(copy.deepcopy(sample[1:3]))

    def spoil(given):
        image, frame, matrix, tensor = given
        seen = [image.format, "dpi" in image.info, image.getpixel((0, 0)), tensor.origin.pop()]
        image.putpixel((0, 0), (0, 0, 0))
        frame.loc[0, "a"] = matrix.data[0] = tensor[0] = 5
        return repr(seen)

    loader = dw.Loader(source_over(kind, [sample]), map=spoil)
    assert list(loader) + list(loader) == [repr(["PNG", True, (255, 0, 0), "here"])] * 2
    assert pickle.dumps(copy.deepcopy(sample[1:3])) == before
    assert tensor.tolist() == [1, 1]


def test_a_tokenizers_encoding_keeps_its_methods():
    optional("transformers")
    from libraries import fast_tokenizer

    tokenizer = fast_tokenizer()
    loader = dw.Loader(lambda: iter([tokenizer("a b c")]), map=lambda s: s.word_ids())
    assert list(loader) == [[0, 1, 2]]


def test_a_mapping_that_loads_its_values_is_read_while_it_is_open(tmp_path):
    np.savez(tmp_path / "sample.npz", x=np.arange(3))

    def stream():
        with np.load(tmp_path / "sample.npz") as file:
            yield file

    assert dw.Loader(stream, 2).get()["x"].tolist() == [[0, 1, 2]]
