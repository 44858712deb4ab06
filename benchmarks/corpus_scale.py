"""What a corpus costs as it grows: start-up, bytes for each rank, resuming, and shuffle quality."""

from __future__ import annotations

import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from measure import call_apart

import dataworkers as dw

RECORDS = 2000  # in each shard


def tokenise(record: Any) -> Iterator[np.ndarray]:
    if record["id"] % 10:
        yield np.frombuffer(record["text"].encode(), np.uint8)


def write_shards(folder: Path, count: int) -> list[str]:
    lengths = np.random.default_rng(0).lognormal(5, 1, RECORDS).astype(int)
    text = "".join(
        json.dumps({"id": n, "text": "x" * size}) + "\n" for n, size in enumerate(lengths)
    )
    for shard in range(count):
        (folder / f"{shard:04}.jsonl").write_text(text)
    return sorted(map(str, folder.glob("*.jsonl")))


def job(files: Any, **options: Any) -> dw.Loader:
    pack = dw.Pack(8, 512, too_long="split")
    shards = dw.Shards(files, dw.formats.jsonl)
    return dw.Loader(
        shards, map=tokenise, batching=pack, shuffle=10_000, backend="thread", **options
    )


def seconds_to_first_batch(make: Any) -> float:
    began = time.perf_counter()
    (loader := make()).get()
    seconds = time.perf_counter() - began
    loader.stop()
    return seconds


def start_up(folder: Path) -> None:
    for shard in range(100_000):
        (folder / f"{shard:06}.jsonl").write_text('{"id": 1}\n' * 10)
    shards = lambda: dw.Loader(dw.Shards(f"{folder}/*.jsonl", dw.formats.jsonl), 32, shuffle=True)  # noqa: E731
    print(f"first batch from a glob of 100,000 shards: {seconds_to_first_batch(shards):.2f} s")
    mix = dw.Mix({"a": range(7 * 10**11), "b": range(3 * 10**11)}, {"a": 1, "b": 2}, until="all")
    seconds = seconds_to_first_batch(lambda: dw.Loader(mix, 32, shuffle=True))
    print(f"first batch from an indexed mix of 10^12 rows: {seconds:.3f} s")


def bytes_of_a_rank(files: list[str]) -> None:
    def bytes_read(**options: Any) -> int:
        before = psutil.Process().io_counters().read_chars
        cells = [(np.count_nonzero(b.segments), b.segments.size) for b in job(files, **options)]
        fills.append(np.divide(*np.sum(cells, 0)))
        return psutil.Process().io_counters().read_chars - before

    fills: list[float] = []
    whole, share = bytes_read(), bytes_read(shard=(3, 8))
    print(f"a rank of 8 reads {share / whole:.1%} of the bytes of {len(files)} shards")
    print(f'Pack with "split" fills {fills[0]:.2%} of an epoch')


def resumed(files: list[str], steps: int) -> tuple[float, int, float, int]:
    process = psutil.Process()
    memory, descriptors = process.memory_info().rss, process.num_fds()
    with job(files) as loader:
        for _ in loader.steps(steps):
            pass
        memory, descriptors = process.memory_info().rss - memory, process.num_fds() - descriptors
        text = json.dumps(loader.state_dict())

    def resume() -> dw.Loader:
        (loader := job(files)).load_state_dict(json.loads(text))
        return loader

    seconds = statistics.median(seconds_to_first_batch(resume) for _ in range(5))
    return seconds, len(text), memory, descriptors


def resuming(files: list[str]) -> None:
    print("\n| shards | steps | resume to first batch | state | memory | open files |")
    print("|---|---|---|---|---|---|")
    for count, steps in ((len(files) // 10, 3000), (len(files), 3000), (len(files), 30_000)):
        seconds, size, memory, descriptors = call_apart(resumed, files[:count], steps)
        figures = (
            f"{seconds:.2f} s | {size / 1000:.0f} kB | {memory / 2**20:.0f} MiB | {descriptors}"
        )
        print(f"| {count} | {steps:,} | {figures} |")


def shuffle_quality() -> None:
    """Each shard holds one class, which is the worst case."""
    classes, rows, size = 100, 1000, 256
    shards = dw.Shards(range(classes), lambda label: [label] * rows)
    loaders = {f"`shuffle={n}`": dw.Loader(shards, size, shuffle=n) for n in (True, 1000, 10_000)}
    loaders["`shuffle=30_000`"] = dw.Loader(shards, size, shuffle=30_000)
    loaders["`shuffle=100_000`"] = dw.Loader(shards, size, shuffle=100_000)
    loaders["`shuffle=10_000, splits=50`"] = dw.Loader(shards, size, shuffle=10_000, splits=50)
    loaders["a full shuffle"] = dw.Loader(np.arange(classes).repeat(rows), size, shuffle=True)
    print(f"\n| {classes} shards of {rows:,} rows | classes in a batch of {size} |\n|---|---|")
    for name, loader in loaders.items():
        print(f"| {name} | {np.mean([len(set(batch.tolist())) for batch in loader]):.0f} |")


def shuffle_on_ranks() -> None:
    """Unshuffled, the next row of a file comes from 1 further on."""
    shards = dw.Shards(range(4096), lambda file: range(file * 10**6, file * 10**6 + 5000))
    print("\n| ranks | shuffle | median leap within a file | files in a batch | state, kB |")
    print("|---|---|---|---|---|")
    for ranks, shuffle in itertools.product((1, 8, 64, 1024), (True, 1000)):
        options = {"shard": (0, ranks), "last": "drop", "backend": "thread"}
        with dw.Loader(shards, 256, shuffle=shuffle, **options) as loader:
            rows = np.concatenate(list(loader.steps(60)))
            size = len(json.dumps(loader.state_dict())) / 1000
        leap = np.median(np.abs(np.diff(rows[np.argsort(rows // 10**6, kind="stable")])))
        files = len(set(rows[:256] // 10**6))
        print(f"| {ranks} | {shuffle} | {leap:.0f} | {files} | {size:.1f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        start_up(Path(name))
    with tempfile.TemporaryDirectory() as name:
        files = write_shards(Path(name), 640)
        bytes_of_a_rank(files[:64])
        resuming(files)
    shuffle_quality()
    shuffle_on_ranks()


if __name__ == "__main__":
    main()
