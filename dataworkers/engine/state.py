"""A loader's position as a state. docs/reference/state-format.md describes the fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dataworkers.core.position import Edge, Position, Ranges
from dataworkers.core.results import Bookmark
from dataworkers.core.state_format import (
    Json,
    check_identity,
    check_intact,
    decode,
    encode,
    refusing_damage,
    sealed,
)
from dataworkers.environment.launcher import group_shard
from dataworkers.environment.mesh import Shard
from dataworkers.environment.seeding import Salts
from dataworkers.errors import StateError
from dataworkers.sources.source import Source


def save(source: Source, position: Position) -> dict[str, Json]:
    options, bookmark = source.options, position.bookmark
    is_shared = source.is_elastic or (source.shares_steps and options.ordered)
    is_own = options.world_size > 1 and not is_shared
    state: dict[str, Json] = {
        **source.identity(),
        "length": source.length() if position.length is None else position.length,
        "owner": _owner(source) if is_own and position.step else None,
        "epoch": position.epoch,
        "began": position.began,
        "step": position.step,
        "total_step": position.total_step,
        "skips": [options.rank, position.skips] if position.skips else None,
        "done": position.done.spans(),
        "parts": [[place, rows, done.spans()] for place, (rows, done) in position.parts.items()],
        "digest": position.digest,
        "carry": position.carry,
        "stream": bookmark and [bookmark.place, encode(bookmark.state), *bookmark[2:]],
        "chunks": sorted(position.chunks.items()),
        "opening": [encode(state) for state in position.opening.states],
        **source.save_progress(position),
    }
    if (salts := source.code.seeding.salts) is not None:
        state["salts"] = salts
    if any(fingerprints := source.dataset_check.for_state()):
        state["fingerprints"] = [_whose_data(source), *fingerprints]
    if source.stream is not None and (counts := source.stream.epochs.counts(position.began)):
        state["counters"] = counts
    return sealed(state)


def load(source: Source, stored: object) -> Position:
    options, length = source.options, source.length()
    state = check_intact(stored)
    check_identity(source.upgrade_identity(state), {**source.identity(), "length": length})
    with refusing_damage():
        position = Position(
            state["epoch"], state["began"], state["step"], length=length, loaded=True
        )
        if state["skips"] and state["skips"][0] == options.rank:
            position.skips = state["skips"][1]
        position.done = Ranges(state["done"])
        position.parts = {place: (rows, Ranges(done)) for place, rows, done in state["parts"]}
        position.digest = state["digest"] and (state["digest"][0], state["digest"][1])
        position.carry = state["carry"]
        if state["stream"]:
            place, own, *checks = state["stream"]
            crc, ahead = checks or (None, None)
            position.bookmarks = [Bookmark(place, decode(own), crc, ahead and tuple(ahead))]
        position.chunks = dict(state.get("chunks", ()))
        position.opening = Edge(decode(state["opening"]))
        position.earlier_steps = state.get("total_step", position.step) - position.step
        source.load_progress(state, position)
        if not source.is_elastic:
            _check_owner(source, state["owner"], position)
        whose, *fingerprints = state.get("fingerprints", [None])
        if whose == _whose_data(source) or None in (whose, _whose_data(source)):
            source.dataset_check.check_state(fingerprints)
    return position


def _whose_data(source: Source) -> int | None:
    """A rank that reads all of its data may have other data than the next, at the same position."""
    group = group_shard()
    return group[0] if group and group[1] > 1 and source.options.shard == Shard(0, 1) else None


def counters_in(stored: object) -> Mapping[str, int]:
    return dict(check_intact(stored).get("counters", {}))


def salts_in(stored: object) -> Salts | None:
    salts = check_intact(stored).get("salts")
    return None if salts is None else Salts(*salts)


def _owner(source: Source) -> list[int | None]:
    """Whose position it is, if it means something only to the rank that reached it."""
    options = source.options
    sliced = source.shares_steps and options.batching is None
    return [options.rank, options.world_size, options.batch_size if sliced else None]


def _check_owner(source: Source, owner: Sequence[int | None] | None, position: Position) -> None:
    options = source.options
    if owner is None and (not position.step or source.shares_steps):
        return
    rank, world_size, batch_size = owner or (0, 1, None)
    if (rank, world_size) != (options.rank, options.world_size):
        raise StateError(
            f"the state belongs to rank {rank} of {world_size}, not to rank {options.rank} of "
            f"{options.world_size}; save one state for each rank, or save between epochs (only "
            "an ordered, indexed source or a loader with splits can change its ranks mid-epoch)"
        )
    if batch_size != _owner(source)[2]:
        raise StateError(
            f"with shard and ordered=False, the rest of an epoch needs batch_size={batch_size}, "
            "as when the state was saved; change it between epochs"
        )
