"""`dataworkers.torch.DataLoader`, whose workers are threads by default."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from dataworkers.core.state_format import Json
from dataworkers.options import Backend, parse_backend
from dataworkers.stats import Stats
from dataworkers.torch import lightning, progress
from dataworkers.torch.base import BaseDataLoader, draw_base_seed, samplers_of
from dataworkers.torch.epoch import Engine, Epoch, History, generators_of
from dataworkers.torch.progress import Progress

Sample = TypeVar("Sample", covariant=True)
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@functools.cache
def _note_threads() -> None:
    logging.getLogger("dataworkers").warning(
        "the workers of dataworkers.torch.DataLoader are threads, which share the global random "
        "generators, and your dataset's open files and tokenizers. For the very batches of torch, "
        'import DataLoader from dataworkers.torch.data; to keep threads, pass backend="thread"'
    )


class DataLoader(BaseDataLoader, Generic[Sample]):
    """torch's DataLoader, with its arguments and its batches, on the dataworkers engine.

    Its workers are threads unless `backend` says otherwise, so it differs from torch's in more ways
    than `dataworkers.torch.data.DataLoader` does. docs/reference/torch-threads.md lists them.
    """

    under_accelerate = "import DataLoader from dataworkers.torch.data, and call its integrate"

    def __init__(
        self,
        dataset: data.Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        backend: Backend | None = None,
    ) -> None:
        given = {k: v for k, v in locals().items() if k not in ("self", "backend", "__class__")}
        if num_workers and backend is None:
            _note_threads()
        backend = "thread" if backend is None else parse_backend(backend)
        super().__init__(**given)
        if not num_workers and (timeout or backend != "thread"):
            name = "timeout" if timeout else "backend"
            warnings.warn(f"{name} has no effect with num_workers=0", stacklevel=2)
        if multiprocessing_context is not None:
            remedy = 'backend="process" gives new interpreters, as "spawn" does'
            warnings.warn(f"multiprocessing_context has no effect; {remedy}", stacklevel=2)
        self.backend = backend
        self._engine: Engine | None = None
        # A guess until the first epoch shows it.
        draws_globally = any(
            isinstance(part, _RANDOM) and part.generator is None for part in samplers_of(self)
        )
        self._history = History(Progress(), draws_globally)

    def _progress(self) -> Progress:
        if self._engine is not None:
            self._engine.update_progress()
        return self._history.progress

    def check_worker_number_rationality(self) -> None:
        """More threads than cores is right for slow storage."""

    def __iter__(self) -> Iterator[Any]:
        run, history = self._progress(), self._history
        if run.base_seed is not None and run.latest is None:  # it was begun, and not loaded
            unused = not run.done.spans()  # Lightning makes some iterators only to drop them
            run = history.progress = replace(run.following(), epoch=run.epoch + (not unused))
        if run.base_seed is None:
            run.latest = None
            if run.seed is None or not self.persistent_workers:
                run.base_seed = draw_base_seed(self)
            else:
                run.base_seed = run.seed
        if run.seed is None:
            run.seed = run.base_seed
        if self._engine is None or not self.persistent_workers:
            self._engine = Engine(self, run.seed, run.base_seed, history.warned)
        # A resumed Trainer may skip a validation, and its draws, so there the order avoids them.
        keyed = run.epoch > 0 and (run.keyed or lightning.is_caller())
        return Epoch(self, self._engine, history, keyed)

    def stats(self) -> Stats:
        """Of the latest epoch, or with `persistent_workers` of all."""
        return (self._engine or Engine(self, 0, 0, {})).controller.stats()

    def state_dict(self) -> dict[str, Any]:
        """What the latest iterator has delivered, as plain JSON."""
        if lightning.holds_a_batch():
            warnings.warn(
                "Lightning has read a batch ahead, which a resume from this checkpoint will skip; "
                "import DataLoader from dataworkers.torch.data, or give the dataset a __len__",
                stacklevel=2,
            )
        generators = generators_of(self)
        if not self._history.draws_globally:
            generators[0] = None
        run = self._progress()
        return progress.save(run, run.latest or progress.note(generators), self._identity())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next loop finishes the saved epoch.

        If the order is drawn from torch's global generator, that is put back as it was when the
        state was saved, so that later epochs are the same too.
        """
        run = progress.load(state, self._identity())
        if lightning.counts_epoch_as_over(self, run.done.prefix):
            run = run.following()
        if run.base_seed is None:
            progress.restore(generators_of(self), run.latest or [])
        self._history.progress, self._engine = run, None

    def _identity(self) -> dict[str, Json]:
        return {
            "source": "torch DataLoader",
            "length": len(self.dataset) if isinstance(self.dataset, Sized) else None,
            "batch_size": getattr(self.batch_sampler, "batch_size", None),
            "generators": len(generators_of(self)) - 1,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_history" not in state:  # the first release pickled it
            state["_history"] = History(state.pop("_progress"), state.pop("_draws_globally"))
        self.__dict__.update(state)

    def __getstate__(self) -> dict[str, Any]:
        self._progress()
        return {**vars(self), "_engine": None, "_history": replace(self._history)}
