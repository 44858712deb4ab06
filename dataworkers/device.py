"""Moves finished batches to a torch or JAX device, on the workers and so ahead of the consumer."""

from __future__ import annotations

import functools
import logging
import math
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest
from dataworkers.assembly.copies import with_new_members
from dataworkers.assembly.kinds import as_integers, is_dense
from dataworkers.core.libraries import require
from dataworkers.errors import BatchError

log = logging.getLogger("dataworkers")


FieldPath = tuple[Hashable, ...]  # The keys that lead to a field in a batch.


class Mover:
    """Moves batches to a device, in two steps: `move` on a worker, and then `hand_over`."""

    def move(self, batch: Any) -> Any:
        """Move the fields of numbers. This runs on a worker of the loader's own process."""
        return self._move(batch, ())

    def _move(self, value: Any, path: FieldPath) -> Any:
        if self._takes(value):
            return self._move_field(value, path)
        if (inside := nest.members(value)) is None:
            return value
        moved = [self._move(member, (*path, key)) for key, member in zip(*inside, strict=True)]
        return with_new_members(value, moved)

    def _takes(self, value: Any) -> bool:
        if isinstance(value, (np.ndarray, np.generic)):
            return value.dtype.kind in "biufc"
        return nest.is_tensor(value)

    def _move_field(self, field: Any, path: FieldPath) -> Any:
        raise NotImplementedError

    def choose_device(self) -> None:
        """Settle which device is meant. This runs on the consumer's thread, as a loop begins."""

    def hand_over(self, batch: Any) -> Any:
        """Finish the move. This runs on the consumer's thread, as it takes the batch."""
        return batch

    def check_rows(self, batch_size: int, last_rows: int | None, axis: int | None) -> None:
        """Refuse batches that the device could not take.

        `last_rows` are those of an epoch's short last step on all ranks, and `axis` is where the
        rows lie. Either is None if it is not known.
        """


