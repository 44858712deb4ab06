"""States as plain JSON, with a format number and a checksum. See docs/reference/state-format.md."""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import numpy as np

from dataworkers.core.position import Unsaved
from dataworkers.errors import StateError

Json = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None

FORMAT = 2  # of a loader; the drop-in's is 1
MOST_BYTES = 2**26
_MOST_DEPTH = 64
_KEYS_OF_TORCHDATA = frozenset({"_snapshot", "_num_yielded", "_iterator_finished"})
_LEFT_OUT = cast("Json", object())  # stands for data beyond MOST_BYTES, until `sealed` refuses it


def sealed(state: dict[str, Json], format: int = 1) -> dict[str, Json]:
    state = {**state, "format": format}
    checksum = _checksum(state)
    return {**json.loads(json.dumps(state)), "checksum": checksum}


def check_identity(state: Mapping[str, Json], identity: dict[str, Json]) -> None:
    for key, own in identity.items():
        if state.get(key) != own:
            raise StateError(
                f"the state was saved with {key}={state.get(key)!r}, but this loader has "
                f"{key}={own!r}; build the loader as it was when the state was saved"
            )


def check_intact(state: object) -> Mapping[str, Any]:
    """Refuse a state that is damaged or newer."""
    if isinstance(state, Mapping) and not _KEYS_OF_TORCHDATA.isdisjoint(state):
        raise StateError(
            "torchdata saved this state, and only its StatefulDataLoader can load it; finish the "
            "epoch with that, or leave the state out and begin a new epoch"
        )
    if not isinstance(state, Mapping) or type(state.get("format")) is not int:
        found = (
            "a dict with no format number" if isinstance(state, Mapping) else type(state).__name__
        )
        merge = ", or dw.merge_states of a list" if isinstance(state, list) else ""
        raise StateError(
            f"this is not a loader's state but {found}; pass what state_dict() returned{merge}"
        )
    if state["format"] > FORMAT:
        raise StateError(
            f"the state has format {state['format']}, which is newer than this release's format "
            f"{FORMAT}; upgrade dataworkers"
        )
    try:
        expected = _checksum({key: value for key, value in state.items() if key != "checksum"})
    except TypeError:
        expected = "none"
    if state.get("checksum") != expected:
        raise StateError(
            "the state is damaged: its checksum does not match, so it was truncated or edited; "
            "load another checkpoint"
        )
    return state


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Turn errors in reading a state's fields into `StateError`."""
    try:
        yield
    except StateError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(f"the state is damaged ({error!r}); load another checkpoint") from None


def _checksum(state: Mapping[str, Json]) -> str:
    try:
        text = json.dumps(state, sort_keys=True, separators=(",", ":"), default=_refuse)
    except StateError:
        raise
    except (ValueError, RecursionError):
        raise _too_deep() from None
    progress = state.get("progress")
    ranks = progress.get("ranks") if isinstance(progress, Mapping) else None
    # States that could each be saved can also be merged.
    if len(text) > MOST_BYTES * (len(ranks) if isinstance(ranks, list) else 1):
        raise _too_large()
    return f"{zlib.crc32(text.encode()):08x}"


def _refuse(value: object) -> NoReturn:
    raise _too_large() if value is _LEFT_OUT else TypeError(f"{type(value).__name__} is not JSON")


def _too_large() -> StateError:
    return StateError(
        f"the state is over the limit of {MOST_BYTES >> 20} MiB; have a stream's state_dict() hold "
        "a place in the data rather than rows, or set fewer splits"
    )


def _too_deep() -> StateError:
    return StateError(
        f"the state is nested more than {_MOST_DEPTH} deep, or contains itself; flatten what the "
        "stream's state_dict() returns"
    )


def encode(value: Any) -> Json:
    """Turn a stream's own state into JSON, with tags so that `decode` gives back the same."""
    return _encode(value, 0, [MOST_BYTES])


def _encode(value: Any, depth: int, room: list[int]) -> Json:
    """Encode one value. `room` holds how many more bytes of data could fit in a state."""
    kind, depth = type(value), depth + 1
    if depth > _MOST_DEPTH and isinstance(value, (list, tuple, Mapping)):
        raise _too_deep()
    if kind is Unsaved:
        raise StateError(
            f"the stream's own state_dict() raised {value.reason}; mend it, or remove it so that "
            "the stream is resumed by replay"
        )
    is_array = isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"
    if is_array or kind in (str, bytes):
        room[0] -= value.nbytes if is_array else len(value)
        if room[0] < 0:
            return _LEFT_OUT
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return cast("Json", value)
    if kind is list:
        return [_encode(member, depth, room) for member in value]
    if kind is tuple:
        return {"tuple": [_encode(member, depth, room) for member in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(each, depth, room) for each in pair] for pair in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is float:
        return {"float": repr(value)}
    if is_array:
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.dtype.str, list(value.shape), encode(value.tobytes())]}
    raise StateError(
        f"the stream's state_dict() holds a {kind.__name__}, which JSON cannot; return numbers, "
        "strings, bytes, numeric arrays, and lists, tuples and dicts of them"
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(member) for member in value]
    if not isinstance(value, Mapping):
        return value
    ((tag, content),) = value.items()
    content = decode(content)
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
