"""Has Accelerate, and the Trainer that is built on it, run and checkpoint our DataLoader.

Accelerate shards a loader by building a stock one within a wrapper of its own. We let it, and then
put ours in that place. tests/torch_layer/test_huggingface.py checks the names that this relies on.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from dataworkers.core import state_format
from dataworkers.core.results import add_note
from dataworkers.errors import StateError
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
    if owner is not accelerator:
        _require(owner, _TrainerCheckpoints.wrapped, "the Trainer of transformers 4.46 or later")
    if "prepare_data_loader" not in vars(accelerator):
        from accelerate.data_loader import DataLoaderDispatcher

        _require(DataLoaderDispatcher, ("_update_state_dict", "_fetch_batches"), "Accelerate 1.x")
        if accelerator._dataloaders:
            raise ValueError("a loader has been prepared already; call integrate before that")
        _wrap(accelerator, "prepare_data_loader", functools.partial(_prepare, accelerator))
        accelerator.register_save_state_pre_hook(functools.partial(_save_all, accelerator))
        accelerator.register_load_state_pre_hook(functools.partial(_load_all, accelerator))
    if owner is not accelerator and "_save_rng_state" not in vars(owner):
        _TrainerCheckpoints(owner)


def _require(owner: Any, names: tuple[str, ...], needed: str) -> None:
    """A method that is never called would leave a checkpoint with the wrong place, unnoticed."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise TypeError(
            f"integrate needs {needed}, but this one has no {missing[0]}; use such a version, or "
            "upgrade dataworkers"
        )


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For this object alone. The wrapper is given the method first."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def _prepare(accelerator: Any, prepare: Any, data_loader: Any, *more: Any, **named: Any) -> Any:
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    if isinstance(data_loader, BaseDataLoader):
        data_loader.__dict__.setdefault("_is_accelerate_prepared", False)  # or it would warn
    config = accelerator.dataloader_config
    # With it, all processes would write their states to one file.
    stateful, config.use_stateful_dataloader = config.use_stateful_dataloader, False
    try:
        wrapper = prepare(data_loader, *more, **named)
    finally:
        config.use_stateful_dataloader = stateful
    if isinstance(wrapper, _Sharded):
        return wrapper
    kind: Any = type(wrapper)
    mixin = {DataLoaderShard: _Sharded, DataLoaderDispatcher: _Dispatched}.get(kind)
    if mixin is None:
        warnings.warn(f"Accelerate made a {kind.__name__}, which is left as it is", stacklevel=2)
        return wrapper
    _replace_skip_first_batches()
    wrapper.base_dataloader = converted(wrapper.base_dataloader, data_loader)
    wrapper.has_data_seed = getattr(config, "data_seed", None) is not None
    # Its own `__class__` is a property, which gives that of the loader within.
    vars(object)["__class__"].__set__(wrapper, _subclass(mixin, kind))
    return wrapper


@functools.cache
def _subclass(mixin: type, wrapper: type) -> type:
    return type(wrapper.__name__, (mixin, wrapper), {})


class _Place(NamedTuple):
    standing: Standing
    iteration: int  # Accelerate's count of epochs
    steps: int  # that the loop has had in this epoch, or between two epochs in the former

    def at_next_epoch(self, loader: Any) -> _Place:
        if not self.standing.in_pass:
            return self
        standing = self.standing.following(keeps_workers(loader))
        return _Place(standing, self.iteration + 1, self.steps)


class _Sharded:
    """Accelerate's wrapper is a batch ahead of the loop, so a state is from before that fetch."""

    base_dataloader: Any
    iteration: int
    end_of_dataloader: bool
    has_data_seed: bool
    before_resuming: Callable[[], None] | None = None
    counts_for_itself = False  # its epochs and steps, as its caller's counts are wrong
    most_steps: int | None = None  # in an epoch, even if a stream has more batches
    loaded: _Place | None = None  # until a loop takes it up
    was_left = False  # whether the loop of its place has been closed, as by a `break`
    was_told_to_skip = False  # since the latest load
    has_run = False  # since the latest load
    rest_is_empty = False  # of the caller's epoch, so that the loaded place is the next loop's
    _noted: _Place | None = None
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

    def _begin_with_the_others(self) -> None:
        """A loop begins with a broadcast, for which the processes that have batches left wait."""
        from accelerate.utils import synchronize_rng_states

        if kinds := getattr(self, "rng_types", None):
            synchronize_rng_states(kinds, self.synchronized_generator)  # type: ignore[attr-defined]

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
        self._noted = _Place(standing, self.iteration + self.end_of_dataloader, self._steps)

    def place(self) -> _Place:
        base, noted = self.base_dataloader, self._noted
        if noted is None:
            return _Place(standing_of(base), self.iteration, 0)
        standing = noted.standing.copy()
        if not standing.in_pass:
            standing.draws = standing_of(base).draws
        return _Place(standing, noted.iteration, self._steps)

    def _identity(self) -> dict[str, Any]:
        return {"processes": _processes(), "dispatch_batches": isinstance(self, _Dispatched)}

    def _unseeded_sampler(self) -> Any:
        """With no `data_seed`, a seedable sampler has torch's seed, which a new run may not."""
        from accelerate.data_loader import SeedableRandomSampler, get_sampler

        sampler = None if self.has_data_seed else get_sampler(self)
        return sampler if isinstance(sampler, SeedableRandomSampler) else None

    def state_dict(self) -> dict[str, Any]:
        return self.state_at(self.place())

    def state_at(self, place: _Place) -> dict[str, Any]:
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
        self._go_to(_Place(standing, iteration, steps))
        self.iteration, self.was_left = iteration, state.get("was_left", False)
        self.was_told_to_skip = self.has_run = False
        self.before_resuming = None

    def _go_to(self, place: _Place) -> None:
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
                self._go_to(_Place(anew, self.iteration, 0))
        self.loaded = self._noted = None
        self._first_step, self.rest_is_empty = steps, False
        self._skip(steps)

    def _skip(self, steps: int) -> None:
        skip_batches(self.base_dataloader, steps)


