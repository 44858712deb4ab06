"""All that relies on torch's private names. tests/torch_layer/test_internals.py checks each."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["pin_memory"]


class _Visible(threading.local):
    info: Any = None


_visible = _Visible()  # This holds what `get_worker_info` gives on each thread.


def _get_worker_info() -> Any:
    names = globals()  # These are torch's, as this code is put into torch's function.
    return names["_dataworkers_visible"].info or names["_worker_info"]


@functools.cache
def _patch_get_worker_info() -> None:
    """Make torch's `get_worker_info` answer for each thread.

    torch keeps one WorkerInfo for the whole process, and datasets import the function by name.
    So its code is replaced, by code that differs only on threads that have an info of their own.
    """
    vars(torch_worker)["_dataworkers_visible"] = _visible
    torch_worker.get_worker_info.__code__ = _get_worker_info.__code__
    if hasattr(os, "register_at_fork"):
        # The workers of a stock DataLoader within the dataset must see the info that torch gives.
        os.register_at_fork(after_in_child=lambda: setattr(_visible, "info", None))


def become_worker_thread(worker_id: int, count: int, base_seed: int, dataset: Any) -> None:
    """Give this thread a WorkerInfo of its own, which it keeps until it ends."""
    _patch_get_worker_info()
    _visible.info = torch_worker.WorkerInfo(
        id=worker_id, num_workers=count, seed=base_seed + worker_id, dataset=dataset
    )


def become_worker(worker_id: int, count: int, base_seed: int, dataset: Any) -> None:
    """Give this process what one of torch's workers begins with: its seeds and its WorkerInfo."""
    seed = base_seed + worker_id
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(base_seed, worker_id))
    _visible.info = None  # A worker thread of another loader may have forked this process.
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker_id, num_workers=count, seed=seed, dataset=dataset
    )


Stack = Callable[[Sequence[Any]], Any]  # It returns None to leave the tensors to torch.


def _rule_that_tries(stack: Stack) -> Callable[..., Any]:
    stock = default_collate_fn_map[torch.Tensor]

    def rule(tensors: Sequence[Any], **rules: Any) -> Any:
        stacked = stack(tensors)
        return stock(tensors, **rules) if stacked is None else stacked

    return rule


def collate_with(samples: Sequence[Any], stack: Stack) -> Any:
    """Collate as `default_collate` does, but try `stack` on tensors first."""
    rules = {**default_collate_fn_map, torch.Tensor: _rule_that_tries(stack)}
    return collate(samples, collate_fn_map=rules)


@contextlib.contextmanager
def stacking_with(stack: Stack) -> Iterator[None]:
    """Have `default_collate` try `stack` first, on this thread and within the block.

    This is for a worker process, whose `collate_fn` may call `default_collate` itself.
    """
    stock, owner = default_collate_fn_map[torch.Tensor], (os.getpid(), threading.get_ident())

    def if_owner(tensors: Sequence[Any]) -> Any:
        return stack(tensors) if (os.getpid(), threading.get_ident()) == owner else None

    if stock.__module__ == collate.__module__:  # A rule of the user's is kept.
        default_collate_fn_map[torch.Tensor] = _rule_that_tries(if_owner)
    try:
        yield
    finally:
        default_collate_fn_map[torch.Tensor] = stock


def reported_length(loader: Any) -> int | None:
    """The length that an iterable dataset gave when its loader was last asked for one."""
    length: int | None = loader._IterableDataset_len_called
    return length


def is_stock_collate(collate_fn: Any) -> bool:
    """Whether `collate_fn` is torch's own, with none of its rules changed."""
    modules = [getattr(rule, "__module__", None) for rule in default_collate_fn_map.values()]
    return collate_fn is default_collate and set(modules) == {default_collate.__module__}
