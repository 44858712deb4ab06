"""What Linux says of a process's threads and memory. Elsewhere, nothing is found."""

from __future__ import annotations

import glob
import os
import platform
from collections.abc import Iterable

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())  # the system call's number
_PRIVATE = 128  # the flag of a futex that no other process can wake


def words_in(path: str | os.PathLike[str]) -> list[str]:
    """The words of a small file of the system's, or none if it cannot be read."""
    try:
        with open(path, "rb", 0) as file:
            return file.read().decode().split()
    except OSError:
        return []


def _threads(process_id: int) -> list[str]:
    return glob.glob(f"/proc/{process_id}/task/*")


def deadlock_of(process_id: int) -> object | None:
    """Return a value if each thread waits for a lock that only that process could free.

    The result is equal to a later one if it has hardly run in between, as when it polls a lock.
    """
    threads, nanoseconds = _threads(process_id), 0
    for thread in threads:
        call = words_in(f"{thread}/syscall")
        if len(call) < 3 or call[0] != _FUTEX or not int(call[2], 16) & _PRIVATE:
            return None
        nanoseconds += sum(map(int, words_in(f"{thread}/schedstat")[:1]))
    return nanoseconds // 10**7 if threads else None


def seconds_waited_for_cores(process_ids: Iterable[int]) -> dict[str, float]:
    """For each thread of these processes, how long it has been ready to run but had no core."""
    threads = [thread for process_id in process_ids for thread in _threads(process_id)]
    figures = {thread: words_in(f"{thread}/schedstat") for thread in threads}
    return {thread: int(words[1]) / 1e9 for thread, words in figures.items() if words}


def private_bytes(process_id: int) -> int:
    """The memory that it has written to, and shares with no other process."""
    words = words_in(f"/proc/{process_id}/smaps_rollup")
    return 1024 * int(words[words.index("Private_Dirty:") + 1]) if words else 0