class _Dispatched(_Sharded):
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

    def _go_to(self, place: _Place) -> None:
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


@functools.cache
def _replace_skip_first_batches() -> None:
    """It would build a stock loader, and leave a loaded state for the epoch after.

    Scripts import it under any name and into any scope, so it is its code that is replaced.
    """
    from accelerate.data_loader import skip_first_batches

    function = inspect.unwrap(skip_first_batches)
    original = types.FunctionType(function.__code__, function.__globals__)

    def skip(dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Sharded):
            return original(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    function.__globals__["_dataworkers_skip"] = skip
    function.__code__ = _skip_first_batches.__code__


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    return globals()["_dataworkers_skip"](dataloader, num_batches)  # those of Accelerate's module


def _file(folder: str, number: int, rank: int) -> Path:
    return Path(folder, f"dataworkers_{number}_rank_{rank}.bin")


def _read(folder: str, number: int, rank: int) -> Any:
    """Some scripts save on the first process alone, whose file then serves for all."""
    for file in (_file(folder, number, rank), _file(folder, number, 0)):
        if file.exists():
            return torch.load(file, weights_only=True)
    return None


def _load(loader: Any, folder: str, number: int, rank: int) -> bool:
    if not isinstance(loader, _Sharded) or (state := _read(folder, number, rank)) is None:
        warnings.warn(
            f"{folder} holds no state of loader {number}, so only skip_first_batches can resume it",
            stacklevel=2,
        )
        return False
    loader.load_state_dict(state)
    return True


def _save_all(accelerator: Any, models: object, weights: object, folder: str) -> None:
    for number, loader in enumerate(accelerator._dataloaders):
        if isinstance(loader, _Sharded):
            torch.save(loader.state_dict(), _file(folder, number, accelerator.process_index))


def _load_all(accelerator: Any, models: object, folder: str) -> None:
    loaders, rank = list(accelerator._dataloaders), accelerator.process_index
    for number, loader in enumerate(loaders):
        if not _load(loader, folder, number, rank):
            continue
        if loader.was_left:
            others = [each for each in loaders if isinstance(each, _Sharded) and each is not loader]
            loader.before_resuming = functools.partial(_warn_if_left, loader, number, others)
        elif rank and not loader.loaded.standing.in_pass:
            # With even_batches=False, the first process may have a batch left where this has none.
            first = _read(folder, number, 0)
            loader.rest_is_empty = first is not None and first["iteration"] < loader.iteration
    number = len(loaders)
    while (state := _read(folder, number, rank)) is not None:
        if state["loader"]["in_pass"]:
            warnings.warn(
                f"{folder} holds a place within an epoch of loader {number}, but only "
                f"{len(loaders)} are prepared, so it is not used; prepare each loader once, in the "
                "same order, before load_state",
                stacklevel=3,
            )
        number += 1


def _warn_if_left(loader: _Sharded, number: int, others: list[_Sharded]) -> None:
    """A `break` may have ended the run, or only an evaluation. One that ran second is in doubt."""
    if not loader.was_told_to_skip and any(other.has_run for other in others):
        steps = loader.place().steps
        warnings.warn(
            f"the loop over loader {number} had been left after {steps} batches when the state was "
            "saved, and now goes on from there. After load_state, call skip_first_batches(loader, "
            f"0) to have it begin anew, as an evaluation should, or with {steps} to confirm this",
            stacklevel=3,
        )


def _length(loader: Any) -> int | None:
    """As the Trainer finds it. Accelerate's shard of a stream has a `__len__` that may raise."""
    try:
        return len(loader)
    except (TypeError, AttributeError):
        return None


class _TrainerCheckpoints:
    """Callbacks are not told which checkpoint a Trainer resumes, so its methods are wrapped."""

    wrapped = (
        "create_accelerator_and_postprocess",
        "_load_optimizer_and_scheduler",
        "get_batch_samples",
        "_save_rng_state",
        "_load_rng_state",
    )

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loader: _Sharded | None = None
        self._folder: str | None = None  # that the next run resumes
        self._before_fetch: tuple[int, _Place] | None = None  # with the Trainer's step
        self._has_loaded_draws = False
        self._load_draws = trainer._load_rng_state
        _wrap(trainer, "create_accelerator_and_postprocess", self._renew)
        _wrap(trainer, "_load_optimizer_and_scheduler", self._note_folder)
        _wrap(trainer.callback_handler, "on_train_begin", self._begin)
        _wrap(trainer, "get_batch_samples", self._fetch)
        _wrap(trainer, "_save_rng_state", self._save)
        trainer._load_rng_state = self._load_draws_once
        if hasattr(trainer, "get_resumed_dataloader"):
            _wrap(trainer, "get_resumed_dataloader", self._skip)

    def _renew(self, create: Callable[[], None]) -> None:
        """Each trial of a hyperparameter search has a new Accelerator."""
        create()
        integrate(self._trainer.accelerator)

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
        if not isinstance(loader, _Sharded):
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
                and _load(loader, folder, 0, args.process_index)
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
        if not isinstance(dataloader, _Sharded) or dataloader.loaded is None:
            return skip(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    def _resume(self, loader: _Sharded, folder: str) -> None:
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
        torch.save(loader.state_at(place), _file(folder, 0, trainer.args.process_index))
