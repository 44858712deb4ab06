"""Fits the state of a `Mix` to one that has gained sources."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from dataworkers.errors import StateError


def with_added_sources(state: Mapping[str, Any], identity: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the state as if the new sources had been there all along, with no weight."""
    old, new = ((own.get("mix") or {}).get("names", []) for own in (state, identity))
    if not old or not set(old) < set(new):
        return state
    if new[: len(old)] != old or state["source"] != identity["source"]:
        raise StateError(
            f"a resumed Mix keeps its sources {old} first, in that order, and if they are all "
            "indexed it can gain only indexed ones"
        )
    grown, added = copy.deepcopy(dict(state)), len(new) - len(old)
    grown["mix"]["names"], grown["length"] = new, identity["length"]
    for _, weights in grown["weights"]:
        weights += [0.0] * added
    if state["source"] == "mix":
        grown["mix"]["sizes"] += identity["mix"]["sizes"][-added:]
        return grown
    grown["data"] += identity["data"][-added:]
    for _, mark in grown["progress"]["marks"]:
        if "sources" in mark:
            mark["sources"] += [{}] * added
        if "mixer" in mark:
            mark["mixer"] = [mark["mixer"][0], mark["mixer"][1] + [0] * added, *mark["mixer"][2:]]
    return grown
