"""How many cores this process may use."""

from __future__ import annotations

import functools
import math
import os
import sys
from pathlib import Path

from dataworkers.environment.launcher import local_ranks
from dataworkers.environment.processes import words_in

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()


def usable_cores() -> int:
    """This process's share of the cores that it may run on, within its container's quota."""
    machine = os.cpu_count() or 1
    own = _affinity(0) or machine
    # Ranks that are each bound to their own cores have less than the pool that they were given.
    # Only torchrun's own affinity is known to be that pool, as it binds no rank by default.
    pool = _affinity(os.getppid()) if "TORCHELASTIC_RUN_ID" in os.environ else None
    share = min(max(pool or machine, own), cpu_quota()) / local_ranks()
    return max(1, math.ceil(min(own, share)))


def threads_beside_event_loop() -> int:
    """Return how many threads run the ordinary code of a loader that has async code.

    Even few cores get several, as that code may block.
    """
    return max(usable_cores(), 8)


def _affinity(process_id: int) -> int | None:
    try:
        return len(os.sched_getaffinity(process_id))
    except (AttributeError, OSError):  # Only Linux has this call.
        return None


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest cgroup limit, in cores, from this process's own group up."""
    groups = {line.split(":", 2)[-1].lstrip("/") for line in words_in(root / "proc/self/cgroup")}
    quota = math.inf
    for group in map(Path, {"", *groups}):
        for folder in (group, *group.parents):
            modern, legacy = root / "sys/fs/cgroup" / folder, root / "sys/fs/cgroup/cpu" / folder
            for words in (
                words_in(modern / "cpu.max"),
                words_in(legacy / "cpu.cfs_quota_us") + words_in(legacy / "cpu.cfs_period_us"),
            ):
                if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                    quota = min(quota, int(words[0]) / int(words[1]))
    return quota
