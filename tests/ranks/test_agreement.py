"""Real ranks that would lose rows are refused, and those that are right are not."""

import contextlib
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
from libraries import tar_shards
from ranks.launch import gather, on_ranks
from support import optional, rows, through_json, until

import dataworkers as dw

torch = optional("torch")
data, distributed = torch.utils.data, torch.distributed

pytestmark = pytest.mark.slow

ROWS = 400
NAMES = [f"images/{number}.jpg" for number in range(ROWS)]


def sharded(source, batch_size=10, **options):
    return dw.Loader(
        source, batch_size, **{"shard": "auto", "last": "keep", "workers": 0} | options
    )


def assert_refused(loop, message):
    """The first rank to arrive has nothing to compare with, so only the other is refused."""
    try:
        refusal = list(loop) and None
    except ValueError as error:
        refusal = str(error)
    (refusal,) = filter(None, gather(refusal))
    assert message in refusal, refusal


def assert_each_row_once(own):
    found = sorted(itertools.chain(*gather(own)))
    assert found == list(range(ROWS)), f"{len(set(found))} distinct rows of {len(found)}"


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


class Files:
    """Its samples are (number, noise), and each rank draws other noise."""

    def __init__(self, names, seed=None):
        self.names, self.seed, self.generator = names, seed, np.random.default_rng(seed)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return int(Path(self.names[index]).stem), self.generator.random(3) + random.random()


class Shuffling:
    def __init__(self, seed):
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(shuffled(range(ROWS), self.seed + self.epoch))


def split_at_random():
    return data.random_split(data.TensorDataset(torch.arange(ROWS)), [0.8, 0.2])[0]


def joined(*parts):
    return sharded(data.ConcatDataset(parts))


def corpus(numbers):
    return dw.Shards([f"part-{n}" for n in numbers], lambda name: range(int(name[5:]), ROWS, 8))


WRONG = {
    "sliced array": (lambda rank: sharded(np.arange(ROWS)[rank::2]), "their data"),
    "sliced range": (lambda rank: sharded(range(ROWS)[rank::2]), "their data"),
    "sliced unevenly": (lambda rank: sharded(range(ROWS + 1)[rank::2]), "their length"),
    "order of a set": (lambda rank: sharded(Files(shuffled(NAMES, rank))), "dataset.names"),
    "random_split": (lambda rank: sharded(split_at_random()), "dataset.indices"),
    "beside as many rows": (
        lambda rank: joined(Files(shuffled(NAMES, rank)), Files(NAMES)),
        "datasets[0].names",
    ),
    "joined lists": (lambda rank: joined(NAMES, shuffled(NAMES, rank)), "datasets[1]"),
    "subset of a list": (
        lambda rank: sharded(data.Subset(shuffled(NAMES, rank), range(99))),
        "dataset.dataset",
    ),
    "seed": (lambda rank: sharded(range(ROWS), shuffle=True, seed=42 + rank), "their seed"),
    "batch size": (lambda rank: sharded(range(ROWS), 10 + rank), "their batch_size"),
    "same part": (lambda rank: sharded(range(ROWS), shard=(0, 2)), "both have shard=(0, 2)"),
    "sampler": (lambda rank: sharded(range(ROWS), sampler=Shuffling(rank)), "sampler is not"),
    "stream": (lambda rank: sharded(Shuffling(rank)), "source is not"),
    "short stream": (lambda rank: sharded(lambda: iter(range(rank, 8, 2))), "source is not"),
    "stream's end": (lambda rank: sharded(lambda: iter(range(99 + rank))), "source's length"),
    "stream's later rows": (
        lambda rank: sharded(lambda: iter([*range(50), *shuffled(range(50, ROWS), rank)])),
        "source is not",
    ),
    "files": (lambda rank: sharded(corpus(shuffled(range(8), rank))), "dataset.files"),
    "corpus seed": (lambda rank: sharded(corpus(range(8)), shuffle=True, seed=rank), "their seed"),
    "mix": (
        lambda rank: sharded(dw.Mix({"a": range(9), "b": np.arange(ROWS)[rank::2]})),
        "their data",
    ),
    "mix of equal lengths": (
        lambda rank: sharded(dw.Mix({"a": Files(NAMES), "b": Files(shuffled(NAMES, rank))})),
        "their data",
    ),
}


@on_ranks(2)
def test_data_that_differs_by_rank_is_refused(rank):
    for name, (make, message) in WRONG.items():
        print(name)
        assert_refused(make(rank), message)


