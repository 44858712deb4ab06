"""`shard` needs every rank to see the same data."""

import os
import random

import pytest
from libraries import tar_shards
from support import optional, rows

import dataworkers as dw


def sharded(source, rank=0, **options):
    return dw.Loader(source, 4, shard=(rank, 2), last="keep", **options)


def test_a_webdataset_that_differs_by_rank_is_refused(tmp_path, caplog):
    wds, paths = optional("webdataset"), tar_shards(tmp_path, 4, 40)

    def dataset(shardshuffle=False, **options):
        return wds.WebDataset(paths, shardshuffle=shardshuffle, **options)

    with pytest.raises(ValueError, match="shuffles by the clock"):
        sharded(dataset().shuffle(50))
    for splitting in (dataset(nodesplitter=wds.split_by_node), dataset(resampled=True)):
        with pytest.raises(ValueError, match="already gives each rank its own part"):
            sharded(splitting)
    ranks = [sharded(dataset().shuffle(50, seed=0), r, map=lambda s: int(s["cls"])) for r in (0, 1)]
    assert sorted(rows(ranks[0]) + rows(ranks[1])) == list(range(160))
    sharded(dataset(shardshuffle=4, seed=1))
    assert not caplog.text


def test_a_stream_with_no_seed_is_refused(tmp_path, caplog):
    data, datasets, wds = map(optional, ("torch.utils.data", "datasets", "webdataset"))
    stream = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(2)
    tars = wds.WebDataset(tar_shards(tmp_path, 2, 4), shardshuffle=False)

    class Wrapper(data.IterableDataset):
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return iter(self.inner)

    def mixed(seed):
        return datasets.interleave_datasets([stream, stream], [0.5, 0.5], seed=seed)

    for source in (stream.shuffle(buffer_size=5).map(dict), mixed(None)):
        with pytest.raises(ValueError, match="without a seed"):
            sharded(source)
    unread, shuffled = Wrapper(tars), tars.shuffle(9)
    unread.other = shuffled
    for source in (Wrapper(shuffled), Wrapper(Wrapper(shuffled)), lambda: iter(shuffled)):
        with pytest.raises(ValueError, match="by the clock"):
            sharded(source)
    for source in (stream.shuffle(seed=0), mixed(0), unread):
        sharded(source)
    assert not caplog.text


def test_what_is_already_split_is_refused():
    data, datasets = optional("torch.utils.data"), optional("datasets")
    from datasets.distributed import split_dataset_by_node

    sampler = data.DistributedSampler(range(8), 2, 0)
    stream = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(2)
    for make in (
        lambda: sharded(range(8), sampler=sampler),
        lambda: dw.Loader(range(8), batching=data.BatchSampler(sampler, 2, False), shard=(0, 2)),
        lambda: sharded(data.DataLoader(range(8), sampler=sampler)),
        lambda: sharded(data.DataLoader([0], batch_sampler=data.BatchSampler(sampler, 2, False))),
        lambda: sharded(split_dataset_by_node(stream, 0, 2)),
        lambda: sharded(sharded(range(8))),
    ):
        with pytest.raises(ValueError, match="already gives each rank its own part"):
            make()
    assert len(list(sharded(stream))) == 1


def check(source, **options):
    def make(workers):
        seed = int(os.environ["RANK"]) if options.get("shuffle") else 0
        return dw.Loader(
            source(), 2, last="pad", seed=seed, workers=workers, **{"shard": "auto", **options}
        )

    dw.testing.check_loader(make, workers=[0], ranks=2)


def test_check_loader_compares_what_the_ranks_see(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    check(lambda: lambda: iter(range(9)))
    for source, options in (
        (lambda: lambda: iter(range(int(os.environ["RANK"]), 8, 2)), {}),
        (lambda: lambda: iter(random.Random(os.environ["RANK"]).sample(range(8), 8)), {}),
        (lambda: range(8), {"shuffle": True}),
    ):
        with pytest.raises(AssertionError, match=r"as rank 1 sees it.*Every rank must see"):
            check(source, **options)
    with pytest.raises(ValueError, match='must pass shard="auto"'):
        check(lambda: range(8), shard=(0, 2))
    assert "RANK" not in os.environ
