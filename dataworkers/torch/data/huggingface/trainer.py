"""Has a Trainer's checkpoints hold the place in the data."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from dataworkers.core.results import add_note
from dataworkers.errors import StateError
from dataworkers.torch.data.huggingface.accelerator import integrate_accelerator
from dataworkers.torch.data.huggingface.methods import require_methods, wrap_method
from dataworkers.torch.data.huggingface.state_files import load_state, state_file
from dataworkers.torch.data.huggingface.wrappers import LoopPlace, Sharded


def _length(loader: Any) -> int | None:
    """As the Trainer finds it. Accelerate's shard of a stream has a `__len__` that may raise."""
    try:
        return len(loader)
    except (TypeError, AttributeError):
        return None


class TrainerCheckpoints:
    """Callbacks are not told which checkpoint a Trainer resumes, so its methods are wrapped."""

    def __init__(self, trainer: Any) -> None:
        wrappers: dict[str, Callable[..., Any]] = {
            "create_accelerator_and_postprocess": self._renew,
            "_load_optimizer_and_scheduler": self._note_folder,
            "get_batch_samples": self._fetch,
            "_save_rng_state": self._save,
        }
        needed = "the Trainer of transformers 4.46 or later"
        require_methods(trainer, (*wrappers, "_load_rng_state"), needed)
        integrate_accelerator(trainer.accelerator)
        self._trainer = trainer
        self._loader: Sharded | None = None
        self._folder: str | None = None  # that the next run resumes
        self._before_fetch: tuple[int, LoopPlace] | None = None  # with the Trainer's step
        self._has_loaded_draws = False
        self._load_draws = trainer._load_rng_state
        for name, wrapper in wrappers.items():
            wrap_method(trainer, name, wrapper)
        wrap_method(trainer.callback_handler, "on_train_begin", self._begin)
        trainer._load_rng_state = self._load_draws_once
        if hasattr(trainer, "get_resumed_dataloader"):
            wrap_method(trainer, "get_resumed_dataloader", self._skip)

    def _renew(self, create: Callable[[], None]) -> None:
        """Each trial of a hyperparameter search has a new Accelerator."""
        create()
        integrate_accelerator(self._trainer.accelerator)

    def _note_folder(self, load: Callable[[str | None], None], folder: str | None) -> None:
        load(folder)
        self._folder = folder

    def _begin(self, call_back: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """The place is loaded after the callbacks, one of which may look at a batch."""
        # A run that failed before it began leaves its folder, which a new run must not take up.
        folder, self._folder = self._folder if self._trainer.state.global_step else None, None
        control, args = call_back(*arguments, **named), self._trainer.args
        loader = self._trainer.callback_handler.train_dataloader
        self._loader, self._before_fetch, self._has_loaded_draws = None, None, False
        if not isinstance(loader, Sharded):
            warnings.warn(
                "checkpoints will hold no place in the data, as the Trainer's loader is a "
                f"{type(loader).__name__}; have get_train_dataloader return what "
                "self.accelerator.prepare gives",
                stacklevel=2,
            )
            return control
        # The Trainer ends an epoch at the loader's length, but in 4.x not one that it resumes.
        self._loader, loader.most_steps = loader, _length(loader)
        try:
            if (
                folder
                and not args.ignore_data_skip
                and load_state(loader, folder, 0, args.process_index)
            ):
                loader.before_resuming = functools.partial(self._resume, loader, folder)
                loader.was_left = False
                # With no length, the Trainer takes all its steps so far to be of one first epoch.
                loader.counts_for_itself = loader.most_steps is None
        except StateError as error:
            add_note(error, "dataworkers: or pass ignore_data_skip=True, which loads no place")
            raise
        return control

    def _skip(self, skip: Callable[[Any, int], Any], dataloader: Any, num_batches: int) -> Any:
        """A subclass's own way to skip would do so on top of the place that was loaded."""
        if not isinstance(dataloader, Sharded) or dataloader.loaded is None:
            return skip(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    def _resume(self, loader: Sharded, folder: str) -> None:
        if not loader.was_told_to_skip:  # so the Trainer takes this for the start of an epoch
            loader.skip_to(0)
        self._load_draws_once(folder)

    def _load_draws_once(self, folder: str | None) -> None:
        """The Trainer would load them only after it has fetched, which may draw from them too."""
        if not self._has_loaded_draws:
            self._has_loaded_draws = True
            self._load_draws(folder)

    def _fetch(self, fetch: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """A checkpoint on SIGTERM can come between the fetch of a step's batches and that step."""
        step, earlier = self._trainer.state.global_step, self._before_fetch
        if self._loader is not None and (earlier is None or earlier[0] != step):
            self._before_fetch = step, self._loader.place()
        return fetch(*arguments, **named)

    def _save(self, save: Callable[[str], None], folder: str) -> None:
        save(folder)
        trainer, loader, earlier = self._trainer, self._loader, self._before_fetch
        if loader is None:
            return
        place = (
            earlier[1] if earlier and earlier[0] == trainer.state.global_step else loader.place()
        )
        if trainer.control.should_epoch_stop or place.steps == loader.most_steps:
            place = place.at_next_epoch(loader.base_dataloader)
        torch.save(loader.state_at(place), state_file(folder, 0, trainer.args.process_index))
