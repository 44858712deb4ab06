"""A copy protects the source, and keeps what depends on identity."""

import collections
import dataclasses
import enum
import threading
import warnings
import weakref

import numpy as np
import pytest
from support import Items, optional, rows

import dataworkers as dw
from dataworkers.assembly.sizes import size_of


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("way", ["row", "frame", "column"])
def test_map_cannot_change_the_cells_of_a_frame(way, count):
    columns = {"e": [np.ones(2) for _ in range(count)], "name": "a"}
    frame = optional("pandas").DataFrame(columns, index=[7] * count)
    sample = {"row": frame.iloc[0], "frame": frame, "column": frame["e"]}[way]

    def double(given):
        assert given.index.equals(sample.index)
        assert np.array_equal(given.dtypes, sample.dtypes)
        cell = given.to_numpy().flat[0]
        cell *= 2
        return cell

    assert rows(dw.Loader([sample] * 2, 2, map=double, workers=0)) == [[2, 2]] * 2
    assert frame["e"].iloc[0].tolist() == [1, 1]


@pytest.mark.parametrize("form", ["array", "chunked_array", "table", "record_batch"])
def test_a_stream_may_refill_the_buffer_under_arrow(form):
    arrow, buffer = optional("pyarrow"), np.zeros(2, np.int64)

    def stream():
        for buffer[:] in range(4):
            names = {"names": ["x"]} if form in ("table", "record_batch") else {}
            yield getattr(arrow, form)(
                buffer if form == "array" else [arrow.array(buffer)], **names
            )

    assert rows(dw.Loader(stream, 4, map=lambda a: np.asarray(a).flat[0])) == [0, 1, 2, 3]


def test_map_cannot_change_the_index_that_a_mapping_keeps():
    class Ordered(dict):
        def __init__(self, **members):
            super().__init__(members)
            self._order = list(members)

        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            self._order.append(key)

        def __iter__(self):
            return iter(self._order)

    def add(sample):
        sample["b"] = 2
        sample["a"][0] = 5
        return "".join(sample)

    for kind in (Ordered, optional("sortedcontainers").SortedDict):
        sample = kind(a=[1])
        assert list(dw.Loader([sample], map=add)) == ["ab"]
        assert (list(sample), sample["a"]) == (["a"], [1])


@dataclasses.dataclass(eq=False)
class Record:
    x: np.ndarray


class Plain:
    def __init__(self, x):
        self.x = x


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("make", [list, iter])
@pytest.mark.parametrize("way", ["dict", "pair", "set", "weak", "constant"])
def test_an_object_that_code_looks_up_is_found(way, make):
    class Key(Plain):
        pass

    keys = [Key("a" if way == "constant" else np.ones(1)) for _ in range(2)]
    first, table, pairs, chosen = keys[0], {keys[0]: 1}, {(keys[0], 0): 1}, {keys[0]}
    weak = weakref.WeakKeyDictionary(table)
    is_first = {
        "dict": lambda key: key in table,
        "pair": lambda key: (key, 0) in pairs,
        "set": lambda key: key in chosen,
        "weak": lambda key: key in weak,
        "constant": lambda key: key is first,
    }[way]
    assert rows(dw.Loader(make(keys), 2, map=is_first)) == [True, False]
    assert list(dw.Loader(make(keys), 2, collate=lambda both: is_first(both[0]))) == [True]


def test_a_frozen_record_stays_itself():
    @dataclasses.dataclass(eq=False, frozen=True)
    class Frozen:
        path: str

    record = Frozen("a")
    assert dw.Loader(iter([record])).get() is record


@pytest.mark.parametrize("options", [{}, {"workers": 0}])
@pytest.mark.parametrize("kind", [Record, Plain, Slotted])
def test_map_cannot_change_an_object_of_the_source(kind, options):
    def double(record):
        record.x[0] *= 2
        record.x[1].x *= 2
        record.x.append(None)
        return record.x[0][0] + record.x[1].x + len(record.x)

    loader = dw.Loader([kind([np.ones(1), kind(1)]) for _ in range(4)], 2, map=double, **options)
    assert rows(loader) == rows(loader) == [7] * 4


