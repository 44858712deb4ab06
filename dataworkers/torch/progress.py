"""How far a DataLoader has got, and that as the JSON of docs/reference/state-format.md."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import Any

import torch

from dataworkers.core import state_format
from dataworkers.core.position import Position, Ranges
from dataworkers.core.state_format import Json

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

    def adopt(self, position: Position, rank: int) -> None:
        """Take over what the engine has delivered."""
        self.done = position.done
        if position.digest and (self.digest is None or position.digest[0] > self.digest[1]):
            self.digest = (rank, *position.digest)

    def following(self) -> Progress:
        return Progress(self.epoch + 1, self.seed, keyed=self.keyed, latest=self.latest)


def save(progress: Progress, latest: Draws, identity: dict[str, Json]) -> dict[str, Json]:
    def encoded(draws: Draws | None) -> Json:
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


def load(stored: object, identity: dict[str, Json]) -> Progress:
    def decoded(draws: list[str | None] | None) -> Draws | None:
        return None if draws is None else [base64.b64decode(d) if d else None for d in draws]

    state = state_format.check_intact(stored)
    state_format.check_identity(state, identity)
    with state_format.refusing_damage():
        return Progress(
            **{key: state[key] for key in ("epoch", "seed", "base_seed", "keyed")},
            opening=decoded(state["opening"]),
            done=Ranges(state["done"]),
            digest=state["digest"] and tuple(state["digest"]),
            latest=decoded(state["latest"]),
        )
