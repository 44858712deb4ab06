"""`workers="auto"` beside fixed counts, after 2 seconds to settle.

    python benchmarks/tuner.py [WORKLOAD ...]

Every fixed count is tried once, and the best two then run in interleaved rounds with "auto".
"""

from __future__ import annotations

import argparse
import functools
import statistics

from catalogue import WORKLOADS
from contestants import dataworkers
from measure import SETTLING_SECONDS, preload, run_apart

COUNTS = dict.fromkeys(("tiny", "arrays", "large", "jpeg"), (1, 2, 3, 4, 8, 16))
COUNTS["far-storage"] = (128, 256)  # fewer would take minutes


def rate(name: str, workers: int | str) -> float:
    ways = functools.partial(dataworkers, counts=[workers])
    return run_apart(name, ways, f"workers={workers}", SETTLING_SECONDS).rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    preload(["dataworkers", "PIL.Image"])
    print('| workload | best fixed count | its rows/s | "auto" against it (range) |')
    print("|---|---|---|---|")
    for name in arguments.workloads or COUNTS:
        finalists = sorted(COUNTS[name], key=functools.partial(rate, name))[-2:]
        rounds = [
            {workers: rate(name, workers) for workers in ("auto", *finalists)}
            for _ in range(arguments.rounds)
        ]
        medians = {count: statistics.median(own[count] for own in rounds) for count in finalists}
        best = max(finalists, key=medians.__getitem__)
        ratios = [own["auto"] / own[best] for own in rounds]
        print(
            f"| {WORKLOADS[name].title} | {best} | {medians[best]:,.0f} "
            f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
