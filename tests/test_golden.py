"""The batches, draws and states of release 553ae99, which every later release reproduces."""

import itertools
import json
import lzma

import golden
import pytest
from support import ROOT, optional, through_json

pytestmark = pytest.mark.threads_too

RECORDS = json.loads((ROOT / "tests" / "fixtures" / "golden-1.json").read_text())
RENEWED = json.loads((ROOT / "tests" / "fixtures" / "golden-2.json").read_text())
# States of release 579bb06 whose order has since changed, each with the rows that it had left.
MID_EPOCH = json.loads(
    lzma.decompress((ROOT / "tests/fixtures/mid-epoch-states-1.json.xz").read_bytes())
)


def test_every_record_has_its_case():
    assert list(RECORDS) == [*golden.CASES, "torch"]
    assert all(golden.has_new_order(name) or golden.has_new_draws(name) for name in RENEWED)


@pytest.mark.parametrize("source", ["indexed", "stream", "seekable", "chunks"])
def test_a_state_from_another_order_goes_on_with_each_remaining_row_once(source):
    records = [record for record in MID_EPOCH if record["case"].startswith(f"{source} ")]
    assert records
    for record in records:
        name, state, rest = record["case"], record["state"], []
        for steps in (1, None):  # The second resume is from today's format.
            loader = golden.make(name, workers=0)
            loader.load_state_dict(through_json(state))
            for batch, info in itertools.islice(loader.with_info(), steps):
                rest += golden.rows_in(batch, info, name)
            state = loader.state_dict()
            if state["epoch"]:
                break
        assert sorted(rest) == record["rest"], (name, record["state"]["step"])


@pytest.mark.parametrize("source", golden.SOURCES)
def test_batches_draws_and_resumes(source):
    names = [name for name in golden.CASES if name.startswith(f"{source} ")]
    for name, workers in zip(names, itertools.cycle([0, 3, 0, 1, 2])):
        record, loader = RECORDS[name], golden.make(name, workers=workers)
        expected, steps = RENEWED.get(name, record["batches"]).split(), golden.steps(loader)
        found = list(itertools.islice(steps, 3))
        states = {2: record["state"], 3: loader.state_dict()} if "state" in record else {}
        if golden.has_new_order(name):
            del states[2]
        assert found + list(steps) == expected, name
        for after, state in states.items():
            loader = golden.make(name, workers=0)
            loader.load_state_dict(through_json(state))
            assert list(itertools.islice(golden.steps(loader), 3)) == expected[after:][:3], name


@pytest.mark.parametrize("name", golden.CASES[4::71])
@pytest.mark.slow
def test_worker_processes(name):
    found = list(golden.steps(golden.make(name, workers=2, backend="process")))
    assert found == RENEWED.get(name, RECORDS[name]["batches"]).split()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_released_dataloader(workers):
    optional("torch")
    assert golden.torch_epochs(workers) == RECORDS["torch"]
