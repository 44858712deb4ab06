"""Measures `dw.Shards` on one large file of each format, and on very many small ones.

    python benchmarks/files.py [--megabytes 2000] [--shards 100000] [csv share resume start]

It needs Linux, for the bytes that a process reads, and room for one file of that size.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import dataworkers as dw

BATCH, RANKS, ROWS_AT_ONCE = 4096, 8, 50_000
FORMATS = ("csv", "parquet", "jsonl")


def some_rows() -> pa.Table:
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.normal(size=ROWS_AT_ONCE).round(5) for n in range(6)}
    counts = {f"n{n}": rng.integers(0, 10**6, ROWS_AT_ONCE) for n in range(3)}
    return pa.table(
        {**columns, **counts, "city": rng.choice(["Oslo", "Lima, Peru", "Pune"], ROWS_AT_ONCE)}
    )


def write(path: Path, nbytes: int) -> int:
    """Repeat some rows until the file has that size, and return their number."""
    table, rows = some_rows(), 0
    with path.open("wb") as file:
        if path.suffix == ".parquet":
            writer = pyarrow.parquet.ParquetWriter(file, table.schema, use_dictionary=False)
        elif path.suffix == ".csv":
            writer = pyarrow.csv.CSVWriter(file, table.schema)
        else:
            writer, text = None, "".join(json.dumps(row) + "\n" for row in table.to_pylist())
        while file.tell() < nbytes:
            writer.write_table(table) if writer else file.write(text.encode())
            rows += len(table)
        if writer:
            writer.close()
    return rows


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds on the clock, and of the CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def csv_speed(path: Path, rounds: int) -> None:
    def arrow_batches() -> None:
        for _ in pyarrow.csv.open_csv(path):
            pass

    def numpy_batches() -> None:
        for batch in pyarrow.csv.open_csv(path):
            for column in batch.columns:
                column.to_numpy(zero_copy_only=False)

    def ours() -> None:
        for _ in dw.Loader(dw.Shards(path), BATCH):
            pass

    runs = [[timed(way) for way in (ours, numpy_batches, arrow_batches)] for _ in range(rounds)]
    (wall, cpu), *others = np.median(runs, axis=0)
    print(f"csv: {path.stat().st_size / wall / 1e6:.0f} MB/s. The goal is 0.8x of open_csv:")
    for name, (its_wall, its_cpu) in zip(("as NumPy", "left in Arrow"), others, strict=True):
        print(f"  {name}: {its_wall / wall:.2f}x by the clock, {its_cpu / cpu:.2f}x by CPU time")


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def share_of_a_rank(path: Path, rows: int) -> None:
    loader = dw.Loader(dw.Shards(path), BATCH, shard=(3, RANKS), last="keep")
    before = bytes_read()
    own = sum(len(batch["n0"]) for batch in loader)
    share = (bytes_read() - before) / path.stat().st_size
    print(f"{path.suffix}: a rank of {RANKS} reads {share:.1%} for {own / rows:.1%} of the rows")


def resume(path: Path, rows: int) -> None:
    with dw.Loader(dw.Shards(path), BATCH) as loader:
        for _ in loader.steps(math.floor(0.9 * rows / BATCH)):
            pass
        state, expected = loader.state_dict(), loader.get()["n0"]

    def go_on() -> None:
        with dw.Loader(dw.Shards(path), BATCH) as resumed:
            resumed.load_state_dict(state)
            assert np.array_equal(resumed.get()["n0"], expected)

    wall = statistics.median(timed(go_on)[0] for _ in range(3))
    print(f"{path.suffix}: the first batch of a resume at 90% takes {wall:.2f} s")


def start_up(folder: Path, shards: int) -> None:
    for number in range(shards):
        path = folder / f"day={number // 1000}" / f"part-{number}.parquet"
        if number % 1000 == 0:
            path.parent.mkdir(parents=True)
            pyarrow.parquet.write_table(pa.table({"n": range(BATCH)}), original := path)
        else:
            os.link(original, path)

    def first_batch() -> None:
        with dw.Loader(dw.Shards(str(folder)), BATCH, shuffle=True) as loader:
            loader.get()

    wall, cpu = np.median([timed(first_batch) for _ in range(3)], axis=0)
    print(f"{shards:,} shards: the first batch takes {wall:.2f} s, and {cpu:.2f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["csv", "share", "resume", "start"])
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.formats if options.parts != ["start"] else ():
            rows = write(path := Path(folder, f"large.{kind}"), options.megabytes * 10**6)
            if "csv" in options.parts and kind == "csv":
                csv_speed(path, options.rounds)
            if "share" in options.parts:
                share_of_a_rank(path, rows)
            if "resume" in options.parts:
                resume(path, rows)
            path.unlink()
        if "start" in options.parts:
            start_up(Path(folder), options.shards)


if __name__ == "__main__":
    main()
