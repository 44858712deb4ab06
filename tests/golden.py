"""Loaders of every kind, whose batches and draws every release must reproduce.

`python tests/golden.py FILE` records them with whichever dataworkers it imports. Never change a
case: `fixtures/golden-1.json` is what release 553ae99 gave for it. `golden-2.json` has those
whose batches have since changed, as the changelog says.
"""

import hashlib
import itertools
import json
import logging
import sys

import numpy as np

import dataworkers as dw

COUNT = 41
LENGTHS = [1 + n * 7 % 11 for n in range(COUNT)]
BAD = (4, 23)
EPOCHS = 2


def draw():
    """Raw words, since NumPy may change what its distributions make of them."""
    return int(dw.rng().bit_generator.random_raw()) >> 40


def sample(index, ragged):
    return {"id": index, "x": np.arange(LENGTHS[index] if ragged else 2) + index, "fetch": draw()}


def chunk(index):
    ids = np.arange(5 * index, 5 * index + index % 6)
    return {"id": ids, "fetch": np.full(len(ids), draw())}


class Samples:
    def __init__(self, ragged):
        self.ragged = ragged

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return sample(index, self.ragged)


class Batched(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Seekable:
    def __init__(self, ragged):
        self.ragged, self.at = ragged, 0

    def __iter__(self):
        while self.at < COUNT:
            self.at += 1
            yield sample(self.at - 1, self.ragged)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Sampler:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((3 * n + self.epoch) % COUNT for n in range(COUNT))


def uncounted(index):
    if index >= 12:
        raise dw.EndOfData
    return chunk(index)


def fetcher(ragged):
    calls = itertools.count()
    return dw.Fetcher(lambda worker_id, batch_size: uncounted(next(calls) % 13))


SOURCES = {
    "indexed": Samples,
    "getitems": Batched,
    "arrays": lambda ragged: dw.Arrays(id=np.arange(COUNT), x=np.arange(2 * COUNT).reshape(-1, 2)),
    "stream": lambda ragged: lambda: (sample(index, ragged) for index in range(COUNT)),
    "seekable": Seekable,
    "chunks": lambda ragged: dw.Chunks(chunk, 12),
    "uncounted": lambda ragged: dw.Chunks(uncounted),
    "fetcher": fetcher,
}
INDEXED, STREAMS = ("indexed", "getitems", "arrays"), ("stream", "seekable")
SEQUENCES = ("indexed", "getitems", *STREAMS)


def collate(samples):
    return [[sorted(row.items()) for row in samples], draw()]


BATCHINGS = {  # its options, and the sources that it applies to
    "keep": (lambda: {"batch_size": 4, "last": "keep"}, SOURCES),
    "pad": (lambda: {"batch_size": 4, "last": "pad"}, SOURCES),
    "drop": (lambda: {"batch_size": 4, "last": "drop"}, ("indexed", "stream", "chunks")),
    "single": (dict, ("indexed", "stream", "chunks", "fetcher")),
    "collate": (lambda: {"batch_size": 4, "last": "pad", "collate": collate}, SEQUENCES),
    "sampler": (lambda: {"batch_size": 4, "last": "pad", "sampler": Sampler()}, INDEXED),
    "lists": (lambda: {"batching": [[n, 40 - n] for n in range(20)] + [[20]]}, INDEXED),
    "Pad": (lambda: {"batch_size": 4, "last": "keep", "collate": dw.Pad()}, SEQUENCES),
    "Buckets": (lambda: {"batching": dw.Buckets(LENGTHS, 30)}, ("indexed", "getitems")),
    "edges": (lambda: {"batching": dw.Buckets(LENGTHS, 33, (4, 11))}, ("indexed",)),
    "Lanes": (lambda: {"batching": dw.Lanes(3, 6)}, SEQUENCES),
    "Pack": (lambda: {"batching": dw.Pack(2, 12)}, SEQUENCES),
}


def shuffles(source, batching):
    if batching in ("sampler", "lists") or source in ("uncounted", "fetcher"):
        return [False]
    if source == "chunks":
        return [False, True] + [9] * (batching != "single")
    return [False, 6 if source in STREAMS else True]


def mapped(item):
    return {**item, "map": item["id"] * 0 + draw()}


def failing(item):
    if np.isin(item["id"], (*BAD, 10)).any():
        raise ValueError("a bad item")
    return mapped(item)


CODE = {
    "bare": {},
    "mapped": {"map": mapped, "transform": lambda batch: (batch, draw())},
    "skips": {"map": failing, "max_skips": 3},
}


def make(name, **options):
    source, batching, shuffle, code, rank = name.split()
    ragged = batching in ("Pad", "Buckets", "edges", "Lanes", "Pack")
    shard = None if rank == "alone" else (int(rank), 3)
    if source == "fetcher":
        options["workers"] = min(options.get("workers", 1), 1)  # more have no fixed order
    options |= BATCHINGS[batching][0]() | CODE[code]
    return dw.Loader(
        SOURCES[source](ragged), shuffle=json.loads(shuffle), seed=5, shard=shard, **options
    )


CASES = [
    f"{source} {batching} {json.dumps(shuffle)} {code} {rank}"
    for batching, (_, sources) in BATCHINGS.items()
    for source in sources
    for shuffle in shuffles(source, batching)
    for code in CODE
    for rank in ("alone", "2" if code == "mapped" else "0" if code == "skips" else "1")
    if rank == "alone" or source != "fetcher"
]


def plain(value):
    if isinstance(value, (np.ndarray, np.generic)):
        return [type(value).__name__, value.dtype.str, value.shape, value.tolist()]
    if isinstance(value, dict):
        return ["dict", [[key, plain(member)] for key, member in value.items()]]
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, [plain(member) for member in value]]
    return value


