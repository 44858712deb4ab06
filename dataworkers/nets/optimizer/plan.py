"""Decides where each value of a graph lives, for inputs of given shapes and strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataworkers.nets.optimizer import order, ranges
from dataworkers.nets.optimizer.ranges import Lifetime
from dataworkers.nets.optimizer.rehearsal import Fact, Facts, rehearse
from dataworkers.nets.optimizer.tiles import Segment, Tiling, can_fill
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.graph import Graph, Op

_GAP = 64  # NumPy may take buffers that touch to overlap, and so use another loop


class Memory(NamedTuple):
    """Neither counts inputs, constants, or what NumPy needs inside one op."""

    baseline_bytes: int
    """With a buffer for each value."""
    planned_bytes: int
    """With buffers shared, outputs included."""


@dataclass(slots=True, eq=False)
class Home:
    """The array of a value, and of those that overwrite it in place."""

    fact: Fact
    life: Lifetime
    tile_rows: int | None  # if it holds only a tile
    offset: int | None = None  # in the scratch; None if it is an output, which is always new


@dataclass(frozen=True)
class MemoryPlan:
    graph: Graph
    facts: Facts
    ops: list[Op]
    runs: list[Segment]
    aligned: set[str]
    homes: dict[
        str, Home
    ]  # NumPy allocates the other values, which are dropped after their last use
    scratch_bytes: int
    memory: Memory


def make_plan(graph: Graph, arrays: Sequence[Any]) -> MemoryPlan:
    facts = rehearse(graph, arrays)
    ops, rows = order.schedule(graph, facts), Tiling(graph, facts)
    runs, lives = rows.runs(ops), order.lives(ops, graph.outputs, facts)
    run_at = [run for run in runs for _ in range(run.first, run.stop)] + [
        Segment(len(ops), len(ops) + 1, None)
    ]

    groups: dict[str, list[str]] = {}
    loose = []
    for name, life in lives.items():
        op, run, fact = ops[life.first], run_at[life.first], facts[name]
        if (can_fill(op) and fact.shape and fact.nbytes) or (run.rows and life.last >= run.stop):
            dying = (
                n
                for n in _overwritable(op, facts)
                if n in groups
                and lives[n].last == life.first
                and not (run.rows and n in rows.tangled)
            )
            groups[name] = groups.get(next(dying, name), [])
            groups[name].append(name)
        else:
            loose.append(_home(fact, life, run_at).life)

    homes: dict[str, Home] = {}
    for name, group in groups.items():
        life = lives[name]._replace(last=lives[group[-1]].last)
        homes[name] = homes.get(group[0]) or _home(facts[name], life, run_at)
    distinct = list(dict.fromkeys(homes.values()))
    scratch = [home for home in distinct if home.life.last < len(ops)]
    size = 0
    for buffer in ranges.share([home.life for home in scratch]):
        for number in buffer:
            scratch[number].offset = size
        size += -(-scratch[buffer[0]].life.nbytes // _GAP) * _GAP + _GAP
    loose += [home.life for home in distinct if home.offset is None]
    shared = sum(
        max(h.life.nbytes for h in scratch if h.offset == at) for at in {h.offset for h in scratch}
    )
    memory = Memory(sum(life.nbytes for life in lives.values()), shared + ranges.peak(loose))
    return MemoryPlan(graph, facts, ops, runs, rows.aligned, homes, size, memory)


def _overwritable(op: Op, facts: Facts) -> list[str]:
    """The operands whose every element is read just before the result's own is written."""
    result = facts[op.outputs[0]]
    if not functions.can_write_in_place(op.function) or result.dtype.kind == "c":
        return []
    viewed = {facts[name].root for name in op.inputs if facts[name].root != name}
    return [name for name in op.inputs if facts[name][:3] == result[:3] and name not in viewed]


def _home(fact: Fact, life: Lifetime, run_at: list[Segment]) -> Home:
    """The tiles of a run take turns, so an array of all the rows lives for the whole run."""
    opening, closing = run_at[life.first], run_at[life.last]
    if opening.rows and opening is closing:
        return Home(
            fact, life._replace(nbytes=fact.nbytes // fact.shape[0] * opening.rows), opening.rows
        )
    first = opening.first if opening.rows else life.first
    return Home(
        fact, Lifetime(first, closing.stop - 1 if closing.rows else life.last, fact.nbytes), None
    )
