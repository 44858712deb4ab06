import os

import numpy as np
import pytest
from support import Items, lists, optional, rows, source_of

import dataworkers as dw


@pytest.mark.parametrize("world", [1, 2, 3, 8])
def test_sharded_validation_counts_every_sample_once(world):
    values = np.arange(21.0) ** 2
    loaders = [dw.Loader(values, 4, shard=(rank, world), last="pad") for rank in range(world)]
    runs = [list(loader.with_info()) for loader in loaders]
    assert (
        {len(run) for run in runs} == {len(loader) for loader in loaders} == {-(-21 // (4 * world))}
    )
    assert {len(batch) for run in runs for batch, _ in run} == {4}
    assert sorted(rows(batch[info.mask] for run in runs for batch, info in run)) == values.tolist()


@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize("length", range(14))
def test_len_is_exact_on_every_rank(last, length):
    for rank in range(3):
        for options in ({"batch_size": 2}, {}, {"batching": [[n] for n in range(length)]}):
            loader = dw.Loader(range(length), shard=(rank, 3), last=last, workers=0, **options)
            assert len(loader) == sum(1 for _ in loader)


def test_ranks_take_consecutive_slices_of_one_order():
    order = rows(dw.Loader(range(12), 2, shuffle=True))
    for options in ({"shuffle": True}, {"sampler": order}):
        loader = dw.Loader(range(12), 2, shard=(1, 3), last="drop", **options)
        assert lists(loader) == [order[2:4], order[8:10]]


@pytest.mark.parametrize("kind", ["chunks", "stream"])
def test_other_sources_give_each_rank_every_nth_item(kind):
    assert rows(dw.Loader(source_of(kind, 9), 2, shard=(1, 3), last="keep")) == [1, 4, 7]


@pytest.fixture
def launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("RANK", "WORLD_SIZE", "SLURM_", "OMPI_", "PMI_")):
            monkeypatch.delenv(name)
    return monkeypatch


def test_auto_reads_the_launcher(launcher):
    with pytest.raises(ValueError, match="found no launcher"):
        dw.Loader(range(6), shard="auto")
    launcher.setenv("SLURM_PROCID", "1")
    launcher.setenv("SLURM_NTASKS", "2")
    assert list(dw.Loader(range(6), shard="auto")) == [1, 3, 5]
    launcher.setenv("RANK", "2")
    launcher.setenv("WORLD_SIZE", "3")
    assert list(dw.Loader(range(6), shard="auto")) == [2, 5]
    launcher.setenv("RANK", "two")
    with pytest.raises(ValueError, match="whole numbers in RANK"):
        dw.Loader(range(6), shard="auto")


def test_a_batch_script_is_not_taken_for_a_launch(launcher):
    launcher.setenv("SLURM_PROCID", "0")
    launcher.setenv("SLURM_NTASKS", "1")
    assert list(dw.Loader(range(4), shard="auto")) == [0, 1, 2, 3]
    launcher.setenv("SLURM_NTASKS", "8")
    with pytest.raises(ValueError, match="8 tasks, but srun did not start"):
        dw.Loader(range(4), shard="auto")
    launcher.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert list(dw.Loader(range(4), shard="auto")) == [0, 2]


@pytest.mark.parametrize(
    "names", [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")]
)
def test_mpi_comes_before_slurm(launcher, names):
    for name, value in zip((*names, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), "2301", strict=True):
        launcher.setenv(name, value)
    assert list(dw.Loader(range(6), shard="auto")) == [2, 5]


def test_a_batch_size_that_is_assigned_later_needs_last_too():
    loader = dw.Loader(range(13), shard=(0, 3))
    with pytest.raises(ValueError, match="say what the short final batch becomes"):
        loader.batch_size = 4
    assert list(loader) == [0, 3, 6, 9, 12]


def test_auto_prefers_an_initialised_torch_distributed(launcher):
    distributed = optional("torch.distributed")
    launcher.setenv("RANK", "2")
    launcher.setenv("WORLD_SIZE", "3")
    launcher.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert list(dw.Loader(range(3), shard="auto")) == [0, 1, 2]
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sampler": [0, 1, 4], "batch_size": 2}, IndexError, "index 4, but the source has 4"),
        ({"sampler": [0, 1, -1], "batch_size": 2}, IndexError, "index -1"),
        ({"sampler": [0, 1, [2]], "batch_size": 2}, TypeError, "batching="),
        ({"batching": [[0, 1], [9]]}, IndexError, "index 9"),
        ({"batching": [[0, 1], 2]}, TypeError, "sampler="),
        ({"batching": [[0, 1], []]}, ValueError, "empty list"),
    ],
)
def test_a_bad_index_is_raised_after_the_batches_before_it(options, error, message):
    loader = dw.Loader(range(4), **options)
    assert loader.get().tolist() == [0, 1]
    with pytest.raises(error, match=message):
        loader.get()


def test_a_sampler_is_read_once_an_epoch_whatever_happens_in_it():
    class Rolling:
        shift = -1

        def __iter__(self):
            self.shift += 1
            return iter(np.roll(np.arange(40), self.shift))

    loader = dw.Loader(Items(40), 2, sampler=Rolling())
    found = []
    for step, batch in enumerate(loader):
        found += batch.tolist()
        loader.stop()
        loader.batch_size = 1 + step % 3
        loader.start()
    assert found == list(range(40))
    assert rows(loader)[:2] == [39, 0]


def test_torchs_samplers_work():
    data = optional("torch.utils.data")
    sampler = data.DistributedSampler(range(10), num_replicas=1, rank=0)
    loader = dw.Loader(range(10), 4, sampler=sampler)
    first, second = rows(loader), rows(loader)
    assert first != second == list(sampler)
    batching = data.BatchSampler(data.SequentialSampler(range(5)), 2, drop_last=False)
    assert lists(dw.Loader(range(5), batching=batching)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("early", [False, True])
def test_len_follows_a_sampler_whose_length_depends_on_the_epoch(early):
    class Growing:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 2 + self.epoch

        def __iter__(self):
            return iter(range(len(self)))

    loader = dw.Loader(range(9), sampler=Growing(), prefetch_next_epoch=early)
    for epoch in range(3):
        assert [len(loader)] + [len(loader) for _ in loader] == [2 + epoch] * (3 + epoch)
