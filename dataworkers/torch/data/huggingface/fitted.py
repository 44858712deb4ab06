"""A `dw.Loader` as Accelerate's loops take it, and the gathering of results from its batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dataworkers.environment.mesh import Shard, data_shard
from dataworkers.info import Info
from dataworkers.loader import Loader, state_later
from dataworkers.torch.data.huggingface.prepared import LoopPlace, PreparedLoader
from dataworkers.torch.trainers import fit_to_trainer


class FittedLoader(PreparedLoader):
    """Gives this rank's rows. A place's position is a function that returns the loader's state."""

    begin: Callable[[], None]  # Accelerate supplies this, to put a loop on its running list.
    info: Info  # It describes the batch that the loop has.
    _noted: LoopPlace | None = None  # It is set while the loader is ahead of the loop.
    _held: tuple[Any, Info] | None = None  # what was read ahead, from a source that goes on
    _next_epoch: int | None = None
    _steps_to_read_past = 0

    def __init__(
        self, loader: Loader, accelerator: Any, device: Any, check: Callable[[Any], None]
    ) -> None:
        """Move batches to `device` unless it is None, and pass the first one to `check`."""
        if accelerator.split_batches:
            raise ValueError(
                f"{loader.name} gives each process batches of its own, so it cannot serve "
                "split_batches=True; leave that out, and give the loader one process's batch size"
            )
        self.loader, self.gradient_state = loader, accelerator.gradient_state
        self._shard = data_shard() if accelerator.num_processes > 1 else Shard(0, 1)
        self._device, self._non_blocking = device, accelerator.non_blocking
        self._check: Callable[[Any], None] | None = check
        fit_to_trainer(loader, self._shard)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        """Pass on only those of the loader's attributes that cannot change its place."""
        if name in ("batch_size", "dataset", "epoch", "name", "stats", "stop"):
            return getattr(self.loader, name)
        raise AttributeError(f"a prepared dw.Loader has no {name}; the loader itself is .loader")

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next loop, which may turn out to be the empty rest of that epoch."""
        self._next_epoch = epoch

    def _run_empty_loop(self) -> None:
        self._next_epoch = None

    def _batches(self, loaded: LoopPlace | None) -> Iterator[Any]:
        loader = self.loader
        epoch = self._next_epoch if self.fixed_epoch is None else self.fixed_epoch
        if epoch is not None and epoch != loader.epoch:
            loader.set_epoch(epoch)
            self._steps = self._steps_to_read_past
        held, self._held, self._next_epoch, self._noted = self._held, None, None, None
        batches = itertools.chain([held] if held else [], loader.with_info())
        batches = itertools.islice(batches, self._steps_to_read_past, None)  # type: ignore[assignment]
        self._steps_to_read_past = 0
        self.begin()
        ahead = next(batches, None)
        while ahead is not None:
            (batch, info), error = ahead, None
            place = LoopPlace(state_later(loader), True, info.epoch, self._steps + 1)
            try:
                ahead = next(batches, None)
            except Exception as raised:  # The loop is still owed the batch before it.
                ahead, error = None, raised
            self.end_of_dataloader = ahead is None and error is None
            self.info, self._noted = info, None if self.end_of_dataloader else place
            # After a `break`, a Fetcher or a one-shot iterator goes on in the same epoch.
            self._held = ahead if loader.epoch == info.epoch else None
            yield self._delivered(batch)
            if error is not None:
                raise error

    def _delivered(self, batch: Any) -> Any:
        from accelerate.utils import send_to_device

        if self._check is not None:
            self._check(batch)
            self._check = None
        if self._device is None:
            return batch
        return send_to_device(batch, self._device, non_blocking=self._non_blocking)

    def place(self) -> LoopPlace:
        loader = self.loader
        return self._noted or LoopPlace(state_later(loader), False, loader.epoch, self._steps)

    def at_next_epoch(self, place: LoopPlace) -> LoopPlace:
        return LoopPlace(state_later(self.loader), False, place.iteration + 1, place.steps)

    def _save(self, place: LoopPlace) -> dict[str, Any]:
        return {"loader": place.position()} | ({"was_left": False} if self._held else {})

    def _load(self, stored: LoopPlace, state: dict[str, Any]) -> LoopPlace:
        self.loader.load_state_dict(stored.position)
        return self._resume(stored)

    def _begin_anew(self, loaded: LoopPlace) -> LoopPlace:
        return self._resume(LoopPlace(None, False, loaded.iteration + 1, 0))

    def _resume(self, place: LoopPlace) -> LoopPlace:
        if self.loader.epoch != place.iteration:
            self.loader.set_epoch(place.iteration)
        self._held, self._next_epoch, self._steps_to_read_past = None, None, 0
        self._noted = place._replace(position=state_later(self.loader))
        return self._noted

    def _skip(self, steps: int) -> None:
        self._steps_to_read_past = steps

    @property
    def real_rows(self) -> NDArray[np.bool_]:
        """Which rows of the loop's batch are no filler."""
        mask = self.info.mask
        return mask if mask.ndim == 1 else np.asarray(mask.any(axis=1))

    def without_filler(self, values: Any) -> Any:
        """The real rows of a tensor or a list. Any other length is kept, unless all is filler."""
        real = self.real_rows
        if real.all():
            return values
        if len(values) != len(real):
            return values if real.any() else values[:0]
        if isinstance(values, torch.Tensor):
            return values[torch.from_numpy(real)]
        return list(itertools.compress(values, real))

    def gather_for_metrics(self, results: Any, use_gather_object: bool = False) -> Any:
        """Gather each real row's result once, from all ranks."""
        from accelerate.utils import gather_object, recursively_apply

        def rows_of(tensor: Any) -> Any:
            return self.join_ranks(self.without_filler(torch.atleast_1d(tensor)))

        if not use_gather_object and _holds_only_tensors(results):
            return recursively_apply(rows_of, results)
        parts = gather_object([self.without_filler(results)])
        return parts[0] if len(parts) == 1 else [row for part in self._once(parts) for row in part]

    def join_ranks(self, tensor: Any) -> Any:
        return torch.cat(self._once(gather_uneven(tensor)))

    def _once(self, parts: list[Any]) -> list[Any]:
        """Keep one part for each group of ranks that share a model, and so have the same rows."""
        return [parts[rank] for rank in self._shard.members or range(len(parts))]


def gather_uneven(tensor: Any) -> list[Any]:
    """Gather every rank's tensor, though they may differ in length."""
    from accelerate.utils import gather

    lengths = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    padded = tensor.new_zeros((max(*lengths, 1), *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    parts = gather(padded).chunk(len(lengths))
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


def _holds_only_tensors(results: Any) -> bool:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, results, error_on_other_type=True)
    except TypeError:
        return False
    return True
