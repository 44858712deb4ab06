"""How a sampler or a worker's dataset is brought back to where it was.

A `Mark` is a snapshot, and the reads since. If the object's own state holds its place in the data,
there is a snapshot at each read. If not, there is one at the start of each pass, which is replayed.
"""

from __future__ import annotations

import abc
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dataworkers.errors import StateError
from dataworkers.streams.stream import has_state
from dataworkers.torch.data import generators, streams
from dataworkers.torch.data.generators import Draws, Generators

log = logging.getLogger("dataworkers")

END = object()


class Snapshot(NamedTuple):
    """The states of some user objects and of their generators, at one moment."""

    draws: Draws
    own: bytes | None = None  # the states of the objects and of their iterator, as a pickled list
    in_pass: bool = False  # whether it marks a place in a pass, and not the time between two
    at_first_read: Draws | None = None  # the generators as the latest replayed pass's reads began
    trouble: str | None = None  # why an own state could not be had


class Mark(NamedTuple):
    """A place in an iterable: a snapshot, and the reads to replay after it."""

    snapshot: Snapshot
    reads: tuple[int, ...] = ()  # This counts the reads of each pass since the snapshot.
    # It covers what the last of those passes gave since then, and is None if that is unknown.
    digest: int | None = 0
    # The same point as a replay of the whole pass. It is kept until a second snapshot has shown
    # that the own state holds a place, as one change may only have been a count of passes.
    fallback: Mark | None = None

    def after_read(self, digest: Callable[[int], int]) -> Mark:
        """Return the mark one read later. `digest` extends the old digest by what was read."""
        reads = (*self.reads[:-1], self.reads[-1] + 1)
        fallback = self.fallback and self.fallback.after_read(digest)
        return Mark(self.snapshot, reads, digest(self.digest or 0), fallback)


class Snapshotter:
    """Takes snapshots of some user objects and of the generators that they use."""

    def __init__(self, roots: dict[str, Any], stateful: Iterable[Any], shared: Generators) -> None:
        """Watch `roots`, and also the `shared` generators, which they use and do not hold."""
        self.stateful = [each for each in stateful if has_state(each)]
        self.known: Draws = {}  # states that a resumed run will have anyway
        self._roots = roots
        self._shared = self._generators = shared

    def look_for_generators(self) -> None:
        self._generators = self._shared | generators.held_by(self._roots, with_counters=True)

    def draws(self) -> Draws:
        return generators.changed(self.known, generators.read(self._generators))

    def take(self, iterator: Any = None) -> Snapshot:
        snapshot = Snapshot(self.draws(), in_pass=iterator is not None)
        if not self.stateful and not has_state(iterator):
            return snapshot
        try:
            states = [each.state_dict() for each in self.stateful]
            is_apart = has_state(iterator) and not any(iterator is each for each in self.stateful)
            states += [iterator.state_dict()] if is_apart else []
            return snapshot._replace(own=pickle.dumps(states))
        except Exception as error:  # It matters only to a run that saves.
            return snapshot._replace(trouble=repr(error))

    def load_own(self, snapshot: Snapshot) -> list[Any]:
        """Load the objects' states, and give back the iterator's, if there is one."""
        if snapshot.own is None:
            return []
        states = pickle.loads(snapshot.own)
        if not 0 <= len(states) - len(self.stateful) <= snapshot.in_pass:
            raise StateError(
                f"the state is from a {next(iter(self._roots))} of another kind, as only one of "
                "them has state_dict(); build the loader as it was when the state was saved"
            )
        for each, state in zip(self.stateful, states, strict=False):
            each.load_state_dict(state)
        return list(states[len(self.stateful) :])

    def load_draws(self, draws: Draws) -> None:
        self.look_for_generators()
        generators.write(self._generators, draws)

    def restore(self, snapshot: Snapshot, use: Callable[[], object]) -> None:
        """Load a snapshot into objects that are not replayed.

        If they lack one of its generators, `use` is called, as some make those on first use.
        """
        lacking = self._load(snapshot)
        # Worker threads have no roots, and no generators of their own.
        if lacking and any(root is not None for root in self._roots.values()):
            with generators.preserved(generators.GLOBALS):
                use()
            lacking = self._load(snapshot)
        for path in lacking:
            log.warning(
                "the state has a generator, %s, that this loader lacks; if it is only made later, "
                "make it in __init__ or in worker_init_fn, so that its draws go on",
                path,
            )

    def _load(self, snapshot: Snapshot) -> set[str]:
        """Load all that can be, and give the paths of the generators that are missing."""
        self.load_own(snapshot)
        self.load_draws(snapshot.draws)
        return snapshot.draws.keys() - self._generators.keys()


