"""Pickling between a loader and its workers, with large buffers kept apart."""

from __future__ import annotations

import bisect
import functools
import io
import os
import pickle
import traceback
import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from dataworkers.assembly import nest
from dataworkers.errors import WorkerError
from dataworkers.messages import Failure

LARGE = 2**16  # bytes, from which a buffer travels outside the pickle

# Classes of a script or notebook go to a worker by value. They come back by the number they had
# here, as another copy would overwrite the methods of the original.
_sent: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received: dict[type, int] = {}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    for_workers = False

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.classes: dict[int, type] = {}
        self.buffers: list[memoryview] = []
        buffers = self.buffers  # not self, which would make a cycle that holds a batch

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) >= LARGE:
                buffers.append(view)
            return len(view) < LARGE

        super().__init__(self.file, 5, in_band)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_array(value)
        if kind is Failure:
            return _reduce_failure(value)
        if nest.is_tensor(value):
            return _reduce_tensor(value)
        if isinstance(value, type) and value in _received and not self.for_workers:
            return _own_class, (_received[value],)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[_received.get(value, id(value))] = value
        return reduced

    def _reduce_array(self, array: Any) -> Any:
        if array.nbytes >= LARGE and not (array.flags.forc or array.dtype.hasobject):
            return np.ascontiguousarray(array).__reduce_ex__(5)
        return NotImplemented


class RecipePickler(_Pickler):
    """For the user's objects: files stay files, and a loader among them stays behind."""

    for_workers = True

    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__ == "dataworkers.loader" and type(value).__name__ == "Loader":
            return _AbsentLoader, ()
        return super().reducer_override(value)

    def _reduce_array(self, array: Any) -> Any:
        root = array
        while hasattr(getattr(root, "base", None), "__array_interface__"):
            root = root.base
        layout = (array.shape, array.dtype, array.strides)
        if array.size and isinstance(root, np.memmap) and (path := self._file_of(root)):
            return _map_again, (path, root.offset + array.ctypes.data - root.ctypes.data, *layout)
        if array.nbytes >= LARGE and not array.dtype.hasobject:
            span, start = _span(array)
            if len(span) < array.nbytes:  # rows that overlap, such as sliding windows
                return _view, (span, start, *layout)
        if type(array) is np.memmap:
            return np.asarray, (np.asarray(array),)
        return super()._reduce_array(array)

    def _file_of(self, root: Any) -> str | None:
        """The path by which a worker can map the same bytes, if there is one."""
        if root.base is None or root.mode == "c" or not root.filename:
            return None
        path: str = os.path.realpath(root.filename)
        if not os.path.exists(path):
            return None
        # The file at that path may have been replaced since it was mapped.
        below = bisect.bisect_right(self._mappings, root.ctypes.data, key=lambda entry: entry[0])
        return path if not below or self._mappings[below - 1][1] == path else None

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, str]]:
        """Where each of this process's mappings starts, and its file, if the system says."""
        try:
            with open("/proc/self/maps", errors="surrogateescape") as lines:
                return [(int(n.split("-")[0], 16), n[:-1].split(maxsplit=5)[-1]) for n in lines]
        except OSError:
            return []


def _span(array: Any) -> tuple[Any, int]:
    """The bytes from an array's lowest element to its highest, and where its first one lies."""
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    start = -sum(reach for reach in reaches if reach < 0)
    interface = {
        "version": 3,
        "typestr": "|u1",
        "shape": (sum(map(abs, reaches)) + array.itemsize,),
        "data": (array.ctypes.data - start, not array.flags.writeable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)), start


def _view(memory: Any, start: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, memory, start, strides)


class _AbsentLoader:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a worker cannot use {name} of a Loader in another process")


@functools.cache
def _mapping(path: str, version: object) -> Any:
    return np.memmap(path, np.uint8, "r")


def _map_again(path: str, *layout: Any) -> Any:
    status = os.stat(path)
    whole = _mapping(path, (status.st_ino, status.st_size))  # one for all the views of a file
    return _view(whole, *layout)


def dumps(value: Any, kind: type[_Pickler] = _Pickler) -> tuple[bytes, list[memoryview]]:
    pickler = kind()
    pickler.dump(value)
    _sent.update(pickler.classes)
    pickler.dump(dict(pickler.classes))
    return pickler.file.getvalue(), pickler.buffers


def loads(payload: Any, buffers: Iterable[Any], on_worker: bool = False) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(payload), buffers=buffers)
    value = unpickler.load()
    if on_worker:
        _received.update({kind: number for number, kind in unpickler.load().items()})
    return value


def _own_class(number: int) -> type:
    return _sent[number]


def _reduce_tensor(tensor: Any) -> Any:
    """As an array where possible: torch's own pickle is slow, and copies a view's whole storage."""
    if type(tensor).__name__ == "Tensor":
        try:
            return _tensor, (tensor.numpy(),)
        except (TypeError, RuntimeError):  # on a device, in a graph, or of a dtype NumPy lacks
            pass
    return NotImplemented


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


def _reduce_failure(failure: Failure) -> Any:
    error = failure.error
    text = "".join(traceback.format_exception(type(error), error, failure.traceback)).rstrip()
    try:
        pickled = dumps(error)
        copy = (pickled[0], [bytearray(buffer) for buffer in pickled[1]])
    except Exception:
        copy = None
    return _rebuild_failure, (copy, repr(error), text, failure.where)


def _rebuild_failure(copy: Any, summary: str, text: str, where: str) -> Failure:
    try:
        error = loads(*copy)
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        error = WorkerError(f"{where} raised {summary}, which cannot be rebuilt in this process")
    vars(error).setdefault("__notes__", []).append(f"In the worker's process:\n{text}")
    return Failure(error, None, where)
