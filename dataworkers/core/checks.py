"""Checks of single arguments, which name the argument and what is allowed."""

from __future__ import annotations

import inspect
import math
import numbers
import operator
from typing import Any

import numpy as np


def check_callable(name: str, function: Any, *parameters: str) -> None:
    """Refuse what cannot be called with these positional arguments."""
    wanted = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(function):
        raise TypeError(f"{wanted}, not {type(function).__name__}")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-ins have no signature.
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        raise TypeError(f"{wanted}, but it takes {signature}") from None


def whole_number(name: str, value: Any, least: int, also: str = "") -> int:
    if type(value) is int and value >= least:
        return value
    wanted = f"{name} must be a whole number of at least {least}{also}, not {value!r}"
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__"):
        raise TypeError(wanted)
    if value < least:
        raise ValueError(wanted)
    return operator.index(value)


def check_choice(name: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices[:-1])
        raise ValueError(f'{name} must be {listed} or "{choices[-1]}", not {value!r}')


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def seconds(name: str, value: Any, zero: bool = True) -> float:
    if type(value) is float and value > 0:  # This runs for every batch, so it formats nothing.
        return value
    least = "0 or more" if zero else "more than 0"
    wanted = f"{name} must be {least} seconds, or None for no limit, not {value!r}"
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(wanted)
    if not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(wanted)
    return float(value)


def uint64(name: str, value: Any) -> int:
    """Refuse a number that cannot key a shuffle."""
    number = whole_number(name, value, 0)
    if number >= 2**64:
        raise ValueError(f"{name} must be below 2**64, not {value!r}")
    return number
