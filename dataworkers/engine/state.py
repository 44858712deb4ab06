"""A loader's position as a state. docs/reference/state-format.md describes the fields."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from dataworkers.core.position import Bookmark, Checksum, Edge, Position
from dataworkers.core.state_format import (
    FORMAT,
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
from dataworkers.sources.pipeline import Pipeline
from dataworkers.state.migrations import lacks_checksum, migrated

log = logging.getLogger("dataworkers")


def save(pipeline: Pipeline, position: Position) -> dict[str, Json]:
    first_needed = position.progress.first_needed if position.progress and position.bookmarks else 0
    bookmark = next((b for b in reversed(position.bookmarks) if b.place <= first_needed), None)
    state: dict[str, Json] = {
        **pipeline.identity(),
        "length": pipeline.length() if position.length is None else position.length,
        "epoch": position.epoch,
        "began": position.began,
        "step": position.step,
        "total_step": position.total_step,
        "stream": bookmark and [bookmark.place, encode(bookmark.state), *bookmark[2:]],
        "opening": [encode(state) for state in position.opening.states],
        **pipeline.schedule.save(pipeline.options, position),
    }
    if (salts := pipeline.code.seeding.salts) is not None:
        state["salts"] = salts
    if any(fingerprints := pipeline.dataset_check.for_state()):
        state["fingerprints"] = [_whose_data(pipeline), *fingerprints]
    if pipeline.stream is not None and (counts := pipeline.stream.epochs.counts(position.began)):
        state["counters"] = counts
    return sealed(state, FORMAT)


def load(pipeline: Pipeline, stored: object) -> Position:
    given, length = check_intact(stored), pipeline.length()
    identity = {**pipeline.identity(), "length": length}
    with refusing_damage():
        state = migrated(given)
        check_identity(_with_todays_names(state, identity, pipeline), identity)
        step, opening = state["step"], Edge(decode(state["opening"]))
        position = Position(
            state["epoch"], state["began"], opening, Edge(), step, state["total_step"] - step
        )
        position = position._replace(length=length, bookmarks=_bookmarks_in(state), is_loaded=True)
        position = pipeline.schedule.load(pipeline.options, state, position)
        whose, *fingerprints = state.get("fingerprints", [None])
        if whose == _whose_data(pipeline) or None in (whose, _whose_data(pipeline)):
            pipeline.dataset_check.check_state(fingerprints)
    if lacks_checksum(given):
        log.warning(
            "%s: this state has no checksum of the stream, as an earlier release began its epoch, "
            "so the rest of that epoch is right only if the stream gives the same items as then",
            pipeline.options.name,
        )
    return position


def _with_todays_names(
    state: Mapping[str, Any], identity: Mapping[str, Any], pipeline: Pipeline
) -> Mapping[str, Any]:
    saved, own = state.get("data"), identity.get("data")
    if not saved or not own or len(saved) != len(own):
        return state
    pairs = enumerate(zip(saved, own, strict=True))
    data = [new if old == new or pipeline.is_named_by(n, old) else old for n, (old, new) in pairs]
    return {**state, "data": data}


def _bookmarks_in(state: Mapping[str, Any]) -> list[Bookmark]:
    if not state["stream"]:
        return []
    place, own, crc, ahead = state["stream"]
    return [Bookmark(place, decode(own), crc, ahead and Checksum(*ahead))]


def _whose_data(pipeline: Pipeline) -> int | None:
    """A rank that reads all of its data may have other data than the next, at the same position."""
    group = group_shard()
    return group[0] if group and group[1] > 1 and pipeline.options.shard == Shard(0, 1) else None


def counters_in(stored: object) -> Mapping[str, int]:
    return dict(check_intact(stored).get("counters", {}))


def salts_in(stored: object) -> Salts | None:
    salts = check_intact(stored).get("salts")
    return None if salts is None else Salts(*salts)