class OnConsumer(Mover):
    """Moves each batch as it is taken, for a device that is not safe to use from a worker."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover

    def move(self, batch: Any) -> Any:
        return batch

    def hand_over(self, batch: Any) -> Any:
        return self._mover.move(batch)


def _plain_array(field: Any) -> NDArray[Any]:
    """The same array if it is native, contiguous, writeable and aligned, and else such a copy."""
    dtype = field.dtype if field.dtype.isnative else field.dtype.newbyteorder("=")
    return np.require(np.asarray(field), dtype, ["C", "W", "A"])


class ToTorch(Mover):
    def __init__(self, device: Any) -> None:
        self._torch = sys.modules["torch"]
        self._device = device

    def _takes(self, value: Any) -> bool:
        """Whether a value is moved whole, and not member by member.

        A PackedSequence or a graph knows best how to move. A mapping's `to` may skip arrays.
        """
        moves_itself = callable(getattr(value, "to", None)) and not isinstance(value, Mapping)
        return moves_itself or super()._takes(value)

    def _move_field(self, field: Any, path: FieldPath) -> Any:
        is_array = isinstance(field, (np.ndarray, np.generic))
        return self._copy(self._torch.from_numpy(_plain_array(field)) if is_array else field)

    def _copy(self, tensor: Any) -> Any:
        return tensor.to(self._device)


@functools.cache
def _copying_stream(device: Any) -> Any:
    """Return the stream on which batches are copied to this device.

    All loaders share one stream. torch reuses 32 in turn, so a new one could be the model's.
    """
    return sys.modules["torch"].cuda.Stream(device)


class ToCuda(Mover):
    """Copies dense tensors through pinned memory on a stream of its own, beside the model's work.

    Anything else is moved as it is taken, on the consumer's stream, as its parts are not known.
    """

    def __init__(self, device: Any) -> None:
        self._device = device

    def choose_device(self) -> None:
        torch, index = sys.modules["torch"], self._device.index
        index = torch.cuda.current_device() if index is None else index
        self._ahead = _OnCopyingStream(torch.device("cuda", index))

    def move(self, batch: Any) -> Any:
        return self._ahead.move(batch)

    def hand_over(self, batch: Any) -> Any:
        return _OnConsumerStream(self._ahead.stream.device).move(batch)


class _OnCopyingStream(ToTorch):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.stream = _copying_stream(device)

    def _copy(self, tensor: Any) -> Any:
        cuda = self._torch.cuda
        if nest.is_tensor(tensor) and tensor.is_cuda:  # The user's code may still be making it.
            self.stream.wait_stream(cuda.current_stream(tensor.device))
        if not is_plain(tensor):
            return tensor
        with cuda.device(self._device), cuda.stream(self.stream):
            # torch reuses the pinned block only once the copy out of it is done.
            return pinned_copy(tensor).to(self._device, non_blocking=True)

    def move(self, batch: Any) -> Any:
        moved = super().move(batch)
        # After this, any stream may read the batch. Without `blocking`, the wait would spin.
        self.stream.record_event(self._torch.cuda.Event(blocking=True)).synchronize()
        return moved


class _OnConsumerStream(ToTorch):
    def _copy(self, tensor: Any) -> Any:
        if nest.is_tensor(tensor) and tensor.is_cuda and is_dense(tensor):
            # Otherwise a freed batch could be overwritten while the consumer's kernels are queued.
            tensor.record_stream(self._torch.cuda.current_stream(tensor.device))
        return tensor.to(self._device)


def is_plain(value: Any) -> bool:
    """Whether a value is a CPU tensor whose elements are all that there is to it."""
    if type(value) is not sys.modules["torch"].Tensor or not value.is_cpu or not is_dense(value):
        return False
    return not (value.requires_grad or value.is_quantized or value.is_conj() or value.is_neg())


def pinned_copy(tensor: Any) -> Any:
    """A dense copy of a plain tensor in pinned memory, whatever its strides.

    NumPy does the copying, as torch would start a team of OpenMP threads for each worker.
    """
    pinned = sys.modules["torch"].empty_like(tensor, pin_memory=True)
    np.copyto(*(as_integers(t).numpy() if t.itemsize <= 8 else t.numpy() for t in (pinned, tensor)))
    return pinned


class ToJax(Mover):
    def __init__(self, device: Any) -> None:
        self._jax = sys.modules["jax"]
        self._device = device
        # This is read now, because jax.enable_x64 holds only on the thread that entered it.
        self._x64 = bool(self._jax.config.jax_enable_x64)
        self._warned = False

    def _takes(self, value: Any) -> bool:
        extended = isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"
        return extended or super()._takes(value)

    def _move_field(self, field: Any, path: FieldPath) -> Any:
        if nest.is_tensor(field) and str(field.dtype) == "torch.bfloat16":
            field = field.view(sys.modules["torch"].int16).numpy().view(self._jax.numpy.bfloat16)
        array = _plain_array(field.numpy(force=True) if nest.is_tensor(field) else field)
        with self._jax.enable_x64(self._x64):
            self._check_narrowing(array, self._jax.dtypes.canonicalize_dtype(array.dtype), path)
            return self._put(array, path).block_until_ready()

    def _put(self, array: NDArray[Any], path: FieldPath) -> Any:
        return self._jax.device_put(array, self._device)

    def check_rows(self, batch_size: int, last_rows: int | None, axis: int | None) -> None:
        self._check_division(batch_size, "batch_size", axis, "choose a multiple of that")
        if last_rows:
            self._check_division(last_rows, "the last batch", axis, 'pass last="pad" or "drop"')

    def _check_division(self, rows: int, whose: str, axis: int | None, fix: str) -> None:
        spec = getattr(self._device, "spec", ())
        if axis is None or not 0 <= axis < len(spec) or spec[axis] is None:
            return
        names = spec[axis] if isinstance(spec[axis], tuple) else (spec[axis],)
        parts = math.prod(self._device.mesh.shape[name] for name in names)
        if rows % parts:
            raise ValueError(
                f"{whose} has {rows} rows in all, but the sharding divides them among {parts} "
                f"devices; {fix}"
            )

    def _check_narrowing(self, array: NDArray[Any], dtype: np.dtype[Any], path: FieldPath) -> None:
        if dtype == array.dtype:
            return
        name, fix = nest.name_field(path), "cast it yourself, or turn on jax_enable_x64"
        if dtype.kind in "iu":
            if not np.array_equal(array.astype(dtype), array):
                raise BatchError(f"{name} holds numbers that do not fit JAX's {dtype}; {fix}")
        elif not self._warned:
            self._warned = True
            log.warning("JAX rounds %s from %s to %s; %s", name, array.dtype, dtype, fix)


class ToJaxProcesses(ToJax):
    """Moves batches to a sharding that spans processes.

    Each rank gives its own rows of an array that spans processes. That takes no collective.
    """

    def __init__(self, sharding: Any, world_size: int) -> None:
        super().__init__(sharding)
        self._world_size = world_size

    def _put(self, array: NDArray[Any], path: FieldPath) -> Any:
        whole = self._jax.make_array_from_process_local_data(self._device, array)
        if whole.size != array.size * self._world_size:
            raise BatchError(
                f"the sharding does not split {nest.name_field(path)} among the {self._world_size} "
                "ranks, so their different rows would pass for copies of each other; shard its "
                "batch axis over the processes"
            )
        return whole

    def check_rows(self, batch_size: int, last_rows: int | None, axis: int | None) -> None:
        if last_rows != 0:
            raise ValueError(
                'with last="keep" the ranks may end on batches of different sizes, which a '
                'sharding over several processes cannot join; pass last="pad" or "drop"'
            )
        super().check_rows(batch_size * self._world_size, 0, axis)


def mover_for(device: Any, world_size: int) -> Mover | None:
    """Make the mover for a loader's `device`, or refuse a device that cannot be used."""
    if device is None:
        return None
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax is not None and isinstance(device, (jax.Device, jax.sharding.Sharding)):
        if getattr(device, "is_fully_addressable", True):
            return ToJax(device)
        if world_size > 1:
            return ToJaxProcesses(device, world_size)
        # Each process has the whole batch. JAX compares them by a collective, so order matters.
        return OnConsumer(ToJax(device))
    if isinstance(device, str):
        torch = require("torch", "torch", f"device={device!r}")
    elif torch is None or not isinstance(device, torch.device):
        raise TypeError(
            'device must be a torch device or its name, such as "cuda:0", a JAX device or '
            f"sharding, or None, not {device!r}"
        )
    try:
        found = torch.device(device)
        # A tensor would start CUDA, on a device that this rank may never use.
        if found.type != "cuda" or (found.index or 0) >= torch.cuda.device_count():
            found = torch.empty(0, device=device).device
    except Exception as error:
        raise ValueError(f"torch cannot use device={device!r} here: {error}") from error
    if found.type == "mps":  # torch encodes all of its work in one buffer, without a lock.
        return OnConsumer(ToTorch(found))
    return ToCuda(found) if found.type == "cuda" else ToTorch(found)
