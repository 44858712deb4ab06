"""A checksum of a sample's contents that is the same in every process.

Saved states hold these, so any change here needs a new state format.
"""

from __future__ import annotations

import io
import itertools
import os
import re
import sys
from array import array
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any
from zlib import crc32

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.contents import SEQUENCES, form_of, own_members
from dataworkers.assembly.images import file_of_image
from dataworkers.assembly.kinds import attributes, is_cached_property, is_dense, is_unread_image
from dataworkers.core.libraries import is_kind_of

# A CRC of more bytes than this would cost many times as much as the sample's copy.
_WHOLE_UP_TO = 4096
# So the CRC of a larger array covers only this many of its elements, and this many sums of its
# words. The second number is a prime, so that it is unlikely to divide the length of a row.
_SPREAD, _SUMS = 256, 251
# Inside an object, which may refer to a whole dataset, the search is cut short.
_OBJECT_DEPTH, _OBJECT_MEMBERS, _OBJECT_BYTES = 4, 16, 2**20
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def record_checksum(record: Any, start: int = 0) -> int:
    """Continue a checksum over a record that a source has just given.

    One that contains itself adds nothing, and is refused when it is copied.
    """
    try:
        return checksum(record, start)
    except RecursionError:
        return start


def checksum(value: Any, crc: int = 0, within: int = 0) -> int:
    """Continue `crc` over `value`. `within` counts the levels since the first opaque object."""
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
    if isinstance(value, dict if within else Mapping):
        # The items' checksums are added, since keys that came from a set have another order in
        # each process. The items are listed first, as a worker may be changing the dict.
        items = list(itertools.islice(value.items(), _OBJECT_MEMBERS if within else None))
        deeper = within and within + 1
        total = sum([checksum(member, checksum(key, 0, deeper), deeper) for key, member in items])
        return crc32(b"%x," % total, crc)
    return _of_other(value, crc, within)


def are_alike(one: Any, other: Any) -> bool:
    """Whether two fetches of an item gave the same."""
    return _outline(one) == _outline(other) and checksum(one) == checksum(other)


