"""Has an Accelerator prepare our loaders, and save and load their states.

Accelerate shards a DataLoader by building a stock one within a wrapper of its own. We let it, and
then put ours in that place. No other module of this folder uses Accelerate's private names.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from typing import Any

import torch

from dataworkers.errors import StateError
from dataworkers.loader import Loader
from dataworkers.torch.data.huggingface.fitted import FittedLoader, gather_uneven
from dataworkers.torch.data.huggingface.prepared import (
    PreparedLoader,
    is_in_pass,
    read_state,
    state_file,
)
from dataworkers.torch.data.huggingface.wrappers import Dispatched, Sharded
from dataworkers.torch.data.loader import DataLoader, converted
from dataworkers.torch.packing import check_documents_stay_apart, is_packed
from dataworkers.torch.trainers import wrap_methods


def require_methods(owner: Any, names: tuple[str, ...], needed: str) -> None:
    """Refuse a version of a library in which `owner` lacks any of these names.

    A method that is never called would leave a checkpoint with the wrong place, unnoticed.
    """
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise TypeError(
            f"integrate needs {needed}, but this one has no {missing[0]}; use such a version, or "
            "upgrade dataworkers"
        )


def integrate_accelerator(accelerator: Any) -> None:
    """Wrap an Accelerator's methods and register its checkpoint hooks, unless that is done."""
    if "prepare_data_loader" in vars(accelerator):
        return
    from accelerate.data_loader import DataLoaderDispatcher

    needed = "Accelerate 1.x"
    require_methods(DataLoaderDispatcher, ("_update_state_dict", "_fetch_batches"), needed)
    require_methods(accelerator, ("_dataloaders", "_models"), needed)
    if accelerator._dataloaders:
        raise ValueError("a loader has been prepared already; call integrate before that")
    if getattr(getattr(accelerator, "parallelism_config", None), "sp_size", 1) > 1:
        raise ValueError(
            "DeepSpeed's Ulysses makes several steps of each batch, so a resume would lose some; "
            "use cp_size in place of sp_size, or leave out integrate and use torch's DataLoader"
        )
    wrap_methods(
        accelerator,
        prepare=functools.partial(_prepare_all, accelerator),
        prepare_data_loader=functools.partial(_prepare, accelerator),
        backward=functools.partial(_backward, accelerator),
        gather=functools.partial(_gather, accelerator),
        gather_for_metrics=functools.partial(_gather_for_metrics, accelerator),
    )
    accelerator.register_save_state_pre_hook(functools.partial(_save_all, accelerator))
    accelerator.register_load_state_pre_hook(functools.partial(_load_all, accelerator))
    _replace_skip_first_batches()


def _prepare_all(
    accelerator: Any, prepare: Any, *objects: Any, device_placement: Any = None
) -> Any:
    """Fit each `dw.Loader` before `prepare`, which would pass over what is no DataLoader."""
    placements = dict(enumerate(device_placement or ()))
    fitted = [
        _fit(accelerator, each, placements.get(number)) if isinstance(each, Loader) else each
        for number, each in enumerate(objects)
    ]
    return prepare(*fitted, device_placement=device_placement)


def _fit(accelerator: Any, loader: Loader, device_placement: bool | None = None) -> Any:
    from accelerate.data_loader import DataLoaderStateMixin

    for known in accelerator._dataloaders:
        if isinstance(known, FittedLoader) and known.loader is loader:
            return known
    moves = accelerator.device_placement if device_placement is None else device_placement
    device, check = accelerator.device if moves else None, functools.partial(_check, accelerator)
    fitted = _subclass(FittedLoader, DataLoaderStateMixin)(loader, accelerator, device, check)
    accelerator._dataloaders.append(fitted)
    return fitted


def _check(accelerator: Any, batch: Any) -> None:
    for model in accelerator._models if is_packed(batch) else ():
        check_documents_stay_apart(model, accelerator.unwrap_model(model), accelerator.device)


def _prepare(accelerator: Any, prepare: Any, data_loader: Any, *more: Any, **named: Any) -> Any:
    """Let Accelerate wrap a loader, and then put our DataLoader in place of its stock one."""
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    if isinstance(data_loader, (Loader, FittedLoader)):
        loader = data_loader if isinstance(data_loader, Loader) else data_loader.loader
        return _fit(accelerator, loader, more[0] if more else named.get("device_placement"))
    if isinstance(data_loader, DataLoader):
        # Without this flag, our loader refuses to be prepared.
        data_loader.__dict__.setdefault("_is_accelerate_prepared", False)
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
        raise TypeError(
            f"Accelerate made a {kind.__name__}, whose place cannot be saved; leave out integrate, "
            "and use torch's DataLoader"
        )
    wrapper.base_dataloader = converted(wrapper.base_dataloader, data_loader)
    wrapper.has_data_seed = getattr(config, "data_seed", None) is not None
    # Its own `__class__` is a property, which gives that of the loader within.
    vars(object)["__class__"].__set__(wrapper, _subclass(mixin, kind))
    return wrapper


