"""Holds the series of `SlidingWindows`, and copies stretches of them."""

from __future__ import annotations

import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.memory import Recycler
from dataworkers.formats.problems import File, damaged, name_of

Array = NDArray[Any]
Numbers = NDArray[np.int64]

MAPPED_EXTENSIONS = (".npy", ".bin", ".raw", ".dat")
_MOST_MAPS = 128  # Each map holds a descriptor, of which macOS allows a process 256.
_DIGESTED_STEPS = 64


class JoinedSeries:
    """Series that lie end to end in memory, so that a batch is one gather for each field."""

    def __init__(self, names: Sequence[Any], lengths: Numbers, fields: list[Array]) -> None:
        self.names, self.lengths, self._fields = tuple(names), lengths, fields
        self._firsts = np.cumsum(lengths) - lengths
        # A checksum of every object would take far longer than reading the table did.
        self.digest = checksum(
            [own[:_DIGESTED_STEPS] if own.dtype.hasobject else own for own in fields]
        )

    def steps(self, number: int, start: int, stop: int) -> list[Array]:
        """A copy of one stretch of a series, with an array for each field."""
        first = self._firsts.item(number)
        return [field[first + start : first + stop].copy() for field in self._fields]

    def locate(self, numbers: Numbers, offsets: Numbers) -> Numbers:
        return self._firsts[numbers] + offsets

    def gather(self, rows: Numbers, skip: int, width: int, memory: Recycler) -> list[Array]:
        """For each field, the `width` steps that begin `skip` steps after each located row."""
        return [_windows_at(field[skip:], rows, width) for field in self._fields]


class SeparateSeries:
    """Series that stay where they are: mapped files, mapped arrays, or a lone array."""

    def __init__(
        self, names: Sequence[Any], pieces: Sequence[Array | MappedFile], dtype: np.dtype[Any]
    ) -> None:
        self.names, self._pieces, self._dtype = tuple(names), tuple(pieces), dtype
        self.lengths = np.array([piece.shape[0] for piece in pieces], np.int64)
        self._step_shape = pieces[0].shape[1:]
        weakref.finalize(self, _mapped.cache_clear)
        self.digest = 0
        for number in np.flatnonzero(self.lengths).tolist():
            array = self._array(number)
            spread = array[:: len(array) // _DIGESTED_STEPS + 1] if len(pieces) == 1 else None
            ends = array[:_DIGESTED_STEPS], array[-_DIGESTED_STEPS:]
            self.digest = checksum((*ends, spread), self.digest)

    def _array(self, number: int) -> Array:
        piece = self._pieces[number]
        return _mapped(piece) if isinstance(piece, MappedFile) else piece

    def steps(self, number: int, start: int, stop: int) -> list[Array]:
        return [self._array(number)[start:stop].astype(self._dtype, "C")]

    def locate(self, numbers: Numbers, offsets: Numbers) -> Numbers:
        return np.stack([numbers, offsets], 1)

    def gather(self, rows: Numbers, skip: int, width: int, memory: Recycler) -> list[Array]:
        if len(self._pieces) == 1:
            windows = _windows_at(self._array(0)[skip:], rows[:, 1], width)
            return [windows.astype(self._dtype, copy=False)]
        batch = memory.empty((len(rows), width, *self._step_shape), self._dtype)
        for row, (number, offset) in enumerate(rows.tolist()):
            batch[row] = self._array(number)[offset + skip : offset + skip + width]
        return [batch]


def _windows_at(steps: Array, starts: Numbers, width: int) -> Array:
    shape, strides = (len(steps) - width + 1, width, *steps.shape[1:]), steps.strides
    if steps.flags.c_contiguous and steps.dtype.kind in "biuf":  # This is much the quicker view.
        view = np.ndarray(shape, steps.dtype, steps, 0, (strides[0], *strides))
    else:
        view = as_strided(steps, shape, (strides[0], *strides))
    return np.ascontiguousarray(view[starts])


@dataclass(frozen=True, eq=False)
class MappedFile:
    """Where an array lies in a file. Workers get this, and map the file for themselves."""

    path: str
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0
    strides: tuple[int, ...] | None = None


def mapped_file(file: File, dtype: np.dtype[Any] | None) -> MappedFile:
    """Describe a `.npy` file, or one of raw numbers of `dtype`."""
    name, path = name_of(file), os.path.abspath(os.path.expanduser(file))
    if "://" in name:
        raise ValueError(f"{name} cannot be mapped, as it is not on a disk; copy it to one")
    size = os.path.getsize(path)
    if name.lower().endswith(".npy"):
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise damaged(name, f"NumPy cannot map it ({error})") from error
        return MappedFile(path, size, array.shape, array.dtype, array.offset, array.strides)
    if dtype is None:
        raise ValueError(f'{name} holds raw numbers, so state their type, as in dtype="uint16"')
    if size % dtype.itemsize:
        raise ValueError(
            f"{name} has {size} bytes, which is no whole number of {dtype}; pass the dtype that "
            "it was written with, or copy it again if it is cut short"
        )
    return MappedFile(path, size, (size // dtype.itemsize,), dtype)


@functools.lru_cache(maxsize=_MOST_MAPS)
def _mapped(file: MappedFile) -> Array:
    """The file's array. All sources share the limit, and a map closes with its last view."""
    with open(file.path, "rb", buffering=0) as opened:
        if (size := os.fstat(opened.fileno()).st_size) != file.size:
            raise damaged(file.path, f"it had {file.size} bytes, and now has {size}")
        memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(file.shape, file.dtype, memory, file.offset, file.strides)


def series_of_arrays(
    names: Sequence[Any], pieces: Sequence[Array | MappedFile], dtype: np.dtype[Any] | None
) -> JoinedSeries | SeparateSeries:
    """A series for each piece. They must have one kind of step, after the cast to `dtype`."""
    for name, piece in zip(names, pieces, strict=True):
        own, first = piece.dtype, pieces[0]
        if not piece.shape:
            raise TypeError(f"series {name!r} is a single value, not an array of steps")
        if piece.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"series {name!r} has shape {piece.shape}, but series {names[0]!r} has "
                f"{first.shape}; put time on axis 0, and give all series the same features"
            )
        if dtype is None and own != first.dtype:
            raise TypeError(
                f"series {name!r} holds {own}, but series {names[0]!r} holds {first.dtype}; pass "
                "a dtype for all of them"
            )
        may_round = dtype is not None and dtype.kind == "f" and own.kind in "iuf"
        if dtype is not None and not (may_round or np.can_cast(own, dtype)):
            raise TypeError(f"series {name!r} holds {own}, which dtype={dtype} would change")
    dtype = pieces[0].dtype if dtype is None else dtype
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")  # Frameworks take no other.
    arrays = [piece for piece in pieces if isinstance(piece, np.ndarray) and not _is_mapped(piece)]
    if len(arrays) < max(len(pieces), 2):
        return SeparateSeries(names, pieces, dtype)
    lengths = np.array(list(map(len, arrays)), np.int64)
    return JoinedSeries(names, lengths, [np.concatenate(arrays, dtype=dtype)])


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, (mmap.mmap, memoryview))
