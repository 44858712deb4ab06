"""`merge_states`: one state from those of all ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dataworkers.core.state_format import FORMAT, Json, check_intact, refusing_damage, sealed
from dataworkers.errors import StateError
from dataworkers.state.migrations import migrated

_POSITION = {"epoch", "began", "step", "total_step", "done", "digest"}
_OF_ONE_RANK = {"checksum", "owner", "skips", "progress", "weights", "opening", "stream"}
_OF_ONE_RANK |= {"salts", "fingerprints", "counters"}


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from every rank's, which any number of ranks up to its `splits` can load.

    It needs no loader and no communication, and the order of `states` does not matter.

    Raises:
        StateError: If a rank is missing or out of step, or is from another run.
    """
    if isinstance(states, (Mapping, str, bytes)) or not isinstance(states, Iterable):
        raise TypeError("merge_states takes a list with the state_dict() of each rank")
    # Ranks that share a part of the data, as under tensor parallelism, save equal states.
    checked = list({state["checksum"]: state for state in map(check_intact, states)}.values())
    if not checked:
        raise StateError("there are no states to merge; pass the state_dict() of each rank")
    if any("began" not in state for state in checked):
        raise StateError("a DataLoader's states cannot be merged; give each rank its own")
    with refusing_damage():
        checked = list(map(migrated, checked))
        latest = max(checked, key=lambda state: (state.get("total_step", 0), state["checksum"]))
        _check_same(checked, latest.keys() - _POSITION - _OF_ONE_RANK, "are of different runs")
        begun = min(len(state.get("weights", ())) for state in checked)
        stages = [{"weights": state.get("weights", [])[:begun]} for state in checked]
        _check_same(stages, ["weights"], "are of different runs")
        if isinstance(latest.get("progress"), Mapping):  # Each split has its own progress.
            merged = {**latest, "progress": _merged_splits([s["progress"] for s in checked])}
            merged["stream"] = _earliest_bookmark(checked)
        elif any(state["owner"] for state in checked):
            raise StateError(
                "each of these states serves only the rank that saved it; give each rank its own, "
                "or pass splits= to the loader in a run that must change its ranks"
            )
        else:  # They are all one position.
            _check_same(checked, _POSITION - {"total_step"}, "are out of step")
            merged = dict(latest)
        del merged["checksum"]
        return sealed(merged, FORMAT)


def _check_same(states: Sequence[Mapping[str, Any]], keys: Iterable[str], fault: str) -> None:
    for key in sorted(keys):
        for state in states:
            if state.get(key) != states[0].get(key):
                raise StateError(
                    f"the states {fault}: one has {key}={states[0].get(key)!r:.200}, and another "
                    f"{state.get(key)!r:.200}; pass those that one run's ranks saved at one step"
                )


def _earliest_bookmark(states: Sequence[Mapping[str, Any]]) -> Json:
    """The stream's own state from which every rank can go on, if there is one."""
    bookmarks = [state["stream"] for state in states]
    if None in bookmarks or len({state["began"] for state in states}) > 1:
        return None
    earliest: Json = min(bookmarks, key=lambda bookmark: bookmark[0])
    return earliest


def _merged_splits(parts: Sequence[Mapping[str, Any]]) -> dict[str, Json]:
    first = parts[0]
    for key in ("splits", "world_size"):
        if len(values := {part[key] for part in parts}) > 1:
            raise StateError(f"the states are of different runs: they have {key} {sorted(values)}")
    ranks = sorted(row for part in parts for row in part["ranks"])
    found = [row[0] for row in ranks]
    if found != list(range(first["world_size"])):
        repeated = [rank for rank, count in Counter(found).items() if count > 1]
        missing = sorted(set(range(first["world_size"])) - set(found))
        faults = [f"rank {rank} is repeated" for rank in repeated[:8]]
        faults += [f"rank {rank} is missing" for rank in missing[:8]]
        raise StateError(
            f"{', '.join(faults)}; pass one state from each of the {first['world_size']} ranks"
        )
    _check_in_step(ranks)
    return {
        **first,
        "steady_rounds": max(part["steady_rounds"] for part in parts),
        "ranks": ranks,
        "waiting": sorted(number for part in parts for number in part["waiting"]),
        "marks": sorted((pair for part in parts for pair in part["marks"]), key=lambda p: p[0]),
    }


def _check_in_step(ranks: Sequence[Sequence[int]]) -> None:
    """Refuse ranks that differ in their total steps, unless some have just run out of rows."""
    earliest = min(row[1] for row in ranks)
    under_way = {(row[1], row[2]) for row in ranks if (row[1], row[2]) != (earliest + 1, 0)}
    if len({row[3] for row in ranks}) > 1 and len(under_way) > 1:
        low, high = (pick(ranks, key=lambda row: (row[3], row[1], row[2])) for pick in (min, max))
        raise StateError(
            f"the ranks are out of step: rank {low[0]} saved after {low[3]} steps, and rank "
            f"{high[0]} after {high[3]}; pass states that were saved at the same step"
        )
