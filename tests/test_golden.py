"""The batches, draws and states of release 553ae99, which every later release reproduces."""

import itertools
import json

import golden
import pytest
from support import ROOT, optional, through_json

pytestmark = pytest.mark.threads_too

RECORDS = json.loads((ROOT / "tests" / "fixtures" / "golden-1.json").read_text())


def test_every_record_has_its_case():
    assert list(RECORDS) == [*golden.CASES, "torch"]


@pytest.mark.parametrize("source", golden.SOURCES)
def test_batches_draws_and_resumes(source):
    names = [name for name in golden.CASES if name.startswith(f"{source} ")]
    for name, workers in zip(names, itertools.cycle([0, 3, 0, 1, 2])):
        record, loader = RECORDS[name], golden.make(name, workers=workers)
        expected, steps = record["batches"].split(), golden.steps(loader)
        found = list(itertools.islice(steps, 3))
        states = {2: record["state"], 3: loader.state_dict()} if "state" in record else {}
        assert found + list(steps) == expected, name
        for after, state in states.items():
            loader = golden.make(name, workers=0)
            loader.load_state_dict(through_json(state))
            assert list(itertools.islice(golden.steps(loader), 3)) == expected[after:][:3], name


@pytest.mark.parametrize("name", golden.CASES[4::71])
@pytest.mark.slow
def test_worker_processes(name):
    found = list(golden.steps(golden.make(name, workers=2, backend="process")))
    assert found == RECORDS[name]["batches"].split()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_released_dataloader(workers):
    optional("torch")
    assert golden.torch_epochs(workers) == RECORDS["torch"]
