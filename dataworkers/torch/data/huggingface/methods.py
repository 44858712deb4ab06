"""Changing the methods of one Accelerator or Trainer, and checking that they are there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def require_methods(owner: Any, names: tuple[str, ...], needed: str) -> None:
    """A method that is never called would leave a checkpoint with the wrong place, unnoticed."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise TypeError(
            f"integrate needs {needed}, but this one has no {missing[0]}; use such a version, or "
            "upgrade dataworkers"
        )


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For this object alone. The wrapper is given the method first."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
