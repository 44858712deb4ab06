"""Starts and stops several sources together."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from dataworkers.core.checks import seconds
from dataworkers.engine import lifetime
from dataworkers.loader import Loader, controller_of
from dataworkers.nets.net import Net
from dataworkers.stats import Stats


class Member:
    """A source that a coordinator owns. Only one that feeds a model has a `loader`."""

    def __init__(self, name: str, loader: Loader | None) -> None:
        self.name = name
        self.loader = loader

    def prepare(self) -> None:
        """Do any setup. The coordinator calls this on every member before it starts any."""

    def start(self) -> None:
        if self.loader is not None:
            self.loader.start()

    def halt(self) -> None:
        if self.loader is not None:
            controller_of(self.loader).halt()

    def wait(self, deadline: float) -> bool:
        return self.loader is None or controller_of(self.loader).wait(deadline)

    def get_worker_ids(self) -> list[int]:
        return []

    def redirect(self, namescope: str | None, net: Net, batch_size: int) -> None:
        raise ValueError(
            f"{self.name!r} was not made by init_data_input_workers; assign its batch_size, and "
            "call net.dequeue(loader, names)"
        )


class Coordinator:
    """Owns sources by name. One source's failure or stop leaves the others running."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._members: dict[str, Member] = {}
        _all_coordinators.add(self)

    def add(self, loader: Loader) -> Loader:
        """Own `loader` until it is stopped through this coordinator, and return it."""
        if not isinstance(loader, Loader):
            raise TypeError(f"a coordinator owns a dw.Loader, not {type(loader).__name__}")
        name = loader.name
        with self._lock:
            if self._members.setdefault(name, Member(name, loader)).loader is not loader:
                raise ValueError(
                    f"this coordinator already owns a source named {name!r}; give the new one "
                    "another name, or call stop_coordinator on the old one"
                )
        return loader

    def start(self) -> None:
        """Start the owned sources that are not running yet."""
        members = self._owned()
        for member in members:
            member.prepare()
        for member in members:
            member.start()

    def stop(self, timeout: float | None = 5.0) -> bool:
        """Stop and forget every source. Returns whether all workers ended within `timeout`."""
        return self._stop(None, timeout)

    def stop_coordinator(self, name: str, timeout: float | None = 5.0) -> bool:
        """Stop and forget one source, which frees its name."""
        known = [source.name for source in self._sources()]
        if name not in known:
            raise KeyError(f"there is no source named {name!r} to stop; there are {known}")
        return self._stop(name, timeout)

    def _stop(self, name: str | None, timeout: float | None) -> bool:
        patience = seconds("timeout", timeout)
        with self._lock:
            sources = [source for source in self._sources() if name in (None, source.name)]
            for source in sources:
                self._members.pop(source.name, None)
        return lifetime.stop_all(sources, patience)

    def stats(self) -> dict[str, Stats]:
        """Each source's stats by name. Loaders that share a name get "#2", "#3" and so on."""
        snapshots = [member.loader.stats() for member in self._owned() if member.loader]
        by_name: dict[str, Stats] = {}
        for snapshot in snapshots + [other.stats() for other in self._others()]:
            name, count = snapshot.name, 1
            while name in by_name:
                count += 1
                name = f"{snapshot.name}#{count}"
            by_name[name] = snapshot
        return by_name

    def get_worker_ids(self) -> list[int]:
        """The ids that `init_data_input_workers` gave to the workers of its sources."""
        return sorted(number for member in self._owned() for number in member.get_worker_ids())

    def reset_data_input(self, namescope: str | None, name: str, net: Any, batch_size: int) -> None:
        """Change the batch size of source `name` in `namescope`, and add its queue op to `net`."""
        members = {member.name: member for member in self._owned()}
        if name not in members:
            raise KeyError(f"there is no source named {name!r}; there are {list(members)}")
        members[name].redirect(namescope, net_of(net), batch_size)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _owned(self) -> list[Member]:
        with self._lock:
            return list(self._members.values())

    def _others(self) -> list[lifetime.Tracked]:
        """List the running loaders that this coordinator knows without owning them."""
        return []

    def _sources(self) -> list[Member | lifetime.Tracked]:
        return [*self._owned(), *self._others()]


class GlobalCoordinator(Coordinator):
    """A coordinator that also stops and reports the running loaders that it does not own."""

    def _others(self) -> list[lifetime.Tracked]:
        owned = [controller_of(member.loader) for member in self._owned() if member.loader]
        return [other for other in lifetime.running() if other not in owned]


@contextmanager
def member_named(
    coordinator: Coordinator, name: str, make: Callable[[], Member]
) -> Iterator[Member]:
    """Give the member of this name, which `make` makes if there is none.

    No member is added or stopped within the block.
    """
    with coordinator._lock:
        if name not in coordinator._members:
            coordinator._members[name] = make()
        yield coordinator._members[name]


def net_of(net: Any) -> Net:
    """The net itself, or the one that a model helper holds."""
    found = getattr(net, "net", net)
    if not isinstance(found, Net):
        raise TypeError(f"net must be a dw.Net, or hold one as .net, not {type(net).__name__}")
    return found


def _unlock_in_child() -> None:
    for coordinator in list(_all_coordinators):
        coordinator._lock = threading.RLock()


_all_coordinators: weakref.WeakSet[Coordinator] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)

global_coordinator: Coordinator = GlobalCoordinator()
"""Also knows every running loader, without keeping it alive."""
