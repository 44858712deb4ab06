"""How far a DataLoader has got, and that as plain JSON. docs/state-format.md describes it."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import Any

import torch

from dataworkers.core.position import Ranges
from dataworkers.engine import state as state_format
from dataworkers.errors import StateError

Draws = list[bytes | None]  # the global generator's state if the order uses it, then the others'


def note(generators: list[Any]) -> Draws:
    return [None if g is None else g.get_state().numpy().tobytes() for g in generators]


def restore(generators: list[Any], draws: Draws) -> None:
    for generator, state in zip(generators, draws, strict=False):
        if state is not None:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@dataclass(slots=True)
class Progress:
    epoch: int = 0
    seed: int | None = None  # the first base seed that was drawn; it keys dw.rng()
    base_seed: int | None = None  # None until the epoch's iterator has been made
    opening: Draws | None = None  # from before the sampler's first batch
    done: Ranges = field(default_factory=Ranges)  # the batches that were delivered
    digest: tuple[int, int, int] | None = None  # rank, batch, and a checksum of indices up to it
    keyed: bool = False  # later orders come from `seed`, as workers draw from the global generator
    latest: Draws | None = None  # in a state: from when it was saved

    def following(self) -> Progress:
        return Progress(self.epoch + 1, self.seed, keyed=self.keyed, latest=self.latest)


def save(progress: Progress, latest: Draws, identity: dict[str, Any]) -> dict[str, Any]:
    def encoded(draws: Draws | None) -> Any:
        return draws and [state and base64.b64encode(state).decode() for state in draws]

    return state_format.sealed(
        {
            **identity,
            "epoch": progress.epoch,
            "seed": progress.seed,
            "base_seed": progress.base_seed,
            "keyed": progress.keyed,
            "opening": encoded(progress.opening),
            "done": progress.done.spans(),
            "digest": progress.digest,
            "latest": encoded(latest),
        }
    )


def load(state: Any, identity: dict[str, Any]) -> Progress:
    def decoded(draws: Any) -> Any:
        return draws and [text and base64.b64decode(text) for text in draws]

    state_format.check(state, identity)
    try:
        return Progress(
            **{key: state[key] for key in ("epoch", "seed", "base_seed", "keyed")},
            opening=decoded(state["opening"]),
            done=Ranges(state["done"]),
            digest=state["digest"] and tuple(state["digest"]),
            latest=decoded(state["latest"]),
        )
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(f"the state is damaged ({error!r}); load another checkpoint") from None
