"""Whole jobs, saved and resumed: a plain loop, a mesh, a restart by torchrun, and JAX."""

import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks.launch import gather, on_ranks
from support import ENVIRONMENT, installed, loopback_only, optional, through_json

import dataworkers as dw

torch = optional("torch")
DataLoader = optional("dataworkers.torch").DataLoader
DistributedSampler = torch.utils.data.DistributedSampler
init_device_mesh = optional("torch.distributed.device_mesh").init_device_mesh

pytestmark = pytest.mark.slow

ROWS, EPOCHS, ACCUMULATED = 48, 3, 2


class Noisy:
    """A row is its number from 1 on, plus noise from each kind of generator."""

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index + 1 + (dw.rng().random() + np.random.rand() + torch.rand(()).item()) / 4


def documents(shard):
    """They differ in length, so the ranks fill their rows unequally."""
    numbers = np.arange(1, ROWS + 1).reshape(4, -1)[shard]
    return np.split(numbers, [[3, 6, 9], [1, 2, 6, 8], [4, 8], [2, 5, 6, 10]][shard])


def indexed(shard="auto"):
    return dw.Loader(Noisy(), 4, shuffle=True, shard=shard, last="pad", workers=1)


def packed(shard="auto"):
    options = {"shuffle": True, "shard": shard, "last": "even", "splits": 4, "workers": 1}
    return dw.Loader(dw.Shards(range(4), documents), batching=dw.Pack(1, 5), **options)


def drop_in(shard=(None, None)):
    sampler = DistributedSampler(Noisy(), shard[1], shard[0])
    return DataLoader(Noisy(), 4, sampler=sampler, num_workers=1)


def values_of(batch):
    return (batch.values[batch.segments > 0] if isinstance(batch, dw.Packed) else batch).tolist()


class Training:
    """A loop as users write it, which saves after each batch and each epoch."""

    def __init__(self, make):
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(1, 1).double()
        self.loader, self.validation = make(), make()
        self.epoch, self.batches, self.checkpoints = 0, [], {}

    def run(self):
        for epoch in range(self.epoch, EPOCHS):
            getattr(self.loader, "sampler", self.loader).set_epoch(epoch)
            for batch in self.loader:
                self.learn(epoch, values_of(batch))
                self.save("step", epoch)
            evaluated = [int(value) for batch in self.validation for value in values_of(batch)]
            assert sorted(itertools.chain(*gather(evaluated))) == list(range(1, ROWS + 1))
            self.save("end", epoch + 1)
        return self

    def learn(self, epoch, values):
        self.batches.append([epoch, values])
        self.layer(torch.tensor([sum(values) / ROWS], dtype=torch.double)).square().backward()
        if len(self.batches) % ACCUMULATED == 0:
            for weight in self.layer.parameters():
                torch.distributed.all_reduce(weight.grad)
                weight.data -= 0.01 * weight.grad
                weight.grad = None

    def save(self, kind, epoch):
        weights = [(weight.data, weight.grad) for weight in self.layer.parameters()]
        saved = epoch, self.batches, weights, through_json(self.loader.state_dict())
        self.checkpoints[kind, len(self.batches)] = copy.deepcopy(saved)

    def load(self, checkpoint):
        self.epoch, self.batches, weights, state = copy.deepcopy(checkpoint)
        for weight, saved in zip(self.layer.parameters(), weights, strict=True):
            weight.data, weight.grad = saved
        self.loader.load_state_dict(state)
        return self


def check_a_plain_loop(make):
    whole = Training(make).run()
    for epoch in range(EPOCHS):
        own = [
            int(value) for number, values in whole.batches if number == epoch for value in values
        ]
        assert sorted(itertools.chain(*gather(own))) == list(range(1, ROWS + 1))
    first, second = (sum(number <= epoch for number, _ in whole.batches) for epoch in (0, 1))
    for place in ("step", first + 3), ("step", second), ("end", second):
        resumed = Training(make).load(whole.checkpoints[place]).run()
        assert resumed.batches == whole.batches, place
        assert torch.equal(resumed.layer.weight, whole.layer.weight), place


@pytest.mark.parametrize("kind", ["indexed", "packed", "drop_in"])
@on_ranks(1)
def test_a_plain_loop_on_one_rank_resumes_exactly(rank, kind):
    check_a_plain_loop(globals()[kind])


