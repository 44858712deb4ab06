"""Whether two fetches of an item gave the same."""

from __future__ import annotations

from typing import Any

from dataworkers.assembly import nest
from dataworkers.assembly.checksums import checksum


def are_alike(one: Any, other: Any) -> bool:
    return _outline(one) == _outline(other) and checksum(one) == checksum(other)


def _outline(value: Any, depth: int = 0) -> object:
    """What a checksum leaves out: the nests, and each array's shape and dtype."""
    if nest.is_array(value):
        return tuple(value.shape), str(value.dtype)
    nest.check_depth(depth)
    inside = nest.members(value)
    members = () if inside is None else inside[1]
    is_plain = inside is not None or not type(value).__module__.startswith("numpy")
    return is_plain or type(value), [_outline(member, depth + 1) for member in members]