@on_ranks(2)
def test_a_hugging_face_dataset_that_differs_by_rank_is_refused(rank):
    dataset = optional("datasets").Dataset.from_dict({"id": range(ROWS)})
    for wrong in (dataset.shard(2, rank), dataset.shard(2, rank, False), dataset.shuffle()):
        assert_refused(sharded(wrong), "their data")
    other = optional("datasets").Dataset.from_dict({"id": range(100)})
    assert_refused(joined(dataset.shuffle().select(range(100)), other), "their data")
    loader = sharded(dataset.shuffle(seed=0))
    assert_each_row_once(rows(batch["id"] for batch in loader))


def noisy_stream(seed):
    generator = np.random.default_rng(seed)
    for number in range(ROWS):
        yield number, generator.random(3), int(generator.integers(4))


def with_noise(rank):
    return dw.Arrays(np.arange(ROWS), np.random.default_rng(rank).random((ROWS, 3)))


class Caching(Files):
    def __init__(self, names):
        super().__init__(names)
        self.cache = [None] * len(names)

    def __getitem__(self, index):
        self.cache[index] = self.cache[index] or super().__getitem__(index)
        return self.cache[index]


class Numbers(Files):
    def __init__(self):
        super().__init__(NAMES)

    def __getitem__(self, index):
        return super().__getitem__(index)[0]


def pair(number):
    return number, dw.rng().random()


RIGHT = {
    "unseeded augmentation": lambda rank: sharded(Files(NAMES), shuffle=True),
    "augmentation seeded by rank": lambda rank: sharded(Files(NAMES, rank), shuffle=True),
    "on forks": lambda rank: sharded(Files(NAMES), shuffle=True, workers=2),
    "a seed that orders nothing": lambda rank: sharded(range(ROWS), map=pair, seed=rank),
    "another folder": lambda rank: sharded(Files([f"/node{rank}/{name}" for name in NAMES])),
    "noise beside a key": lambda rank: sharded(with_noise(rank), shuffle=True),
    "noise beside a dataset": lambda rank: sharded(
        data.StackDataset(Numbers(), data.TensorDataset(torch.rand(ROWS)))
    ),
    "a cache of own rows": lambda rank: sharded(Caching(NAMES), shuffle=True),
    "a noisy stream": lambda rank: sharded(lambda: noisy_stream(rank)),
    "a stream's buffer": lambda rank: sharded(Shuffling(0), map=pair, shuffle=50, seed=rank),
    "a sampler": lambda rank: sharded(Files(NAMES), sampler=Shuffling(0)),
    "torch's sampler": lambda rank: sharded(Files(NAMES), sampler=data.RandomSampler(NAMES)),
    "a corpus": lambda rank: sharded(corpus(range(8)), map=pair, shuffle=True),
    "read ahead": lambda rank: sharded(
        Shuffling(0), map=pair, workers=1, backend="thread", prefetch_next_epoch=True
    ),
    "own parts": lambda rank: sharded(Files(NAMES[rank::2]), shard=(0, 1), last=None),
}


@on_ranks(2)
def test_ranks_that_are_right_are_never_refused(rank):
    torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
    for name, make in RIGHT.items():
        print(name)
        loader = make(rank)
        for _ in range(2):
            assert_each_row_once(rows(batch[0] for batch in loader))


@on_ranks(2)
def test_a_rank_may_have_loaders_and_loops_of_its_own(rank):
    if rank == 0:
        assert len(list(sharded(range(40), shuffle=True, seed=9))) == 2
    loader, validation = sharded(range(ROWS), shuffle=True), sharded(range(60))
    for _ in range(2):
        if rank == 0:
            assert len(list(validation)) == 3
        gather(None)
        assert_each_row_once(rows(loader))
        assert len(list(validation)) == 3


@on_ranks(2)
def test_a_look_on_one_rank_is_refused_unless_set_epoch_undoes_it(rank):
    loaders = [sharded(range(ROWS), shuffle=True, last="pad") for _ in range(3)]
    if rank == 0:
        next(iter(loaders[0])), loaders[1].get(), next(iter(loaders[2]))
    assert_refused(loaders[0], "their epoch")
    assert_refused(loaders[1], "their step")
    loaders[2].set_epoch(0)
    assert_each_row_once(rows(loaders[2]))


@on_ranks(2)
def test_a_load_on_one_rank_is_refused(rank):
    saved, loader = (sharded(range(ROWS), shuffle=True, last="pad") for _ in range(2))
    list(saved.steps(3))
    if rank == 0:
        loader.load_state_dict(saved.state_dict())
    assert_refused(loader, "their step")


