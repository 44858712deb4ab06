"""What Linux says of a process's threads and memory. Elsewhere, nothing is found."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable, Iterator

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())  # the system call's number
_PRIVATE = 128  # the flag of a futex that no other process can wake


def _words(path: str) -> list[str]:
    try:
        with open(path, "rb", 0) as file:
            return file.read(4096).decode().split()
    except OSError:
        return []


def _threads(process_id: int) -> Iterator[str]:
    folder = f"/proc/{process_id}/task"
    try:
        return (f"{folder}/{name}" for name in os.listdir(folder))
    except OSError:
        return iter(())


def deadlock_of(process_id: int) -> object | None:
    """None unless each thread waits for a lock that only that process could free.

    The result is equal to a later one if it has hardly run in between, as when it polls a lock.
    """
    nanoseconds = 0
    for thread in _threads(process_id):
        call = _words(f"{thread}/syscall")
        if len(call) < 3 or call[0] != _FUTEX or not int(call[2], 16) & _PRIVATE:
            return None
        nanoseconds += sum(map(int, _words(f"{thread}/schedstat")[:1]))
    return nanoseconds // 10**7


def seconds_waited_for_cores(process_ids: Iterable[int]) -> dict[str, float]:
    """For each thread of these processes, how long it has been ready to run but had no core."""
    threads = [thread for process_id in process_ids for thread in _threads(process_id)]
    figures = {thread: _words(f"{thread}/schedstat") for thread in threads}
    return {thread: int(words[1]) / 1e9 for thread, words in figures.items() if words}


def private_bytes(process_id: int) -> int:
    """The memory that it has written to, and shares with no other process."""
    words = _words(f"/proc/{process_id}/smaps_rollup")
    return 1024 * int(words[words.index("Private_Dirty:") + 1]) if words else 0
