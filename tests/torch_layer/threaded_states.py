"""The loaders whose states are in tests/fixtures/torch-states-2.json.xz.

Run under release 579bb06, whose `dataworkers.torch.DataLoader` had threads, this writes that file.
Never change a case: its states are what a user of that release has on disk.
"""

import itertools
import json
import lzma
import sys
import threading

import torch
from torch.utils import data

from dataworkers.torch import DataLoader


class Stream(data.IterableDataset):
    """It divides itself among the workers, so their number decides the order."""

    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 11, info.num_workers) if info else range(11))


class ShuffledStream(data.IterableDataset):
    def __len__(self):
        return 11

    def __iter__(self):
        info = data.get_worker_info()
        generator = info and torch.Generator().manual_seed(info.seed - info.id)
        order = torch.randperm(11, generator=generator).tolist()
        yield from order[info.id :: info.num_workers] if info else order


class LazySampler:
    """It draws each index only when that is asked for."""

    def __init__(self):
        self.generator = seeded()

    def __iter__(self):
        left = list(range(11))
        while left:
            yield left.pop(torch.randint(len(left), (), generator=self.generator))


def seeded():
    return torch.Generator().manual_seed(5)


ROWS = range(11)
CASES = {
    "in order": lambda: {"dataset": ROWS},
    "shuffled": lambda: {"shuffle": True},
    "dropping": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "generator": lambda: {"shuffle": True, "generator": seeded()},
    "two generators": lambda: {"sampler": LazySampler(), "generator": seeded()},
    "two rounds": lambda: {"sampler": data.RandomSampler(ROWS, False, 22, seeded())},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 11, 9)},
    "distributed": lambda: {"sampler": data.DistributedSampler(ROWS, 2, 1)},
    "batch sampler": lambda: {
        "batch_size": 1,
        "batch_sampler": data.BatchSampler(data.RandomSampler(ROWS), 3, False),
    },
    "named keys": lambda: {"dataset": dict(zip("abcdefg", ROWS, strict=False)), "sampler": "gfabc"},
    "stream": lambda: {"dataset": Stream()},
    "shuffled stream": lambda: {"dataset": ShuffledStream()},
}
WORKERS = {
    "none": {},
    "three": {"num_workers": 3},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def make(case, workers, **more):
    return DataLoader(
        **{"dataset": ROWS, "batch_size": 2} | CASES[case]() | WORKERS[workers] | more
    )


def begin(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    return iter(loader)


def rows_of(batches):
    return [row for batch in batches for row in torch.as_tensor(batch).flatten().tolist()]


def record(loader):
    """Run three epochs. Give their rows, and each state of the first two with its place."""
    epochs, saves = [], []
    for epoch in range(3):
        saves.append([epoch, 0, loader.state_dict()])
        rows, batches = [], begin(loader, epoch)
        for batch in itertools.chain([[]], batches):
            rows += rows_of([batch])
            saves.append([epoch, len(rows), loader.state_dict()])
        epochs.append(rows)
    return {"epochs": epochs, "saves": [save for save in saves if save[0] < 2]}


def record_out_of_order(case):
    """Hold the second batch back, and save once three others have been delivered."""

    def collate(samples):
        if 2 in samples:
            released.wait()
        return torch.tensor(samples)

    released = threading.Event()
    loader = make(case, "three", in_order=False, collate_fn=collate)
    batches = iter(loader)
    saved = {"rows": rows_of(itertools.islice(batches, 3)), "state": loader.state_dict()}
    released.set()
    return saved


if __name__ == "__main__":
    torch.manual_seed(0)
    records = {
        f"{case}, out of order": record_out_of_order(case) for case in ("in order", "stream")
    }
    for case, workers in itertools.product(CASES, WORKERS):
        torch.manual_seed(0)
        records[f"{case}, {workers}"] = record(make(case, workers))
    with lzma.open(sys.argv[1], "wt") as file:
        json.dump(records, file)
