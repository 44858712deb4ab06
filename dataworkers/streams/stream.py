"""Things that are iterated once an epoch: a source of samples, a sampler or a `batching`."""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from dataworkers.core.results import Abandoned
from dataworkers.environment.seeding import OwnDraws
from dataworkers.environment.settings import Isolation
from dataworkers.errors import StateError
from dataworkers.hazards.epochs import StreamEpochs
from dataworkers.hazards.fingerprint import StreamCheck

log = logging.getLogger("dataworkers")

END = object()


def _closed() -> NoReturn:
    """Stand for a closed generator's next item, as its silent end would lose the other rows."""
    raise RuntimeError("the generator was closed before its end; begin the epoch again")


class Iteration:
    """One pass's iterator. A generator's clean-up runs within the settings that it had."""

    def __init__(self, iterator: Iterator[Any], isolation: Isolation, run: int) -> None:
        self.iterator, self.run = iterator, run
        self.check: StreamCheck | None = None
        self._isolation = isolation

    def note(self, item: Any) -> None:
        """Add an item, or finally `END`, to what is compared with the other ranks."""
        if self.check is not None and item is END:
            self.check.end()
            self.check = None
        elif self.check is not None:
            self.check.add(item)

    def close(self, even_if_shared: bool = False) -> None:
        """End a generator, unless the user holds it too and may go on with it."""
        if inspect.isgenerator(self.iterator) and not self.iterator.gi_running:
            generator, unshared, self.iterator = self.iterator, object(), iter(_closed, END)
            if even_if_shared or sys.getrefcount(generator) <= sys.getrefcount(unshared):
                try:
                    self._isolation.run(generator.close)
                except Exception as error:
                    if not is_about_threads(error):  # After a stop, its own thread has gone.
                        log.exception("closing an unfinished generator failed")

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            if not sys.is_finalizing():  # By then the modules that it needs may be gone.
                self.close()


class Stream:
    """The user's iterable or generator function. `role` is what they passed it as."""

    def __init__(
        self, origin: Any, role: str = "source", gives_rows: Callable[[Any], bool] = lambda _: False
    ) -> None:
        """`gives_rows` says whether the rows of a table that it yields are the samples."""
        self.gives_rows = gives_rows
        self.origin = origin
        self.role = role
        self.is_function = not hasattr(origin, "__iter__") and callable(origin)
        self.one_shot = isinstance(origin, Iterator)
        self.used_up = False  # whether it can no longer be read from its start
        self.resting_at: object = None  # the edge between epochs that it was last read up to
        # Gives the seed of an epoch's global draws, if the loop's thread reads it.
        self.draw_key: Callable[[int], bytes] | None = None
        self.turn = threading.RLock()  # for epochs that read the same object
        self._latest: Iteration | None = None
        self.epochs = StreamEpochs(origin)
        self.is_compared = False  # with those of other ranks
        self.checks: dict[int, StreamCheck] = {}  # of the latest passes, by epoch

    def isolation(self, epoch: int, on_workers: bool) -> Isolation:
        """Make the settings and random draws of one pass."""
        draws = None if self.draw_key is None else OwnDraws(self.draw_key(epoch))
        return Isolation(on_workers, draws)

    def close(self) -> None:
        """End an abandoned pass, whose clean-up may touch the object that is about to be reused."""
        self._close(self._latest)

    def _close(self, iteration: Iteration | None) -> None:
        if iteration is not None and iteration.iterator is not self.origin:
            iteration.close(even_if_shared=not self.is_function)

    def let_go(self) -> Callable[[], None] | None:
        """Leave the latest pass to the thread that is stuck in it. The result closes it."""
        latest, self._latest = self._latest, None
        return None if latest is None else latest.close

    def open(
        self, run: int, epoch: int, isolation: Isolation, state: Any
    ) -> tuple[Iteration, bool]:
        """A pass for `epoch`, moved to `state` if given, and whether its iterator is a used one.

        `run` rises with each run through an epoch, as the reader of one that was left may be late.
        """
        origin, previous = self.origin, self._check_is_newest(run)
        self._close(previous)
        self.epochs.begin(epoch)
        if state is not None and has_state(origin):
            origin.load_state_dict(state)
        made = origin() if self.is_function else origin
        if not isinstance(made, Iterable) and not hasattr(made, "__getitem__"):
            raise TypeError(
                f"the {self.role} function returned {type(made).__name__}, which is not iterable; "
                "yield the samples, or wrap a function that returns chunks in dw.Fetcher"
            )
        iterator = iter(made)
        # An object that is its own iterator may have reset itself just now.
        if state is not None and (iterator is origin or not has_state(origin)):
            if not has_state(iterator):
                raise StateError(
                    "the state was saved from a stream with its own state_dict and "
                    "load_state_dict, and this one has none; resume from the same kind of stream"
                )
            iterator.load_state_dict(state)
        iteration = Iteration(iterator, isolation, run)
        self._check_is_newest(run)  # The user's function may have taken long.
        self._latest = iteration
        if self.is_compared and state is None:
            iteration.check = StreamCheck(self.role)
            self.checks = dict(list(self.checks.items())[-1:]) | {epoch: iteration.check}
        spent = (
            inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == "GEN_CLOSED"
        )
        again = previous is not None and iterator is previous.iterator and state is None
        return iteration, spent or again

    def _check_is_newest(self, run: int) -> Iteration | None:
        """Return the latest pass, unless a later run has opened it."""
        if (latest := self._latest) is not None and latest.run > run:
            raise Abandoned
        return latest

    def exhausted_error(self) -> RuntimeError:
        fix = "a generator function" if self.role == "source" else "a list or other re-iterable"
        return RuntimeError(
            f"the {self.role} is an iterator that an earlier epoch used up; to read it again, "
            f"pass {fix} in its place"
        )


def is_about_threads(error: BaseException) -> bool:
    """Whether an error mentions threads, as that of SQLite does on any but the opening thread."""
    if isinstance(error, OSError):  # The word would be from a file's name.
        return False
    return re.search(r"\bthreads?\b", str(error), re.IGNORECASE) is not None


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
