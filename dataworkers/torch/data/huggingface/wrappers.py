"""Mixins that give Accelerate's two loader wrappers an exact state."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from dataworkers.core import state_format
from dataworkers.torch.data import generators, position
from dataworkers.torch.data.generators import Draws
from dataworkers.torch.data.loader import resume, skip_batches, standing_of
from dataworkers.torch.data.position import Standing, keeps_workers


class LoopPlace(NamedTuple):
    standing: Standing
    iteration: int  # Accelerate's count of epochs
    steps: int  # that the loop has had in this epoch, or between two epochs in the former

    def at_next_epoch(self, loader: Any) -> LoopPlace:
        if not self.standing.in_pass:
            return self
        standing = self.standing.following(keeps_workers(loader))
        return LoopPlace(standing, self.iteration + 1, self.steps)


class Sharded:
    """Accelerate's wrapper is a batch ahead of the loop, so a state is from before that fetch."""

    base_dataloader: Any
    iteration: int
    end_of_dataloader: bool
    has_data_seed: bool
    before_resuming: Callable[[], None] | None = None
    counts_for_itself = False  # its epochs and steps, as its caller's counts are wrong
    most_steps: int | None = None  # in an epoch, even if a stream has more batches
    loaded: LoopPlace | None = None  # until a loop takes it up
    was_left = False  # whether the loop of its place has been closed, as by a `break`
    was_told_to_skip = False  # since the latest load
    has_run = False  # since the latest load
    rest_is_empty = False  # of the caller's epoch, so that the loaded place is the next loop's
    _noted: LoopPlace | None = None
    _steps = 0  # that the loop has had in this epoch
    _first_step = 0  # of the next loop
    _loop_draws: Draws | None = None  # set aside for the first fetch of a resumed epoch

    def __iter__(self) -> Iterator[Any]:
        if (before := self.before_resuming) is not None:
            self.before_resuming = None
            before()
        if self.rest_is_empty:
            self.rest_is_empty = False
            self._begin_with_the_others()
            return
        if self.loaded is None:
            if self.counts_for_itself and self._noted is not None:  # its loop may have been left
                self.iteration = self._noted.at_next_epoch(self.base_dataloader).iteration
        elif self.loaded.standing.in_pass:
            # That fetch came before the step that was saved, and so saw other global generators.
            self._loop_draws = generators.read(generators.GLOBALS)
            generators.write(generators.GLOBALS, self.loaded.standing.draws)
        self._steps, self._first_step = self._first_step, 0
        self.loaded, self.was_left, self.has_run = None, False, True
        noted = None
        try:
            for batch in super().__iter__():  # type: ignore[misc]
                self._steps += 1
                noted = self._noted
                yield batch
                if self._steps == self.most_steps and not self.end_of_dataloader:
                    return
        finally:
            self.was_left |= noted is self._noted  # or else a later loop or load has the place
            self._restore_loop_draws()

    @property
    def resumes_a_loop(self) -> bool:
        """Whether its loaded state was saved from within a loop over it."""
        return self.loaded is not None and self.loaded.standing.in_pass and not self.was_left

    def _begin_with_the_others(self) -> None:
        """A loop begins with a broadcast, for which the processes that have batches left wait."""
        from accelerate.utils import synchronize_rng_states

        if kinds := getattr(self, "rng_types", None):
            synchronize_rng_states(kinds, self.synchronized_generator)  # type: ignore[attr-defined]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(self.iteration if self.counts_for_itself else epoch)  # type: ignore[misc]

    def _restore_loop_draws(self) -> None:
        draws, self._loop_draws = self._loop_draws, None
        if draws:  # at exit there are none, and the module may be gone
            generators.write(generators.GLOBALS, draws)

    def _update_state_dict(self) -> None:
        self._note()

    def _note(self) -> None:
        self._restore_loop_draws()
        standing = standing_of(self.base_dataloader)
        if self.end_of_dataloader and standing.in_pass:
            standing = standing.following(keeps_workers(self.base_dataloader))
        self._noted = LoopPlace(standing, self.iteration + self.end_of_dataloader, self._steps)

    def place(self) -> LoopPlace:
        base, noted = self.base_dataloader, self._noted
        if noted is None:
            return LoopPlace(standing_of(base), self.iteration, 0)
        standing = noted.standing.copy()
        if not standing.in_pass:
            standing.draws = standing_of(base).draws
        return LoopPlace(standing, noted.iteration, self._steps)

    def _identity(self) -> dict[str, Any]:
        return {"processes": _processes(), "dispatch_batches": isinstance(self, Dispatched)}

    def _unseeded_sampler(self) -> Any:
        """With no `data_seed`, a seedable sampler has torch's seed, which a new run may not."""
        from accelerate.data_loader import SeedableRandomSampler, get_sampler

        sampler = None if self.has_data_seed else get_sampler(self)
        return sampler if isinstance(sampler, SeedableRandomSampler) else None

    def state_dict(self) -> dict[str, Any]:
        return self.state_at(self.place())

    def state_at(self, place: LoopPlace) -> dict[str, Any]:
        return {
            **self._identity(),
            "iteration": place.iteration,
            "steps": place.steps,
            "was_left": self.was_left and place.standing.in_pass,
            "sampler_seed": getattr(self._unseeded_sampler(), "initial_seed", None),
            "loader": position.save(place.standing, self.base_dataloader),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with state_format.refusing_damage():
            stored, iteration, steps = state["loader"], state["iteration"], state["steps"]
        standing = position.load(stored, self.base_dataloader)
        if standing.in_pass:
            identity = self._identity()
            state_format.check_identity(identity | state, identity)  # older ones have fewer keys
        sampler, seed = self._unseeded_sampler(), state.get("sampler_seed")
        if sampler is not None and seed is not None:
            sampler.initial_seed = seed
        if not standing.in_pass and iteration:  # a stream that was left is read again to that point
            self.set_epoch(iteration - 1)
        self._go_to(LoopPlace(standing, iteration, steps))
        self.iteration, self.was_left = iteration, state.get("was_left", False)
        self.was_told_to_skip = self.has_run = False
        self.before_resuming = None

    def _go_to(self, place: LoopPlace) -> None:
        resume(self.base_dataloader, place.standing)
        self.loaded = self._noted = place._replace(standing=place.standing.copy())
        self._steps, self.rest_is_empty = place.steps, False
        self._first_step = place.steps if place.standing.in_pass else 0

    def skip_to(self, steps: int) -> None:
        """Have the next loop begin after this many steps."""
        self.was_told_to_skip = True
        if self.counts_for_itself:
            return
        if (loaded := self.loaded) is not None:
            in_pass = loaded.standing.in_pass
            if steps == loaded.steps or not (steps or in_pass):
                self.rest_is_empty |= steps > 0 and not in_pass
                return
            if steps or not self.was_left:  # after a `break`, it is natural to begin anew
                warnings.warn(
                    f"{steps} batches are to be skipped, but the checkpoint was saved after "
                    f"{loaded.steps}, so its place in the data is not used",
                    stacklevel=4,
                )
            if in_pass:
                is_next = self.was_left and not steps
                anew = loaded.standing.following(is_next and keeps_workers(self.base_dataloader))
                anew.draws = {}
                if not is_next:  # a sampler's own place would add to the batches that are skipped
                    anew.epoch, anew.sampler = loaded.standing.epoch, None
                self._go_to(LoopPlace(anew, self.iteration, 0))
        self.loaded = self._noted = None
        self._first_step, self.rest_is_empty = steps, False
        self._skip(steps)

    def _skip(self, steps: int) -> None:
        skip_batches(self.base_dataloader, steps)


class Dispatched(Sharded):
    """The first process reads a batch for each of the others, which read none."""

    split_batches: bool
    skip_batches: int
    _has_fetched = False
    _steps_to_read_past = 0

    def _fetch_batches(self, iterator: Any) -> Any:
        if self._has_fetched:
            self._note()
        self._has_fetched = True
        iterator.open(prefetches=True)  # on every process, so that none keeps a loaded state
        return super()._fetch_batches(iterator)  # type: ignore[misc]

    def begin(self) -> None:
        super().begin()  # type: ignore[misc]
        self._has_fetched = False
        self.skip_batches, self._steps_to_read_past = self._steps_to_read_past, 0

    def _update_state_dict(self) -> None:
        if self.end_of_dataloader:
            self._note()

    def _go_to(self, place: LoopPlace) -> None:
        super()._go_to(place)
        self._steps_to_read_past = 0

    def _skip(self, steps: int) -> None:
        if isinstance(self.base_dataloader.dataset, IterableDataset):
            # It may end within them, and Accelerate raises if its first fetch gives nothing.
            self._steps_to_read_past = steps
        else:
            is_shared = self.split_batches or getattr(self, "submesh_tp", None)
            super()._skip(steps if is_shared else steps * _processes())


def _processes() -> int:
    from accelerate import PartialState

    return int(PartialState().num_processes)
