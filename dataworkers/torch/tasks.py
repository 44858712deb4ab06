"""An epoch's tasks, from a DataLoader's sampler or from its iterable dataset."""

from __future__ import annotations

import itertools
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataworkers.assembly import nest
from dataworkers.errors import StateError
from dataworkers.position import Ranges
from dataworkers.torch import workers
from dataworkers.torch.work import Task, as_indices


def from_sampler(
    sampler: Iterable[Any], batched: bool, epoch: int, check: tuple[int, int] | None
) -> Iterator[Task]:
    """`check` is a batch's number, and the digest that it had when a state was saved."""
    digest, number = 0, -1
    for number, keys in enumerate(sampler):
        # A list is copied, as some samplers refill theirs.
        listed = batched and (type(keys) is list or not hasattr(keys, "__len__"))
        task = Task(epoch, number, list(keys) if listed else keys)
        task.indices = as_indices(task.content if batched else (keys,))
        task.digest = digest = zlib.crc32(array("q", task.indices or ()), digest)
        if check is not None and number == check[0] and digest != check[1]:
            break
        yield task
    else:
        if check is None or number >= check[0]:
            return
    raise StateError(
        "the sampler gave other indices than when the state was saved; call its set_epoch as you "
        "did then, and have it draw only from torch's global generator or its `generator`"
    )


def from_dataset(
    dataset: Iterable[Any],
    size: int | None,
    drop_last: bool,
    epoch: int,
    info: Any,
    init_fn: Callable[[int], object] | None,
) -> Iterator[Task]:
    """With an `info`, it is read ahead, as the only worker: so it need not split itself."""
    if init_fn is not None:
        workers.initialise_thread(init_fn, info)
    with workers.showing(info):
        samples = iter(dataset)
    if info is not None:
        samples = map(nest.snapshot, samples)  # it may refill a buffer before that is collated
    for number in itertools.count():
        with workers.showing(info):
            batch = list(itertools.islice(samples, size or 1))
        short = len(batch) < (size or 1)
        if batch and not (short and drop_last):
            yield Task(epoch, number, batch if size else batch[0])
        if short:
            return


def undelivered(tasks: Iterator[Task], done: Ranges) -> Iterator[Task]:
    spans = done.spans()
    if not spans:
        return tasks
    return (task for task in tasks if task.number not in done)


class Inbox:
    """The engine's source. Each of its epochs gets the tasks that were put in for it."""

    def __init__(self) -> None:
        self.latest: tuple[int, Iterator[Task]] = (-1, iter(()))
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Task]:
        epoch, tasks = self.latest
        return tasks if epoch == self._epoch else iter(())
