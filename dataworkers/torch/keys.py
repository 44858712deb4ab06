"""An epoch's tasks, from a DataLoader's sampler or from its iterable dataset."""

from __future__ import annotations

import itertools
import logging
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.kinds import is_dense
from dataworkers.errors import StateError
from dataworkers.torch import workers
from dataworkers.torch.fetch import FetchKeys, as_indices

log = logging.getLogger("dataworkers")


def from_sampler(sampler: Iterable[Any], batched: bool, epoch: int) -> Iterator[FetchKeys]:
    digest = 0
    for number, keys in enumerate(sampler):
        content, indices = own_keys(keys, batched)
        digest = digest_of(content, indices, digest)
        yield FetchKeys(epoch, number, content, indices, digest)


def own_keys(keys: Any, batched: bool) -> tuple[Any, list[int] | None]:
    """What a sampler gave, copied as some refill their list, and that as numbers if it can be."""
    if batched and (type(keys) is list or not hasattr(keys, "__len__")):
        keys = list(keys)
    return keys, as_indices(keys if batched else (keys,))


def digest_of(content: Any, indices: list[int] | None, earlier: int) -> int:
    return zlib.crc32(array("q", indices) if indices else _fingerprint(content), earlier)


def _fingerprint(value: Any, depth: int = 3) -> Any:
    """A few bytes of a key or sample, which are the same in any process."""
    if nest.is_tensor(value) and value.is_cpu and is_dense(value):
        return repr(value.flatten()[:8].tolist()).encode()
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return value.flat[:8].tobytes()
    if isinstance(value, (str, bytes, int, float)):
        return repr(value[:64] if isinstance(value, (str, bytes)) else value).encode(
            errors="replace"
        )
    inside = value if isinstance(value, (list, tuple)) else (nest.members(value) or ((), ()))[1]
    return b"".join(_fingerprint(member, depth - 1) for member in inside[:8]) if depth else b""


def checked(
    tasks: Iterator[FetchKeys], number: int, digest: int, iterable: bool
) -> Iterator[FetchKeys]:
    """A replay, which must have this digest at this batch. Samples may differ by augmentation."""
    same = False
    for task in tasks:
        if task.number == number:
            same = task.digest == digest
            break
        yield task
    if not same and not iterable:
        raise StateError(
            "the sampler gave other indices than when the state was saved; call its set_epoch as "
            "you did then, and have it draw from its own `generator`, or from torch's global one "
            "only before its first batch"
        )
    if not same:
        log.warning(
            "the iterable dataset gave other samples than when the state was saved; if their order "
            "is random, the rest of this epoch repeats some and misses others. Seed it by the epoch"
        )
    yield from tasks


def from_dataset(
    dataset: Iterable[Any],
    size: int | None,
    drop_last: bool,
    epoch: int,
    info: Any,
    init_fn: Callable[[int], object] | None,
) -> Iterator[FetchKeys]:
    """With an `info`, it is read ahead, as the only worker: so it need not split itself."""
    if init_fn is not None:
        workers.initialise_thread(init_fn, info)
    with workers.showing(info):
        samples = iter(dataset)
    if info is not None:
        samples = map(snapshot, samples)  # it may refill a buffer before that is collated
    digest = 0
    for number in itertools.count():
        with workers.showing(info):
            batch = list(itertools.islice(samples, size or 1))
        short = len(batch) < (size or 1)
        if batch and not (short and drop_last):
            task = FetchKeys(epoch, number, batch if size else batch[0])
            task.digest = digest = zlib.crc32(_fingerprint(batch[0]), digest)
            yield task
        if short:
            return
