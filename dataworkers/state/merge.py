"""`merge_states`: one state from those of all ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dataworkers.core.state_format import check_intact, refusing_damage, sealed
from dataworkers.errors import StateError
from dataworkers.splits import progress

_POSITION = {"epoch", "began", "step", "total_step", "done", "parts", "digest", "carry"}
_OF_ONE_RANK = {"checksum", "owner", "skips", "progress", "weights", "opening", "stream", "chunks"}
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
    if any("owner" not in state for state in checked):
        raise StateError("a DataLoader's states cannot be merged; give each rank its own")
    with refusing_damage():
        latest = max(checked, key=lambda state: (state.get("total_step", 0), state["checksum"]))
        _check_same(checked, latest.keys() - _POSITION - _OF_ONE_RANK, "are of different runs")
        begun = min(len(state.get("weights", ())) for state in checked)
        stages = [{"weights": state.get("weights", [])[:begun]} for state in checked]
        _check_same(stages, ["weights"], "are of different runs")
        if isinstance(latest.get("progress"), Mapping):  # that of each split
            merged = {**latest, "progress": progress.merged([s["progress"] for s in checked])}
        elif any(state["owner"] for state in checked):
            raise StateError(
                "each of these states serves only the rank that saved it; give each rank its own, "
                "or pass splits= to the loader in a run that must change its ranks"
            )
        else:  # they are all one position
            _check_same(checked, _POSITION - {"total_step"}, "are out of step")
            merged = dict(latest)
        del merged["checksum"]
        return sealed(merged)


def _check_same(states: Sequence[Mapping[str, Any]], keys: Iterable[str], fault: str) -> None:
    for key in sorted(keys):
        for state in states:
            if state.get(key) != states[0].get(key):
                raise StateError(
                    f"the states {fault}: one has {key}={states[0].get(key)!r:.200}, and another "
                    f"{state.get(key)!r:.200}; pass those that one run's ranks saved at one step"
                )
