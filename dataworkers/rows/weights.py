"""The weights of a `Mix`, and how they change with the step."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from dataworkers.core.checks import whole_number
from dataworkers.core.state_format import Json
from dataworkers.errors import StateError

By = Literal["rows", "tokens"]
Until = Literal["first", "all", "never"]
Weights = Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]]


class Shares(NamedTuple):
    """One stage of a schedule."""

    from_step: int
    weights: tuple[float, ...]  # in the order of the sources


@dataclass(frozen=True)
class MixTerms:
    """How a `Mix` draws on its sources. The defaults describe a source that is not mixed."""

    names: tuple[str, ...] = ()
    stages: tuple[Shares, ...] = (Shares(0, (1.0,)),)
    by: By = "rows"
    until: Until = "all"

    def at(self, step: int) -> Shares:
        return next(stage for stage in reversed(self.stages) if stage.from_step <= step)

    def joined(self, inner: Mapping[str, MixTerms]) -> MixTerms:
        """Replace each `inner` mix by its sources, which share its weight."""
        parts = [inner.get(name, MixTerms()) for name in self.names]
        names = [
            [f"{name}/{own}" for own in part.names] or [name]
            for name, part in zip(self.names, parts, strict=True)
        ]
        stages = []
        for step in sorted({stage.from_step for part in (self, *parts) for stage in part.stages}):
            pairs = zip(self.at(step).weights, (p.at(step).weights for p in parts), strict=True)
            shares = (weight * share / sum(own) for weight, own in pairs for share in own)
            stages.append(Shares(step, tuple(shares)))
        return replace(self, names=tuple(itertools.chain(*names)), stages=tuple(stages))

    def past(self, step: int) -> list[Json]:
        """The stages that have had a batch before `step`, as a state holds them."""
        return [[first, list(weights)] for first, weights in self.stages if first < step]

    def check_past(self, stored: Sequence[Any], step: int) -> None:
        own = [stage for stage in self.stages if stage.from_step < step]
        if [_in_proportion(*stage) for stage in stored] != [_in_proportion(*s) for s in own]:
            shown = [
                (first, dict(zip(self.names, shares, strict=True))) for first, shares in stored
            ]
            raise StateError(
                f"the state's {step} steps were mixed with weights={shown}, and this Mix has "
                f"others for them; keep those, and add the new ones as a stage ({step}, {{...}})"
            )


def _in_proportion(from_step: int, weights: Sequence[float]) -> tuple[int, list[Fraction]]:
    exact = list(map(Fraction, weights))
    return from_step, [weight / sum(exact) for weight in exact]


def checked_stages(weights: Any, names: Sequence[str]) -> tuple[Shares, ...]:
    schedule = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not isinstance(schedule, (list, tuple)) or not all(
        isinstance(stage, (list, tuple)) and len(stage) == 2 and isinstance(stage[1], Mapping)
        for stage in schedule
    ):
        raise TypeError(
            "weights must be a dict by name, or a schedule such as [(0, {...}), (1000, {...})], "
            f"not {weights!r}"
        )
    steps = [whole_number("a stage's step", step, 0) for step, _ in schedule]
    if steps[:1] != [0] or steps != sorted(set(steps)):
        raise ValueError(f"the stages of a schedule must rise from step 0, not begin at {steps}")
    pairs = zip(steps, schedule, strict=True)
    return tuple(Shares(step, _checked_weights(stage[1], names)) for step, stage in pairs)


def _checked_weights(weights: Mapping[Any, Any], names: Sequence[str]) -> tuple[float, ...]:
    for name, weight in weights.items():
        if name not in names:
            raise ValueError(f"weights names {name!r}, but the sources are {list(names)}")
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"the weight of {name!r} must be a number, not {weight!r}")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {name!r} must be finite and not negative: {weight!r}")
    for name in names:
        if name not in weights:
            raise ValueError(f"weights has none for {name!r}; give it 0 to leave it out")
    if not any(weights.values()):
        raise ValueError("the weights are all zero; give some source a share")
    return tuple(float(weights[name]) for name in names)
