"""Shares buffers among values whose lifetimes do not overlap."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

_EXACT_UP_TO = 12  # The exact search takes exponential time, so more values are placed greedily.


class Lifetime(NamedTuple):
    """The numbers of the op that makes a value and of the last op that uses it, and its size."""

    first: int
    last: int
    nbytes: int

    def overlaps(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


Buffers = list[list[int]]  # For each buffer, the numbers of the ranges in it, largest first.


def total_bytes(ranges: Sequence[Lifetime], buffers: Buffers) -> int:
    return sum(ranges[buffer[0]].nbytes for buffer in buffers)


def _largest_first(ranges: Sequence[Lifetime]) -> list[int]:
    return sorted(range(len(ranges)), key=lambda n: (-ranges[n].nbytes, ranges[n].first))


def _with_room(ranges: Sequence[Lifetime], buffers: Buffers, number: int) -> Buffers:
    own = ranges[number]
    return [buffer for buffer in buffers if not any(own.overlaps(ranges[n]) for n in buffer)]


def greedy(ranges: Sequence[Lifetime]) -> Buffers:
    buffers: Buffers = []
    for number in _largest_first(ranges):
        if free := _with_room(ranges, buffers, number):
            free[0].append(number)
        else:
            buffers.append([number])
    return buffers


def exact(ranges: Sequence[Lifetime]) -> Buffers:
    """The smallest buffers possible, by a branch and bound that starts from the greedy answer."""
    order, best = _largest_first(ranges), greedy(ranges)
    buffers: Buffers = []

    def place(depth: int) -> None:
        nonlocal best
        if total_bytes(ranges, buffers) >= total_bytes(ranges, best):
            return
        if depth == len(order):
            best = [list(buffer) for buffer in buffers]
            return
        for buffer in _with_room(ranges, buffers, order[depth]):
            buffer.append(order[depth])
            place(depth + 1)
            buffer.pop()
        buffers.append([order[depth]])
        place(depth + 1)
        buffers.pop()

    place(0)
    return best


def share(ranges: Sequence[Lifetime]) -> Buffers:
    return exact(ranges) if len(ranges) <= _EXACT_UP_TO else greedy(ranges)


def peak(ranges: Sequence[Lifetime]) -> int:
    """The most bytes that are alive at once."""
    changes = [(r.first, r.nbytes) for r in ranges] + [(r.last + 1, -r.nbytes) for r in ranges]
    return max(itertools.accumulate((change for _, change in sorted(changes)), initial=0))