@pytest.mark.parametrize("kind", ["indexed", "packed", "drop_in"])
@on_ranks(2)
def test_a_plain_loop_on_two_ranks_resumes_exactly(rank, kind):
    check_a_plain_loop(globals()[kind])


def check_groups(batches, parts):
    """`parts` has the part of the data that each rank should have got."""
    ranks = gather(batches)
    by_part = dict(zip(parts, ranks, strict=True))
    assert ranks == [by_part[part] for part in parts], "ranks that share a model differ"
    found = [int(value) for own in by_part.values() for values in own for value in values]
    assert sorted(found) == list(range(1, ROWS + 1))


@on_ranks(4)
def test_a_job_with_tensor_parallelism_is_saved_merged_and_resumed(rank):
    early = indexed()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(rank), np.random.seed(rank)
    assert len(early) == len(indexed(mesh["dp"]))
    check_groups(list(map(values_of, early)), [0, 0, 1, 1])
    for make, shard in itertools.product((indexed, packed), ("auto", mesh["dp"], (rank // 2, 2))):
        loader, resumed, wider = make(shard), make(shard), make((rank, 4))
        before = list(map(values_of, loader.steps(2)))
        merged = through_json(dw.merge_states(gather(loader.state_dict())))
        rest = list(map(values_of, loader))
        check_groups(before + rest, [0, 0, 1, 1])
        resumed.load_state_dict(merged), wider.load_state_dict(merged)
        assert list(map(values_of, resumed)) == rest
        check_groups(before * (rank % 2) + list(map(values_of, wider)), range(4))


@on_ranks(4)
def test_the_drop_in_gives_a_tensor_parallel_group_one_batch_from_one_state(rank):
    torch.manual_seed(0)
    loader, resumed = drop_in((rank // 2, 2)), drop_in((rank // 2, 2))
    batches = iter(loader)
    before = [values_of(next(batches)) for _ in range(2)]
    resumed.load_state_dict(gather(loader.state_dict())[rank - rank % 2])
    rest = list(map(values_of, batches))
    check_groups(before + rest, [0, 0, 1, 1])
    assert list(map(values_of, resumed)) == rest


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        (("tp", "dp"), [0, 1, 0, 1]),
        (("dp_shard", "cp"), [0, 0, 1, 1]),
        (("dp_replicate", "dp_shard"), [0, 1, 2, 3]),
        (("pp", "tp"), [0, 0, 0, 0]),
    ],
)
@on_ranks(4)
def test_auto_reads_the_names_of_a_mesh(rank, names, parts):
    _mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    torch.manual_seed(rank)
    for make in (indexed, packed):
        check_groups(list(map(values_of, make())), parts)


@on_ranks(4)
def test_a_mesh_that_does_not_say_which_ranks_share_data_is_refused(rank):
    early = indexed()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    for attempt in (indexed, early.get, early.get):
        with pytest.raises(ValueError, match="cannot tell which dimensions"):
            attempt()
    with pytest.raises(ValueError, match="a mesh of one dimension"):
        indexed(mesh)
    check_groups(list(map(values_of, indexed(mesh["inner"]))), [0, 1, 0, 1])


def run_job(name, *launcher, folder):
    command = [sys.executable, *launcher, Path(__file__).with_name(name)]
    subprocess.run(loopback_only(command), env=ENVIRONMENT, cwd=folder, check=True)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.timeout(120)
def test_a_restart_by_torchrun_does_not_meet_the_notes_of_the_first_attempt(tmp_path):
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    ranks = run_job("restarted_job.py", "-m", "torch.distributed.run", *options, folder=tmp_path)
    assert [own["attempts"] for own in ranks] == [2, 2]
    assert sorted(ranks[0]["rows"] + ranks[1]["rows"]) == sorted(2 * list(range(1, 41)))
    assert sum(own["is_refused"] for own in ranks) == 1


@pytest.mark.timeout(120)
def test_jax_processes_compare_their_loaders_and_end_together(tmp_path):
    installed("jax")
    ranks = run_job("jax_job.py", folder=tmp_path)
    assert [own["rows"] for own in ranks] == [[10] * 4, [10, 0, 0, 0]]
    (refusal,) = [own["refusal"] for own in ranks if own["refusal"]]
    assert "differ in their seed" in refusal
