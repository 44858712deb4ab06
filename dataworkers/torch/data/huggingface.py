"""Has Accelerate, and the Trainer that is built on it, run and checkpoint our DataLoader.

Accelerate shards a loader by building a stock one within a wrapper of its own. We let it, and then
put ours in that place. tests/torch_layer/test_huggingface.py checks the names that this relies on.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any

import torch

from dataworkers.core import state_format
from dataworkers.torch.base import BaseDataLoader
from dataworkers.torch.data import generators, position
from dataworkers.torch.data.generators import Draws
from dataworkers.torch.data.loader import converted, resume, skip_batches, standing_of
from dataworkers.torch.data.position import Standing, keeps_workers


def integrate(owner: Any) -> None:
    """Have an `Accelerator` or a `Trainer` run its loaders on dataworkers, and save their places.

    Call it before `prepare` or `train`. `save_state` and the Trainer's checkpoints then hold a file
    for each process, from which a run resumes at the exact batch.
    """
    accelerator = getattr(owner, "accelerator", owner)
    if not hasattr(accelerator, "prepare_data_loader"):
        raise TypeError(f"integrate takes an Accelerator or a Trainer, not {type(owner).__name__}")
    if "prepare_data_loader" not in vars(accelerator):
        if accelerator._dataloaders:
            raise ValueError("a loader has been prepared already; call integrate before that")
        _wrap(accelerator, "prepare_data_loader", functools.partial(_prepare, accelerator))
        accelerator.register_save_state_pre_hook(functools.partial(_save_all, accelerator))
        accelerator.register_load_state_pre_hook(functools.partial(_load_all, accelerator))
        _replace_skip_first_batches()
    if owner is not accelerator and "get_train_dataloader" not in vars(owner):
        _TrainerCheckpoints(owner)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For this object alone. The wrapper is given the method first."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def _prepare(accelerator: Any, prepare: Any, given: Any, *more: Any, **named: Any) -> Any:
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    if isinstance(given, _Sharded):
        return prepare(given, *more, **named)
    if isinstance(given, BaseDataLoader):
        given.__dict__.setdefault("_is_accelerate_prepared", False)  # so that it does not warn
    config = accelerator.dataloader_config
    # With it, all processes would write their states to one file.
    stateful, config.use_stateful_dataloader = config.use_stateful_dataloader, False
    try:
        wrapper = prepare(given, *more, **named)
    finally:
        config.use_stateful_dataloader = stateful
    kind: Any = type(wrapper)
    mixin = {DataLoaderShard: _Sharded, DataLoaderDispatcher: _Dispatched}.get(kind)
    if mixin is None:
        warnings.warn(f"Accelerate made a {kind.__name__}, which is left as it is", stacklevel=2)
        return wrapper
    wrapper.base_dataloader = converted(wrapper.base_dataloader, given)
    # Its own `__class__` is a property, which gives that of the loader within.
    vars(object)["__class__"].__set__(wrapper, _subclass(mixin, kind))
    return wrapper


@functools.cache
def _subclass(mixin: type, wrapper: type) -> type:
    return type(wrapper.__name__, (mixin, wrapper), {})


class _Sharded:
    """Accelerate's wrapper is a batch ahead of the loop, so a state is from before that fetch."""

    base_dataloader: Any
    iteration: int
    end_of_dataloader: bool
    before_resuming: Callable[[], None] | None = None
    counts_for_itself = False  # its epochs and steps, as its caller's counts are wrong
    _noted: Standing | None = None
    _steps = 0  # that the loop has had in this epoch, or that the next loop begins after
    _is_loaded = False
    _noted_iteration = 0
    _loop_draws: Draws | None = None  # set aside for the first fetch of a resumed epoch

    def __iter__(self) -> Iterator[Any]:
        if self.before_resuming is not None:
            self.before_resuming()
        if not self._is_loaded:
            self._steps = 0
        elif self._noted is not None and self._noted.in_pass:
            # That fetch came before the step that was saved, and so saw other global generators.
            self._loop_draws = generators.read(generators.GLOBALS)
            generators.write(generators.GLOBALS, self._noted.draws)
        self._is_loaded, self.before_resuming = False, None
        try:
            for batch in super().__iter__():  # type: ignore[misc]
                self._steps += 1
                yield batch
        finally:
            self._restore_loop_draws()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(self.iteration if self.counts_for_itself else epoch)  # type: ignore[misc]

    def _restore_loop_draws(self) -> None:
        draws, self._loop_draws = self._loop_draws, None
        generators.write(generators.GLOBALS, draws or {})

    def _update_state_dict(self) -> None:
        self._note()

    def _note(self) -> None:
        self._restore_loop_draws()
        standing = standing_of(self.base_dataloader)
        if self.end_of_dataloader and standing.in_pass:
            standing = standing.following(keeps_workers(self.base_dataloader))
        self._noted, self._noted_iteration = standing, self.iteration + self.end_of_dataloader

    def _batches_in_a_step(self) -> int:
        return 1

    def state_dict(self) -> dict[str, Any]:
        base = self.base_dataloader
        standing = standing_of(base) if self._noted is None else self._noted.copy()
        if not standing.in_pass:
            standing.draws = standing_of(base).draws
        return {
            "processes": _processes(),
            "iteration": self.iteration if self._noted is None else self._noted_iteration,
            "steps": self._steps if standing.in_pass else 0,
            "loader": position.save(standing, base),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with state_format.refusing_damage():
            stored, iteration, steps = state["loader"], state["iteration"], state["steps"]
        standing = position.load(stored, self.base_dataloader)
        if standing.in_pass:
            state_format.check_identity(state, {"processes": _processes()})
        resume(self.base_dataloader, standing)
        self.iteration = self._noted_iteration = iteration
        self._noted, self._steps, self._is_loaded = standing.copy(), steps, True

    def skip_to(self, steps: int) -> None:
        """Have the next loop begin after this many steps."""
        base, noted = self.base_dataloader, self._noted
        if self.counts_for_itself:
            return
        if self._is_loaded and noted is not None and noted.in_pass:
            if steps == self._steps:
                return
            warnings.warn(
                f"{steps} batches are to be skipped, but the checkpoint was saved after "
                f"{self._steps}, so its place in the data is not used",
                stacklevel=3,
            )
            anew = noted.following(keeps_workers=False)
            anew.epoch, anew.draws = noted.epoch, {}
            resume(base, anew)
        self._noted, self._steps, self._is_loaded = None, steps, True
        skip_batches(base, steps * self._batches_in_a_step())


class _Dispatched(_Sharded):
    """The first process reads a batch for each of the others, which read none."""

    split_batches: bool
    submesh_tp: Any
    _has_fetched = False

    def __iter__(self) -> Iterator[Any]:
        self._has_fetched = False
        return super().__iter__()

    def _fetch_batches(self, iterator: Any) -> Any:
        if self._has_fetched:
            self._note()
        self._has_fetched = True
        iterator.open(prefetches=True)  # on every process, so that none keeps a loaded state
        return super()._fetch_batches(iterator)  # type: ignore[misc]

    def _update_state_dict(self) -> None:
        if self.end_of_dataloader:
            self._note()

    def _batches_in_a_step(self) -> int:
        return 1 if self.split_batches or getattr(self, "submesh_tp", None) else _processes()


def _processes() -> int:
    from accelerate import PartialState

    return int(PartialState().num_processes)


@functools.cache
def _replace_skip_first_batches() -> None:
    """It would build a stock loader, and leave a loaded state for the epoch after.

    Scripts and the Trainer import it by name, so it is replaced in each module that has it.
    """
    from accelerate import skip_first_batches as original

    @functools.wraps(original)
    def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, _Sharded):
            return original(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get("skip_first_batches") is original:
            names["skip_first_batches"] = skip_first_batches


def _file(folder: str, number: int, rank: int) -> Path:
    return Path(folder, f"dataworkers_{number}_rank_{rank}.bin")


def _save(loader: Any, folder: str, number: int, rank: int) -> None:
    if isinstance(loader, _Sharded):
        torch.save(loader.state_dict(), _file(folder, number, rank))


def _load(loader: Any, folder: str, number: int, rank: int) -> bool:
    """Some scripts save on the first process alone, whose file then serves for all."""
    for file in (_file(folder, number, rank), _file(folder, number, 0)):
        if file.exists() and isinstance(loader, _Sharded):
            loader.load_state_dict(torch.load(file, weights_only=True))
            return True
    warnings.warn(
        f"{folder} holds no state of loader {number}, so only skip_first_batches can resume it",
        stacklevel=2,
    )
    return False


def _save_all(accelerator: Any, models: object, weights: object, folder: str) -> None:
    for number, loader in enumerate(accelerator._dataloaders):
        _save(loader, folder, number, accelerator.process_index)


def _load_all(accelerator: Any, models: object, folder: str) -> None:
    for number, loader in enumerate(accelerator._dataloaders):
        _load(loader, folder, number, accelerator.process_index)


class _TrainerCheckpoints:
    """Callbacks are not told which checkpoint a Trainer resumes, so its methods are wrapped."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loader: Any = None
        self._has_loaded_draws = False
        self._load_draws = trainer._load_rng_state
        _wrap(trainer, "get_train_dataloader", self._make)
        _wrap(trainer, "_save_rng_state", self._save)
        _wrap(trainer, "_load_optimizer_and_scheduler", self._load)
        trainer._load_rng_state = self._load_draws_once

    def _make(self, make: Callable[[], Any]) -> Any:
        self._loader, self._has_loaded_draws = make(), False
        return self._loader

    def _save(self, save: Callable[[str], None], folder: str) -> None:
        save(folder)
        _save(self._loader, folder, 0, self._trainer.args.process_index)

    def _load(self, load: Callable[[str | None], None], folder: str | None) -> None:
        load(folder)
        args = self._trainer.args
        if (
            folder
            and not args.ignore_data_skip
            and _load(self._loader, folder, 0, args.process_index)
        ):
            self._loader.before_resuming = functools.partial(self._load_draws_once, folder)
            # With no length, the Trainer takes all its steps so far to be of one first epoch.
            self._loader.counts_for_itself = not isinstance(self._loader.dataset, Sized)

    def _load_draws_once(self, folder: str | None) -> None:
        """The Trainer would load them only after it has fetched, which may draw from them too."""
        if not self._has_loaded_draws:
            self._has_loaded_draws = True
            self._load_draws(folder)