@on_ranks(2)
def test_ranks_with_unequal_steps_may_cross_epochs_apart(rank):
    def make():
        return sharded(dw.Shards([40, 10], range), shuffle=True, splits=2)

    loader, resumed = make(), make()
    assert len(list(loader.steps(9))) == 9
    assert len(set(gather(loader.epoch))) == 2
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed.steps(9)) == rows(loader.steps(9))


@on_ranks(2)
def test_a_loader_with_no_shard_is_refused(rank):
    for read in (list, dw.Loader.get, lambda loader: list(loader.steps(1))):
        with pytest.raises(ValueError, match=r"has no shard.*2 ranks"):
            read(dw.Loader(range(8), 4))
    assert rows(dw.Loader(range(6), 4, shard=(0, 1))) == list(range(6))


@on_ranks(2)
def test_a_resume_of_a_webdataset_with_detshuffle_has_the_next_order(rank):
    wds = optional("webdataset")
    Path(str(rank)).mkdir()
    paths = tar_shards(Path(str(rank)), 2, 20)

    def make():
        stages = wds.SimpleShardList(paths), wds.tarfile_to_samples(), wds.detshuffle(20, 20)
        return sharded(wds.DataPipeline(*stages), map=lambda sample: int(sample["cls"]))

    loader, resumed = make(), make()
    first = rows(loader)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert rows(resumed) == rows(loader) != first


@on_ranks(2)
def test_a_webdataset_that_a_function_shuffles_by_the_clock_is_refused(rank):
    wds = optional("webdataset")
    Path(str(rank)).mkdir()
    paths = tar_shards(Path(str(rank)), 2, 20)

    def labels():
        stages = wds.SimpleShardList(paths), wds.tarfile_to_samples(), wds.shuffle(20)
        return (int(sample["cls"]) for sample in wds.DataPipeline(*stages))

    assert_refused(sharded(labels), "source is not")


class CountingStore(distributed.Store):
    def __init__(self):
        super().__init__()
        self.operations, self._values = [], {}

    def compare_set(self, key, expected, value):
        self.operations.append(len(value))
        return self._values.setdefault(key, value)


@contextlib.contextmanager
def as_a_rank_of(world_size):
    """Gives the list of its store's operations. Any that the store lacks raises."""
    optional("torch.testing._internal.distributed.fake_pg")
    store = CountingStore()
    distributed.init_process_group("fake", store=store, rank=1, world_size=world_size)
    yield store.operations
    distributed.destroy_process_group()


@on_ranks(1, backend=None)
def test_the_check_costs_nothing_for_each_batch_and_no_more_in_a_large_job(rank):
    counts = {}
    for world_size in (2, 1024):
        with as_a_rank_of(world_size) as operations:
            loader = sharded(np.arange(2048), 1, shuffle=True)
            counts[world_size] = [{len(operations) for _ in loader} for _ in range(3)]
    assert counts[2] == counts[1024] == [{2}, {3}, {4}], counts


@on_ranks(1, backend=None)
def test_a_stream_is_compared_at_ever_longer_intervals(rank):
    with as_a_rank_of(2) as operations:
        assert len(list(sharded(lambda: iter(range(5000)), 10))) == 250
    assert len(operations) == 7, operations


# With last="even"


def uneven():
    return sharded(dw.Shards([40, 10], range), last="even", splits=2)


@on_ranks(2, backend="cuda:gloo")
def test_even_works_in_a_group_that_has_no_back_end_for_the_cpu(rank):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        distributed.all_reduce(torch.ones(1))
    counts = [int(info.mask.sum()) for _, info in uneven().with_info()]
    assert counts == [[10] * 4, [10, 0, 0, 0]][rank], counts


def wait_in_vain(loader):
    message = ""
    while "every rank must read each step" not in message:  # Its own batch may be late at first.
        with pytest.raises(dw.FetchTimeout) as caught:
            loader.get(timeout=0.01)
        message = str(caught.value)


@pytest.mark.parametrize(("late", "steps_before"), [(0, 0), (1, 0), (1, 1)])
@on_ranks(2)
def test_even_waits_no_longer_than_the_timeout_and_loses_nothing(rank, late, steps_before):
    loader = uneven()
    batches = [loader.get() for _ in range(steps_before)]
    if rank != late:
        wait_in_vain(loader)
    store = distributed.distributed_c10d._get_default_store()
    keys = gather(store.num_keys())[1 - late]
    if rank != late and not steps_before:  # The late rank finds what this one's attempt has left.
        until(lambda: store.num_keys() > keys)
    assert len(batches + list(loader)) == 4
