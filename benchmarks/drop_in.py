"""Runs the drop-in DataLoader beside torch's, with the same arguments (on Linux).

pip install -e '.[benchmarks]' torchvision webdataset
python benchmarks/drop_in.py [CASE ...]
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import workloads
from measure import call_apart, children, preload, proportional_bytes

BATCH_SIZE, SECONDS = 32, 2.0


class Case(NamedTuple):
    title: str
    workers: int
    dataset: Callable[[Path], Any]  # its samples end with their own index
    collate_fn: Callable[[Any], Any] | None = None


class Figures(NamedTuple):
    rate: float  # rows a second
    first: float  # seconds from `iter` to the first batch, in the median epoch
    memory: float  # the workers' PSS in mid-epoch, without shared memory


def write_files(folder: Path) -> None:
    import webdataset

    files = workloads.Jpeg().files
    (folder / "images/class").mkdir(parents=True)
    for index in range(768):
        (folder / f"images/class/{index:04}.jpg").write_bytes(files[index % 16])
    for shard in range(16):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for index in range(shard * 64, (shard + 1) * 64):
                writer.write({"__key__": str(index), "jpg": files[index % 16], "cls": index})


def usual_transform() -> Any:
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def image_folder(folder: Path) -> Any:
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(folder / "images", usual_transform())
    dataset.samples = [(path, index) for index, (path, _) in enumerate(dataset.samples)]
    return dataset


def web_dataset(folder: Path) -> Any:
    import webdataset

    shards = webdataset.WebDataset(str(folder / "{0..15}.tar"), shardshuffle=False)
    return shards.shuffle(100).decode("pil").to_tuple("jpg", "cls").map_tuple(usual_transform())


def own_collate(samples: Any) -> Any:
    from torch.utils.data import default_collate

    return default_collate(samples)


class Scenes(workloads.Large):
    def __getitem__(self, index: int) -> Any:
        from torchvision import tv_tensors

        image, _ = super().__getitem__(index)
        boxes = tv_tensors.BoundingBoxes([[1, 2, 9, 9]], format="XYXY", canvas_size=(224, 224))
        return tv_tensors.Image(image), boxes, index


def keep_apart(samples: Any) -> Any:
    images, boxes, indices = zip(*samples, strict=True)
    return images, boxes, own_collate(indices)


def tiny(_: Path) -> Any:
    workload = workloads.Tiny()
    workload.rows = 30_000
    return workload


CASES = {
    "tiny-0": Case("tiny samples", 0, tiny),
    "tiny": Case("tiny samples", 2, tiny),
    "large": Case("large samples", 2, lambda _: workloads.Large()),
    "collate": Case("the same, own `collate_fn`", 2, lambda _: workloads.Large(), own_collate),
    "detection": Case("the same with boxes, not stacked", 2, lambda _: Scenes(), keep_apart),
    "storage": Case("slow storage", 32, lambda _: workloads.SlowStorage()),
    "python": Case("pure Python", 2, lambda _: workloads.PurePython()),
    "torchvision": Case("torchvision's usual pipeline", 2, image_folder),
    "webdataset": Case("the same from WebDataset", 8, web_dataset),
}


def measure(name: str, ours: bool, persistent: bool, folder: Path) -> Figures:
    from torch.utils import data

    from dataworkers.torch.data import DataLoader

    case = CASES[name]
    dataset = case.dataset(folder)
    loader = (DataLoader if ours else data.DataLoader)(
        dataset,
        BATCH_SIZE,
        shuffle=not isinstance(dataset, data.IterableDataset),
        num_workers=case.workers,
        collate_fn=case.collate_fn,
        persistent_workers=persistent,
    )
    memory, rows = [], 0
    for step, batch in enumerate(loader, 1):
        rows += len(batch[-1])
        if step & (step - 1) == 0:
            memory.append(sum(map(proportional_bytes, children())))
    del batch
    firsts: list[float] = []
    began = time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS or len(firsts) < 3:
        firsts.append(run_epoch(loader, rows))
    return Figures(rows * len(firsts) / seconds, statistics.median(firsts), max(memory))


def run_epoch(loader: Any, rows: int) -> float:
    """Check that it holds every row once, and say how long its first batch took."""
    began, labels, first = time.perf_counter(), [], 0.0
    for *_, own in loader:
        first = first or time.perf_counter() - began
        labels.append(own.numpy().copy())
    assert np.array_equal(np.sort(np.concatenate(labels)), np.arange(rows)), "rows are missing"
    return first


def print_row(name: str, persistent: bool, folder: Path, rounds: int) -> None:
    pairs = [
        [call_apart(measure, name, ours, persistent, folder) for ours in (True, False)]
        for _ in range(rounds)
    ]
    ours, theirs = (Figures(*np.median(side, axis=0)) for side in zip(*pairs, strict=True))
    ratio = statistics.median(own.rate / other.rate for own, other in pairs)
    case = CASES[name]
    print(
        f"| {case.title} | {case.workers}{', persistent' * persistent} | {theirs.rate:,.0f} "
        f"| {ratio:.2f}x | {ours.first * 1000:,.1f} / {theirs.first * 1000:,.1f} "
        f"| {ours.memory / 2**20:,.0f} / {theirs.memory / 2**20:,.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    preload(["dataworkers.torch.data", "torchvision", "webdataset"])
    print("| workload | workers | torch's rows/s | ours is | first batch, ms | workers' MiB |")
    print("|---|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        write_files(Path(folder))
        for name, persistent in itertools.product(arguments.cases or CASES, (False, True)):
            if CASES[name].workers or not persistent:
                print_row(name, persistent, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
