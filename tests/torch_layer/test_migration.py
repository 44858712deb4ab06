"""States that the threaded DataLoader of earlier releases saved resume in the drop-in."""

import json
import lzma

import pytest
from support import ROOT, optional, through_json

torch = optional("torch")

from torch_layer.threaded_states import CASES, WORKERS, begin, make, rows_of  # noqa: E402

import dataworkers as dw  # noqa: E402
from dataworkers.torch import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will", "ignore:this state is from", "ignore:.*fork"
)
FIXTURES = ROOT / "tests" / "fixtures"
RECORDS = json.loads(lzma.decompress((FIXTURES / "torch-states-2.json.xz").read_bytes()))


def loaded(case, workers, state, **more):
    torch.manual_seed(1)
    loader = make(case, workers, **more)
    loader.load_state_dict(state)
    return loader


def state_after(rows, case, workers):
    """Give the state from this many rows into the second epoch, and the rest of that epoch."""
    record = RECORDS[f"{case}, {workers}"]
    (state,) = [state for *place, state in record["saves"] if place == [1, rows]]
    return state, record["epochs"][1][rows:]


def test_the_first_releases_state_gives_its_next_two_epochs():
    stored = json.loads((FIXTURES / "torch-state-1.json").read_text())
    loader = DataLoader(range(10), 2, shuffle=True)
    loader.load_state_dict(stored["state"])
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == stored["next"]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", CASES)
def test_each_state_gives_the_rest_of_its_epoch_and_then_the_next(case, workers):
    record = RECORDS[f"{case}, {workers}"]
    is_stream = "stream" in case
    for epoch, done, state in record["saves"][:: 1 if workers == "none" else 2]:
        loader = loaded(case, workers, state)
        rest, following = (rows_of(begin(loader, number)) for number in (epoch, epoch + 1))
        # In an epoch that the drop-in begins, a stream is divided, and so has another order.
        order = sorted if is_stream and not done else list
        assert order(rest) == order(record["epochs"][epoch][done:]), (epoch, done)
        order = sorted if is_stream else list
        assert order(following) == order(record["epochs"][epoch + 1]), (epoch, done)


@pytest.mark.parametrize(("saved", "resumed"), [("none", "three"), ("three", "none")])
@pytest.mark.parametrize("case", ["shuffled", "two rounds", "stream"])
def test_the_number_of_workers_may_change(case, saved, resumed):
    state, rest = state_after(4, case, saved)
    assert rows_of(loaded(case, resumed, state)) == rest


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", ["in order", "stream"])
def test_batches_that_were_passed_over_come_once_also_across_a_second_resume(case, workers):
    record = RECORDS[f"{case}, out of order"]
    assert len(record["state"]["done"]) > 1
    loader = loaded(case, workers, record["state"])
    rows, batches = list(record["rows"]), iter(loader)
    while True:
        again = loaded(case, workers, through_json(loader.state_dict()))
        assert sorted(rows + rows_of(again)) == list(range(11))
        if (batch := next(batches, None)) is None:
            break
        rows += batch.tolist()
    assert sorted(rows) == list(range(11))
    assert sorted(rows_of(loaded(case, workers, loader.state_dict()))) == list(range(11))


def test_a_state_that_does_not_fit_is_refused():
    state, _ = state_after(4, "shuffled", "none")
    for changes, cause in [
        ({"dataset": range(12)}, "length"),
        ({"batch_size": 3}, "batch_size"),
        ({"generator": torch.Generator()}, "generators"),
    ]:
        with pytest.raises(dw.StateError, match=cause):
            loaded("shuffled", "none", state, **changes)
    with pytest.raises(dw.StateError, match="damaged"):
        loaded("shuffled", "none", {**state, "done": []})
    with pytest.raises(dw.StateError, match="other indices"):
        list(loaded("in order", "none", state))


def test_another_rank_skips_as_many_of_its_own_batches(monkeypatch):
    state, _ = state_after(4, "distributed", "none")
    monkeypatch.setattr("dataworkers.torch.data.ranks.torch_shard", lambda: (1, 2))
    assert rows_of(loaded("in order", "none", state)) == list(range(4, 11))


def test_a_stream_is_warned_of():
    state, _ = state_after(4, "stream", "three")
    with pytest.warns(UserWarning, match="this state is from") as caught:
        loaded("stream", "three", state)
    unchecked, repeated = (str(warning.message) for warning in caught[-2:])
    assert "cannot be checked" in unchecked
    assert "pass num_workers=1" in repeated
