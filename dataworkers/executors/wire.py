"""Pickling between a loader and its workers, with large buffers kept apart."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import traceback
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.copies import is_known_by_identity
from dataworkers.core.functions import CACHED_FUNCTION
from dataworkers.core.libraries import is_kind_of
from dataworkers.core.results import Batch, Failure, add_note
from dataworkers.errors import WorkerError
from dataworkers.executors import arrays, variables
from dataworkers.executors.arrays import LARGE
from dataworkers.executors.small_batches import reduce_batches
from dataworkers.indexed.fetching import FetchBatches
from dataworkers.work.batches import Batches

# Classes of a script or notebook go to a worker by value. They come back by the number they had
# here, as another copy would overwrite the methods of the original.
_sent: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received: dict[type, int] = {}
_REBUILD_ARRAY = np.zeros(1).__reduce_ex__(5)[0]
# For a small batch, asking how to pickle these would cost as much as pickling them.
_IN_EVERY_MESSAGE = frozenset(map(id, [FetchBatches, Batch, range, np.dtype, _REBUILD_ARRAY]))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a message, and collects the large buffers that are to travel beside it."""

    for_workers = False
    keeps_identities = False  # by refusing an object whose copy would not be equal to it

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.classes: dict[int, type] = {}
        self.buffers: list[memoryview] = []
        buffers = self.buffers  # A closure over `self` would make a cycle that holds a batch.

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) >= LARGE:
                buffers.append(view)
            return len(view) < LARGE

        super().__init__(self.file, 5, in_band)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in _IN_EVERY_MESSAGE or id(kind) in _IN_EVERY_MESSAGE:
            return NotImplemented
        if self.keeps_identities and is_known_by_identity(kind):
            raise pickle.PicklingError(f"your code tells one {kind.__name__} from its copy")
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        if kind is Batches:
            return reduce_batches(value)
        if kind is Failure:
            return _reduce_failure(value, type(self))
        if nest.is_tensor(value):
            return arrays.reduce_tensor(value)
        if is_kind_of(kind, "PIL.ImageFile", "ImageFile"):
            return arrays.reduce_image(value)
        if kind.__name__ == "ImagingCore":
            return arrays.reduce_pixels(value)
        return self._reduce_code(value)

    def _reduce_code(self, value: Any) -> Any:
        if isinstance(value, type) and value in _received and not self.for_workers:
            return _own_class, (_received[value],)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[_received.get(value, id(value))] = value
        return reduced

    def _reduce_array(self, array: Any) -> Any:
        return arrays.reduce_array(array)


class SharedClassPickler(Pickler):
    """Pickles between processes that share their classes, by a fork or by importing one script."""

    def _reduce_code(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)) and _look_up(value) is value:
            return NotImplemented
        if isinstance(value, type) and value.__module__ != "builtins":
            return _inherited_class, (id(value), value.__qualname__, _by_value(value))
        # Here no class was sent by number.
        return cloudpickle.Pickler.reducer_override(self, value)

    def _reduce_array(self, array: Any) -> Any:
        if type(array) is np.ndarray and not array.flags.writeable and array.dtype.isnative:
            # It must arrive writable, as it would from torch's workers.
            return array.copy("K").__reduce_ex__(5)
        return super()._reduce_array(array)


@functools.cache
def _by_value(kind: type) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(kind))
    except Exception:  # That matters only if the other process does not have the class.
        return None


@functools.cache
def _inherited_class(address: int, name: str, by_value: bytes | None) -> type:
    """Find a class that has no name to import it by, or else unpickle it from `by_value`.

    A class that preceded the fork has the same address in both processes.
    """
    pending: list[type] = [object]
    for kind in pending:
        if id(kind) == address and kind.__qualname__ == name:
            return kind
        children: list[type] = type.__subclasses__(kind)
        pending += [child for child in children if child.__base__ is kind]
    if by_value is None:
        raise pickle.UnpicklingError(f"the class {name} was made after the fork, and is unknown")
    found: type = pickle.loads(by_value)
    return found


class CodePickler(Pickler):
    """Pickles the user's objects. Files stay files, and a loader among them stays behind."""

    for_workers = True

    def __init__(self) -> None:
        super().__init__()
        self._arrays = arrays.SourceArrays()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if is_kind_of(kind, "dataworkers", "Loader"):
            return _AbsentLoader, ()
        if kind is ContextVar:
            return variables.reduce(value)
        if kind is CACHED_FUNCTION and not _can_be_imported(value):
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)

    def _reduce_array(self, array: Any) -> Any:
        return self._arrays.reduce(array)


def _can_be_imported(function: Any) -> bool:
    """Whether a worker can import it by name, as cloudpickle decides for plain functions."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ not in by_value and _look_up(function) is function


def _look_up(named: Any) -> Any:
    """What the module and name of a function or class lead to."""
    found: Any = sys.modules.get(named.__module__)
    for name in getattr(named, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _AbsentLoader:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a worker cannot use {name} of a Loader in another process")


def dumps(
    value: Any, kind: type[Pickler] = Pickler, keeps_identities: bool = False
) -> tuple[bytes, list[memoryview]]:
    pickler = kind()
    pickler.keeps_identities = keeps_identities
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


def _reduce_failure(failure: Failure, kind: type[Pickler]) -> Any:
    error = failure.error
    text = "".join(traceback.format_exception(type(error), error, failure.traceback)).rstrip()
    try:
        pickled = dumps(error, kind)
        copy = (pickled[0], [bytearray(buffer) for buffer in pickled[1]])
    except Exception:
        copy = None
    return _rebuild_failure, (copy, failure.summary or repr(error), text, failure.where)


def _rebuild_failure(copy: Any, summary: str, text: str, where: str) -> Failure:
    try:
        error = loads(*copy)
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        error = WorkerError(f"{where} raised {summary}, which cannot be rebuilt in this process")
    add_note(error, f"In the worker's process:\n{text}")
    return Failure(error, None, where, summary=summary, in_process=True)
