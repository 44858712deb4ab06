"""`DataLoader`, the public handle, and its iterator."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import torch
from torch.utils import data

from dataworkers.hazards.fingerprint import DatasetCheck
from dataworkers.hazards.peeks import PeekCheck
from dataworkers.options import parse_count
from dataworkers.stats import Stats
from dataworkers.torch import internals
from dataworkers.torch.data import generators, migration, position
from dataworkers.torch.data.epoch import Pass, mark_between_passes, restore_between_passes
from dataworkers.torch.data.generators import Generators
from dataworkers.torch.data.marks import END
from dataworkers.torch.data.position import PassState, keeps_workers
from dataworkers.torch.data.sampling import own_generators
from dataworkers.torch.data.team import TeamRunner, WorkerTeam

Sample = TypeVar("Sample", covariant=True)


class DataLoader(data.DataLoader, Generic[Sample]):  # type: ignore[misc]
    """torch's DataLoader, with its arguments and the same bytes, on the dataworkers engine.

    It adds `state_dict`, `load_state_dict` and `stats`. See docs/reference/torch.md.

    Args:
        snapshot_every_n_steps: How often a worker takes an iterable dataset's own `state_dict`.
            A resume replays the batches since then, or with None the whole epoch so far.
        backend: "thread" runs workers as threads, for code that is known to be thread-safe.
    """

    # This has torch's name, as Lightning clears it to end persistent workers.
    _iterator: Pass | None

    def __init__(
        self,
        dataset: data.Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        backend: Literal["process", "thread"] = "process",
    ) -> None:
        own = ("self", "snapshot_every_n_steps", "backend", "__class__", "own")
        given = {name: value for name, value in locals().items() if name not in own}
        if isinstance(dataset, (data.IterDataPipe, data.MapDataPipe)):
            raise TypeError("DataPipes shard and seed through torch's own DataLoader; use that")
        if backend not in ("process", "thread"):
            raise ValueError(
                f'backend must be "process" or "thread", not {backend!r}; multiprocessing_context '
                "says how processes start"
            )
        parse_count("snapshot_every_n_steps", snapshot_every_n_steps, 0)
        if num_workers and prefetch_factor == 0:
            raise ValueError("prefetch_factor must be at least 1")
        self.backend = backend
        self.snapshot_every_n_steps = snapshot_every_n_steps
        super().__init__(**given)
        if self.pin_memory_device:
            remedy = "memory is pinned for the current accelerator"
            warnings.warn(f"pin_memory_device has no effect; {remedy}", stacklevel=2)
        if timeout and not num_workers:
            warnings.warn("timeout has no effect with num_workers=0", stacklevel=2)
        if multiprocessing_context is not None and backend == "thread":
            warnings.warn("multiprocessing_context has no effect on threads", stacklevel=2)
        self._passes = PassLog()
        self.dataset_check = _check_of(dataset)

    def check_worker_number_rationality(self) -> None:
        if self.backend == "process":  # Slow storage needs more threads than cores.
            super().check_worker_number_rationality()

    def __iter__(self) -> Iterator[Any]:
        log = self._passes
        log.check_for_a_peek()
        iterator = BatchIterator(self)
        if not (log.loaded and log.standing.in_pass):
            iterator.open()
        log.iterators.add(iterator)
        return iterator

    def _begin_pass(self) -> Pass:
        log = self._passes
        standing, team = log.standing, None
        if not log.loaded:
            team = leave_pass(self)
            was_used = standing.delivered > 0 or log.has_ended
            standing = standing.following(team is not None or not self.num_workers)
            standing.epoch = log.standing.epoch + was_used
        return self._pass_from(standing, team)

    def _pass_from(self, standing: PassState, team: WorkerTeam | None) -> Pass:
        log = self._passes
        log.team_stats = None  # This frees the batches that an abandoned pass had fetched.
        loader = self if standing.omitted is None else migration.with_one_worker(self)
        begun = Pass(loader, standing.copy(), team, log.warned)
        log.begin(begun)
        self._iterator = begun if loader.persistent_workers else None
        return begun

    def stats(self) -> Stats:
        """Return the figures of the latest epoch, or with `persistent_workers` of all epochs."""
        return (self._passes.team_stats or WorkerTeam(self, 0, 0, {}).runner).stats()

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the delivered batches.

        The state is plain JSON, if the dataset's and sampler's own are.
        """
        return position.save(standing_of(self), self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved place, so that the next loop finishes the saved epoch.

        The generators that later epochs draw from, global ones included, are put back at once.
        A state that is damaged or does not fit raises `StateError`, and changes nothing.
        """
        if state == {}:  # This is torchdata's way to ask for a fresh start.
            self._passes, self._iterator = PassLog(), None
            return
        load = migration.load if migration.is_needed(state) else position.load
        resume(self, load(state, self))

    @property
    def multiprocessing_context(self) -> Any:
        """Return torch's attribute, and attach to Lightning if that is the reader.

        Lightning has no hook that needs no line of the user's, but it reads this in set-up.
        """
        if str(sys._getframe(1).f_globals.get("__name__")).endswith(".data_connector"):
            importlib.import_module("dataworkers.torch.lightning").attach()
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        data.DataLoader.multiprocessing_context.fset(self, context)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Return Accelerate's flag, or refuse to be prepared without `integrate`.

        Accelerate asks this just before it builds a stock loader from this one's attributes.
        """
        if (told := vars(self).get("_is_accelerate_prepared")) is not None:
            return bool(told)
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.accelerator":
            raise ValueError(
                "accelerator.prepare would replace this loader with torch's own, whose place is "
                "not saved; call dataworkers.torch.data.integrate(accelerator) first"
            )
        return False

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self.__dict__["_is_accelerate_prepared"] = prepared

    def __repr__(self) -> str:
        return (
            f"<dataworkers DataLoader of {type(self.dataset).__name__}: batch_size="
            f"{self.batch_size}, num_workers={self.num_workers}, backend={self.backend!r}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the workers. A copy begins the next epoch, or the loaded one."""
        log = self._passes
        standing = log.standing.copy() if log.loaded else log.standing.following(False)
        return {**vars(self), "_iterator": None, "_passes": (standing, log.loaded)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=PassLog(*state["_passes"]))


def standing_of(loader: DataLoader[Any]) -> PassState:
    """Return a copy of the position from which a resumed run would start."""
    log = loader._passes
    standing, has_ended = (log.standing, False) if log.loaded else log.most_likely_loop()
    earlier_draws = {}
    # A signal's handler is saving in the middle of a step.
    if log.is_in_step and log.previous is not None:
        standing, has_ended, earlier_draws = log.previous, False, log.previous.draws
    standing = standing.following(keeps_workers(loader)) if has_ended else standing.copy()
    if standing.workers and not standing.in_pass and not log.loaded:
        mark_between_passes(loader, standing)
    # With no workers, the dataset may draw from any of them.
    names = {*(log.drew_from if loader.num_workers else generators.GLOBALS)}
    names |= {"torch"} if loader.generator is None else set()
    if log.generators is None:
        log.generators = own_generators(loader)
    standing.draws = generators.read({n: generators.GLOBALS[n] for n in names} | log.generators)
    standing.draws |= earlier_draws
    return standing


def resume(loader: DataLoader[Any], standing: PassState) -> None:
    """Have the loader's next pass begin at `standing`, and put its generators back."""
    if not standing.in_pass:
        restore_between_passes(loader, standing)
    generators.write(generators.GLOBALS | own_generators(loader), standing.draws)
    drew_from = standing.draws.keys() & generators.GLOBALS
    peek_check = PeekCheck(standing.delivered)
    loader._passes = PassLog(standing, True, peek_check=peek_check, drew_from=drew_from)
    loader._iterator = None


def state_later(loader: DataLoader[Any]) -> Callable[[], dict[str, Any]]:
    """Return a function that gives the loader's state as of now, cheaply enough for every step."""
    return partial(position.save, standing_of(loader), loader)


def leave_pass(loader: DataLoader[Any]) -> WorkerTeam | None:
    """Have persistent workers finish their requests, and return them if they can go on."""
    if (begun := loader._iterator) is None or not begun.team.is_usable or begun.is_broken:
        return None
    begun.abandon()
    return begun.team


def take_up_loaded(loader: DataLoader[Any], is_over: bool) -> None:
    """Hand a loaded state to a trainer, which may leave a loop at any batch.

    With `is_over`, the trainer had left the saved loop, so the next epoch begins.
    """
    if is_over and (standing := loader._passes.standing).in_pass:
        resume(loader, standing.following(keeps_workers(loader)))
    loader._passes.peek_check = None


def skip_batches(loader: DataLoader[Any], count: int) -> None:
    """Have the next pass leave out its first batches. A map-style dataset fetches none."""
    loader._passes.skip = count


def converted(stock: Any, like: Any) -> DataLoader[Any]:
    """A loader with the arguments of one of torch's, and with the extra ones that `like` has."""
    loader: DataLoader[Any] = DataLoader.__new__(DataLoader)
    is_ours = isinstance(like, DataLoader)
    loader.__dict__.update(
        vars(stock),
        backend=like.backend if is_ours else "process",
        snapshot_every_n_steps=getattr(like, "snapshot_every_n_steps", 1),
        _passes=PassLog(),
        dataset_check=like.dataset_check if is_ours else _check_of(stock.dataset),
    )
    return loader


def _check_of(dataset: Any) -> DatasetCheck:
    """Make the check that a state belongs to this dataset.

    It is empty for an iterable dataset, whose samples are checked as they are read again.
    """
    if isinstance(dataset, Sized) and not isinstance(dataset, data.IterableDataset):
        with contextlib.suppress(Exception):  # With a sampler, torch never asks for the length.
            return DatasetCheck(dataset, len(dataset))
    return DatasetCheck(None, None)


@dataclass
class PassLog:
    """What a DataLoader keeps from one iterator to the next."""

    # It belongs to the pass that was last advanced.
    standing: PassState = field(default_factory=PassState)
    loaded: bool = False  # whether that is from a state, which no pass has taken up yet
    has_ended: bool = False
    peek_check: PeekCheck | None = None  # It is set when a state is loaded.
    previous: PassState | None = None  # This is `standing` before the latest `next`.
    is_in_step: bool = False  # whether that `next` is still running
    skip: int = 0  # the batches that the next pass leaves out
    drew_from: set[str] = field(default_factory=set)
    generators: Generators | None = None  # the loader's and its sampler's own
    team_stats: TeamRunner | None = None
    iterators: weakref.WeakSet[BatchIterator] = field(default_factory=weakref.WeakSet)
    warned: dict[str, object] = field(default_factory=dict)

    def begin(self, begun: Pass) -> None:
        self.loaded, self.team_stats, self.generators = False, begun.team.runner, None
        self.note(begun)

    def note(self, advanced: Pass) -> None:
        self.standing, self.has_ended = advanced.standing, advanced.ended
        self.drew_from |= advanced.drew_from
        self.is_in_step = False

    def check_for_a_peek(self) -> None:
        if self.peek_check is not None:
            is_left = not (self.loaded or self.has_ended)
            self.peek_check.begin_loop(self.standing.delivered if is_left else None)

    def most_likely_loop(self) -> tuple[PassState, bool]:
        """The pass that a state should describe, and whether it has ended."""
        unfinished = [own for each in self.iterators if (own := each.unfinished) is not None]
        others = [own for own in unfinished if own.standing is not self.standing]
        if not others:
            return self.standing, self.has_ended
        # An iterator that has given only one batch is more likely a peek than a loop.
        is_in_loop = len(others) < len(unfinished) and self.standing.delivered > 1
        outer = max(others, key=lambda own: own.standing.delivered)
        is_outer = not is_in_loop and not outer.ended and outer.standing.delivered > 1
        chosen = (outer.standing, False) if is_outer else (self.standing, self.has_ended)
        warnings.warn(
            "several iterators of this loader have been in use, and the state describes the one "
            f"that has given {chosen[0].delivered} batches; use a second loader for a second loop",
            stacklevel=4,
        )
        return chosen


class BatchIterator(Iterator[Any]):
    """Iterates over one pass of a DataLoader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._log = loader._passes  # A state that is loaded later gets another log.
        self._pass: Pass | None = None  # A loaded epoch begins only at the first `next`.
        self._has_prefetched = self._has_ended = False

    @property
    def unfinished(self) -> Pass | None:
        begun = self._pass
        return begun if begun and begun.standing.delivered and not self._has_ended else None

    def open(self) -> Pass:
        """Begin the pass and make its first requests, unless that has been done."""
        if self._pass is None:
            self._pass, self._log = self._loader._begin_pass(), self._loader._passes
            self._pass.open_dataset()
        if not self._has_prefetched:
            skip, self._log.skip, self._has_prefetched = self._log.skip, 0, True
            self._pass.prefetch(skip)
            self._log.note(self._pass)
        return self._pass

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        current = self.open()
        if self._log is not self._loader._passes and self._loader._passes.loaded:
            warnings.warn(
                "this iterator was made before the state was loaded, and does not follow it; "
                "make a new one",
                stacklevel=2,
            )
        if current.ended and (later := self._loader._iterator) is not None:
            current = self._pass = later
            warnings.warn(
                "persistent workers serve one pass at a time, so as in torch, this iterator now "
                "shares that of a later one; use a second loader for a second loop",
                stacklevel=2,
            )
        if current.is_broken or current.team.is_inherited:
            current = self._pass = self._loader._pass_from(current.standing, None)
            current.open_dataset()
            current.prefetch()
        log, before = self._log, current.before_step()
        try:
            log.previous, log.is_in_step = before, True
            if (batch := current.next()) is not END:
                self._warn_if_too_long(current.standing.delivered)
            current.after_step(before)
            log.note(current)
        except BaseException as error:
            if not isinstance(error, Exception):
                current.note_interruption(before)
            log.note(current)
            raise
        if batch is END:
            self._has_ended = True
            raise StopIteration
        return batch

    def _warn_if_too_long(self, delivered: int) -> None:
        length = internals.reported_length(self._loader)
        if length is not None and delivered > length:
            warnings.warn(
                f"Length of IterableDataset {self._loader.dataset} was reported to be {length}, "
                f"but {delivered} batches have come. Each worker reads all of the dataset, unless "
                "it divides itself by get_worker_info()",
                stacklevel=3,
            )