@pytest.mark.parametrize("kind", [Plain, Slotted])
def test_a_generator_may_refill_an_object(kind):
    def stream():
        record = kind(0)
        for record.x in range(200):
            yield record

    assert rows(dw.Loader(stream, 8, map=lambda record: record.x)) == list(range(200))


def test_what_an_object_only_refers_to_is_not_copied():
    class Reader(Plain):
        def close(self):
            pass

    class Name(str):
        pass

    name, parent = Name("a"), Plain([])
    name.language = "en"
    shared = [Reader([]), Plain(np.zeros(2**18)), Items(3), Slotted.__new__(Slotted), name, parent]
    parent.x += [Plain(shared) for _ in range(2)]
    sample = dw.Loader(parent.x).get()
    assert sample is not parent.x[0]
    assert list(map(id, sample.x)) == list(map(id, shared))


def test_a_stream_may_refill_such_a_record(caplog):
    def stream():
        record = Record(np.zeros(1))
        for record.x[0] in range(8):
            yield record

    assert rows(dw.Loader(stream, 2, map=lambda record: record.x[0], workers=0)) == list(range(8))
    assert not caplog.text


@pytest.mark.parametrize("make", [list, iter])
def test_a_member_of_an_enum_stays_itself(make):
    class Pair(collections.namedtuple("Pair", "a b"), enum.Enum):
        A = (1, 2)
        B = (3, 4)

    assert rows(dw.Loader(make(Pair), 2, map=lambda pair: pair is Pair.A)) == [True, False]


@pytest.mark.threads
@pytest.mark.parametrize("make", [list, iter])
def test_a_record_may_refer_to_its_parent_and_leave_a_field_unset(make):
    @dataclasses.dataclass
    class Node:
        x: np.ndarray
        parent: object
        children: list = dataclasses.field(default_factory=list)
        later: int = dataclasses.field(init=False)

    root = Node(np.zeros(1), None)
    root.children += [Node(np.ones(1), root) for _ in range(3)]

    def look(node):
        node.x += 1
        return node.parent is root and not hasattr(node, "later")

    assert rows(dw.Loader(make(root.children), 3, map=look)) == [True] * 3
    assert root.children[0].x == 1


def test_a_dict_for_map_may_refer_to_its_parent():
    parent = {"children": []}
    parent["children"] += [{"n": n, "parent": parent} for n in range(2)]
    assert rows(dw.Loader(parent["children"], 2, map=lambda child: child.pop("n"))) == [0, 1]
    assert parent["children"][1]["n"] == 1


@pytest.mark.parametrize("kind", [collections.OrderedDict, collections.namedtuple("Row", "x")])
def test_a_container_of_any_class_counts_inside_an_object(kind):
    assert size_of(Plain(kind(x=np.zeros(2**20, np.uint8)))) >= 2**20


def test_a_record_that_derives_from_a_built_in_class_is_copied():
    @dataclasses.dataclass
    class Report(Exception):
        x: np.ndarray

    report = Report(np.zeros(1))
    assert rows(dw.Loader([report], 1, map=lambda r: np.add(r.x, 1, out=r.x)[0], workers=0)) == [1]
    assert report.x == 0


def test_a_size_that_raises_is_estimated():
    class Lazy:
        nbytes = property(lambda _: 1 / 0)

    assert rows(dw.Loader(iter([Lazy()]), 1, map=lambda _: 1)) == [1]


def test_a_warning_filter_that_cannot_be_pickled_stays_behind():
    class Odd(UserWarning):
        lock = threading.Lock()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Odd)
        assert rows(dw.Loader(range(2), 2, map=abs, workers=1, backend="process")) == [0, 1]
