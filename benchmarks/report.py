"""The tables and the chart of the comparison."""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple

from catalogue import WORKLOADS
from measure import Run

from dataworkers.environment.machine import usable_cores

PEERS = ("torch", "torchvision v2", "torchdata", "Grain", "SPDL", "DALI", "tf.data")


class Entrant(NamedTuple):
    library: str
    way: str
    runs: list[Run]

    @property
    def median(self) -> Run:
        return Run(*map(statistics.median, zip(*self.runs, strict=True)))


Results = dict[str, list[Entrant]]  # by workload, with ours first


def _ratios(own: Entrant, other: Entrant) -> list[float]:
    """Round by round, as the machine's speed drifts."""
    return [a.rate / b.rate for a, b in zip(own.runs, other.runs, strict=True)]


def _against(own: Entrant, other: Entrant | None) -> str:
    if other is None:
        return ""
    ratios = _ratios(own, other)
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _usual(entrants: list[Entrant]) -> Entrant | None:
    return next((each for each in entrants if each.way.endswith("as usual")), None)


def _fastest_peer(entrants: list[Entrant]) -> Entrant:
    return max((each for each in entrants if each.library in PEERS), key=lambda e: e.median.rate)


def _print_table(heads: list[str], rows: list[list[str]]) -> None:
    lines = ["| " + " | ".join(row) + " |" for row in (heads, *rows)]
    print("", lines[0], "|---" * len(heads) + "|", *lines[1:], sep="\n", flush=True)


def _costs(run: Run) -> list[str]:
    return [f"{run.cpu * 1e6:,.1f}", f"{run.memory / 2**20:,.0f}", f"{run.first * 1000:,.0f}"]


def print_details(name: str, entrants: list[Entrant]) -> None:
    own, workload = entrants[0], WORKLOADS[name]()
    rows = [
        [f"{e.library}, {e.way}", f"{e.median.rate:,.0f}", _against(own, e), *_costs(e.median)]
        for e in entrants
    ]
    bare = next((e for e in entrants if e.library == "plain loop"), own).median.rate
    if (limit := workload.limit(bare, usable_cores())) != bare:
        rows.append(["the limit", f"{limit:,.0f}", f"{own.median.rate / limit:.2f}x", "", "", ""])
    _print_table([workload.title, "rows/s", "ours is", "CPU µs a row", "MiB", "first, ms"], rows)


def print_summary(results: Results) -> None:
    rows = []
    for name, entrants in results.items():
        own, peer = entrants[0], _fastest_peer(entrants)
        ratios = [_against(own, _usual(entrants)), _against(own, peer)]
        threads = [_against(e, peer) for e in entrants if e.library == "ours on threads"] or [""]
        rate = f"{own.median.rate:,.0f}"
        rows.append([WORKLOADS[name].title, rate, *ratios, peer.library, *threads])
    heads = ["workload", "our rows/s", "against torch as usual", "against the fastest peer"]
    _print_table([*heads, "which is", '`backend="thread"` against it'], rows)


def print_costs(results: Results) -> None:
    rows = []
    for name, entrants in results.items():
        pairs = zip(_costs(entrants[0].median), _costs(_fastest_peer(entrants).median), strict=True)
        rows.append([WORKLOADS[name].title, *map(" / ".join, pairs)])
    _print_table(["workload", "CPU, µs a row", "peak MiB", "first batch, ms"], rows)


def draw(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 1.2 + 0.48 * len(results)), layout="constrained")
    axes: Any = figure.add_subplot()
    for choose, shift, colour, label in (
        (_usual, -0.2, "#b0b7bf", "against torch's DataLoader as usually written"),
        (_fastest_peer, 0.2, "#1769aa", "against the fastest peer, tuned by hand"),
    ):
        ratios = {
            row + shift: statistics.median(_ratios(entrants[0], other))
            for row, entrants in enumerate(results.values())
            if (other := choose(entrants))
        }
        widths = [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh(list(ratios), widths, 0.38, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3, fontsize=9)
    axes.set_xscale("log")
    axes.set_xticks([0.1, 0.5, 1, 2, 5, 10], ["0.1x", "0.5x", "level", "2x", "5x", "10x"])
    axes.set_yticks(range(len(results)), [WORKLOADS[name].title for name in results])
    axes.set(xlim=(0.03, 1.3 * axes.get_xlim()[1]), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("our speed as a multiple of theirs")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)
