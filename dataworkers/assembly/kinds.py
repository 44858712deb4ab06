"""Recognises other libraries' values without importing them, and without running their code."""

from __future__ import annotations

import functools
import logging
import sys
from typing import Any

from dataworkers.core.libraries import is_kind_of

log = logging.getLogger("dataworkers")

TEXT = frozenset({str, bytes})
IMMUTABLE: frozenset[type] = frozenset({bool, int, float, str, bytes, type(None)})


def attributes(value: Any) -> dict[str, Any]:
    """What an instance holds in its `__dict__` and its slots."""
    try:
        state: Any = object.__getstate__(value)
    except (TypeError, RuntimeError):  # the second if another thread is adding attributes
        return {}
    if isinstance(state, tuple):
        return {**(state[0] or {}), **state[1]}
    return dict(state or {})


def is_cached_property(kind: type, name: str) -> bool:
    """Whether an attribute of this name is a value that its class computes when first asked."""
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    is_descriptor = hasattr(type(found), "__get__") and not callable(found)
    return is_descriptor and not hasattr(type(found), "__set__")


def is_arrow(kind: type) -> bool:
    return is_kind_of(kind, "pyarrow", "Array", "ChunkedArray", "Table", "RecordBatch")


def is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def as_integers(tensor: Any) -> Any:
    """A view of its bits that NumPy can hold, whatever its dtype of up to 8 bytes."""
    return tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}"))


def is_unread_image(image: Any) -> bool:
    """Whether a Pillow image has yet to be decoded."""
    return bool(getattr(image, "tile", None)) or vars(image).get("_im", True) is None


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)
