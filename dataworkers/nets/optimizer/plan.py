"""Decides where each value of a graph is stored, for inputs of given shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dataworkers.nets.optimizer import order, ranges
from dataworkers.nets.optimizer.facts import Fact, Facts, find_facts
from dataworkers.nets.optimizer.ranges import Lifetime
from dataworkers.nets.optimizer.tiles import Segment, Tiling, can_fill
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.functions import Array
from dataworkers.nets.tracing.graph import Graph, Op

# Buffers lie this many bytes apart. NumPy may take two that touch to overlap, and then use another
# loop, which rounds differently.
_GAP = 64


class Memory(NamedTuple):
    """The bytes that one run of a net takes.

    Neither counts inputs, constants, or what NumPy needs inside one op.
    """

    baseline_bytes: int
    """With a buffer for each value."""
    planned_bytes: int
    """With buffers shared, outputs included."""


@dataclass(slots=True, eq=False)
class Allocation:
    """The array of a value, and of those that overwrite it in place."""

    fact: Fact
    lifetime: Lifetime
    tile_rows: int | None  # None if it holds all the rows.
    offset: int | None = None  # In the scratch memory. None for an output, which is always new.


@dataclass(frozen=True)
class MemoryPlan:
    graph: Graph
    facts: Facts
    ops: list[Op]  # In the order in which they run.
    segments: list[Segment]
    aligned: set[str]  # See `Tiling.aligned`.
    allocations: dict[str, Allocation]  # NumPy allocates the values that are not here.
    scratch_bytes: int
    memory: Memory


def make_plan(graph: Graph, arrays: Sequence[Array]) -> MemoryPlan:
    """Order and tile the ops for inputs like these, and give each value its place in memory."""
    facts = find_facts(graph, arrays)
    ops, tiling = order.schedule(graph, facts), Tiling(graph, facts)
    segments, lifetimes = tiling.segments(ops), order.lifetimes(ops, graph.outputs, facts)
    segment_at = [segment for segment in segments for _ in range(segment.first, segment.stop)]
    segment_at.append(Segment(len(ops), len(ops) + 1, None))  # The outputs' lifetimes end here.

    # The values of a group overwrite each other in turn, so they need only one array.
    groups: dict[str, list[str]] = {}
    unshared: list[Lifetime] = []
    for name, lifetime in lifetimes.items():
        op, segment, fact = ops[lifetime.first], segment_at[lifetime.first], facts[name]
        outlasts_tiles = segment.rows and lifetime.last >= segment.stop
        if (can_fill(op) and fact.shape and fact.nbytes) or outlasts_tiles:
            finished = (
                operand
                for operand in _overwritable(op, facts)
                if operand in groups
                and lifetimes[operand].last == lifetime.first
                and not (segment.rows and operand in tiling.roots_with_mixed_rows)
            )
            groups[name] = groups.get(next(finished, name), [])
            groups[name].append(name)
        else:
            unshared.append(_allocation(fact, lifetime, segment_at).lifetime)

    allocations: dict[str, Allocation] = {}
    for name, group in groups.items():
        whole = lifetimes[name]._replace(last=lifetimes[group[-1]].last)
        allocations[name] = allocations.get(group[0]) or _allocation(facts[name], whole, segment_at)
    distinct = list(dict.fromkeys(allocations.values()))
    size, shared = _assign_offsets([each for each in distinct if each.lifetime.last < len(ops)])
    unshared += [each.lifetime for each in distinct if each.offset is None]
    baseline = sum(lifetime.nbytes for lifetime in lifetimes.values())
    memory = Memory(baseline, shared + ranges.peak(unshared))
    return MemoryPlan(graph, facts, ops, segments, tiling.aligned, allocations, size, memory)


def _assign_offsets(allocations: list[Allocation]) -> tuple[int, int]:
    """Place these in the scratch memory, and return its size with and without the gaps."""
    lifetimes = [allocation.lifetime for allocation in allocations]
    buffers, size = ranges.share(lifetimes), 0
    for buffer in buffers:
        for number in buffer:
            allocations[number].offset = size
        size += math.ceil(lifetimes[buffer[0]].nbytes / _GAP) * _GAP + _GAP
    return size, ranges.total_bytes(lifetimes, buffers)


def _overwritable(op: Op, facts: Facts) -> list[str]:
    """The operands whose every element is read just before the result's own is written."""
    result = facts[op.outputs[0]]
    if not functions.can_write_in_place(op.function) or result.dtype.kind == "c":
        return []
    viewed = {facts[name].root for name in op.inputs if facts[name].root != name}
    return [name for name in op.inputs if facts[name].is_like(result) and name not in viewed]


def _allocation(fact: Fact, lifetime: Lifetime, segment_at: list[Segment]) -> Allocation:
    """Work out how much room a value needs, and for how long.

    A value that is used within one tiled segment needs room for only one tile.

    Any other is needed throughout the tiled segments that it touches, as those loop over their ops.
    """
    opening, closing = segment_at[lifetime.first], segment_at[lifetime.last]
    if opening.rows and opening is closing:
        tile_bytes = fact.nbytes // fact.shape[0] * opening.rows
        return Allocation(fact, lifetime._replace(nbytes=tile_bytes), opening.rows)
    first = opening.first if opening.rows else lifetime.first
    last = closing.stop - 1 if closing.rows else lifetime.last
    return Allocation(fact, Lifetime(first, last, fact.nbytes), None)
