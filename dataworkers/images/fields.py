"""Applies a function to the image in a sample or a batch, and keeps the label."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def change_image(function: Callable[[Any], object], value: Any) -> Any:
    """The image is the first field of a tuple, or else the whole value."""
    if not isinstance(value, tuple) or not value:
        return function(value)
    fields = (function(value[0]), *value[1:])
    return getattr(value, "_make", tuple)(fields)  # a named tuple keeps its class
