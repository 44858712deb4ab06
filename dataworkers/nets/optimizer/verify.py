"""Checks a plan by simulating it, with none of the planner's reasoning about lifetimes.

Every result is named by a hash of its op and of what its operands hold at that moment. The plan
must give the outputs and inputs the same names as the graph does when no memory is shared. A tiled
segment is simulated twice, on the two halves of the rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from dataworkers.nets.optimizer.plan import Allocation, MemoryPlan
from dataworkers.nets.tracing.graph import Op, target_of

_GARBAGE = (-1, -1)


class _Simulation:
    def __init__(self, plan: MemoryPlan, allocations: dict[str, Allocation]) -> None:
        self._plan, self._allocations = plan, allocations
        # For each place in memory, the hashes of what its two halves hold, and its last user.
        self._held: dict[Hashable, list[int]] = {"inputs": [0, 1]}
        self._users: dict[Hashable, Allocation | None] = {"inputs": None}

    def _place(self, name: str) -> Hashable:
        root = self._plan.facts[name].root
        allocation = self._allocations.get(root)
        if allocation is None:
            return "inputs" if root in self._plan.graph.inputs else (root,)
        return allocation if allocation.offset is None else allocation.offset

    def _read(self, name: str, half: int | None = None) -> Hashable:
        held = self._held.get(self._place(name), _GARBAGE)
        return (name, tuple(held) if half is None else held[half])

    def _result(self, op: Op, tiled: bool, half: int) -> int:
        plan, operands = self._plan, []
        for name in op.inputs:
            by_row = tiled and name in plan.aligned and plan.graph.types[name].batch_major
            operands.append(self._read(name, half if by_row else None))
        return hash((id(op), half, *operands))

    def run(self, op: Op, tiled: bool, halves: Sequence[int]) -> None:
        target = target_of(op)
        root = self._plan.facts[target].root
        if op.outputs and root != target:  # Making a view writes nothing.
            return
        results = {half: self._result(op, tiled, half) for half in halves}
        place, allocation = self._place(target), self._allocations.get(root)
        # The other half of the rows survives only if the same whole array was here before.
        same_array = place in self._users and self._users[place] is allocation
        if not same_array or (allocation is not None and allocation.tile_rows):
            self._held[place] = list(_GARBAGE)
        self._users[place] = allocation
        for half, result in results.items():
            self._held[place][half] = result

    def outcome(self) -> list[Hashable]:
        return [self._read(name) for name in (*self._plan.graph.outputs, *self._plan.graph.inputs)]


def _changes_a_result(plan: MemoryPlan) -> bool:
    segments = [(segment.rows, plan.ops[segment.first : segment.stop]) for segment in plan.segments]
    tiled = {op for rows, ops in segments if rows for op in ops}
    reference, planned = _Simulation(plan, {}), _Simulation(plan, plan.allocations)
    for op in plan.graph.ops:
        reference.run(op, op in tiled, (0, 1))
    for rows, ops in segments:
        for halves in [(0,), (1,)] if rows else [(0, 1)]:
            for op in ops:
                planned.run(op, op in tiled, halves)
    return planned.outcome() != reference.outcome()


def verify(plan: MemoryPlan) -> None:
    """Raise `RuntimeError` if the plan could change a result or misuse a buffer."""
    allocations = plan.allocations
    offsets = {each: each.offset for each in allocations.values() if each.offset is not None}
    ends = dict(itertools.pairwise(sorted({*offsets.values(), plan.scratch_bytes})))
    overruns = (at + each.lifetime.nbytes > ends.get(at, 0) for each, at in offsets.items())
    outputs = (allocations.get(plan.facts[name].root) for name in plan.graph.outputs)
    for wrong, fault in (
        (_changes_a_result(plan), "changes a result"),
        (any(overruns), "overruns a buffer"),
        (any(output in offsets for output in outputs), "leaves an output in the scratch"),
        (any(name in allocations for name in plan.graph.inputs), "reuses an input"),
    ):
        if wrong:
            raise RuntimeError(
                f"the memory plan of net {plan.graph.name!r} {fault}, which is a bug in "
                "dataworkers; call the net without optimize(), and please report it"
            )
