import itertools

import numpy as np
import pytest
from support import Items, failing_at, holding_at, lists, rows, source_of, wait_until_idle

import dataworkers as dw


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_steps_go_on_across_epochs_as_a_resumed_loader_does(kind):
    loader, resumed = (dw.Loader(source_of(kind, 5), 2) for _ in range(2))
    assert lists(loader.steps(2)) == [[0, 1], [2, 3]]
    resumed.load_state_dict(loader.state_dict())
    assert lists(loader.steps(4)) == lists(resumed.steps(4)) == [[4], [0, 1], [2, 3], [4]]
    assert [(info.epoch, info.step) for _, info in loader.steps(2, info=True)] == [(2, 0), (2, 1)]
    assert lists(loader.steps(0)) == []
    assert rows(loader) == [4]


def test_steps_never_rewind_an_endless_stream():
    loader = dw.Loader(lambda: itertools.count(), 2)
    next(iter(loader))
    assert rows(loader.steps(2)) + rows(itertools.islice(loader.steps(), 2)) == list(range(2, 10))


@pytest.mark.threads
def test_steps_raise_rather_than_give_fewer(gate):
    with pytest.raises(dw.EndOfData, match="no batch in epoch"):
        list(dw.Loader(range(3), 4, last="drop").steps(1))
    with pytest.raises(RuntimeError, match="used up"):
        list(dw.Loader((n for n in range(3)), 2).steps(3))
    failing = dw.Loader(Items(4, failing_at({2})), 2)
    for _ in range(2):
        with pytest.raises(ValueError, match="bad 2"):
            list(failing.steps(3))
    slow = dw.Loader(Items(2, holding_at(0, gate)), 1, timeout=0.01)
    steps = slow.steps(2)
    with pytest.raises(dw.FetchTimeout):
        next(steps)
    gate.open()
    wait_until_idle(slow)
    assert rows(steps) == [0, 1]


def test_len_is_that_of_the_loop_under_way_or_else_of_the_next():
    class Growing:
        def set_epoch(self, epoch):
            self.count = 100 + epoch

        def __len__(self):
            return self.count

        def __iter__(self):
            return iter(range(self.count))

    loader = dw.Loader(range(200), 1, sampler=Growing())
    for _ in loader:
        assert len(loader) == 100
        break
    assert len(loader) == 101 == len(list(loader))


def ending_at_2(gate=None):
    def chunk(index):
        if index == 2:
            if gate is not None:
                gate.hold()
            raise dw.EndOfData
        return np.array([index])

    return chunk


@pytest.mark.threads
@pytest.mark.parametrize("count", [6, None])
def test_unordered_chunks_give_no_rows_from_after_their_end(count, gate):
    def chunk(index):
        if index > 2:
            gate.hold()
        return ending_at_2()(index)

    assert rows(dw.Loader(dw.Chunks(ending_at_2(), count), 1)) == [0, 1]
    with dw.Loader(dw.Chunks(chunk, count), 1, ordered=False, workers=3) as loader:
        assert sorted(rows(loader)) == [0, 1]
        gate.open()


@pytest.mark.threads
def test_unordered_chunks_raise_if_rows_from_after_their_end_were_let_through(gate):
    with dw.Loader(dw.Chunks(ending_at_2(gate), 6), 1, ordered=False, workers=2) as loader:
        gate.wait_for()
        wait_until_idle(loader, held=1)
        gate.open()
        with pytest.raises(ValueError, match="a later one has rows"):
            list(loader)
