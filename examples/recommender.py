"""Learns who clicks on what, from a partitioned Parquet table larger than its memory cap."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataworkers as dw

ITEMS, GENRES, HISTORY = 60, 3, 32
DAYS, ROWS_A_DAY = 40, 40_000
MEMORY_CAP = 96 * 2**20


def write_logs(folder: Path) -> int:
    """Write a folder for each day, as Spark would, and return the table's bytes in memory."""
    rng, nbytes = np.random.default_rng(0), 0
    for day in range(DAYS):
        user, item = (rng.integers(0, n, ROWS_A_DAY, np.int32) for n in (50_000, ITEMS))
        taste = user % GENRES
        seen = GENRES * rng.integers(0, ITEMS // GENRES, (ROWS_A_DAY, HISTORY), np.int32)
        columns = {
            "user": user,
            "age": pa.array((18 + user % 50).astype(np.int8), mask=user % 7 == 0),
            "seen": pa.FixedSizeListArray.from_arrays((seen + taste[:, None]).ravel(), HISTORY),
            "item": item,
            "clicked": rng.random(ROWS_A_DAY) < np.where(item % GENRES == taste, 0.9, 0.1),
        }
        (folder / f"day={day}").mkdir()
        pq.write_table(table := pa.table(columns), folder / f"day={day}" / "part-0.parquet")
        nbytes += table.nbytes
    (folder / "_SUCCESS").touch()
    return nbytes


class Model:
    """Logistic regression on each pair of an item and one that was seen, and on the age."""

    def __init__(self) -> None:
        self.pairs, self.ages = np.zeros(ITEMS * ITEMS), np.zeros(128)

    def features(self, batch: dict[str, Any]) -> tuple[Any, Any]:
        return batch["item"][:, None] * ITEMS + batch["seen"], batch["age"]

    def chances(self, batch: dict[str, Any]) -> Any:
        pairs, ages = self.features(batch)
        return 1 / (1 + np.exp(-self.pairs[pairs].mean(1) - self.ages[ages]))

    def learn(self, batch: dict[str, Any]) -> None:
        pairs, ages = self.features(batch)
        errors = (batch["clicked"] - self.chances(batch)) / len(ages)
        self.pairs += 20 * np.bincount(pairs.ravel(), errors.repeat(HISTORY), len(self.pairs))
        self.ages += np.bincount(ages, errors, len(self.ages))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        nbytes = write_logs(Path(folder))
        clicks = dw.Shards(folder, columns=["age", "seen", "item", "clicked"], fill={"age": 0})
        train, test = dw.split(clicks, [0.9, 0.1], by="user")
        model, right, clicked, rows = Model(), 0, 0, 0
        for batch in dw.Loader(train, 4096, shuffle=32_768, buffer_bytes=MEMORY_CAP // 4):
            model.learn(batch)
        for batch in dw.Loader(test, 4096, buffer_bytes=MEMORY_CAP // 4):
            right += ((model.chances(batch) > 0.5) == batch["clicked"]).sum()
            clicked, rows = clicked + batch["clicked"].sum(), rows + len(batch["clicked"])
    print(f"on {rows:,} rows of new users: accuracy {right / rows:.3f}")
    print(f"always guessing no click: baseline {1 - clicked / rows:.3f}")
    sizes = {"table": nbytes, "cap": MEMORY_CAP, "held": pa.default_memory_pool().max_memory()}
    print(", ".join(f"{name} {size / 2**20:.1f} MiB" for name, size in sizes.items()))


if __name__ == "__main__":
    main()
