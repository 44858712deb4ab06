"""The datasets of the comparison. Every sample is (data, its own index)."""

from __future__ import annotations

import io
import time
from collections.abc import Sequence
from typing import Any

import numpy as np


class Workload:
    title: str
    rows: int
    batch_size = 32
    shuffle = True
    workers: Sequence[int] = (0, 1, 2)  # the counts that each peer is tried with
    own_options: Any = {}  # for dw.Loader; none means its defaults  # noqa: RUF012
    processes = False  # whether every library has to use worker processes
    most_processes = 32
    least_seconds = 1.0  # for which whole epochs are timed
    has_numbered_rows = True  # and the same data in each epoch, so that it can be checked
    wave = 0  # if set, one long epoch is timed from its third second, over a multiple of these rows

    def begin_run(self) -> None:
        """In the run's own process."""

    def sorted_labels(self) -> Any:
        return np.arange(self.rows)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[Any, int]:
        raise NotImplementedError

    def batch(self, indices: Sequence[int]) -> tuple[Any, Any]:
        """One task for each batch, which is how the threaded peers are fastest."""
        return collate([self[index] for index in indices])

    def limit(self, bare_rate: float, cores: int) -> float:
        """Rows a second, given those of a plain loop."""
        return bare_rate


def collate(samples: Sequence[tuple[Any, int]]) -> tuple[Any, Any]:
    data, labels = zip(*samples, strict=True)
    return np.stack(data), np.array(labels)


class Tiny(Workload):
    title = "tiny samples"
    rows = 200_000

    def __init__(self) -> None:
        self.data = np.random.default_rng(0).random((self.rows, 16), np.float32)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.data[index], index


class Gather(Tiny):
    title = "arrays in memory"
    rows = 50_000
    batch_size = 256

    def __init__(self) -> None:
        self.data = np.random.default_rng(0).integers(0, 256, (self.rows, 32, 32, 3), np.uint8)
        self.labels = np.arange(self.rows)

    def batch(self, indices: Any) -> tuple[Any, Any]:
        return self.data.take(indices, 0), self.labels.take(indices)


class Large(Workload):
    title = "large samples"
    rows = 4096

    def __init__(self) -> None:
        self.data = np.random.default_rng(0).random((8, 3, 224, 224), np.float32)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.data[index % 8], index


class Jpeg(Workload):
    title = "the same Pillow code for all"
    rows = 1024
    workers = (2, 4)

    def __init__(self) -> None:
        from PIL import Image

        self.files = []
        for seed in range(16):
            noise = np.random.default_rng(seed).integers(0, 256, (47, 63, 3), np.uint8)
            file = io.BytesIO()
            Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[index % 16]))
        return np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR)), index

    def limit(self, bare_rate: float, cores: int) -> float:
        return bare_rate * cores


class SlowStorage(Workload):
    title = "a 5 ms store with stragglers"
    rows = 8192
    shuffle = False
    workers = (32,)
    own_options: Any = {"workers": 32}  # noqa: RUF012

    def __init__(self) -> None:
        self.delays = np.where(np.random.default_rng(0).random(self.rows) < 0.01, 0.1, 0.005)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        time.sleep(self.delays[index])
        return np.full(16, index, np.float32), index

    def limit(self, bare_rate: float, cores: int) -> float:
        return float(32 / self.delays.mean())


class FarStorage(SlowStorage):
    title = "a 30 ms store"
    rows = 2**19
    seconds = 0.03
    workers = (256,)
    own_options: Any = {}  # noqa: RUF012
    wave = 256 * 32  # threads that each make a batch finish together

    def __init__(self) -> None:
        self.delays = np.full(self.rows, self.seconds)

    def limit(self, bare_rate: float, cores: int) -> float:
        return 256 / self.seconds


class PurePython(Workload):
    title = "pure Python"
    rows = 4096
    workers = (2, 3, 4)
    processes = True

    def __getitem__(self, index: int) -> tuple[Any, int]:
        value = index
        for step in range(8000):
            value = (value * 31 + step) % 251  # small, so no two threads count its references
        return np.full(16, value, np.float32), index

    def limit(self, bare_rate: float, cores: int) -> float:
        return bare_rate * cores
