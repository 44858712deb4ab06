"""Runs random loaders through random troubles, and checks every row. Linux only.

    python stress/soak.py one_rank ranks --lifecycles 10000 [--seed N]
    python stress/soak.py drop_in --lifecycles 1000
    scripts/loopback-only python stress/soak.py one_rank ranks --ray

A lifecycle is one job from its first loader's making to its last one's end. The kinds take turns.
Its kind, number and the seed fix all but its timing, so `--only NUMBER` repeats one that failed.
"""

from __future__ import annotations

import argparse
import ctypes
import faulthandler
import gc
import importlib
import logging
import os
import random
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from lifecycles.troubles import Troubles, children

import dataworkers as dw

_READINGS, _MOST_FAILURES = 5, 10
_HUNG_SECONDS = 120
_MOST_GROWTH_IN_MIB = 30


def resources() -> dict[str, int]:
    """Once the workers of dropped loaders have ended."""
    gc.collect()
    deadline = time.monotonic() + 30
    for thread in threading.enumerate():
        if thread.name.startswith("dataworkers"):
            thread.join(max(deadline - time.monotonic(), 0))
    gc.collect()
    if pyarrow := sys.modules.get("pyarrow"):  # To import it here would slow every fork.
        pyarrow.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)  # or RSS would count what the allocator keeps for later
    return {
        "threads": sum(thread.name.startswith("dataworkers") for thread in threading.enumerate()),
        "processes": len(children()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": Path("/proc/self/maps").read_text().count("memfd:dataworkers"),
        "RSS in MiB": int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20,
    }


def check_flat(first: dict[str, int], last: dict[str, int], ray: bool) -> None:
    assert last["threads"] == last["shared mappings"] == 0
    assert ray or last["processes"] == 0
    assert last["descriptors"] <= first["descriptors"] + 20 * ray  # Ray keeps connections
    assert last["RSS in MiB"] <= first["RSS in MiB"] + _MOST_GROWTH_IN_MIB


def start_ray() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray probes the network: run this through scripts/loopback-only")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    importlib.import_module("ray").init(include_dashboard=False, log_to_driver=False)
    list(dw.Loader([0], backend="ray", workers=1))  # its first actor imports 40 MiB, for good


def passes(kind: str, number: int, seed: int, troubles: Troubles) -> bool:
    run = importlib.import_module(f"lifecycles.{kind}").run
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    name = f"{kind} --seed {seed} --only {number}"
    alarm = threading.Timer(_HUNG_SECONDS - 1, print, [f"HUNG: {name}"], {"flush": True})
    alarm.start()
    rng = random.Random(f"{seed} {number}")
    sys.setswitchinterval(rng.choice([1e-6, 1e-5, 5e-3]))
    troubles.struck_in.clear()
    try:
        troubles.totals.update(["lifecycles", f"on {run(rng, troubles)}"])
    except Exception:
        print(*(f"Ctrl-C struck {calls}" for calls in troubles.struck_in), sep="\n")
        print(f"{traceback.format_exc()}FAILED: {name}", flush=True)
        return False
    finally:
        alarm.cancel()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kinds", nargs="+", choices=["one_rank", "ranks", "drop_in"])
    parser.add_argument("--lifecycles", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int)
    parser.add_argument("--ray", action="store_true")
    arguments = parser.parse_args()
    if arguments.ray:
        start_ray()
    logging.getLogger("dataworkers").setLevel(logging.ERROR)
    troubles, began, readings, failures = Troubles(arguments.ray), time.monotonic(), [], 0
    for turn in range(arguments.lifecycles):
        kind = arguments.kinds[turn % len(arguments.kinds)]
        number = turn if arguments.only is None else arguments.only
        failures += not passes(kind, number, arguments.seed, troubles)
        if failures == _MOST_FAILURES:
            break
        if (turn + 1) * _READINGS >= arguments.lifecycles * (len(readings) + 1):
            readings.append(resources())
            print(
                f"{turn + 1:>9,} in {time.monotonic() - began:,.0f} s: {readings[-1]}", flush=True
            )
    print(", ".join(f"{count:,} {name}" for name, count in sorted(troubles.totals.items())))
    if failures:
        sys.exit(f"{failures} lifecycles failed")
    assert arguments.only is not None or troubles.totals["Ctrl-Cs"], "Ctrl-C never struck a read"
    check_flat(readings[0], readings[-1], arguments.ray)


if __name__ == "__main__":
    main()
