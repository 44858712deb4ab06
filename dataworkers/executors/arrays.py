"""Pickles arrays and tensors so that they arrive as they were: class, byte order and layout."""

from __future__ import annotations

import bisect
import contextlib
import functools
import io
import operator
import os
import pickle
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.images import copy_image, file_of_image, image_with_state
from dataworkers.assembly.kinds import as_integers, attributes
from dataworkers.assembly.strides import byte_span, copy_with_strides

LARGE = 2**16  # bytes, from which a buffer travels outside the pickle
_SMALL_IMAGE_FILE = 2**20  # bytes, up to which the file travels with each of its frames


def reduce_array(array: Any) -> Any:
    """Pickle an array with its byte order and a subclass's attributes, which NumPy may lose."""
    kind = type(array)
    if kind not in (np.ndarray, np.memmap):
        pickles_itself = any(
            getattr(kind, name) is not getattr(np.ndarray, name)
            for name in ("__reduce__", "__reduce_ex__")
        )
        if pickles_itself:
            return NotImplemented
        return _as_subclass, (np.asarray(array), kind, attributes(array))
    if array.dtype.hasobject:
        return NotImplemented
    if not array.dtype.isnative and not array.dtype.names:
        return np.ndarray.view, (np.asarray(array).view(f"V{array.itemsize}"), array.dtype)
    if array.nbytes >= LARGE and not array.flags.forc:
        return np.ascontiguousarray(array).__reduce_ex__(5)
    return NotImplemented


def _as_subclass(array: Any, kind: type, state: dict[str, Any]) -> Any:
    view = array.view(kind)
    nest.set_attributes(view, state)
    return view


def reduce_tensor(tensor: Any) -> Any:
    """Pickle a tensor as an array if possible. torch is slow, and copies a view's whole storage."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or vars(tensor):
        return _reduce_decorated_tensor(tensor)
    try:
        is_rare = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.half
        if is_rare and not tensor.requires_grad:  # NumPy lacks bfloat16 and the 8-bit floats.
            return torch.Tensor.view, (as_integers(tensor), tensor.dtype)
        array = tensor.numpy()
    except (TypeError, RuntimeError):  # It is on a device, in a graph, sparse, or of a rare dtype.
        return NotImplemented
    if array.flags.c_contiguous or not all(array.strides):
        return _tensor, (array,)
    # Its axes keep their order in memory, by which a model chooses its kernels.
    order = np.argsort(np.negative(array.strides), kind="stable")
    return _tensor, (array.transpose(order), np.argsort(order).tolist())


def _reduce_decorated_tensor(tensor: Any) -> Any:
    """Pickle a tensor that has a subclass or attributes.

    torch pickles those around a plain tensor, so only that part is replaced.
    """
    torch = sys.modules["torch"]
    if type(tensor).__reduce_ex__ is not torch.Tensor.__reduce_ex__ or tensor.requires_grad:
        return NotImplemented
    match reduced := tensor.__reduce_ex__(5):
        case decorate, (rebuild, kind, _, state) if rebuild.__name__ == "_rebuild_tensor_v2":
            return decorate, (_same, kind, (tensor.as_subclass(torch.Tensor),), state)
    return reduced


def _same(value: Any) -> Any:
    return value


def _tensor(array: Any, axes: list[int] | None = None) -> Any:
    import torch

    return torch.from_numpy(array if axes is None else array.transpose(axes))


def reduce_image(image: Any) -> Any:
    """Pickle an image of several frames with its file, as Pillow would keep only one frame."""
    if not hasattr(type(image), "is_animated") and not vars(image).get("is_animated"):
        return NotImplemented
    twin = copy_image(image)
    file = file_of_image(twin)
    if type(file) is io.BytesIO:
        if not copy_image(twin).is_animated:  # A copy is asked, as asking moves a GIF.
            return NotImplemented
        if twin.tell() <= twin._min_frame or len(file.getvalue()) <= _SMALL_IMAGE_FILE:
            state = {n: None if n in ("map", "_decoder") else a for n, a in vars(twin).items()}
            return image_with_state, (type(twin), state)
    if file is not None or "_decoder" in vars(twin):
        raise pickle.PicklingError(
            f"this {image.format} image would reach another process without its other frames; pass "
            "image.copy() for the present frame, or pass its path and open it in map"
        )
    return NotImplemented


def reduce_pixels(core: Any) -> Any:
    """Pickle the decoded pixels within the state of a Pillow image."""
    return operator.attrgetter("im"), (sys.modules["PIL.Image"].Image()._new(core),)


class SourceArrays:
    """Pickles the arrays among the user's objects. Files stay files, and views keep their strides.

    NumPy adds up an array in the order of its strides, so another layout would give other sums.
    """

    def reduce(self, array: Any) -> Any:
        if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject or not array.size:
            return reduce_array(array)
        root = array
        while hasattr(getattr(root, "base", None), "__array_interface__"):
            root = root.base
        if isinstance(root, np.memmap) and (path := self._file_of(root)):
            start = root.offset + array.ctypes.data - root.ctypes.data
            layout = array.shape, array.dtype, start, array.strides
            return _map_again, (path, array.flags.writeable, layout)
        if array.flags.forc and type(array) is np.memmap:
            return np.asarray, (np.asarray(array),)
        if array.flags.forc:
            return reduce_array(array)
        span, start = _span(array)
        # Only gaps are narrowed. Rows that overlap, such as sliding windows, are sent as they lie.
        if len(span) > array.nbytes:
            array = _with_narrow_gaps(array)
            span, start = _span(array)
        return np.ndarray, (array.shape, array.dtype, span, start, array.strides)

    def _file_of(self, root: Any) -> str | None:
        """The path by which a worker can map the same bytes, if there is one."""
        if root.base is None or root.mode == "c" or not root.filename:
            return None
        path: str = os.path.realpath(root.filename)
        if not os.path.exists(path):
            return None
        # The file at that path may have been replaced since it was mapped.
        below = bisect.bisect_right(self._mappings, root.ctypes.data, key=lambda entry: entry[0])
        return path if not below or self._mappings[below - 1][1] == path else None

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, str]]:
        """Where each of this process's mappings starts, and its file, if the system says."""
        try:
            with open("/proc/self/maps", errors="surrogateescape") as lines:
                return [(int(n.split("-")[0], 16), n[:-1].split(maxsplit=5)[-1]) for n in lines]
        except OSError:
            return []


