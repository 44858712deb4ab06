"""Checks a plan by acting it out, with none of the planner's reasoning about lives.

Every result is named by a hash of its op and of what its operands hold at that moment. The plan
must give the outputs and inputs the same names as the graph does with memory to spare. A tiled
run is acted out twice, on the two halves of the rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from dataworkers.nets.optimizer.plan import MemoryPlan
from dataworkers.nets.tracing.graph import Op, target_of


class _Simulation:
    def __init__(self, plan: MemoryPlan, planned: bool) -> None:
        self._plan, self._homes = plan, plan.homes if planned else {}
        self._held: dict[Any, list[int]] = {"inputs": [0, 1]}

    def _place(self, name: str) -> Any:
        root = self._plan.facts[name].root
        home = self._homes.get(root)
        if home is None:
            return "inputs" if root in self._plan.graph.inputs else (root,)
        return home if home.offset is None else home.offset

    def read(self, name: str, half: int | None = None) -> Any:
        held = self._held.get(self._place(name), [-1, -1])
        return (name, tuple(held) if half is None else held[half])

    def act(self, op: Op, tiled: bool, halves: Sequence[int]) -> None:
        plan, target = self._plan, target_of(op)
        if op.outputs and plan.facts[target].root != target:
            return
        rowwise = [
            tiled and n in plan.aligned and plan.graph.types[n].batch_major for n in op.inputs
        ]
        results = {
            half: hash(
                (
                    id(op),
                    half,
                    *(
                        self.read(n, half if own else None)
                        for n, own in zip(op.inputs, rowwise, strict=True)
                    ),
                )
            )
            for half in halves
        }
        place, home = self._place(target), self._homes.get(plan.facts[target].root)
        # Half of an array's rows lie where they did only if the same array was there before.
        owner = ("owner", place)
        if self._held.get(owner) != [id(home)] or (home is not None and home.tile_rows):
            self._held[place] = self._held[place] if place == "inputs" else [-1, -1]
        self._held[owner] = [id(home)]
        for half, result in results.items():
            self._held[place][half] = result

    def ending(self) -> list[Any]:
        return [self.read(name) for name in (*self._plan.graph.outputs, *self._plan.graph.inputs)]


def verify(plan: MemoryPlan) -> None:
    tiled = {op for run in plan.runs if run.rows for op in plan.ops[run.first : run.stop]}
    reference, stage = _Simulation(plan, False), _Simulation(plan, True)
    for op in plan.graph.ops:
        reference.act(op, op in tiled, (0, 1))
    for run in plan.runs:
        for halves in [(0,), (1,)] if run.rows else [(0, 1)]:
            for op in plan.ops[run.first : run.stop]:
                stage.act(op, op in tiled, halves)

    scratch = [home for home in plan.homes.values() if home.offset is not None]
    starts = sorted({home.offset or 0 for home in scratch} | {plan.scratch_bytes})
    ends = dict(itertools.pairwise(starts))
    roots = [plan.facts[name].root for name in plan.graph.outputs]
    for wrong, fault in (
        (stage.ending() != reference.ending(), "changes a result"),
        (
            any((h.offset or 0) + h.life.nbytes > ends.get(h.offset or 0, 0) for h in scratch),
            "overruns a buffer",
        ),
        (any(plan.homes.get(root) in scratch for root in roots), "leaves an output in the scratch"),
        (any(name in plan.homes for name in plan.graph.inputs), "reuses an input"),
    ):
        if wrong:
            raise RuntimeError(
                f"the memory plan of net {plan.graph.name!r} {fault}, which is a bug in "
                "dataworkers; call the net without optimize(), and please report it"
            )
