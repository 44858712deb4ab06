"""Has an Accelerator prepare our DataLoader, and save and load its state.

Accelerate shards a loader by building a stock one within a wrapper of its own. We let it, and then
put ours in that place.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from typing import Any

import torch

from dataworkers.loader import Loader
from dataworkers.torch.data.huggingface.methods import require_methods, wrap_method
from dataworkers.torch.data.huggingface.state_files import load_state, read_state, state_file
from dataworkers.torch.data.huggingface.wrappers import Dispatched, Sharded
from dataworkers.torch.data.loader import DataLoader, converted


def integrate_accelerator(accelerator: Any) -> None:
    if "prepare_data_loader" in vars(accelerator):
        return
    from accelerate.data_loader import DataLoaderDispatcher

    require_methods(
        DataLoaderDispatcher, ("_update_state_dict", "_fetch_batches"), "Accelerate 1.x"
    )
    if accelerator._dataloaders:
        raise ValueError("a loader has been prepared already; call integrate before that")
    wrap_method(accelerator, "prepare_data_loader", functools.partial(_prepare, accelerator))
    wrap_method(accelerator, "prepare", _prepare_all)
    accelerator.register_save_state_pre_hook(functools.partial(_save_all, accelerator))
    accelerator.register_load_state_pre_hook(functools.partial(_load_all, accelerator))


def _prepare_all(prepare: Any, *objects: Any, **named: Any) -> Any:
    if any(isinstance(each, Loader) for each in objects):
        warnings.warn(
            "prepare does nothing to a dw.Loader, so save_state will not save its place. Leave it "
            "out of prepare, and save each process's loader.state_dict() with the checkpoint",
            stacklevel=2,
        )
    return prepare(*objects, **named)


def _prepare(accelerator: Any, prepare: Any, data_loader: Any, *more: Any, **named: Any) -> Any:
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    if isinstance(data_loader, DataLoader):
        data_loader.__dict__.setdefault("_is_accelerate_prepared", False)  # or it would warn
    config = accelerator.dataloader_config
    # With it, all processes would write their states to one file.
    stateful, config.use_stateful_dataloader = config.use_stateful_dataloader, False
    try:
        wrapper = prepare(data_loader, *more, **named)
    finally:
        config.use_stateful_dataloader = stateful
    if isinstance(wrapper, Sharded):
        return wrapper
    kind: Any = type(wrapper)
    mixin = {DataLoaderShard: Sharded, DataLoaderDispatcher: Dispatched}.get(kind)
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


@functools.cache
def _replace_skip_first_batches() -> None:
    """It would build a stock loader, and leave a loaded state for the epoch after.

    Scripts import it under any name and into any scope, so it is its code that is replaced.
    """
    from accelerate.data_loader import skip_first_batches

    function = inspect.unwrap(skip_first_batches)
    original = types.FunctionType(function.__code__, function.__globals__)

    def skip(dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, Sharded):
            return original(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    function.__globals__["_dataworkers_skip"] = skip
    function.__code__ = _skip_first_batches.__code__


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    return globals()["_dataworkers_skip"](dataloader, num_batches)  # those of Accelerate's module


def _save_all(accelerator: Any, models: object, weights: object, folder: str) -> None:
    for number, loader in enumerate(accelerator._dataloaders):
        if isinstance(loader, Sharded):
            torch.save(loader.state_dict(), state_file(folder, number, accelerator.process_index))


def _load_all(accelerator: Any, models: object, folder: str) -> None:
    loaders, rank = list(accelerator._dataloaders), accelerator.process_index
    for number, loader in enumerate(loaders):
        if not load_state(loader, folder, number, rank):
            continue
        if loader.was_left:
            others = [each for each in loaders if isinstance(each, Sharded) and each is not loader]
            loader.before_resuming = functools.partial(_warn_if_left, loader, number, others)
        elif rank and not loader.loaded.standing.in_pass:
            # With even_batches=False, the first process may have a batch left where this has none.
            first = read_state(folder, number, 0)
            loader.rest_is_empty = first is not None and first["iteration"] < loader.iteration
    number = len(loaders)
    while (state := read_state(folder, number, rank)) is not None:
        if state["loader"]["in_pass"]:
            warnings.warn(
                f"{folder} holds a place within an epoch of loader {number}, but only "
                f"{len(loaders)} are prepared, so it is not used; prepare each loader once, in the "
                "same order, before load_state",
                stacklevel=3,
            )
        number += 1


def _warn_if_left(loader: Sharded, number: int, others: list[Sharded]) -> None:
    """A `break` may have ended the run, or only an evaluation.

    It is taken to have ended the run only for the first loader, if no other loop comes before.
    """
    is_in_doubt = number > 0 or any(other.has_run or other.resumes_a_loop for other in others)
    if is_in_doubt and not loader.was_told_to_skip:
        steps = loader.place().steps
        warnings.warn(
            f"the loop over loader {number} had been left after {steps} batches when the state was "
            "saved, and now goes on from there. After load_state, call skip_first_batches(loader, "
            f"0) to have it begin anew, as an evaluation should, or with {steps} to confirm this",
            stacklevel=3,
        )