def _with_narrow_gaps(array: Any) -> Any:
    """A copy whose axes lie in the same order and direction, with one element for each gap."""
    strides = [0] * array.ndim
    filled = narrow = array.itemsize  # the strides that the next axis would have with no gap
    for axis in sorted(range(array.ndim), key=lambda axis: abs(array.strides[axis])):
        stride, size = array.strides[axis], array.shape[axis]
        if stride and size > 1:
            narrow += array.itemsize * (abs(stride) != filled)
            strides[axis] = narrow if stride > 0 else -narrow
            filled, narrow = abs(stride) * size, narrow * size
    copy = copy_with_strides(array, strides)
    copy.flags.writeable = array.flags.writeable
    return copy


def _span(array: Any) -> tuple[Any, int]:
    """The bytes from an array's lowest element to its highest, and where its first one lies."""
    size, start = byte_span(array, array.strides)
    return bytes_at(array.ctypes.data - start, size, array, array.flags.writeable), start


def bytes_at(address: int, size: int, owner: object, writeable: bool = True) -> Any:
    """An array of the memory at `address`, which keeps `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, not writeable)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


@functools.cache
def _mapping(path: str, writeable: bool, version: object) -> Any:
    """Map a file, which is never written. If it is `writeable`, `map` gets copies of its rows."""
    if writeable:
        with contextlib.suppress(OSError):  # The system may refuse a private map beyond its memory.
            return np.memmap(path, np.uint8, "c")
    return np.memmap(path, np.uint8, "r")


def _map_again(path: str, writeable: bool, layout: tuple[Any, ...]) -> Any:
    (shape, dtype, start, strides), status = layout, os.stat(path)
    # All views of a file share one map.
    memory = _mapping(path, writeable, (status.st_ino, status.st_size))
    return np.ndarray(shape, dtype, memory, start, strides)