@functools.cache
def _subclass(mixin: Any, base: Any) -> type:
    class Prepared(mixin, base):  # type: ignore[misc]
        def _update_state_dict(self) -> None:
            self.note_place()

        def _fetch_batches(self, iterator: Any) -> Any:
            self.before_dispatch(iterator)
            return super()._fetch_batches(iterator)

    Prepared.__name__ = Prepared.__qualname__ = mixin.__name__
    return Prepared


@functools.cache
def _replace_skip_first_batches() -> None:
    """Make Accelerate's `skip_first_batches` ask a prepared loader to do the skipping.

    The original would build a stock loader, and leave a loaded state for the epoch after.

    Scripts import it under any name and into any scope, so it is its code that is replaced.
    """
    from accelerate.data_loader import skip_first_batches

    function = inspect.unwrap(skip_first_batches)
    original = types.FunctionType(function.__code__, function.__globals__)

    def skip(dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return original(dataloader, num_batches)
        dataloader.skip_to(num_batches)
        return dataloader

    function.__globals__["_dataworkers_skip"] = skip
    function.__code__ = _skip_first_batches.__code__


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    # The globals are Accelerate's, as this code is put into its function.
    return globals()["_dataworkers_skip"](dataloader, num_batches)


def _ours(accelerator: Any) -> dict[int, PreparedLoader]:
    loaders = enumerate(accelerator._dataloaders)
    return {number: loader for number, loader in loaders if isinstance(loader, PreparedLoader)}


def _backward(accelerator: Any, backward: Any, *arguments: Any, **named: Any) -> Any:
    for loader in _ours(accelerator).values():
        loader.note_backward()
    return backward(*arguments, **named)


def _gather(accelerator: Any, gather: Any, tensor: Any) -> Any:
    """Gather tensors from all ranks, also if they differ in length.

    The ranks' batches from a `dw.Loader` may differ in size, which would hang a collective.
    """
    from accelerate.utils import recursively_apply

    def joined(own: Any) -> Any:
        return torch.cat(gather_uneven(own)) if own.ndim else gather(own)

    running = accelerator.gradient_state.active_dataloader
    if accelerator.num_processes == 1 or not isinstance(running, FittedLoader):
        return gather(tensor)
    return recursively_apply(joined, tensor, error_on_other_type=True)


def _gather_for_metrics(
    accelerator: Any, gather: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    running = accelerator.gradient_state.active_dataloader
    gather = running.gather_for_metrics if isinstance(running, FittedLoader) else gather
    return gather(input_data, use_gather_object)


def _save_all(accelerator: Any, models: object, weights: object, folder: str) -> None:
    for number, loader in _ours(accelerator).items():
        torch.save(loader.state_dict(), state_file(folder, number, accelerator.process_index))


def _load_all(accelerator: Any, models: object, folder: str) -> None:
    loaders, rank = _ours(accelerator), accelerator.process_index
    for number, loader in loaders.items():
        if (state := loader.load_from(folder, number, rank)) is None:
            continue
        if rank and not is_in_pass(state):
            # With even_batches=False, the first process may have a batch left where this has none.
            first = read_state(folder, number, 0)
            loader.rest_is_empty = first is not None and first["iteration"] < state["iteration"]
    for number, loader in loaders.items():
        if loader.was_left and loader.trained is None:
            _settle_break(loader, number, [each for each in loaders.values() if each is not loader])
    number = count = len(accelerator._dataloaders)
    while (state := read_state(folder, number, rank)) is not None:
        if is_in_pass(state):
            warnings.warn(
                f"{folder} holds a place within an epoch of loader {number}, but only {count} are "
                "prepared, so it is not used; prepare each loader once, in the same order, before "
                "load_state",
                stacklevel=3,
            )
        number += 1


def _settle_break(loader: PreparedLoader, number: int, others: list[PreparedLoader]) -> None:
    """Decide whether a `break` ended the run or an evaluation, when no `backward` has told.

    It is taken to have ended the run only for the first loader, if no other loop comes before.
    """

    def refuse_if_in_doubt() -> None:
        if not loader.was_told_to_skip and (number or any(other.has_run for other in others)):
            steps = loader.place().steps
            raise StateError(
                f"the loop over loader {number} had been left after {steps} batches when the state "
                "was saved. After load_state, call skip_first_batches(loader, 0) to have it begin "
                f"anew, as an evaluation should, or with {steps} to have it go on"
            )

    if any(other.resumes_a_loop for other in others):
        loader.skip_to(0)
    else:
        loader.before_resuming = refuse_if_in_doubt
