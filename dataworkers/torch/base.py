"""What both DataLoaders have in common."""

from __future__ import annotations

import sys
import warnings
from typing import Any, ClassVar

import torch
from torch.utils import data

from dataworkers.environment.launcher import torch_shard


class BaseDataLoader(data.DataLoader):  # type: ignore[misc]
    under_accelerate: ClassVar[str]  # how to have Accelerate keep it

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        if isinstance(dataset, (data.IterDataPipe, data.MapDataPipe)):
            raise TypeError("DataPipes shard and seed through torch's own DataLoader; use that")
        super().__init__(dataset, **arguments)
        if self.pin_memory_device:
            remedy = "memory is pinned for the current accelerator"
            warnings.warn(f"pin_memory_device has no effect; {remedy}", stacklevel=3)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it builds a stock loader from this one's attributes."""
        if (told := vars(self).get("_is_accelerate_prepared")) is not None:
            return bool(told)
        if _asked_by_accelerate():
            warnings.warn(
                "accelerator.prepare replaces this loader with torch's own. To keep it, "
                f"{self.under_accelerate}(accelerator) first",
                stacklevel=2,
            )
        return False

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self.__dict__["_is_accelerate_prepared"] = prepared

    def __repr__(self) -> str:
        return (
            f"<dataworkers DataLoader of {type(self.dataset).__name__}: batch_size="
            f"{self.batch_size}, num_workers={self.num_workers}, backend={self.backend!r}>"
        )


def _asked_by_accelerate() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")) == "accelerate.accelerator"


def own_rank() -> int:
    return (torch_shard() or (0, 1))[0]


def samplers_of(loader: Any) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def index_sampler(loader: Any) -> Any:
    """The one whose values torch hands to its workers."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def draw_base_seed(loader: Any) -> int:
    """The very draw that torch makes for an epoch, as later draws depend on it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
