"""A position as plain JSON. docs/state-format.md describes the format."""

from __future__ import annotations

import base64
import json
import logging
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.core.position import Edge, Position, Ranges, Unsaved
from dataworkers.core.results import Bookmark
from dataworkers.engine.pipeline import Pipeline
from dataworkers.errors import StateError
from dataworkers.options import Options
from dataworkers.sources.iteration import Stream
from dataworkers.sources.kinds import Chunks, Fetcher, kind_of

log = logging.getLogger("dataworkers")

FORMAT = 1
MOST_BYTES = 2**26
_MOST_DEPTH = 64


def save(pipeline: Pipeline, position: Position) -> dict[str, Any]:
    options = pipeline.options
    bookmark = position.bookmark
    state = {
        **_identity(pipeline, position.length),
        "owner": _owner(options) if options.per_rank and position.step else None,
        "epoch": position.epoch,
        "began": position.began,
        "step": position.step,
        "skips": [options.rank, position.skips] if position.skips else None,
        "done": position.done.spans(),
        "parts": [[place, rows, done.spans()] for place, (rows, done) in position.parts.items()],
        "digest": position.digest,
        "carry": position.carry,
        "stream": bookmark and [bookmark.place, _encode(bookmark.state), *bookmark[2:]],
        "chunks": sorted(position.chunks.items()),
        "opening": [_encode(state) for state in position.opening.states],
    }
    return sealed(state)


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    state = {"format": FORMAT, **state}
    checksum = _checksum(state)
    return {**json.loads(json.dumps(state)), "checksum": checksum}


def check(state: Any, identity: dict[str, Any]) -> None:
    """Refuse a state that is damaged, newer, or from a loader of another `identity`."""
    _check_intact(state)
    _check_identity(state, identity)


def _check_identity(state: Mapping[str, Any], identity: dict[str, Any]) -> None:
    for key, own in identity.items():
        if state.get(key) != own:
            raise StateError(
                f"the state was saved with {key}={state.get(key)!r}, but this loader has "
                f"{key}={own!r}; build the loader as it was when the state was saved"
            )


def load(pipeline: Pipeline, state: Any) -> Position:
    options, length = pipeline.options, pipeline.source_length()
    _check_intact(state)
    _check_identity(_with_base_names(state, options), _identity(pipeline, length))
    try:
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
            position.bookmarks = [Bookmark(place, _decode(own), crc, ahead and tuple(ahead))]
        position.chunks = dict(state.get("chunks", ()))
        position.opening = Edge(_decode(state["opening"]))
        _check_owner(options, state["owner"], position)
    except StateError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(f"the state is damaged ({error!r}); load another checkpoint") from None
    if isinstance(options.source, Stream) and position.step and position.digest is None:
        log.warning(
            "%s: this state has no checksum of the stream, as an earlier release began its epoch, "
            "so the rest of that epoch is right only if the stream gives the same items as then",
            options.name,
        )
    return position


