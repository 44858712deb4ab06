"""Optimised nets beside the plain NumPy that they were traced from."""

from __future__ import annotations

import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import dataworkers as dw

RNG = np.random.default_rng(0)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CENTRES, SCALES = RNG.random((2, 64), np.float32) + 0.5


def images(x: Any) -> Any:
    return np.ascontiguousarray(((x.astype("f4") / 255 - MEAN) / STD).transpose(0, 3, 1, 2))


def audio(spectra: Any) -> Any:
    power = 10 * np.log10(np.abs(spectra) ** 2 + 1e-10)
    return (power - power.mean((1, 2), keepdims=True)) / (power.std((1, 2), keepdims=True) + 1e-5)


def tabular(x: Any) -> Any:
    return np.clip((x - CENTRES) / SCALES, -3, 3)


def cases() -> list[tuple[Callable[[Any], Any], Any]]:
    return [
        (images, RNG.integers(0, 256, (64, 224, 224, 3), np.uint8)),
        (images, RNG.integers(0, 256, (32, 32, 32, 3), np.uint8)),
        *[(audio, RNG.random((n, 300, 514), np.float32).view(np.complex64)) for n in (64, 8)],
        *[(tabular, RNG.random((rows, 64), np.float32)) for rows in (65536, 4096, 768, 32)],
    ]


def seconds(function: Callable[[Any], Any], batch: Any) -> float:
    """Each result is kept until the next has been made, as in a training loop."""
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < 0.1 or calls < 3:
        _ = function(batch)
        calls += 1
    return elapsed / calls


def peak_bytes(function: Callable[[Any], Any], batch: Any) -> int:
    tracemalloc.start()
    function(batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    print("| chain | NumPy | net | speed-up | NumPy's peak | the net's, on its first call |")
    print("|---|---|---|---|---|---|")
    for function, batch in cases():
        net = dw.trace(function, batch[:2]).optimize()
        peaks = [peak_bytes(way, batch) / 1e6 for way in (function, net)]
        assert net(batch).tobytes() == function(batch).tobytes()
        rounds = [[seconds(way, batch) for way in (function, net)] for _ in range(15)]
        plain, planned = (1000 * statistics.median(own) for own in zip(*rounds, strict=True))
        print(
            f"| {function.__name__}, {batch.dtype}{list(batch.shape)} | {plain:.3g} ms "
            f"| {planned:.3g} ms | {statistics.median(a / b for a, b in rounds):.2f}x "
            f"| {peaks[0]:.2f} MB | {peaks[1]:.2f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
