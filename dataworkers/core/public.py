"""Gives public classes and functions the names by which users import them."""

import inspect
import sys


def claim_public_names(package: str) -> None:
    """Make the package the `__module__` of what it exports, so that pickles survive a move."""
    module = sys.modules[package]
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            value.__module__ = package