def _with_base_names(state: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Earlier releases stored the name of a user's subclass of `Chunks`, `Lanes` or `Pack`."""
    names = dict(state)
    if isinstance(options.source, Chunks) and state.get("source") not in ("indexed", "stream"):
        names["source"] = "chunks"
    if options.weaves and state.get("batching") == repr(options.batching):
        names["batching"] = _name_of_weaving(options.batching)
    return names


def _name_of_weaving(batching: Lanes | Pack) -> str:
    if isinstance(batching, Lanes):
        return f"Lanes(rows={batching.rows}, steps={batching.steps})"
    return f"Pack(rows={batching.rows}, length={batching.length}, too_long={batching.too_long!r})"


def _identity(pipeline: Pipeline, length: int | None) -> dict[str, Any]:
    """What gives the places of a position their meaning."""
    options, bucketing = pipeline.options, pipeline.recipe.bucketing
    batching = None if options.batching is None else "lists"
    if bucketing is not None or options.weaves:
        batching = bucketing.identity if bucketing else _name_of_weaving(options.batching)
    if isinstance(options.source, Fetcher):
        raise StateError(
            "a Fetcher's chunks have no fixed order, so it has no state to save or load; number "
            "them and use dw.Chunks(fn, count)"
        )
    return {
        "source": kind_of(options.source),
        "length": length,
        "seed": options.seed,
        "shuffle": options.shuffle,
        "shuffle_buffer": options.shuffle_buffer,
        "sampler": options.sampler is not None,
        "batching": batching,
    }


def _owner(options: Options) -> list[int | None]:
    sliced = not options.interleaves and options.batching is None
    return [options.rank, options.world_size, options.batch_size if sliced else None]


def _check_owner(options: Options, owner: Any, position: Position) -> None:
    if owner is None and (not position.step or not options.interleaves):
        return
    rank, world_size, batch_size = owner or (0, 1, None)
    if (rank, world_size) != (options.rank, options.world_size):
        raise StateError(
            f"the state belongs to rank {rank} of {world_size}, not to rank {options.rank} of "
            f"{options.world_size}; save one state for each rank, or save between epochs (only "
            "an ordered, indexed source shares one mid-epoch state among ranks)"
        )
    if batch_size != _owner(options)[2]:
        raise StateError(
            f"with shard and ordered=False, the rest of an epoch needs batch_size={batch_size}, "
            "as when the state was saved; change it between epochs"
        )


def _check_intact(state: Any) -> None:
    if not isinstance(state, Mapping) or type(state.get("format")) is not int:
        found = (
            "a dict with no format number" if isinstance(state, Mapping) else type(state).__name__
        )
        raise StateError(
            f"this is not a loader's state but {found}; pass what state_dict() returned"
        )
    if state["format"] > FORMAT:
        raise StateError(
            f"the state has format {state['format']}, which is newer than this release's format "
            f"{FORMAT}; upgrade dataworkers"
        )
    try:
        expected = _checksum({key: value for key, value in state.items() if key != "checksum"})
    except StateError:
        raise
    except TypeError:
        expected = "none"
    if state.get("checksum") != expected:
        raise StateError(
            "the state is damaged: its checksum does not match, so it was truncated or edited; "
            "load another checkpoint"
        )


def _checksum(state: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(state, sort_keys=True, separators=(",", ":"))
    except (ValueError, RecursionError):
        raise _too_deep() from None
    if len(text) > MOST_BYTES:
        raise StateError(
            f"the state is over the limit of {MOST_BYTES >> 20} MiB; have a stream's state_dict() "
            "hold a place in the data rather than rows, and keep shuffle=N small if unordered"
        )
    return f"{zlib.crc32(text.encode()):08x}"


def _too_deep() -> StateError:
    return StateError(
        f"the state is nested more than {_MOST_DEPTH} deep, or contains itself; flatten what the "
        "stream's state_dict() returns"
    )


def _encode(value: Any, depth: int = 0) -> Any:
    """A stream's own state. What JSON would change is tagged, so that it comes back the same."""
    kind, depth = type(value), depth + 1
    if depth > _MOST_DEPTH and isinstance(value, (list, tuple, Mapping)):
        raise _too_deep()
    if kind is Unsaved:
        raise StateError(
            f"the stream's own state_dict() raised {value.reason}; mend it, or remove it so that "
            "the stream is resumed by replay"
        )
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [_encode(member, depth) for member in value]
    if kind is tuple:
        return {"tuple": [_encode(member, depth) for member in value]}
    if isinstance(value, Mapping):
        return {
            "dict": [[_encode(key, depth), _encode(member, depth)] for key, member in value.items()]
        }
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is float:
        return {"float": repr(value)}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.dtype.str, list(value.shape), _encode(value.tobytes())]}
    raise StateError(
        f"the stream's state_dict() holds a {kind.__name__}, which JSON cannot; return numbers, "
        "strings, bytes, numeric arrays, and lists, tuples and dicts of them"
    )


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(member) for member in value]
    if not isinstance(value, Mapping):
        return value
    ((tag, content),) = value.items()
    content = _decode(content)
    if tag in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array if tag == "array" else array[()]
    decoders: dict[str, Any] = {
        "tuple": tuple,
        "dict": dict,
        "bytes": base64.b64decode,
        "float": float,
    }
    return decoders[tag](content)
