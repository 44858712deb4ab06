"""Recognises Lightning by its calling frames, as its wrapper of loaders offers no hook."""

from __future__ import annotations

import sys
from types import FrameType


def _wrapper_frame() -> FrameType | None:
    """Whoever called the DataLoader's method that is asking, if that is Lightning's wrapper."""
    frame = sys._getframe(2)
    loader, method = frame.f_locals["self"], frame.f_code.co_name
    # A subclass's method may have called this one. Other frames' locals are not read, as that
    # would keep them alive after a `del`.
    while frame.f_back and frame.f_code.co_name == method and frame.f_locals.get("self") is loader:
        frame = frame.f_back
    return frame if str(frame.f_globals.get("__name__")).endswith(".combined_loader") else None


def is_caller() -> bool:
    return _wrapper_frame() is not None


def holds_a_batch() -> bool:
    """Where it knows no length, Lightning's loop is a batch behind what it has taken."""
    frame = _wrapper_frame()
    while frame is not None and frame.f_code.co_name != "on_save_checkpoint":
        frame = frame.f_back
    fetcher = frame and getattr(frame.f_locals["self"], "_data_fetcher", None)
    return bool(getattr(fetcher, "batches", None))


def counts_epoch_as_over(loader: object, batches: int) -> bool:
    """Lightning ends an epoch at its last batch, and never runs the empty rest."""
    if (frame := _wrapper_frame()) is None:
        return False
    wrapper = frame.f_locals["self"]
    limits = zip(wrapper.flattened, wrapper.limits or (), strict=False)
    return any(own is loader and batches >= limit for own, limit in limits)
