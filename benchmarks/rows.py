"""Cheap rows beside bare loops that give no guarantees, and the time for a row as a job grows.

    python benchmarks/rows.py [CASE ...] [--rounds N]

Each contestant runs whole epochs, in interleaved rounds after one to warm up. Rows are counted.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from workloads import Gather, Tiny

import dataworkers as dw

Epoch = Callable[[], int]  # gives the number of its rows
Contest = dict[str, Epoch]  # The first is what the others are compared with.
FILES, BATCH, WINDOW = 8, 4096, 125_000


def epoch_of(loader: dw.Loader, rows_in: Callable[[Any], int]) -> Epoch:
    return lambda: sum(map(rows_in, loader))


def number_files(folder: Path) -> list[str]:
    rng = np.random.default_rng(0)
    for file in range(FILES):
        columns = {f"x{n}": rng.random(250_000, np.float32) for n in range(20)}
        pq.write_table(pa.table({"id": np.arange(250_000), **columns}), folder / f"{file}.parquet")
    return sorted(map(str, folder.glob("*.parquet")))


def columns_in(files: list[str], rows: int) -> Iterator[dict[str, np.ndarray]]:
    for file in files:
        for batch in pq.ParquetFile(file).iter_batches(rows):
            yield {name: batch[name].to_numpy() for name in batch.schema.names}


def rows_of_table(batch: Any) -> int:
    return len(batch["id"])


def parquet(folder: Path) -> Contest:
    files = number_files(folder)
    loader = dw.Loader(dw.Shards(files, dw.formats.parquet), BATCH)
    return {
        "iter_batches": lambda: sum(map(rows_of_table, columns_in(files, BATCH))),
        "ours": epoch_of(loader, rows_of_table),
    }


def shuffled(folder: Path) -> Contest:
    import datasets

    files, rng = number_files(folder), np.random.default_rng(0)

    def with_numpy() -> Iterator[dict[str, np.ndarray]]:
        for window in columns_in(files, WINDOW):
            order = rng.permutation(len(window["id"]))
            for start in range(0, len(order), BATCH):
                yield {name: own[order[start : start + BATCH]] for name, own in window.items()}

    stream = datasets.IterableDataset.from_parquet(files).with_format("arrow")
    stream = stream.shuffle(seed=0, buffer_size=WINDOW).take(400_000)  # It is too slow for all.
    loader = dw.Loader(dw.Shards(files, dw.formats.parquet), BATCH, shuffle=WINDOW)
    return {
        "NumPy": lambda: sum(map(rows_of_table, with_numpy())),
        "ours": epoch_of(loader, rows_of_table),
        "Hugging Face": lambda: sum(map(len, stream.iter(BATCH))),
    }


def packed(folder: Path) -> Contest:
    rng, files = np.random.default_rng(0), [str(folder / f"{n}.parquet") for n in range(FILES)]
    rows, length = 8, 2048
    for file in files:
        ends = np.cumsum(rng.lognormal(5.7, 1, 4000).astype(np.int32) + 1, dtype=np.int32)
        tokens = rng.integers(0, 50_000, ends[-1], np.int32)
        pq.write_table(pa.table({"ids": pa.ListArray.from_arrays([0, *ends], tokens)}), file)

    def with_numpy() -> Iterator[tuple[np.ndarray, ...]]:
        for file in files:
            ids = pq.read_table(file)["ids"].combine_chunks()
            documents = np.split(ids.values.to_numpy(), ids.offsets.to_numpy()[1:-1])
            documents = [documents[n] for n in rng.permutation(len(documents))]
            lengths = np.array([len(document) for document in documents])
            tokens, segments = np.concatenate(documents), np.arange(len(lengths)).repeat(lengths)
            positions = np.arange(len(tokens)) - (np.cumsum(lengths) - lengths).repeat(lengths)
            for start in range(0, len(tokens) - rows * length, rows * length):
                grids = (tokens, segments, positions)
                yield tuple(own[start:][: rows * length].reshape(rows, length) for own in grids)

    shards, pack = dw.Shards(files, dw.formats.parquet), dw.Pack(rows, length, too_long="split")
    loader = dw.Loader(shards, batching=pack, shuffle=4000)
    return {
        "NumPy": lambda: sum(tokens.size for tokens, _, _ in with_numpy()),
        "ours": epoch_of(loader, lambda batch: np.count_nonzero(batch.segments)),
    }


def line_files(folder: Path, count: int, lines: int, size: int) -> list[str]:
    words = " ".join(f"w{n}" for n in range(size))[:size]
    text = "".join(json.dumps({"id": n, "text": words}) + "\n" for n in range(lines))
    for file in range(count):
        (folder / f"{file:04}.jsonl").write_text(text)
    return sorted(map(str, folder.glob("*.jsonl")))


def jsonl(folder: Path) -> Contest:
    files = line_files(folder, 16, 4000, 2000)

    def with_json() -> Iterator[Any]:
        for file in files:
            with open(file) as lines:
                yield from map(json.loads, lines)

    return {
        "json.loads": lambda: sum(1 for _ in with_json()),
        "ours": epoch_of(dw.Loader(dw.Shards(files, dw.formats.jsonl), 64), rows_of_table),
    }


def rows_of_pair(batch: Any) -> int:
    return len(batch[1])


def batches_of(rows: int, size: int) -> list[np.ndarray]:
    return np.split(np.random.default_rng().permutation(rows), range(size, rows, size))


def unchanged(sample: Any) -> Any:
    return sample


def tiny(folder: Path) -> Contest:
    data = Tiny()
    make = partial(dw.Loader, data, 32, shuffle=True)

    def by_hand() -> int:
        return sum(rows_of_pair(data.batch(own.tolist())) for own in batches_of(len(data), 32))

    return {
        "by hand": by_hand,
        "processes": epoch_of(make(), rows_of_pair),
        "threads": epoch_of(make(backend="thread"), rows_of_pair),
        "threads, map": epoch_of(make(backend="thread", map=unchanged), rows_of_pair),
        "threads, max_skips": epoch_of(make(backend="thread", max_skips=1), rows_of_pair),
    }


def arrays(folder: Path) -> Contest:
    data, pool = Gather(), ThreadPoolExecutor(2)

    def on_two_threads() -> int:
        batches = batches_of(len(data), 256)
        halves = (batches[::2], batches[1::2])
        return sum(pool.map(lambda half: sum(rows_of_pair(data.batch(n)) for n in half), halves))

    loader = dw.Loader(dw.Arrays(data.data, data.labels), 256, shuffle=True)
    return {"two threads": on_two_threads, "ours": epoch_of(loader, rows_of_pair)}


def splits(folder: Path) -> Contest:
    shards = dw.Shards(line_files(folder, 800, 125, 20), dw.formats.jsonl)
    return {
        f"{count} splits": epoch_of(dw.Loader(shards, 256, splits=count), rows_of_table)
        for count in (8, 80, 800)
    }


def sources(folder: Path) -> Contest:
    files = line_files(folder, 300, 125, 20)

    def mixed(count: int) -> Epoch:
        parts = {f"{n}": dw.Shards(files[n::count], dw.formats.jsonl) for n in range(count)}
        mix = dw.Mix(parts, dict.fromkeys(parts, 1), until="all")
        return epoch_of(dw.Loader(mix, 256, splits=3), rows_of_table)

    return {f"{count} sources": mixed(count) for count in (3, 10, 100)}


def workers(folder: Path) -> Contest:
    shards = dw.Shards(line_files(folder, 64, 2000, 20), dw.formats.jsonl)
    return {
        f"{count} workers": epoch_of(dw.Loader(shards, 256, workers=count), rows_of_table)
        for count in (2, 32, 256)
    }


CASES = {
    case.__name__: case
    for case in (parquet, shuffled, packed, jsonl, tiny, arrays, splits, sources, workers)
}


def rate(epoch: Epoch) -> float:
    began, rows = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < 0.3:
        rows += epoch()
    return rows / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| case | contestant | rows/s | against the first (range) |")
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            contest = CASES[name](Path(folder))
            rounds = [list(map(rate, contest.values())) for _ in range(arguments.rounds + 1)]
        runs = np.array(rounds[1:])
        ratios = runs / runs[:, :1]
        for number, contestant in enumerate(contest):
            own = ratios[:, number]
            print(
                f"| {name} | {contestant} | {statistics.median(runs[:, number]):,.0f} | "
                f"{statistics.median(own):.3f}x ({min(own):.2f} to {max(own):.2f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
