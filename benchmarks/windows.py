"""`SlidingWindows` with default options, beside the loops that people write by hand."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import dataworkers as dw

PAST, FUTURE, CONTEXT = 96, 24, 2048
ROUNDS = 5

Epoch = Callable[[], Iterable[Any]]


class Windows(torch.utils.data.Dataset):
    def __init__(self, steps: Any, starts: Any) -> None:
        self.steps, self.starts = steps, starts

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Any:
        now = self.starts[index] + PAST
        return self.steps[now - PAST : now], self.steps[now : now + FUTURE]


def on_series(
    features: int, count: int = 200, size: int = 2000, rows: int = 256
) -> dict[str, Epoch]:
    rng = np.random.default_rng(0)
    series = list(rng.random((count, size, features), np.float32))
    steps = np.concatenate(series)
    starts = np.add.outer(np.arange(count) * size, np.arange(size - PAST - FUTURE + 1)).ravel()
    pasts, futures = (sliding_window_view(steps, n, 0).swapaxes(1, 2) for n in (PAST, FUTURE))

    def by_hand() -> Iterator[Any]:
        order = rng.permutation(starts)
        for first in range(0, len(order), rows):
            own = order[first : first + rows]
            yield pasts[own], futures[own + PAST]

    ours = dw.Loader(dw.SlidingWindows(series, PAST, horizon=FUTURE), rows, shuffle=True)
    usual = torch.utils.data.DataLoader(Windows(steps, starts), rows, shuffle=True)
    return {
        "ours": lambda: ours,
        "a NumPy gather": by_hand,
        "a dataset under torch's loader": lambda: itertools.islice(usual, 200),
    }


def on_tokens(folder: str, rows: int, count: int = 32, windows: int = 2000) -> dict[str, Epoch]:
    rng, files = np.random.default_rng(0), [f"{folder}/{n}.bin" for n in range(count)]
    tokens = rng.integers(0, 50_000, windows * CONTEXT + 1, np.uint16)
    for file in files:
        with open(file, "wb") as opened:
            tokens.tofile(opened)
    maps = [np.asarray(np.memmap(file, np.uint16, "r")) for file in files]

    def by_hand() -> Iterator[Any]:
        order = rng.permutation(count * windows).tolist()
        for first in range(0, len(order), rows):
            batch = np.empty((rows, CONTEXT + 1), np.uint16)
            for row, index in enumerate(order[first : first + rows]):
                start = index % windows * CONTEXT
                batch[row] = maps[index // windows][start : start + CONTEXT + 1]
            yield batch

    source = dw.SlidingWindows(files, CONTEXT + 1, stride=CONTEXT, dtype="uint16")
    ours = dw.Loader(source, rows, shuffle=True)
    return {"ours": lambda: ours, "a bare loop": by_hand}


def rates_of(epoch: Epoch) -> tuple[float, float]:
    """Batches in a second, and in a second of CPU time."""
    began, used = time.perf_counter(), time.process_time()
    batches = sum(1 for _ in epoch())
    return batches / (time.perf_counter() - began), batches / (time.process_time() - used)


def report(name: str, epochs: dict[str, Epoch]) -> None:
    rounds = [{key: rates_of(epoch) for key, epoch in epochs.items()} for _ in range(ROUNDS)]
    for other in list(epochs)[1:]:
        ratios = (statistics.median(r["ours"][n] / r[other][n] for r in rounds) for n in (0, 1))
        rate = statistics.median(each["ours"][0] for each in rounds)
        print(f"| {name} | {rate:,.0f} | {other} | {' | '.join(f'{r:.2f}x' for r in ratios)} |")


def main() -> None:
    print("| | batches a second | beside | our speed | by CPU time |\n|---|---|---|---|---|")
    for features in (1, 8):
        report(f"series, 256 x {PAST + FUTURE} x {features}", on_series(features))
    for rows in (8, 64):
        with tempfile.TemporaryDirectory() as folder:
            report(f"token files, {rows} rows", on_tokens(folder, rows))


if __name__ == "__main__":
    main()