class Passes(abc.ABC):
    """Reads an iterable a batch at a time, pass after pass, and keeps its `mark`."""

    differs: str  # the error for a replay that gives other batches

    def __init__(
        self, iterable: Iterable[Any], snapshotter: Snapshotter, every: int | None
    ) -> None:
        """Take a snapshot of an own state at least once in `every` reads, or with None never."""
        self.mark: Mark | None = None
        self.snapshotter = snapshotter
        self._iterable = iterable
        self._every = every
        self._iterator: Iterator[Any] | None = None  # None once it has ended
        self._latest_own: bytes | None = None
        self._after_iter: Draws | None = None  # until the first read of a pass
        self._loaded = False

    @abc.abstractmethod
    def take(self, iterator: Iterator[Any]) -> tuple[Any, bool]:
        """Return a batch or `END`, and whether the iterator ended."""

    @abc.abstractmethod
    def digest(self, batch: Any, earlier: int) -> int: ...

    @property
    def holds_place(self) -> bool:
        return self.mark is not None and self.mark.snapshot.in_pass

    def begin(self) -> None:
        snapshotter = self.snapshotter
        snapshotter.look_for_generators()
        self._leave_loaded_state()
        if self.mark is not None and self.holds_place:
            # A state from a pass's end may mean that end or the next start, so none is taken there.
            self.mark, self._latest_own = Mark(self.mark.snapshot, (*self.mark.reads, 0)), None
        else:
            self.mark = Mark(snapshotter.take(), (0,))
            self._latest_own = self.mark.snapshot.own
        self._iterator = iter(self._iterable)
        self._after_iter = snapshotter.draws()

    def read(self) -> Any:
        """Return the next batch, or `END`."""
        iterator, mark = self._iterator, self.mark
        if iterator is None or mark is None:
            return END
        is_first = self._after_iter is not None
        if not mark.reads[-1]:
            mark = mark._replace(snapshot=self._before_first_read(mark))
        self._after_iter = None
        try:
            batch, ended = self._take(iterator)
        except Exception:
            self.mark = mark.after_read(lambda same: same)
            raise
        mark = mark.after_read(lambda old: old if batch is END else self.digest(batch, old))
        if ended:
            self._iterator, mark = None, mark._replace(fallback=None)
            # The pass ended too soon for a snapshot within it.
            if is_first and self._has_moved(mark.snapshot):
                mark = mark._replace(snapshot=mark.snapshot._replace(in_pass=True))
        elif self._every and (is_first or (mark.fallback or mark).reads[-1] % self._every == 0):
            mark = self._with_new_snapshot(mark, iterator)
        self.mark = mark
        return batch

    def _before_first_read(self, mark: Mark) -> Snapshot:
        """Add to the snapshot the generators' states at the first read.

        The trainer may have drawn since the snapshot, which a replay would not.
        """
        snapshot, draws = mark.snapshot, self.snapshotter.draws()
        if not snapshot.in_pass:
            draws = generators.changed(self._after_iter or {}, draws)
        elif mark.reads == (0,) and draws == snapshot.draws:
            return snapshot
        return snapshot._replace(at_first_read=draws)

    def _has_moved(self, snapshot: Snapshot) -> bool:
        return bool(self._every and snapshot.own and self.snapshotter.take().own != snapshot.own)

    def _with_new_snapshot(self, mark: Mark, iterator: Iterator[Any]) -> Mark:
        """Move the mark to a new snapshot, if the own state holds a place.

        An own state that has not changed since the last read holds no place, and is not used.
        """
        if not self.snapshotter.stateful and not has_state(iterator):
            return mark
        snapshot = self.snapshotter.take(iterator)
        if snapshot.own is None or snapshot.own == self._latest_own:
            return mark.fallback or mark
        self._latest_own = snapshot.own
        return Mark(snapshot, (0,), fallback=None if mark.snapshot.in_pass else mark)

    def finish(self) -> None:
        """Note that the pass is over, so that a resume need not replay it."""
        self._iterator = None
        if not self.holds_place:
            self.mark = Mark(self.snapshotter.take())

    def replay(self, mark: Mark) -> Iterator[Any]:
        """Go to `mark`, and on the way give the batches since its snapshot."""
        snapshotter, snapshot, digest = self.snapshotter, mark.snapshot, 0
        iterator_states, error = snapshotter.load_own(snapshot), None
        snapshotter.load_draws(snapshot.draws)
        self._loaded = snapshot.own is not None
        for number, reads in enumerate(mark.reads):
            if number:
                self._leave_loaded_state()
            self._iterator = iterator = iter(self._iterable)
            digest = 0
            if not number and snapshot.in_pass and any(iterator is s for s in snapshotter.stateful):
                snapshotter.load_own(snapshot)  # Its `__iter__` may have reset it.
            for state in () if number else iterator_states:
                iterator.load_state_dict(state)  # type: ignore[attr-defined]
            if snapshot.at_first_read is not None and reads and not any(mark.reads[number + 1 :]):
                snapshotter.load_draws(snapshot.at_first_read)
            elif snapshot.in_pass and not number:
                # `iter` may have drawn since they were loaded.
                snapshotter.load_draws(snapshot.draws)
            for _ in range(reads):
                try:
                    batch, ended = (END, True) if self._iterator is None else self._take(iterator)
                except Exception as caught:
                    if mark.digest is None:
                        raise
                    error = error or caught  # If the digests agree, the saved run had it too.
                    continue
                self._iterator = None if ended else iterator
                if batch is not END:
                    digest = self.digest(batch, digest)
                    yield batch
        if mark.digest not in (None, digest):
            raise StateError(f"the replay raised {error!r}" if error else self.differs) from error
        self._arrive_at(mark._replace(digest=digest))

    def _arrive_at(self, mark: Mark) -> None:
        """End a replay, with what the saved run knew at `mark`."""
        self.mark, self._latest_own, self._after_iter = mark, mark.snapshot.own, None
        if mark.snapshot.in_pass:
            return
        if self._iterator is None:
            self._leave_loaded_state()
        elif mark.reads == (0,):
            self._after_iter = self.snapshotter.draws()
        elif self._every and mark.reads == (1,):
            self.mark = self._with_new_snapshot(mark, self._iterator)
        else:
            self._latest_own = self.snapshotter.take(self._iterator).own

    def _take(self, iterator: Iterator[Any]) -> tuple[Any, bool]:
        try:
            return self.take(iterator)
        finally:
            self._leave_loaded_state()

    def _leave_loaded_state(self) -> None:
        if self._loaded:
            self._loaded = False
            streams.forget_loaded_state(self._iterable)
