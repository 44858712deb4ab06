"""A checksum of a sample's contents that is the same in every process.

Saved states hold these, so any change here needs a new state format.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any
from zlib import crc32

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.kinds import attributes, is_dense, is_kind_of, is_unread_image

_WHOLE_UP_TO = 4096  # bytes; for more, a CRC would cost many times as much as the sample's copy
_SPREAD = 256  # how many of a larger array's elements go into the CRC
# Inside an object, which may refer to a whole dataset, the search is cut short.
_OBJECT_DEPTH, _OBJECT_MEMBERS = 4, 16
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def checksum(value: Any, crc: int = 0, within: int = 0) -> int:
    """`crc`, continued over `value`. `within` counts the levels since the first opaque object."""
    kind = type(value)
    if kind is np.ndarray:
        return _of_array(value, crc, within)
    if kind is int:
        return crc32(b"%x," % value, crc)
    if kind is str:
        return crc32(value.encode("utf-8", "surrogatepass") + b",", crc)
    if kind is bytes or kind is bytearray:
        return _of_array(np.frombuffer(value, np.uint8), crc, within)
    if kind is float or kind is bool or value is None:
        return crc32(b"%r," % value, crc)
    if within > _OBJECT_DEPTH:
        return crc
    if kind is tuple or kind is list:
        return _of_members(value, crc, within)
    if isinstance(value, Mapping):
        # A sum, since keys that came from a set have another order in each process.
        items = itertools.islice(value.items(), _OBJECT_MEMBERS if within else None)
        deeper = within and within + 1
        total = sum([checksum(member, checksum(key, 0, deeper), deeper) for key, member in items])
        return crc32(b"%x," % total, crc)
    return _of_other(value, crc, within)


def _of_members(values: Sequence[Any], crc: int, within: int) -> int:
    if within:
        values, within = values[:_OBJECT_MEMBERS], within + 1
    if len(values) > 4 and type(values[0]) in (int, float):
        try:
            return crc32(array("q" if type(values[0]) is int else "d", values), crc)
        except (TypeError, ValueError, OverflowError):
            pass
    for member in values:
        crc = checksum(member, crc, within)
    return crc


def _of_array(value: Any, crc: int, within: int) -> int:
    dtype = value.dtype
    if dtype.kind not in "biuUSmM" and dtype.char not in "efdFD":
        if dtype.names:  # field by field, as the padding between them holds anything
            return _of_members([value[name] for name in dtype.names], crc, within)
        if dtype.char in "gG":  # these have padding too
            value = value.astype(np.complex128)
        elif dtype.hasobject:
            return _of_members(
                value.flat[: _OBJECT_MEMBERS if within else None].tolist(), crc, within
            )
    if value.nbytes <= _WHOLE_UP_TO:
        return crc32(value.tobytes(), crc)
    spread = value.flat[:: value.size // _SPREAD | 1]
    crc = crc32(spread.tobytes(), crc)
    if within:
        return crc
    # The sum notices a change to any element, and the spread notices another arrangement.
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    whole_words = len(data) // 8 * 8
    total = int(data[:whole_words].view("<u8").sum())
    return crc32(b"%x," % total + data[whole_words:].tobytes(), crc)


def _of_other(value: Any, crc: int, within: int) -> int:
    kind: Any = type(value)
    if isinstance(value, (np.ndarray, np.generic, memoryview, array)):
        return _of_array(np.asarray(value), crc, within)
    if nest.is_tensor(value):
        return checksum(_contents_of_tensor(value), crc, within)
    if (inside := nest.members(value)) is not None:
        return _of_members(inside[1], crc, within)
    if isinstance(value, (set, frozenset)):
        few = not within or len(value) <= _OBJECT_MEMBERS
        return checksum(sum(checksum(m, 0, within) for m in value) if few else len(value), crc)
    if isinstance(value, (list, tuple, deque)) or is_kind_of(kind, "sqlite3", "Row"):
        return _of_members(list(value), crc, within)
    if is_kind_of(kind, "PIL.Image", "Image"):
        return checksum((value.size, _contents_of_image(value)), crc)
    if is_kind_of(kind, "pandas", "DataFrame", "Series"):
        return _of_array(value.to_numpy(), crc, within)
    if isinstance(value, (type, ModuleType, FunctionType)):
        return crc
    state = attributes(value)
    public = {name: held for name, held in state.items() if not name.startswith("_")}
    if not public and kind.__repr__ is not object.__repr__:  # such as a path, a date or a Decimal
        return checksum(_ADDRESS.sub("", repr(value)), crc)
    return checksum(dict(sorted((public or state).items())), crc, within + 1)


def _contents_of_tensor(tensor: Any) -> Any:
    if not is_dense(tensor):
        return tensor.numel()
    try:
        return tensor.numpy(force=True)
    except TypeError:  # of a dtype that NumPy lacks
        return tensor.to(sys.modules["torch"].float32).numpy(force=True)
    except (RuntimeError, NotImplementedError):  # it has no data that can be read
        return tensor.numel()


def _contents_of_image(image: Any) -> Any:
    if not is_unread_image(image):
        return image.resize((16, 16), 0).tobytes() if image.width * image.height else b""
    # Decoding is left to the workers.
    encoded = getattr(image.fp, "getvalue", None)
    return encoded() if encoded else os.path.basename(os.fsdecode(image.filename or ""))
