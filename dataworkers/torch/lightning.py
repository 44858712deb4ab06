"""Makes loaders exact under Lightning's Trainer. No other file uses Lightning's private names.

Lightning saves only rank 0's loaders, counts a prefetched batch as trained on, and loses its place
near an epoch's end. So a trainer that is given one of our loaders has a few of its methods wrapped.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, TypedDict

import torch

from dataworkers.core.callers import callers
from dataworkers.environment.mesh import Shard
from dataworkers.errors import StateError
from dataworkers.loader import Loader, state_later, stated_shard
from dataworkers.state.merge import merge_states
from dataworkers.streams.stream import has_state
from dataworkers.torch.data import generators
from dataworkers.torch.data import loader as drop_in
from dataworkers.torch.data.loader import DataLoader
from dataworkers.torch.trainers import fit_to_trainer, wrap_methods

# What is used of `trainer.fit_loop`.
_LOOP_NAMES = (
    "_combined_loader", "_combined_loader_states_to_load", "_load_combined_loader_states",
    "_last_train_dl_reload_epoch", "_loaded_from_state_dict", "_restarting", "on_iteration_done",
    "on_run_start", "epoch_progress.current.processed", "epoch_loop.batch_progress.is_last_batch",
    "epoch_loop._skip_next_val", "epoch_loop.on_run_start", "epoch_loop.on_advance_end",
    "epoch_loop.val_loop._combined_loader", "epoch_loop.val_loop.setup_data",
    "epoch_loop.val_loop._last_val_dl_reload_epoch", "epoch_loop.val_loop.on_run_end",
    "trainer._accelerator_connector.use_distributed_sampler",
)  # fmt: skip
_FORMAT = "dataworkers_format"
_HOW_TO_START_AFRESH = (
    "To go on without the loaders' saved place, have the module's on_load_checkpoint delete "
    'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]'
)

State = dict[str, Any]


class SavedLoader(TypedDict, total=False):
    state: State
    next_epoch: int  # It is set only for a `dw.Loader` whose loop is over.


class SavedRank(TypedDict, total=False):
    """One rank's part of a checkpoint. One in Lightning's own format gives only `training`."""

    training: list[SavedLoader]
    validation: list[SavedLoader]
    draws: generators.Draws  # The global generators decide a DataLoader's later orders.
    metrics: dict[str, torch.Tensor]  # Callbacks may monitor these at the epoch's end.
    reloaded_at: float  # the epoch in which `train_dataloader` was last called
    validation_reloaded_at: float
    is_validating: bool  # whether a validation had begun after the latest batch
    is_validated: bool  # whether that was past its batches


def attach() -> None:
    """Hook into the Trainer that is setting up a loader further up this thread's stack."""
    for module, frame in callers():
        package, found, _ = module.partition(".loops.")
        if found and package.endswith(("lightning.pytorch", "pytorch_lightning")):
            trainer = frame.f_locals["self"].trainer
            if not hasattr(trainer, "dataworkers_hooks"):
                _check_version(trainer, sys.modules[package].__version__)
                trainer.dataworkers_hooks = TrainerHooks(trainer)
            return


def _check_version(trainer: Any, version: str) -> None:
    fault = "" if (2, 5) <= tuple(map(int, re.findall(r"\d+", version))) < (3,) else "other loops"
    try:
        attrgetter(*_LOOP_NAMES)(trainer.fit_loop)
    except AttributeError as error:
        fault = fault or f"no {error.name}"
    if fault:
        raise RuntimeError(  # Lightning would replace a TypeError's message with its own.
            f"Lightning {version} has {fault}, so a resume would not be exact; use Lightning 2.5 "
            "or 2.6, or upgrade dataworkers"
        )


