"""A copy protects the source, and keeps what depends on identity."""

import collections
import dataclasses
import enum
import threading
import warnings

import numpy as np
import pytest
from support import optional, rows

import dataworkers as dw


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


def test_a_record_that_is_a_key_is_found(caplog):
    @dataclasses.dataclass(eq=False, frozen=True)
    class Frozen:
        path: str

    for records, make in (([Record(np.ones(1))] * 2, list), ([Frozen("a")] * 2, iter)):
        assert rows(dw.Loader(make(records), 2, map={records[0]: 7}.get)) == [7, 7]
    assert not caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_that_changes_such_a_record_is_warned_of(workers, caplog):
    def double(record):
        record.x *= 2
        return record

    list(dw.Loader([Record(np.ones(1)) for _ in range(4)], 2, map=double, workers=workers))
    assert "map changed a Record of the source" in caplog.text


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
