"""Has a Trainer take a `dw.Loader`, and has its checkpoints hold the place in the data.

No other module uses the Trainer's private names.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from dataworkers.batching.pack import Packed
from dataworkers.core.results import add_note
from dataworkers.errors import StateError
from dataworkers.loader import Loader
from dataworkers.torch.data.huggingface.accelerator import integrate_accelerator, require_methods
from dataworkers.torch.data.huggingface.evaluation import evaluate
from dataworkers.torch.data.huggingface.fitted import FittedLoader
from dataworkers.torch.data.huggingface.prepared import LoopPlace, PreparedLoader, state_file
from dataworkers.torch.trainers import wrap_methods

Method = Callable[..., Any]


def _length(loader: Any) -> int | None:
    """Return a loader's length as the Trainer finds it, or None.

    Accelerate's shard of a stream has a `__len__` that may raise.
    """
    try:
        return len(loader)
    except (TypeError, AttributeError):
        return None


class TrainerIntegration:
    """Makes one Trainer save and resume its place in the data.

    Callbacks are not told which checkpoint a Trainer resumes, so its methods are wrapped.
    """

    def __init__(self, trainer: Any) -> None:
        wrappers: dict[str, Method] = {
            "create_accelerator_and_postprocess": self._renew,
            "_get_dataloader": self._make_loader,
            "get_train_dataloader": self._get_loader,
            "get_eval_dataloader": self._get_loader,
            "get_test_dataloader": self._get_loader,
            "_inner_training_loop": self._train,
            "get_batch_samples": self._fetch,
            "evaluation_loop": self._evaluate,
            "_save_rng_state": self._save,
        }
        called = ("_load_rng_state", "_maybe_log_save_evaluate")
        require_methods(trainer, (*wrappers, *called), "the Trainer of transformers 4.52 or later")
        integrate_accelerator(trainer.accelerator)
        self._trainer, self._load_draws = trainer, trainer._load_rng_state
        self._forget_run({})
        wrap_methods(trainer, **wrappers)
        wrap_methods(
            trainer.callback_handler,
            on_train_begin=self._begin,
            on_epoch_begin=self._begin_epoch,
            on_step_end=self._end_step,
            on_epoch_end=self._end_epoch,
        )
        trainer._load_rng_state = self._load_draws_once
        if hasattr(trainer, "get_resumed_dataloader"):
            wrap_methods(trainer, get_resumed_dataloader=self._skip)

    def _forget_run(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments  # These are the arguments of the next run.
        self._loader: PreparedLoader | None = None
        # The number is the Trainer's step at that fetch.
        self._before_fetch: tuple[int, LoopPlace] | None = None
        self._epoch_began_at: int | None = None  # the Trainer's step, until that epoch's end
        self._has_loaded_draws = self._owes_epoch_end = False

    def _renew(self, create: Callable[[], None]) -> None:
        """Integrate the new Accelerator that each trial of a hyperparameter search has."""
        create()
        integrate_accelerator(self._trainer.accelerator)

    def _make_loader(self, make: Method, dataset: Any, *more: Any, **named: Any) -> Any:
        if isinstance(dataset, Loader):
            return self._trainer.accelerator.prepare(dataset)
        return make(dataset, *more, **named)

    def _get_loader(self, get: Method, *arguments: Any, **named: Any) -> Any:
        """Prepare a `dw.Loader` that a subclass has returned as it is."""
        loader = get(*arguments, **named)
        return self._trainer.accelerator.prepare(loader) if isinstance(loader, Loader) else loader

    def _evaluate(self, loop: Method, dataloader: Any, *more: Any, **named: Any) -> Any:
        if not isinstance(dataloader, FittedLoader):
            return loop(dataloader, *more, **named)
        if dataloader is self._loader and self._trainer.is_in_train:
            raise ValueError(
                f"{dataloader.name} is being trained on, and serves one loop at a time; make a "
                "second loader for the evaluation"
            )
        return evaluate(self._trainer, dataloader, lambda: loop(dataloader, *more, **named))

    def _train(self, train: Method, *arguments: Any, **named: Any) -> Any:
        self._forget_run(named)
        return train(*arguments, **named)

    def _begin(self, call_back: Method, *arguments: Any, **named: Any) -> Any:
        """Load the saved place as training begins.

        That comes after the callbacks, one of which may look at a batch.
        """
        trainer, folder = self._trainer, self._arguments["resume_from_checkpoint"]
        loader = trainer.callback_handler.train_dataloader
        if not isinstance(loader, PreparedLoader):
            raise TypeError(
                "checkpoints would hold no place in the data, as the Trainer's loader is a "
                f"{type(loader).__name__}; have get_train_dataloader return a dw.Loader, or what "
                "self.accelerator.prepare gives"
            )
        trainer.control = call_back(*arguments, **named)
        # The Trainer ends an epoch at the loader's length, but in 4.x not one that it resumes.
        self._loader, loader.most_steps = loader, _length(loader)
        loader.fixed_epoch, loader.ignores_skips = None, False
        if folder and trainer.state.global_step and not trainer.args.ignore_data_skip:
            self._load(loader, folder)
        if self._owes_epoch_end and trainer.state.global_step >= trainer.state.max_steps:
            self._finish_saved_epoch(loader)
        return trainer.control

    def _load(self, loader: PreparedLoader, folder: str) -> None:
        try:
            state = loader.load_from(folder, 0, self._trainer.args.process_index)
        except StateError as error:
            add_note(error, "dataworkers: or pass ignore_data_skip=True, which loads no place")
            raise
        if state is not None:
            loader.before_resuming = functools.partial(self._resume, loader, folder)
            # With no length, the Trainer takes all its steps so far to be of one first epoch.
            loader.was_left, loader.ignores_skips = False, loader.most_steps is None
            self._owes_epoch_end = state.get("owes_epoch_end", False)

    def _begin_epoch(self, call_back: Method, *arguments: Any, **named: Any) -> Any:
        """Set the loader's epoch as the Trainer begins one.

        The Trainer infers a resumed run's epoch from its step, so we count from the state's.
        """
        if (loader := self._loader) is not None:
            if self._owes_epoch_end:
                self._finish_saved_epoch(loader)
            if loader.loaded is not None:
                loader.fixed_epoch = loader.loaded.iteration
            elif loader.fixed_epoch is not None:
                loader.fixed_epoch += 1
        self._epoch_began_at = self._trainer.state.global_step
        return call_back(*arguments, **named)

    def _end_step(self, call_back: Method, *arguments: Any, **named: Any) -> Any:
        """Give a resumed run the `state.epoch` that the Trainer works out in an unbroken one."""
        trainer, loader = self._trainer, self._loader
        if loader is not None and loader.fixed_epoch is not None:
            in_all = trainer.state.max_steps * trainer.args.gradient_accumulation_steps
            share = loader.place().steps / (loader.most_steps or in_all)
            trainer.state.epoch = loader.fixed_epoch + share
        return call_back(*arguments, **named)

    def _end_epoch(self, call_back: Method, *arguments: Any, **named: Any) -> Any:
        self._epoch_began_at = None
        return call_back(*arguments, **named)

    def _finish_saved_epoch(self, loader: PreparedLoader) -> None:
        """Run the callbacks, logging, evaluation and saving that end the saved epoch.

        After a checkpoint on an epoch's last batch, the Trainer would skip that epoch's end.
        """
        trainer, given, self._owes_epoch_end = self._trainer, self._arguments, False
        self._load_draws_once(given["resume_from_checkpoint"])
        handler, state = trainer.callback_handler, trainer.state
        trainer.control = handler.on_epoch_end(trainer.args, state, trainer.control)
        trainer._maybe_log_save_evaluate(
            torch.zeros((), device=trainer.args.device),
            None,
            trainer.model_wrapped,
            given["trial"],
            loader.place().iteration - 1,
            given["ignore_keys_for_eval"],
            time.time(),
        )
        loader.rest_is_empty = trainer.control.should_training_stop

    def _skip(self, skip: Callable[[Any, int], Any], dataloader: Any, num_batches: int) -> Any:
        """Let a loader with a loaded place do its own skipping.

        A subclass's own way to skip would do so on top of the place that was loaded.
        """
        if not isinstance(dataloader, PreparedLoader) or dataloader.loaded is None:
            return skip(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    def _resume(self, loader: PreparedLoader, folder: str) -> None:
        if not loader.was_told_to_skip:  # The Trainer then takes this for the start of an epoch.
            loader.skip_to(0)
        self._load_draws_once(folder)

    def _load_draws_once(self, folder: str | None) -> None:
        """Load the checkpoint's random generators, unless that has been done.

        The Trainer would load them only after it has fetched, which may draw from them too.
        """
        if not self._has_loaded_draws:
            self._has_loaded_draws = True
            self._load_draws(folder)

    def _fetch(self, fetch: Method, *arguments: Any, **named: Any) -> Any:
        """Fetch a step's batches, and note the place before them.

        A checkpoint on SIGTERM can come between the fetch of a step's batches and that step.
        """
        step, earlier = self._trainer.state.global_step, self._before_fetch
        if self._loader is not None and (earlier is None or earlier[0] != step):
            self._before_fetch = step, self._loader.place()
        fetched = fetch(*arguments, **named)
        if any(isinstance(batch, Packed) for batch in fetched[0]):
            raise TypeError(
                "the Trainer takes a dict of a model's arguments, not a Packed; give the loader "
                "transform=dataworkers.torch.causal_lm"
            )
        return fetched

    def _save(self, save: Callable[[str], None], folder: str) -> None:
        save(folder)
        trainer, loader, earlier = self._trainer, self._loader, self._before_fetch
        if loader is None:
            return
        place = (
            earlier[1] if earlier and earlier[0] == trainer.state.global_step else loader.place()
        )
        if place.in_pass and (
            trainer.control.should_epoch_stop or place.steps == loader.most_steps
        ):
            place = loader.at_next_epoch(place)
        has_stepped = self._epoch_began_at not in (None, trainer.state.global_step)
        # The Trainer itself comes back to an epoch that it thinks has steps left.
        is_over = not place.in_pass and loader.most_steps in (None, place.steps)
        state = loader.state_at(place) | {"owes_epoch_end": has_stepped and is_over}
        torch.save(state, state_file(folder, 0, trainer.args.process_index))
