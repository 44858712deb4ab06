"""Turns a loader's state of format 1 into one of today's. No other code knows that format."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dataworkers.core.permutation import Permutation, Use, make_key, random_words
from dataworkers.core.position import BEFORE, ENDLESS, FIRST_KEY, Key, Ranges

Stored = Mapping[str, Any]
_AFTER_ALL: Key = (2**30, 0, BEFORE)
_SEQUENCES = re.compile(r".*?\(rows=\d+, ((steps|length)=.*)")  # also under a subclass's name


def migrated(state: Stored) -> Stored:
    """Return a state in today's format, whose epoch goes on with each remaining row once."""
    if state["format"] > 1 or "began" not in state:
        return state
    new = {key: value for key, value in state.items() if key not in ("parts", "carry", "chunks")}
    new.setdefault("total_step", state["step"])
    if sequences := _SEQUENCES.fullmatch(state["batching"] or ""):
        new["batching"] = f"{'Lanes' if sequences[2] == 'steps' else 'Pack'}({sequences[1]}"
    if state["source"] in ("indexed", "mix") and not sequences:
        return new | {"lacks_coming_stages": True} if state["source"] == "mix" else new
    for key in ("done", "digest", "owner", "skips"):
        del new[key]
    if state["source"] == "splits":
        return {**new, "progress": _of_splits(state)}
    return {**new, **_as_splits(state, new["total_step"])}


def lacks_checksum(state: Stored) -> bool:
    """Whether a stream's replay up to it cannot be compared with what was delivered."""
    is_begun = state["format"] == 1 and state["source"] == "stream" and state["step"]
    return bool(is_begun and _digest_of(state) is None)


def _digest_of(state: Stored) -> Sequence[int] | None:
    """Return the checksum, unless it covered only a rank's items, or a shuffled order."""
    is_partial = state["source"] == "stream" and (state["owner"] or state["shuffle_buffer"])
    return None if is_partial else state["digest"]


def _as_splits(state: Stored, total_step: int) -> dict[str, Any]:
    """Give the rank one split, which has every `world_size`-th item as the rank had."""
    rank, world, _ = state["owner"] or (0, 1, None)
    is_of_chunks = state["source"] not in ("indexed", "stream")

    def edge(place: int) -> Key:
        """Return the key that comes just after the item before that place."""
        return 0, place and (place - 1) * world + rank + 1, BEFORE

    done = Ranges[int]().plus(state["done"])
    lanes = dict(enumerate(state["carry"])) if isinstance(state["carry"], list) else {}
    mark: dict[str, Any] = {"checks": []}
    if state["source"] == "stream" and state["shuffle_buffer"] and state["step"]:
        begun = [lane for lane in lanes.values() if lane]
        done, mark["window"] = _window_of_buffer(state, rank, done, begun)
    elif lanes:
        busy = {row: lane for row, lane in lanes.items() if lane}
        done = done.plus((place, place + 1) for place, _ in busy.values())
        mark["held"] = [
            [0, 0, 0, place * world + rank, 0, None, None, step, None, row]
            for row, (place, step) in busy.items()
        ]
    elif state["carry"]:
        old = {
            "key": [state["seed"], state["began"], rank],
            "world": world,
            "taken": state["carry"],
        }
        mark["window"] = {"size": state["shuffle_buffer"], "old": old}
    keys = Ranges[Key]().plus((edge(start), edge(stop)) for start, stop in done.spans())
    checks = {place: [0, place * world + rank, crc, 0] for place, crc in state.get("chunks", ())}
    for place, rows, spans in state["parts"]:
        record = place * world + rank
        checks.setdefault(place, [0, record, None, 0])[3] = rows
        keys = keys.plus(
            (
                (0, record, start) if start else edge(place),
                (0, record, stop) if stop < rows else edge(place + 1),
            )
            for start, stop in spans
        )
    mark["checks"] = sorted(checks.values())
    if (digest := _digest_of(state)) is not None:
        mark["checks"].append([0, digest[0] - 1, digest[1], 0])
    mark = {**mark, "done": keys.edges} if keys.edges or state["step"] else {}
    skips = state["skips"][1] if state["skips"] and state["skips"][0] == rank else 0
    progress = {
        "splits": world,
        "sharers": 1,
        "steady_rounds": 0,
        "world_size": world,
        "ranks": [[rank, state["epoch"], state["step"], total_step, skips, False]],
        "waiting": [],
        "marks": [[rank, {**mark, "epoch": state["began"]}]],
    }
    # A stream's own state is trusted only if a resume can test it.
    bookmark = (
        state["stream"] if state["stream"] and len(state["stream"]) > 2 and world == 1 else None
    )
    return {
        "source": "splits",
        "mix": None,
        "data": [{"chunks" if is_of_chunks else "length": state["length"]}],
        "weights": [[0, [1.0]]] if total_step else [],
        "progress": progress,
        "stream": bookmark if bookmark and bookmark[2] is not None else None,
    }


