"""Mixins that give Accelerate's two wrappers of a DataLoader an exact state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from dataworkers.torch.data import generators, position
from dataworkers.torch.data.generators import Draws
from dataworkers.torch.data.huggingface.prepared import LoopPlace, PreparedLoader, process_count
from dataworkers.torch.data.loader import resume, skip_batches, standing_of
from dataworkers.torch.data.position import PassState, keeps_workers


class Sharded(PreparedLoader):
    """Tracks the place of Accelerate's `DataLoaderShard`.

    Each process reads its own batches. A place's position is a `PassState`.
    """

    base_dataloader: Any
    iteration: int
    has_data_seed: bool
    _noted: LoopPlace | None = None
    # The loop's draws are set aside during the first fetch of a resumed epoch.
    _loop_draws: Draws | None = None

    def _batches(self, loaded: LoopPlace | None) -> Iterator[Any]:
        if loaded is not None and loaded.in_pass:
            # That fetch came before the step that was saved, and so saw other global generators.
            self._loop_draws = generators.read(generators.GLOBALS)
            generators.write(generators.GLOBALS, loaded.position.draws)
        try:
            yield from super(PreparedLoader, self).__iter__()  # type: ignore[misc]
        finally:
            self._restore_loop_draws()

    def _run_empty_loop(self) -> None:
        """Join the broadcast that begins a loop, for which the processes with batches left wait."""
        from accelerate.utils import synchronize_rng_states

        if kinds := getattr(self, "rng_types", None):
            synchronize_rng_states(kinds, self.synchronized_generator)  # type: ignore[attr-defined]

    def set_epoch(self, epoch: int) -> None:
        epoch = epoch if self.fixed_epoch is None else self.fixed_epoch
        super().set_epoch(epoch)  # type: ignore[misc]

    def _restore_loop_draws(self) -> None:
        draws, self._loop_draws = self._loop_draws, None
        if draws:  # At exit there are none, and the module may be gone.
            generators.write(generators.GLOBALS, draws)

    def note_place(self) -> None:
        """Note the place. Accelerate calls this before each read ahead, and at the end."""
        self._restore_loop_draws()
        standing = standing_of(self.base_dataloader)
        if self.end_of_dataloader and standing.in_pass:
            standing = standing.following(keeps_workers(self.base_dataloader))
        self._noted = _place(standing, self.iteration + self.end_of_dataloader, self._steps)

    def place(self) -> LoopPlace:
        base, noted = self.base_dataloader, self._noted
        if noted is None:
            return _place(standing_of(base), self.iteration, 0)
        standing = noted.position.copy()
        if not standing.in_pass:
            standing.draws = standing_of(base).draws
        return _place(standing, noted.iteration, self._steps)

    def at_next_epoch(self, place: LoopPlace) -> LoopPlace:
        standing = place.position.following(keeps_workers(self.base_dataloader))
        return _place(standing, place.iteration + 1, place.steps)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"dispatch_batches": isinstance(self, Dispatched)}

    def _unseeded_sampler(self) -> Any:
        """Return the sampler whose seed must be saved, if there is one.

        With no `data_seed`, a seedable sampler has torch's seed, which a new run may not.
        """
        from accelerate.data_loader import SeedableRandomSampler, get_sampler

        sampler = None if self.has_data_seed else get_sampler(self)
        return sampler if isinstance(sampler, SeedableRandomSampler) else None

    def _save(self, place: LoopPlace) -> dict[str, Any]:
        return {
            "sampler_seed": getattr(self._unseeded_sampler(), "initial_seed", None),
            "loader": position.save(place.position, self.base_dataloader),
        }

    def _load(self, stored: LoopPlace, state: dict[str, Any]) -> LoopPlace:
        standing = position.load(stored.position, self.base_dataloader)
        sampler, seed = self._unseeded_sampler(), state.get("sampler_seed")
        if sampler is not None and seed is not None:
            sampler.initial_seed = seed
        if not stored.in_pass and stored.iteration:
            self.set_epoch(stored.iteration - 1)  # A stream that was left is read to there again.
        self.iteration = stored.iteration
        return self._resume(standing, stored.steps)

    def _begin_anew(self, loaded: LoopPlace) -> LoopPlace:
        standing = self.at_next_epoch(loaded).position
        standing.draws = {}
        return self._resume(standing, 0)  # Accelerate counts no epoch that was left.

    def _resume(self, standing: PassState, steps: int) -> LoopPlace:
        resume(self.base_dataloader, standing)
        self._noted = _place(standing.copy(), self.iteration, steps)
        return self._noted

    def _skip(self, steps: int) -> None:
        self._noted = None
        skip_batches(self.base_dataloader, steps)


class Dispatched(Sharded):
    """Tracks the place of Accelerate's `DataLoaderDispatcher`.

    The first process reads a batch for each of the others, which read none.
    """

    split_batches: bool
    skip_batches: int
    _has_fetched = False
    _steps_to_read_past = 0

    def before_dispatch(self, iterator: Any) -> None:
        if self._has_fetched:
            super().note_place()
        self._has_fetched = True
        iterator.open()  # Every process does, so that none keeps a loaded state.

    def begin(self) -> None:
        super().begin()  # type: ignore[misc]
        self._has_fetched = False
        self.skip_batches, self._steps_to_read_past = self._steps_to_read_past, 0

    def note_place(self) -> None:
        if self.end_of_dataloader:
            super().note_place()

    def _go_to(self, place: LoopPlace) -> None:
        super()._go_to(place)
        self._steps_to_read_past = 0

    def _skip(self, steps: int) -> None:
        if isinstance(self.base_dataloader.dataset, IterableDataset):
            # It may end within them, and Accelerate raises if its first fetch gives nothing.
            self._noted, self._steps_to_read_past = None, steps
        else:
            is_shared = self.split_batches or getattr(self, "submesh_tp", None)
            super()._skip(steps if is_shared else steps * process_count())


def _place(standing: PassState, iteration: int, steps: int) -> LoopPlace:
    return LoopPlace(standing, standing.in_pass, iteration, steps)