def _outline(value: Any, depth: int = 0) -> object:
    """Describe what a checksum leaves out: the nests, and each array's shape and dtype."""
    if nest.is_array(value) or isinstance(value, np.generic):
        return np.isscalar(value), tuple(value.shape), str(value.dtype)
    nest.check_depth(depth)
    return [_outline(member, depth + 1) for member in own_members(value) or ()]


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
        # Fields are taken one by one, as the padding between them may hold anything.
        if dtype.names:
            return _of_members([value[name] for name in dtype.names], crc, within)
        if dtype.char in "gG":  # Long doubles have padding too.
            value = value.astype(np.complex128)
        elif dtype.hasobject:
            return _of_members(
                value.flat[: _OBJECT_MEMBERS if within else None].tolist(), crc, within
            )
    if value.nbytes <= _WHOLE_UP_TO:
        return crc32(value.tobytes(), crc)
    spread = value.flat[:: value.size // _SPREAD | 1]
    crc = crc32(spread.tobytes(), crc)
    if within and value.nbytes > _OBJECT_BYTES:
        return crc
    # The sums notice an element that changes or moves, as in a one-hot row.
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    whole = len(data) - len(data) % (8 * _SUMS)
    sums = np.add.reduce(data[:whole].view("<u8").reshape(-1, _SUMS))
    return crc32(data[whole:].data, crc32(sums.data, crc))


def _of_other(value: Any, crc: int, within: int) -> int:
    if isinstance(value, (np.ndarray, np.generic, memoryview, array)):
        return _of_array(np.asarray(value), crc, within)
    match form_of(type(value)):
        case "tensor":
            return checksum(_contents_of_tensor(value), crc, within)
        case "constant":
            return checksum(value.name, crc)  # Only the member of an Enum gets here.
        case "image":
            return checksum((value.size, value.tell(), _contents_of_image(value)), crc, 1)
        case "frame":
            return _of_array((value.iloc[:_SPREAD] if within else value).to_numpy(), crc, within)
        case "jax" | "arrow":
            return checksum(_contents_of_foreign_array(value, within), crc, within)
    if not within and (members := own_members(value)) is not None:
        return _of_members(list(members), crc, within)
    if isinstance(value, (set, frozenset)):
        few = not within or len(value) <= _OBJECT_MEMBERS
        total = sum(checksum(member, 0, within) for member in list(value)) if few else len(value)
        return checksum(total, crc)
    if isinstance(value, SEQUENCES) or is_kind_of(type(value), "sqlite3", "Row"):
        return _of_members(list(value), crc, within)
    if isinstance(value, io.IOBase):
        return checksum(_contents_of_file(value), crc, within)
    is_code = isinstance(value, (type, ModuleType, FunctionType))
    return crc if is_code else _of_object(value, crc, within)


def _of_object(value: Any, crc: int, within: int) -> int:
    """Continue `crc` over an object's own data.

    Other objects in it count only if it has no such data, as one may be a reader that all samples
    share.
    """
    kind: Any = type(value)
    if _is_described_by_repr(value):
        try:
            return checksum(_ADDRESS.sub("", repr(value)), crc)
        except Exception:
            return crc
    state = {
        name: held
        for name, held in attributes(value).items()
        if "cache" not in name and not is_cached_property(kind, name)
    }
    data = {name: held for name, held in state.items() if not _is_reference(held)}
    only_wraps = all(held is None for held in data.values())
    for name, held in sorted((state if only_wraps else data).items()):
        crc = checksum(held, checksum(name, crc), within + 1)
    return crc


def _is_described_by_repr(value: Any) -> bool:
    """Whether its `repr` shows all that it holds, as that of a path, a date or a Decimal does."""
    kind: Any = type(value)
    if kind.__repr__ is object.__repr__:
        return False
    state = attributes(value)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not state or (is_standard and all(name.startswith("_") for name in state))


def _is_reference(value: Any) -> bool:
    is_data = form_of(type(value)) in ("constant", "array", "tensor", "image", "frame", "jax")
    if is_data or isinstance(value, (list, tuple, dict, io.IOBase)):
        return False
    return bool(attributes(value)) and not _is_described_by_repr(value)


def _contents_of_foreign_array(value: Any, within: int) -> Any:
    """The values of a JAX or Arrow array. Its `repr` will not do, as that omits the middle."""
    try:
        if form_of(type(value)) == "jax":
            return np.asarray(value)
        value = value.slice(0, _SPREAD) if within else value
        return list(map(np.asarray, getattr(value, "columns", [value])))
    except Exception:
        # A random key cannot be read, nor an array that is spread over several hosts.
        return None


def _contents_of_file(file: Any) -> Any:
    """What tells a file from others, read without moving its position."""
    try:
        if isinstance(file, (io.BytesIO, io.StringIO)):
            return file.getvalue()
        return os.fstat(file.fileno()).st_size, os.pread(file.fileno(), _WHOLE_UP_TO, 0)
    except Exception:  # It is closed, or is a member of an archive.
        name = getattr(file, "name", None)
        return os.path.basename(name) if isinstance(name, str) else None


def _contents_of_tensor(tensor: Any) -> Any:
    if not is_dense(tensor):
        return tensor.numel()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    try:
        return tensor.numpy(force=True)
    except TypeError:  # NumPy lacks its dtype.
        return tensor.to(sys.modules["torch"].float32).numpy(force=True)
    except (RuntimeError, NotImplementedError):  # It has no data that can be read.
        return tensor.numel()


def _contents_of_image(image: Any) -> Any:
    if not is_unread_image(image):
        return image.resize((16, 16), 0).tobytes() if image.width * image.height else b""
    return _contents_of_file(file_of_image(image))  # Decoding is left to the workers.