def _of_splits(state: Stored) -> dict[str, Any]:
    progress, marks, rounds = state["progress"], [], [0]
    for split, old in progress["marks"]:
        mark = {"epoch": old["epoch"]}
        if "sources" in old:
            sources = list(map(_of_source, old["sources"], state["data"]))
            rounds += [source["round"] for source in sources]
            mark |= {"sources": sources} if state["mix"] else sources[0]
            if state["mix"] and old["mixer"][1]:
                mark["mixer"] = old["mixer"][:4]
            mark["held"] = [
                [*key, None, length, start, None, lane] for *key, length, start, lane in old["held"]
            ]
        marks.append([split, mark])
    return {**progress, "marks": marks, "sharers": progress["splits"], "steady_rounds": max(rounds)}


def _of_source(old: Stored, data: Stored) -> dict[str, Any]:
    """Convert a source's mark. What was in its shuffle buffer is not done, and so comes first."""
    end, partial = _AFTER_ALL if old["at_end"] else FIRST_KEY, {}
    if old["last"]:
        turn, record, output, outputs = old["last"]
        end = (turn, record, output + 1) if output + 1 < outputs else (turn, record + 1, BEFORE)
        partial[turn, record] = outputs if output + 1 < outputs else 0
    flat = old["buffer"]
    buffered = Ranges[Key]().plus(
        ((t, r, o), (t, r, o + 1))
        for t, r, o in sorted(zip(flat[::3], flat[1::3], flat[2::3], strict=True))
    )
    # Only streams and chunks had the checksums that they have now.
    is_same = "chunks" in data or data == {"length": None}
    checks = [
        [turn, record, crc if is_same else None, partial.get((turn, record), 0)]
        for round, turn, record, crc in old["checks"]
        if round == old["round"]
    ]
    done = list(itertools.chain.from_iterable(buffered.gaps(FIRST_KEY, end)))
    return {"round": old["round"], "done": done, "checks": checks}


# Shuffles that were under way go on as a first window, whose order is replayed on integers.


def _window_of_buffer(
    state: Stored, rank: int, done: Ranges[int], lanes: Sequence[Sequence[int]]
) -> tuple[Ranges[int], dict[str, Any]]:
    """The items that are sure to be delivered, and a window of all those that may not be.

    Which came out last depends on whether the stream had ended, which only reading it can tell.
    """
    capacity = state["shuffle_buffer"]
    stop = max([0, *done.edges, *(place + 1 for place, _ in lanes)])
    sure = max(min(done.first_gap(0), stop - capacity), 0)
    key = [state["seed"], state["began"], rank]
    old = {"key": key, "capacity": capacity, "sure": sure, "done": done.edges, "lanes": lanes}
    held = sorted(_buffer_after(old, sure))
    gaps = Ranges[int]().plus((item, item + 1) for item in held).gaps(0, sure + capacity)
    return Ranges[int]().plus(gaps), {"size": stop + capacity - sure, "old": old}


def _slots(old: Stored) -> Iterator[int]:
    key = make_key(Use.BUFFER_SLOTS, *old["key"])
    for start in range(0, ENDLESS, 1024):
        yield from (random_words(key, start, start + 1024)[::-1] % old["capacity"]).tolist()


def _buffer_after(old: Stored, swaps: int, given: list[int] | None = None) -> list[int]:
    """Replay a buffer's swaps. The items that come out after the `sure` ones go into `given`."""
    buffer = list(range(old["capacity"]))
    for place, slot in zip(range(swaps), _slots(old), strict=False):
        if given is not None and place >= old["sure"]:
            given.append(buffer[slot])
        buffer[slot] = place + old["capacity"]
    return buffer


def rest_of_old_shuffle(old: Stored, rows: int, first: Key) -> tuple[list[int], dict[int, int]]:
    """Which of a window's rows are undelivered, and for those that a lane had begun, its step."""
    if "taken" in old:
        key = make_key(Use.POOL, *old["key"], first[1] // old["world"], first[2])
        return Permutation(rows, key).take(old["taken"], rows).tolist(), {}
    capacity, sure, given = old["capacity"], old["sure"], list[int]()
    items = [*sorted(_buffer_after(old, sure)), *range(sure + capacity, sure + rows)][:rows]
    buffer = _buffer_after(old, sure + rows - capacity, given)[: sure + rows]
    order = Permutation(len(buffer), make_key(Use.BUFFER_REST, *old["key"])).take(0, len(buffer))
    given += [buffer[slot] for slot in order[::-1].tolist()]
    row_of, steps = {item: row for row, item in enumerate(items)}, dict(old["lanes"])
    gaps = Ranges[int](old["done"]).gaps(sure, sure + len(given))
    rest = {place: row_of[given[place - sure]] for gap in gaps for place in range(*gap)}
    return list(rest.values()), {
        rest[place]: step for place, step in steps.items() if place in rest
    }