def with_filler_unmasked(value, info):
    """The release's `Padded.mask` was true in rows of filler, where it is now false."""
    if isinstance(value, dw.Padded):
        assert not value.mask[~info.mask].any()
        mask = value.mask.copy()
        mask[~info.mask] = np.arange(mask.shape[1]) < value.lengths[~info.mask, None]
        return value._replace(mask=mask)
    if type(value) is dict:
        return {key: with_filler_unmasked(member, info) for key, member in value.items()}
    if type(value) is tuple:
        return tuple(with_filler_unmasked(member, info) for member in value)
    return value


def steps(loader):
    """A short hash of each batch with its `Info`, up to the end of the last epoch."""
    while loader.epoch < EPOCHS:
        for batch, info in loader.with_info():
            text = json.dumps(plain([with_filler_unmasked(batch, info), vars(info)]))
            yield hashlib.sha256(text.encode()).hexdigest()[:6]


def record(name):
    """The hashes, and a state from within the first epoch with the steps before it."""
    loader, hashes, saved = make(name, workers=0), [], {}
    for step in steps(loader):
        hashes.append(step)
        if len(hashes) == 2 and not name.startswith("fetcher"):
            saved = {"after": 2, "state": loader.state_dict()}
    return {"batches": " ".join(hashes), **saved}


def has_new_order(name):
    """Whether `Pack` or a shuffle of rows decides on it, both of which the changelog names."""
    source, batching, shuffle, *_ = name.split()
    mixes_chunks = source == "chunks" and shuffle == "true" and batching != "single"
    return batching == "Pack" or shuffle.isdigit() or mixes_chunks


def has_new_draws(name):
    """Whether `transform` or `collate` draws for a batch that is cut after the fetch."""
    source, batching, _, code, rank = name.split()
    closes_gaps = code == "skips" and rank == "alone"
    is_cut = source not in INDEXED or batching in ("Lanes", "Pack") or closes_gaps
    return is_cut and (code == "mapped" or batching == "collate")


def rows_in(batch, info, name):
    """The id of each real row, or of each step of a sequence."""
    _, batching, _, code, _ = name.split()
    batch = batch[0] if code == "mapped" else batch
    if batching in ("Lanes", "Pack"):
        real = batch.mask if batching == "Lanes" else batch.segments > 0
        return batch.values["x"][real].tolist()
    if info.indices is not None:
        return info.indices[info.mask].tolist()
    return batch["id"][info.mask].tolist()


class TorchSamples(Samples):
    def __getitem__(self, index):
        return index, draw()


def torch_epochs(workers):
    """What the released DataLoader gives, with a seeded generator."""
    import torch

    from dataworkers.torch import DataLoader

    generator = torch.Generator().manual_seed(5)
    loader = DataLoader(TorchSamples(False), 8, True, num_workers=workers, generator=generator)
    return [[field.tolist() for field in batch] for _ in range(EPOCHS) for batch in loader]


if __name__ == "__main__":
    logging.disable()
    records = {name: record(name) for name in CASES} | {"torch": torch_epochs(0)}
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in records.items()]
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
