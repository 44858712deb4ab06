"""Datasets and samplers for the tests of the drop-in. They are importable, for spawned workers."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from dataworkers.torch.data import DataLoader


def draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def plain(batch):
    """Comparable with ==, and different if any type, layout or byte is."""
    if isinstance(batch, torch.Tensor):
        strides = [
            stride for stride, size in zip(batch.stride(), batch.shape, strict=True) if size > 1
        ]
        data = batch.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return type(batch), batch.dtype, batch.shape, strides, data, vars(batch)
    if isinstance(batch, np.ndarray):
        return batch.dtype, batch.shape, batch.tobytes()
    if hasattr(batch, "items"):
        return type(batch), [(key, plain(value)) for key, value in batch.items()]
    if isinstance(batch, (list, tuple)):
        return type(batch), [plain(value) for value in batch]
    return batch


def assert_as_torch_and_resumable(make_dataset, *arguments, **options):
    def epochs(kind, state=None):
        seed_all(state is not None)
        loader = kind(make_dataset(), *arguments, num_workers=2, **options)
        if state is not None:
            loader.load_state_dict(state)
        for _ in range(2):
            for batch in loader:
                yield plain(batch), kind is DataLoader and loader.state_dict()

    batches, states = zip(*epochs(DataLoader), strict=True)
    assert list(batches) == [batch for batch, _ in epochs(torch.utils.data.DataLoader)]
    assert tuple(batch for batch, _ in epochs(DataLoader, states[2])) == batches[3:]


class Noisy:
    def __init__(self, length, bad=(), own=False):
        self.length, self.bad = length, bad
        self.rng = np.random.default_rng(1) if own else None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise KeyError(index)
        info = get_worker_info()
        worker = [info.id, info.num_workers, info.seed] if info else []
        own = self.rng.random() if self.rng else 0.0
        return {"index": index, "draws": torch.tensor(draws()), "worker": worker, "own": own}


class NoisyStream(IterableDataset):
    """Each worker has a share of another size, which it shuffles."""

    def __init__(self, length, bad=(), drawing=True):
        self.samples, self.drawing = Noisy(length, bad), drawing

    def share(self):
        info = get_worker_info()
        worker, count = (info.id, info.num_workers) if info else (0, 1)
        return [n for n in range(len(self.samples)) if min(n % 5, count - 1) == worker]

    def __iter__(self):
        share = self.share()
        random.shuffle(share)
        return map(self.samples.__getitem__, share) if self.drawing else iter(share)


class StatefulStream(NoisyStream):
    """As torchdata's documentation has it: the place goes back to the start at the end."""

    place = laps = 0

    def __iter__(self):
        for index in self.share()[self.place :]:
            self.place += 1
            yield self.samples[index], self.laps
        self.place, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"place": self.place, "laps": torch.tensor(self.laps)}

    def load_state_dict(self, state):
        self.place, self.laps = state["place"], int(state["laps"])


class EagerSampler:
    """Draws as soon as it is asked for an iterator, which torch does twice if it has workers."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(np.random.permutation(self.length).tolist())


class LazySampler(EagerSampler):
    def __iter__(self):
        return (random.randrange(self.length) for _ in range(self.length))


class StatefulSampler(EagerSampler):
    """As torchdata's own: a loaded place holds for the next iterator, whenever that is made."""

    given, start = 0, 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < self.length:
            self.given += 1
            yield random.randrange(self.length)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


def seed_worker(worker_id):
    np.random.seed(torch.initial_seed() % 2**32)
    if isinstance(dataset := get_worker_info().dataset, Noisy) and dataset.rng:
        dataset.rng = np.random.default_rng(torch.initial_seed())


def noisy_collate(samples):
    return torch.utils.data.default_collate(samples), draws(), get_worker_info() is None
