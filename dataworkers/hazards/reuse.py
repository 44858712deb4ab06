"""Warns of a source that gives the same memory twice, where no copy can protect the rows."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.copies import is_copied, is_known_by_identity
from dataworkers.assembly.kinds import attributes, is_dense
from dataworkers.core.scope import Scope
from dataworkers.hazards.alerts import Alerts

_MOST_NOTED = 64
_SIGHTINGS_TO_TRUST = 3


@dataclass(slots=True)
class _Noted:
    reference: weakref.ref[Any]
    contents: Any
    worker_id: int
    epoch: int
    sightings: int = 0


class ReuseWatch:
    """Each worker shows it the first samples that it gets. Workers share it without a lock.

    There are two cases. An array is copied as soon as it is given, which is too late if another
    thread refills it. An object of an unknown class is never copied.
    """

    def __init__(self, alerts: Alerts) -> None:
        self._alerts = alerts
        self._arrays: dict[tuple[int, int, int], _Noted] = {}
        self._objects: dict[int, _Noted] = {}
        self._objects_to_note = _MOST_NOTED
        self._records: dict[int, list[tuple[Any, dict[str, int]]]] = {}  # by worker, before `map`

    def look(self, sample: Any, scope: Scope, from_source: bool = True) -> None:
        self._look_at_records(sample, scope, from_source)
        for field in _fields(sample):
            if nest.is_array(field):
                self._look_at_array(field, scope)
            elif type(field) is CoroutineType:
                self._alerts.warn(
                    "coroutine",
                    f"{scope.describe()} gave a coroutine, which nothing here awaits. Write the "
                    "__getitem__, map or function that returns it with `async def`",
                )
            elif from_source and not is_copied(type(field)):
                self._look_at_object(field, scope)
        # An object may not come again before the next epoch.
        if scope.samples_to_show > 1 or not self._objects:
            scope.samples_to_show = max(scope.samples_to_show - 1, 0)

    def _look_at_records(self, sample: Any, scope: Scope, from_source: bool) -> None:
        """`map` gets these as they are, so they are compared before and after it."""
        earlier = self._records.pop(scope.worker_id, [])
        if from_source:
            records = [f for f in _fields(sample) if is_known_by_identity(type(f))]
            if records and scope.samples_to_show > 1:
                self._records[scope.worker_id] = [(r, _contents(r)) for r in records]
            return
        for record, contents in earlier:
            if not contents.items() <= _contents(record).items():
                self._alerts.warn(
                    "record",
                    f"map changed a {type(record).__name__} of the source, so rows may be wrong "
                    "when it comes again. A dataclass with eq=False is not copied for map, as it "
                    "may be a key of a dict; leave out eq=False, or return a new one",
                )

    def _look_at_array(self, array: Any, scope: Scope) -> None:
        if isinstance(array, np.ndarray):
            owner = array.base if isinstance(array.base, np.ndarray) else array
            address = array.__array_interface__["data"][0]
        elif is_dense(array) and array.is_cpu:
            owner, address = array if array._base is None else array._base, array.data_ptr()
        else:
            return
        key = (id(owner), address, array.nbytes)
        contents = checksum(array, within=1)
        earlier = self._arrays.get(key)
        if earlier is None or earlier.reference() is not owner:
            if earlier is not None or len(self._arrays) < 16 * _MOST_NOTED:
                self._arrays[key] = _Noted(
                    weakref.ref(owner), contents, scope.worker_id, scope.epoch
                )
        elif (
            earlier.worker_id != scope.worker_id
            and earlier.epoch == scope.epoch
            and earlier.contents != contents
        ):
            self._alerts.warn(
                "buffer",
                f"{scope.describe()} refilled an array that another worker thread was given too, "
                f"so rows may be wrong. Return a new array each time. {self._alerts.remedies}",
            )

    def _look_at_object(self, value: Any, scope: Scope) -> None:
        key, objects = id(value), self._objects
        earlier = objects.get(key)
        if earlier is None:
            if self._objects_to_note > 0 and (contents := _contents(value)):
                self._objects_to_note -= 1
                with contextlib.suppress(TypeError):  # its class has slots, and no weak references
                    reference = weakref.ref(value, lambda _: objects.pop(key, None))
                    objects[key] = _Noted(reference, contents, scope.worker_id, scope.epoch)
        elif not earlier.contents.items() <= _contents(value).items():
            objects.clear()
            self._objects_to_note = 0
            self._alerts.warn(
                "object",
                f"the source gave the same {type(value).__name__} again, with other contents. "
                "Objects of unknown classes are not copied, so rows may be wrong if the source "
                "refills it, or if map, collate or your loop changes it. Make it a dataclass or a "
                "dict, which are copied, or give a new one each time",
            )
        else:
            earlier.sightings += 1
            if earlier.sightings >= _SIGHTINGS_TO_TRUST:
                objects.pop(key, None)


def _fields(value: Any, depth: int = 4) -> Iterator[Any]:
    """Only the nests that can be read without running the user's code are entered."""
    if isinstance(value, (dict, list, tuple)):
        members = list(dict.values(value)) if isinstance(value, dict) else value
        for member in members[:8] if depth else ():
            yield from _fields(member, depth - 1)
    elif nest.is_nest_class(type(value)):
        if is_known_by_identity(type(value)):
            yield value
        yield from _fields(attributes(value), depth)
    else:
        yield value


def _contents(value: Any) -> dict[str, int]:
    """What is private or None is left out, as objects fill in their caches."""
    return {
        name: checksum(held, within=1)
        for name, held in attributes(value).items()
        if held is not None and not name.startswith("_") and not nest.is_cyclic(held)
    }
