"""Where a DataLoader stands, and that as a state. docs/reference/state-format.md describes it."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from dataworkers.core import state_format
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.state_format import Json
from dataworkers.errors import StateError
from dataworkers.torch.data.generators import Draws
from dataworkers.torch.data.marks import Mark, Snapshot
from dataworkers.torch.data.ranks import data_rank, job_rank

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_FIELDS = ("epoch", "seed", "base_seed", "in_pass", "delivered", "drawn", "inherited", "draws")
_OTHER_DRAWS = "so the rest of the epoch has the right samples, but other random draws in workers"


@dataclass
class PassState:
    """Where a DataLoader stands within an epoch, or before one."""

    epoch: int = 0
    seed: int | None = None  # This is the first base seed that was drawn, which keys dw.rng().
    base_seed: int | None = None  # It is set if the workers go on with their seeds.
    in_pass: bool = False
    delivered: int = 0
    drawn: int = 0  # This counts the batches that the sampler has given.
    # The worker and keys of each request that has not been answered, by number, oldest first.
    pending: dict[int, tuple[int, Any]] = field(default_factory=dict)
    sampler: Mark | None = None
    # Each worker's mark is from its last delivered batch.
    workers: dict[int, Mark] = field(default_factory=dict)
    inherited: Draws = field(default_factory=dict)  # the loader's own generators, at the fork
    draws: Draws = field(default_factory=dict)  # the consumer's, in a state or before a step
    # This is set only in a migrated pass over an iterable dataset, which has one worker at most.
    # It lists the batches beyond that worker's mark which had been delivered out of order.
    omitted: list[int] | None = None

    def copy(self) -> PassState:
        twin = PassState.__new__(PassState)  # `replace` would take a tenth of a small batch's time.
        twin.__dict__.update(self.__dict__, pending=dict(self.pending), workers=dict(self.workers))
        return twin

    def following(self, keeps_workers: bool) -> PassState:
        """Return the position at the start of the next epoch."""
        following = PassState(self.epoch + self.in_pass, self.seed, draws=self.draws)
        mark = self.sampler
        if mark and mark.snapshot.own is not None and (mark.snapshot.in_pass or not mark.reads):
            following.sampler = mark
        if keeps_workers and self.omitted is None:
            following.base_seed, following.workers = self.base_seed, dict(self.workers)
            following.inherited = self.inherited
        return following


def keeps_workers(loader: DataLoader[Any]) -> bool:
    """Whether the datasets that are read, and their generators, last from epoch to epoch."""
    return bool(loader.persistent_workers or not loader.num_workers)


def _identity(loader: DataLoader[Any]) -> dict[str, Json]:
    dataset = loader.dataset
    is_iterable = isinstance(dataset, IterableDataset)
    return {
        "source": "torch.data DataLoader",
        "iterable": is_iterable,
        "length": len(dataset) if isinstance(dataset, Sized) and not is_iterable else None,
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "drop_last": bool(loader.drop_last),
    }


def save(standing: PassState, loader: DataLoader[Any]) -> dict[str, Any]:
    """Write a position as a state."""
    objects: list[Any] = []

    def stored(value: Any) -> Json:
        try:
            return state_format.encode(value)
        except StateError:  # JSON cannot hold a tensor, for one, but torch.save can.
            objects.append(value)
            return {"object": len(objects) - 1}

    def surest(mark: Mark) -> Mark:
        return mark.fallback if mark.fallback and standing.in_pass else mark

    def stored_mark(mark: Mark) -> Json:
        mark = surest(mark)
        snapshot = mark.snapshot
        if snapshot.trouble is not None and not mark.reads:
            raise StateError(
                f"the own state_dict() of the dataset or sampler failed with {snapshot.trouble}; "
                "mend it, and have it return what can be pickled"
            )
        return {
            "draws": snapshot.draws,
            "own": None if snapshot.own is None else stored(pickle.loads(snapshot.own)),
            "in_pass": snapshot.in_pass,
            "at_first_read": snapshot.at_first_read,
            "reads": mark.reads,
            "digest": mark.digest,
        }

    sampler = standing.sampler and surest(standing.sampler)
    has_keys = sampler is not None and sampler.snapshot.in_pass  # Otherwise a replay gives them.
    state = state_format.sealed(
        {
            **_identity(loader),
            "dataset": type(loader.dataset).__name__,
            "num_workers": int(loader.num_workers),
            "rank": job_rank(),
            "data_rank": data_rank(loader),
            "fingerprints": loader.dataset_check.for_state(),
            **{name: getattr(standing, name) for name in _FIELDS},
            "omitted": standing.omitted,
            "pending": [
                [number, worker_id, stored(keys) if has_keys else None]
                for number, (worker_id, keys) in standing.pending.items()
            ],
            "sampler": sampler and stored_mark(sampler),
            "workers": [[n, stored_mark(mark)] for n, mark in sorted(standing.workers.items())],
        }
    )
    return {**state, "objects": objects} if objects else state


def load(given: object, loader: DataLoader[Any]) -> PassState:
    """Read a state, or raise `StateError` if it is damaged or does not fit the loader."""
    objects = []
    if isinstance(given, Mapping):
        objects, given = given.get("objects", []), {k: given[k] for k in given if k != "objects"}

    def value_of(stored: Any) -> Any:
        is_object = isinstance(stored, Mapping) and "object" in stored
        return objects[stored["object"]] if is_object else state_format.decode(stored)

    def mark_of(stored: Mapping[str, Any]) -> Mark:
        own = None if stored["own"] is None else pickle.dumps(value_of(stored["own"]))
        snapshot = Snapshot(stored["draws"], own, stored["in_pass"], stored["at_first_read"])
        return Mark(snapshot, tuple(stored["reads"]), stored["digest"])

    state = state_format.check_intact(given)
    state_format.check_identity(state, _identity(loader))
    with state_format.refusing_damage():
        standing = PassState(
            **{name: state[name] for name in _FIELDS},
            pending={n: (worker_id, value_of(keys)) for n, worker_id, keys in state["pending"]},
            sampler=state["sampler"] and mark_of(state["sampler"]),
            workers={worker_id: mark_of(mark) for worker_id, mark in state["workers"]},
            omitted=state.get("omitted"),
        )
        if state["num_workers"] != loader.num_workers:
            _fit_to_workers(standing, state, loader)
        if state["rank"] == job_rank() or state.get("data_rank") == data_rank(loader):
            loader.dataset_check.check_state(state.get("fingerprints", ()))
        else:
            _fit_to_rank(standing, state, data_rank(loader))
        if state["dataset"] != (name := type(loader.dataset).__name__):
            _warn(f"the state was saved with a {state['dataset']}, but this dataset is a {name}")
    return standing


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _has_own_states(standing: PassState) -> bool:
    return any(mark.snapshot.own is not None for mark in standing.workers.values())


def _seed_anew(standing: PassState, rank: int) -> None:
    """Derive a new base seed, so that resumed workers do not repeat earlier draws."""
    if standing.base_seed is not None:
        step = (standing.base_seed, standing.epoch, standing.delivered, rank)
        standing.base_seed = make_key(Use.GLOBALS, *step) >> 1


def _fit_to_workers(standing: PassState, state: Mapping[str, Any], loader: DataLoader[Any]) -> None:
    """Adapt a position to another number of workers, or refuse if rows would be wrong."""
    change = (
        f"the state was saved with num_workers={state['num_workers']}, not {loader.num_workers}"
    )
    if (state["iterable"] and standing.in_pass) or _has_own_states(standing):
        raise StateError(
            f"{change}. Each worker has its own place in this dataset, so use the same number"
        )
    if standing.in_pass or standing.workers:
        _warn(f"{change}, {_OTHER_DRAWS}")
    count = max(loader.num_workers, 1)
    pending = enumerate(standing.pending.items())
    standing.pending = {number: (turn % count, keys) for turn, (number, (_, keys)) in pending}
    standing.workers = {}
    _seed_anew(standing, data_rank(loader))


def _fit_to_rank(standing: PassState, state: Mapping[str, Any], rank: int) -> None:
    """Adapt another rank's position to this rank.

    Some scripts give rank 0's state to all, of which they can use how far it had got.
    """
    change, sampler = f"the state was saved on rank {state['rank']}, not {job_rank()}", None
    if state["iterable"] and _has_own_states(standing):
        raise StateError(
            f"{change}, and holds that rank's place in the dataset; save one state for each rank"
        )
    if standing.sampler is not None and standing.in_pass:
        snapshot = standing.sampler.snapshot
        has_place = snapshot.in_pass  # The keys that go with it are the other rank's.
        sampler = Mark(Snapshot({}) if has_place else snapshot, (standing.drawn,), None)
    standing.sampler, standing.draws, standing.inherited = sampler, {}, {}
    if state["iterable"]:
        replayed = {n: mark for n, mark in standing.workers.items() if mark.reads}
        standing.workers = {n: Mark(Snapshot({}), mark.reads, None) for n, mark in replayed.items()}
        if standing.in_pass:
            _warn(f"{change}, so as many batches are skipped, but they cannot be checked")
    elif standing.workers:
        _warn(f"{change}, {_OTHER_DRAWS}; save one state for each rank to keep them")
        standing.workers = {}
        _seed_anew(standing, rank)
