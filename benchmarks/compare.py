"""Runs dataworkers beside torch's DataLoader, torchdata, Grain, SPDL and a plain loop (on Linux).

    pip install -e '.[benchmarks]'
    python benchmarks/compare.py [WORKLOAD ...] [--chart FILE]

Each peer's configurations are tried first, and its fastest then runs in the interleaved rounds.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from typing import Any

from contestants import LIBRARIES
from measure import Run, preload, run_apart
from workloads import WORKLOADS

from dataworkers.environment.machine import usable_cores

OURS = ("dataworkers", "the drop-in")
Results = dict[tuple[str, str], list[Run]]  # by library and way


def compare(name: str, rounds: int) -> Results:
    workload = WORKLOADS[name]()
    results: Results = {}
    for library, ways_of in LIBRARIES.items():
        rates = dict.fromkeys(ways_of(workload), 0.0)
        for way in rates if len(rates) > 1 else ():
            rates[way] = run_apart(name, ways_of, way).rate
            print(f"  {name}, {library}, {way}: {rates[way]:,.0f} rows/s", file=sys.stderr)
        usual = [way for way in rates if way.endswith("as usual")]
        for ways in filter(None, (list(rates), usual)):
            results[library, max(ways, key=rates.__getitem__)] = []
    for _ in range(rounds):
        for (library, way), runs in results.items():
            runs.append(run_apart(name, LIBRARIES[library], way))
    return results


def medians(runs: list[Run]) -> Run:
    return Run(*map(statistics.median, zip(*runs, strict=True)))


def print_table(name: str, results: Results) -> None:
    workload = WORKLOADS[name]()
    own = next(runs for (library, _), runs in results.items() if library == "dataworkers")
    print(f"\n### {workload.title}\n")
    print("| loader | rows/s (range) | ours is | CPU per row | peak memory | first batch |")
    print("|---|---|---|---|---|---|")
    for (library, way), runs in results.items():
        middle, rates = medians(runs), [run.rate for run in runs]
        # Round by round, as the machine's speed drifts.
        ratio = statistics.median(a.rate / b.rate for a, b in zip(own, runs, strict=True))
        print(
            f"| {library}, {way} | {middle.rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) "
            f"| {'' if runs is own else f'{ratio:.2f}x'} | {middle.cpu * 1e6:,.1f} µs "
            f"| {middle.memory / 2**20:,.0f} MiB | {middle.first * 1000:,.0f} ms |",
            flush=True,
        )
    bare = medians(results.get(("plain loop", "one thread"), own)).rate
    if (limit := workload.limit(bare, usable_cores())) != bare:
        print(f"| the limit | {limit:,.0f} | {medians(own).rate / limit:.2f}x | | | |")


def draw(everything: dict[str, Results], path: str) -> None:
    from matplotlib.figure import Figure

    columns = min(len(everything), 2)
    rows = -(-len(everything) // columns)
    figure = Figure((5 * columns, 1.9 * rows), layout="constrained")
    for number, (name, results) in enumerate(everything.items(), 1):
        best: dict[str, float] = {}
        for (library, _), runs in results.items():
            best[library] = max(best.get(library, 0), medians(runs).rate)
        axes: Any = figure.add_subplot(rows, columns, number)
        colours = ["#1769aa" if library in OURS else "#b0b7bf" for library in best]
        bars = axes.barh(list(best), list(best.values()), color=colours)
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in best.values()], padding=3, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.25 * max(best.values())), ylim=(len(LIBRARIES) - 0.4, -0.6))
        axes.set_title(f"{WORKLOADS[name].title} (rows/s)", loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart")
    arguments = parser.parse_args()
    preload(["dataworkers.torch.data", "torchdata.nodes", "grain", "spdl.pipeline", "PIL.Image"])
    everything = {}
    for name in arguments.workloads or WORKLOADS:
        everything[name] = compare(name, arguments.rounds)
        print_table(name, everything[name])
    if arguments.chart:
        draw(everything, arguments.chart)


if __name__ == "__main__":
    main()
