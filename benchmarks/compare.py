"""Runs dataworkers beside torch's DataLoader, torchdata, Grain, SPDL, DALI and tf.data (on Linux).

    pip install -e '.[benchmarks]'
    python benchmarks/compare.py [WORKLOAD ...] [--chart FILE] [--results FILE]

Each peer's configurations are tried first, and its fastest then runs in the interleaved rounds.
"""

from __future__ import annotations

import argparse
import pickle
import sys
from pathlib import Path

import report
from catalogue import WORKLOADS, libraries_for
from measure import preload, run_apart
from report import Entrant


def compare(name: str, rounds: int) -> list[Entrant]:
    workload, libraries = WORKLOADS[name](), libraries_for(name)
    entrants: list[Entrant] = []
    for library, ways_of in libraries.items():
        rates = dict.fromkeys(ways_of(workload), 0.0)
        for way in rates if len(rates) > 1 else ():
            rates[way] = run_apart(name, ways_of, way).rate
            print(f"  {name}, {library}, {way}: {rates[way]:,.0f} rows/s", file=sys.stderr)
        usual = [way for way in rates if way.endswith("as usual")]
        fastest = {max(ways, key=rates.__getitem__) for ways in (list(rates), usual) if ways}
        entrants += [Entrant(library, way, []) for way in sorted(fastest)]
    for _ in range(rounds):
        for library, way, runs in entrants:
            runs.append(run_apart(name, libraries[library], way))
    return entrants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart")
    parser.add_argument("--results", type=Path, help="keeps the runs, and adds to earlier ones")
    arguments = parser.parse_args()
    libraries = ["dataworkers.torch.data", "torchdata.nodes", "grain", "spdl.pipeline", "spdl.io"]
    preload([*libraries, "PIL.Image", "torchvision", "cv2", "simplejpeg", "aiohttp"])
    kept, results = arguments.results, {}
    if kept and kept.exists():
        results = pickle.loads(kept.read_bytes())
    for name in arguments.workloads or [name for name in WORKLOADS if name not in results]:
        results[name] = compare(name, arguments.rounds)
        report.print_details(name, results[name])
        if kept:
            kept.write_bytes(pickle.dumps(results))
    results = {name: results[name] for name in WORKLOADS if name in results}
    report.print_summary(results)
    report.print_costs(results)
    if arguments.chart:
        report.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
