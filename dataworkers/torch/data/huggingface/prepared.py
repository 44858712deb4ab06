"""What `prepare` returns for either kind of loader: it knows where the loop over it stands."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dataworkers.core import state_format
from dataworkers.core.callers import loop_counters
from dataworkers.errors import StateError
from dataworkers.hazards.peeks import PeekCheck


class LoopPlace(NamedTuple):
    """Where a loop over a prepared loader stands."""

    position: Any  # Each kind of loader has its own form for this.
    in_pass: bool
    iteration: int  # the epoch's number
    steps: int  # This counts the loop's steps in this epoch, or between two epochs in the former.


class PreparedLoader:
    """A loader that tracks the loop over it, so that it can save and resume that loop's place.

    It reads a batch ahead of the loop, to know the last, so a state is from before that read.
    """

    before_resuming: Callable[[], None] | None = None
    fixed_epoch: int | None = None  # It holds in place of the number that `set_epoch` is given.
    most_steps: int | None = None  # An epoch ends there, even if a stream has more batches.
    loaded: LoopPlace | None = None  # It is kept until a loop takes it up.
    trained: bool | None = None  # whether its latest loop saw a `backward`; None before the first
    was_left = False  # whether the loop of its place has been closed, as by a `break`
    ignores_skips = False  # It is set when the caller's count of steps is wrong.
    was_told_to_skip = False  # A load clears this and `has_run`.
    has_run = False
    # If the caller's epoch has no batches left, the loaded place is for the loop after.
    rest_is_empty = False
    end_of_dataloader: bool
    end: Callable[[], None]  # Accelerate supplies this, to take a loop off its running list.
    _loop: object | None = None  # It identifies the loop that is under way.
    _steps = 0  # This counts the loop's steps in this epoch.
    _first_step = 0  # The next loop begins at this step.
    _unused = 0  # the batches since the latest `backward`, in this loop or since `_untrained`
    _stride = 0  # the most that those have been at a `backward`
    _peek_check: PeekCheck | None = None
    _untrained: LoopPlace | None = None  # the loaded place, until a `backward` or a skip
    # A state that was saved on a last batch holds the variables of the loops around it.
    _counters: dict[str, int] | None = None

    def __iter__(self) -> Iterator[Any]:
        if (before := self.before_resuming) is not None:
            self.before_resuming = None
            before()
        if self._is_in_saved_epoch() or self.rest_is_empty:
            self.rest_is_empty = False
            self._run_empty_loop()
            return
        if self._peek_check is not None:
            self._peek_check.begin_loop(self._steps if self.was_left else None)
        loaded, self.loaded = self.loaded, None
        if self.trained and not (loaded and loaded.in_pass):
            self.trained = False
        self._steps, self._first_step = self._first_step, 0
        self._unused = self._unused if self._untrained else 0
        self.was_left, self.has_run = False, True
        loop, has_ended = object(), False
        self._loop = loop
        try:
            for batch in self._batches(loaded):
                self._steps += 1
                self._unused += 1
                yield batch
                if self._steps == self.most_steps and not self.end_of_dataloader:
                    break
            has_ended = True
            if self._untrained and self._untrained.in_pass and self._unused >= self._stride:
                raise _skipped_again(self._untrained.steps, self._unused)
        finally:
            if self._loop is loop:  # Otherwise a later loop or load has the place.
                self._loop, self.was_left = None, not has_ended
                self.end()

    def _is_in_saved_epoch(self) -> bool:
        """Whether the caller has come back to an epoch that was saved on its last batch.

        Some programs save their epoch's number, and others work out the next from their steps.
        Only the variable of their own loop over epochs tells which.
        """
        saved, self._counters = self._counters, None
        if not saved or self.was_told_to_skip:
            return False
        now = {name: count for name, count in loop_counters().items() if name in saved}
        return bool(now) and now.items() <= saved.items()

    def note_backward(self) -> None:
        """Note a training step, and refuse a loop that has skipped the resumed batches again."""
        self.trained = self.trained or self._loop is not None
        if self._loop is not None:
            loaded, self._untrained, self._peek_check = self._untrained, None, None
            if loaded and self._unused > max(loaded.steps, self._stride):
                raise _skipped_again(loaded.steps, self._unused)
            self._stride, self._unused = max(self._stride, self._unused), 0

    @property
    def resumes_a_loop(self) -> bool:
        """Whether the loaded state was saved from within a loop over this loader."""
        return self.loaded is not None and self.loaded.in_pass and not self.was_left

    def state_dict(self) -> dict[str, Any]:
        state = self.state_at(place := self.place())
        if self._loop is not None and not place.in_pass:
            numbers = (place.iteration - 1, place.iteration)  # Epochs are counted from 0 or from 1.
            state["counters"] = {name: n for name, n in loop_counters().items() if n in numbers}
        return state

    def state_at(self, place: LoopPlace) -> dict[str, Any]:
        return {
            **self._identity(),
            "in_pass": place.in_pass,
            "iteration": place.iteration,
            "steps": place.steps,
            "was_left": self.was_left and place.in_pass,
            "trained": self.trained,
            "stride": self._stride if self.trained and self._loop is not None else 0,
            **self._save(place),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with state_format.refusing_damage():
            place = LoopPlace(
                state["loader"], is_in_pass(state), state["iteration"], state["steps"]
            )
        if place.in_pass:
            identity = self._identity()
            state_format.check_identity(identity | state, identity)  # Older ones have fewer keys.
        self._go_to(self._load(place, state))
        self.was_left, self.trained = state.get("was_left", False), state.get("trained")
        self.was_told_to_skip = self.has_run = False
        self._counters = state.get("counters")
        self.before_resuming, self._stride = None, state.get("stride", 0)
        self._untrained, self._unused = place if self._stride else None, 0
        if self.was_left and self.trained is False:  # An evaluation begins anew after a `break`.
            self.skip_to(0)
        elif place.in_pass or self.trained:
            self._peek_check = PeekCheck(self._first_step)

    def load_from(self, folder: str, number: int, rank: int) -> Any:
        """Load this loader's state from a checkpoint and return it, or warn and return None."""
        if (state := read_state(folder, number, rank)) is None:
            warnings.warn(
                f"{folder} holds no state of loader {number}, so it resumes only by skipping "
                "batches, as the Trainer does and skip_first_batches can",
                stacklevel=2,
            )
        else:
            self.load_state_dict(state)
        return state

    def _go_to(self, place: LoopPlace) -> None:
        self.loaded, self.rest_is_empty, self._loop, self._peek_check = place, False, None, None
        self._steps, self._first_step = place.steps, place.steps if place.in_pass else 0
        self.end()

    def skip_to(self, steps: int) -> None:
        """Have the next loop begin after this many steps."""
        loaded, self.was_told_to_skip, self._untrained = self.loaded, True, None
        if self.ignores_skips:
            return
        if loaded is None:
            self._first_step, self.rest_is_empty = steps, False
            self._skip(steps)
        elif steps == loaded.steps or not (steps or loaded.in_pass):
            self.rest_is_empty |= steps > 0 and not loaded.in_pass
        elif self.was_left and not steps:
            self._go_to(self._begin_anew(loaded))
        else:
            raise StateError(
                f"{steps} batches are to be skipped, but the checkpoint was saved after "
                f"{loaded.steps}. Leave out skip_first_batches, as the loader has its place. Under "
                "the Trainer, keep gradient_accumulation_steps, or pass ignore_data_skip=True"
            )

    def _identity(self) -> dict[str, Any]:
        """What must be the same for an epoch to go on."""
        return {"processes": process_count()}

    def _run_empty_loop(self) -> None:
        """Do what the start of a loop does, besides reading."""

    def _batches(self, loaded: LoopPlace | None) -> Iterator[Any]:
        """Yield one loop's batches, and note the place before each read ahead."""
        raise NotImplementedError

    def place(self) -> LoopPlace:
        """Where the loop stands. This is cheap enough to ask at every step."""
        raise NotImplementedError

    def at_next_epoch(self, place: LoopPlace) -> LoopPlace:
        """Where the next loop begins, if this one is left at `place`."""
        raise NotImplementedError

    def _save(self, place: LoopPlace) -> dict[str, Any]:
        """The state's "loader", and any other entries of this kind of loader."""
        raise NotImplementedError

    def _load(self, stored: LoopPlace, state: dict[str, Any]) -> LoopPlace:
        """Move the loader to `stored`, whose position is the state's "loader"."""
        raise NotImplementedError

    def _begin_anew(self, loaded: LoopPlace) -> LoopPlace:
        """Give up the rest of the loaded epoch, as a `break` does."""
        raise NotImplementedError

    def _skip(self, steps: int) -> None:
        """Leave out the first batches of the next loop, when no state says where they end."""
        raise NotImplementedError


def _skipped_again(steps: int, unused: int) -> StateError:
    return StateError(
        f"load_state has left out the {steps} batches that were trained on, but the loop took "
        f"{unused} more before any backward, so it seems to skip them again. Replace its own "
        f"skipping with skip_first_batches(loader, {steps}), which also ends this check"
    )


def state_file(folder: str, number: int, rank: int) -> Path:
    return Path(folder, f"dataworkers_{number}_rank_{rank}.bin")


def read_state(folder: str, number: int, rank: int) -> Any:
    """Read a loader's state for this rank from a checkpoint, or return None.

    Some scripts save on the first process alone, whose file then serves for all.
    """
    for file in (state_file(folder, number, rank), state_file(folder, number, 0)):
        if file.exists():
            return torch.load(file, weights_only=True)
    return None


def is_in_pass(state: dict[str, Any]) -> bool:
    """Whether a state was saved within an epoch.

    States of the first release say this only in the loader's own part.
    """
    return bool(state["in_pass"] if "in_pass" in state else state["loader"]["in_pass"])


def process_count() -> int:
    from accelerate import PartialState

    return int(PartialState().num_processes)