class TrainerHooks:
    """What one Trainer does differently once it has been given one of our loaders."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._epoch_loop = epoch_loop = trainer.fit_loop.epoch_loop
        self._loaders: list[Any] = []  # the training loaders that have a state, if any is ours
        self._is_open = False  # whether Lightning has made the first epoch's iterators itself
        # The key is the number of batches that had been fetched.
        self._places: dict[int, Callable[[], list[SavedLoader]]] = {}
        self._before_validation: Callable[[], SavedRank] | None = None
        self._is_validated = False
        self._resumed: SavedRank | None = None  # It is kept until the first epoch has begun.
        self._is_step_unfinished = False  # whether what follows the saved batch is still to do
        wrap_methods(trainer.strategy, process_dataloader=self._divide, save_checkpoint=self._save)
        trainer.strategy.reduce = _ExactReduce(trainer.strategy.reduce)
        wrap_methods(self._loop, _load_combined_loader_states=self._set_up)
        wrap_methods(self._loop, on_run_start=self._begin_training)
        wrap_methods(epoch_loop, on_run_start=self._begin_epoch)
        wrap_methods(epoch_loop.val_loop, run=self._validate, on_run_end=self._end_validation)

    @property
    def _generators(self) -> generators.Generators:
        """The generators to save. The global ones matter only to a DataLoader's orders."""
        return generators.GLOBALS if any(isinstance(x, DataLoader) for x in self._loaders) else {}

    # Setting up

    def _divide(self, process: Callable[[Any], Any], loader: Any) -> Any:
        """Give a `dw.Loader` this rank's shard, as Lightning sets it up."""
        if isinstance(loader, Loader):
            trainer = self._trainer
            given = trainer.distributed_sampler_kwargs
            shard = Shard(given["rank"], given["num_replicas"]) if given else Shard(0, 1)
            stated = stated_shard(loader)
            if stated != "auto" and not trainer._accelerator_connector.use_distributed_sampler:
                shard = stated or Shard(0, 1)
            fit_to_trainer(loader, shard, in_step=trainer.training)
        return process(loader)

    def _set_up(self, load: Callable[[], None]) -> None:
        """Take up Lightning's new training loaders, just before it first iterates them."""
        loop = self._loop
        combined, is_resumed = loop._combined_loader, loop._loaded_from_state_dict
        loaders = combined.flattened
        stateful = [each for each in loaders if has_state(each)]
        self._loaders = stateful if _ours(combined) else []
        if not self._loaders:
            return load()
        self._resumed, self._before_validation, self._is_validated = None, None, False
        if is_resumed:
            self._resume(self._take_own_part())
        natives = [each for each in loaders if isinstance(each, Loader)]
        epoch, has_states = self._trainer.current_epoch, self._resumed and self._resumed["training"]
        for loader in natives:
            if epoch and not (loader.epoch or has_states):
                loader.set_epoch(epoch)  # A reloaded one would repeat the first epoch's order.
        self._note_place(self._epoch_loop.batch_progress.current.ready, forget=True)
        # A DataLoader of a new run must draw its seeds when torch's would.
        self._is_open = not (is_resumed or natives or epoch)
        if is_resumed or natives:
            combined.flattened = [_Unopened(each, combined, loaders) for each in loaders]
        return None

    # Running

    def _begin_training(self, begin: Callable[[], None]) -> None:
        if self._resumed is None:
            return begin()
        self._loop._last_train_dl_reload_epoch = self._resumed["reloaded_at"]
        # The unbroken run made the draws of `on_train_start` only once, before the checkpoint.
        with generators.preserved(self._generators):
            return begin()

    def _begin_epoch(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        if not self._loaders:
            return begin(fetcher)
        epoch_loop, saved = self._epoch_loop, self._resumed
        batches = epoch_loop.batch_progress
        if not (self._is_open or batches.is_last_batch):
            self._note_place(batches.current.ready, forget=True)
            iter(fetcher)
        self._is_open, self._resumed = False, None
        epoch_loop._restarting = True  # This keeps `begin` from making other iterators.
        begin(fetcher)
        epoch_loop.on_iteration_done()
        profile = fetcher._start_profiler

        def before_fetch() -> None:
            self._note_place(fetcher.fetched)
            profile()

        fetcher._start_profiler = before_fetch
        if saved is not None:
            # A loader's own state has the generators from before any prefetched batch.
            generators.write(self._generators, saved.get("draws", {}))
            if self._is_step_unfinished:
                epoch_loop._skip_next_val = saved.get("is_validated", False)
                epoch_loop.on_advance_end(fetcher)
        return None

    def _note_place(self, fetched: int, forget: bool = False) -> None:
        """Note where the loaders stand after `fetched` batches.

        The latest two places are kept, as a resume may need the current batch and a prefetched one.
        """
        kept = {} if forget else {n: at for n, at in self._places.items() if n == fetched - 1}
        self._places = {**kept, fetched: _saved_later(self._loaders, is_over=False)}

    def _validate(self, run: Callable[[], Any]) -> Any:
        if not self._loaders or self._trainer.sanity_checking:
            return run()
        self._before_validation = self._own_part_later(is_validating=True)
        outputs = run()
        self._before_validation, self._is_validated = None, False
        return outputs

    def _end_validation(self, end: Callable[[], Any]) -> Any:
        self._is_validated, self._before_validation = self._before_validation is not None, None
        return end()

    # Saving

    def _own_part_later(self, is_validating: bool) -> Callable[[], SavedRank]:
        """Return a function that gives this rank's part of a checkpoint as of now."""
        batches, is_over = self._epoch_loop.batch_progress, _has_had_all_batches(self._loop)
        earlier = None if is_over else self._places.get(batches.current.processed)
        training = earlier or _saved_later(self._loaders, is_over)
        val_loop = self._epoch_loop.val_loop
        validation = _saved_later(_ours(val_loop._combined_loader), is_over=True)
        # A batch that was cut short will draw again, from the generators in its loader's state.
        is_between_batches = batches.current.ready == batches.current.processed
        part = SavedRank(
            draws=generators.read(self._generators) if is_between_batches else {},
            reloaded_at=self._loop._last_train_dl_reload_epoch,
            validation_reloaded_at=val_loop._last_val_dl_reload_epoch,
            is_validating=is_validating,
            is_validated=self._is_validated,
        )

        def finish() -> SavedRank:
            with contextlib.suppress(StateError):  # Training does not depend on these.
                part["validation"] = validation()
            return {**part, "training": training()}

        return finish

    def _save(self, save: Callable[..., None], checkpoint: State, *args: Any, **more: Any) -> None:
        if self._loaders and "optimizer_states" in checkpoint:  # Weights alone cannot be resumed.
            # Only this slot is still in memory when a new trainer first meets our loaders.
            slot = [{_FORMAT: 1, "ranks": self._parts_of_all_ranks()}]
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = slot
        save(checkpoint, *args, **more)

    def _parts_of_all_ranks(self) -> list[SavedRank]:
        trainer = self._trainer
        part = (self._before_validation or self._own_part_later(self._is_validated))()
        # After an error or in a signal's handler, other ranks may be waiting in another collective.
        has_failed = trainer.interrupted and not trainer.received_sigterm
        if has_failed or any(name.endswith(".signal_connector") for name, _ in callers()):
            return [part]
        tensors = [item for item in trainer.callback_metrics.items() if torch.is_tensor(item[1])]
        part["metrics"] = {name: tensor.detach().cpu() for name, tensor in tensors}
        if trainer.world_size == 1 or not torch.distributed.is_initialized():
            return [part]
        parts: list[SavedRank] = [part] * trainer.world_size
        torch.distributed.all_gather_object(parts, part)
        return parts

    # Resuming

    def _take_own_part(self) -> SavedRank:
        """Take this rank's part from the loaded checkpoint, merging states if the ranks changed."""
        loop, trainer = self._loop, self._trainer
        slot, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        if not slot or not loop.epoch_progress.total.ready:  # The tuner saves before any epoch.
            return SavedRank(training=[])
        if _FORMAT not in slot[0]:
            return SavedRank(training=[SavedLoader(state=state) for state in slot])
        if slot[0][_FORMAT] != 1:
            raise StateError("a later dataworkers saved this checkpoint's loaders; upgrade it")
        parts: list[SavedRank] = slot[0]["ranks"]
        if len(parts) == trainer.world_size:
            return parts[int(trainer.global_rank)]
        part: SavedRank = {**parts[0], "draws": {}}
        for n, (loader, saved) in enumerate(zip(self._loaders, part["training"], strict=False)):
            if isinstance(loader, Loader):
                try:
                    saved["state"] = merge_states(each["training"][n]["state"] for each in parts)
                except StateError as error:
                    raise StateError(
                        f"the checkpoint has the states of {len(parts)} of the ranks, which do not "
                        f"serve {trainer.world_size}: {error}. After an error or SLURM's signal, "
                        "only rank 0's is saved; resume from an earlier checkpoint then"
                    ) from None
        return part

    def _resume(self, saved: SavedRank) -> None:
        loop, trainer, batches = self._loop, self._trainer, self._epoch_loop.batch_progress
        saved.setdefault("reloaded_at", trainer.current_epoch)
        is_over = _has_had_all_batches(loop)
        self._is_step_unfinished = _is_at_batch_end(loop) or saved.get("is_validating", False)
        _settle_progress(loop, is_over)
        if batches.current.ready and not is_over:
            _check_mid_epoch(trainer, bool(saved["training"]))
        every = trainer.reload_dataloaders_every_n_epochs
        if len(saved["training"]) not in (0, len(self._loaders)):
            raise StateError(
                f"the checkpoint has the states of {len(saved['training'])} training loaders, but "
                f"this run has {len(self._loaders)}; pass the same ones as when it was saved"
            )
        if saved.get("validation") and trainer.enable_validation:
            self._resume_validation(saved)
        is_replaced = is_over and every and trainer.current_epoch - saved["reloaded_at"] >= every
        try:
            for loader, own in zip(self._loaders, saved["training"], strict=False):
                _load(loader, own, is_over)
        except StateError as error:
            if not is_replaced:
                error.add_note(_HOW_TO_START_AFRESH)
                raise
        if is_over:
            generators.write(self._generators, saved.pop("draws", {}))
        if loop.restarting:
            trainer.callback_metrics.update(saved.get("metrics", {}))
        self._resumed = saved

    def _resume_validation(self, saved: SavedRank) -> None:
        val_loop = self._epoch_loop.val_loop
        self._trainer.validating = True
        val_loop.setup_data()
        self._trainer.training = True
        val_loop._last_val_dl_reload_epoch = saved["validation_reloaded_at"]
        for loader, own in zip(_ours(val_loop._combined_loader), saved["validation"], strict=False):
            with contextlib.suppress(StateError):  # The user may have changed it.
                _load(loader, own, is_over=True)


class _Unopened:
    """Stands in for a loader while Lightning makes its first iterators.

    It makes those before the hooks that begin an epoch, so they would miss a `set_epoch` there.
    """

    def __init__(self, loader: Any, combined: Any, loaders: list[Any]) -> None:
        self._loader, self._combined, self._loaders = loader, combined, loaders

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._combined.flattened = self._loaders
        return iter(())


class _ExactReduce:
    """Keeps `self.log` from rounding down the ranks' mean count of rows, by which it divides.

    It is no `partial`, as Lightning would then copy the whole trainer at each call of `log`.
    """

    def __init__(self, reduce: Callable[..., Any]) -> None:
        self._reduce = reduce

    def __call__(self, tensor: Any, *args: Any, **more: Any) -> Any:
        is_count = torch.is_tensor(tensor) and not tensor.is_floating_point()
        if is_count and any(name.endswith(".logger_connector.result") for name, _ in callers()):
            tensor = tensor.float()
        return self._reduce(tensor, *args, **more)


def _ours(combined: Any) -> list[Any]:
    loaders = () if combined is None else combined.flattened
    return [each for each in loaders if isinstance(each, (Loader, DataLoader))]


def _saved_later(loaders: list[Any], is_over: bool) -> Callable[[], list[SavedLoader]]:
    """A function that gives their states as of now. With `is_over`, their loops will not go on."""
    notes = []
    for loader in loaders:
        if is_over and isinstance(loader, DataLoader):
            drop_in.leave_pass(loader)
        knows_epoch = is_over and isinstance(loader, Loader)
        note = SavedLoader(next_epoch=loader.epoch) if knows_epoch else SavedLoader()
        notes.append((note, _state_later(loader)))
    return partial(_with_states, notes)  # A closure would keep the trainer from being pickled.


def _with_states(notes: list[tuple[SavedLoader, Callable[[], State]]]) -> list[SavedLoader]:
    return [{**note, "state": state()} for note, state in notes]


def _state_later(loader: Any) -> Callable[[], State]:
    save = type(loader).state_dict
    if save is Loader.state_dict:
        return state_later(loader)
    if save is DataLoader.state_dict:
        return drop_in.state_later(loader)
    if isinstance(loader, (Loader, DataLoader)):  # A subclass has added to the state.
        return partial(dict, loader.state_dict())
    return partial(save, loader)  # Another library's is asked only at a save, as by Lightning.


def _load(loader: Any, saved: SavedLoader, is_over: bool) -> None:
    """Bring a loader to its saved place.

    Lightning ends a loop by counting, so a loader's state may be in an epoch that is over.
    """
    state = saved["state"]
    if is_over and not isinstance(loader, (Loader, DataLoader)):
        return  # Another library's would give the empty rest of that epoch.
    if is_over and isinstance(loader, DataLoader):
        size = getattr(loader.batch_sampler, "batch_size", None)
        if state.get("batch_size", size) != size:
            return  # Its state would be refused, but between epochs a new size loses no row.
    loader.load_state_dict(state)
    if isinstance(loader, Loader):
        loader.set_epoch(saved.get("next_epoch", loader.epoch + (is_over and state["step"] > 0)))
    elif isinstance(loader, DataLoader):
        drop_in.take_up_loaded(loader, is_over)


def _is_at_batch_end(loop: Any) -> bool:
    batches = loop.epoch_loop.batch_progress.current
    return bool(batches.processed > batches.completed)


def _has_had_all_batches(loop: Any) -> bool:
    """Whether the latest epoch that has started is done with its training loaders."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    is_last = batches.is_last_batch and batches.current.ready == batches.current.processed
    return bool(is_last or 0 < epochs.started < epochs.ready)


def _settle_progress(loop: Any, has_had_all_batches: bool) -> None:
    """Put the loop either before an epoch, or within one just after a batch.

    An epoch that was cut short, as by `max_steps`, is taken up again.
    """
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    ended = epochs.current.processed
    is_within = epochs.current.started > ended or _is_at_batch_end(loop)
    if ended and not is_within and not has_had_all_batches:
        ended, is_within = ended - 1, True
    for count in (epochs.current, epochs.total):
        count.ready = count.started = ended + is_within
        count.processed = count.completed = ended
    for count in (batches.current, batches.total):
        count.ready = count.started = count.completed = count.processed
    batches.is_last_batch = has_had_all_batches
    loop.on_iteration_done()
    loop._restarting = loop.epoch_loop.restarting = is_within
    loop.epoch_loop.val_loop.restarting = False


def _check_mid_epoch(trainer: Any, has_states: bool) -> None:
    """Refuse a resume within an epoch that could not be exact, or warn if it has no states."""
    combined = trainer.fit_loop._combined_loader
    fix = "resume from a checkpoint at an epoch's end"
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise StateError(f"Lightning does not save how far a dataloader_iter has got; {fix}")
    is_counted = combined._mode == "max_size_cycle" and math.inf not in combined.limits
    if len(combined.flattened) > 1 and combined._mode != "min_size" and not is_counted:
        raise StateError(
            "Lightning does not save which of several training loaders have ended; "
            f'{fix}, or combine them with dw.Mix or in the mode "min_size"'
        )
    if not has_states:
        raise StateError(
            "this checkpoint has no loader's state, so its epoch would go on with rows from the "
            f"start; {fix}, or finish this epoch with the loader that it began with"
        )
