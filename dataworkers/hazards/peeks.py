"""Refuses a loop that would give up a loaded epoch because of a look at one batch."""

from __future__ import annotations

from dataworkers.core.callers import call_site
from dataworkers.errors import StateError


class PeekCheck:
    """Made when a state is loaded.

    A training loop may also be left after one batch, but it is entered again from the same lines.
    """

    def __init__(self, delivered: int) -> None:
        """`delivered` counts batches, from any start."""
        self._delivered = delivered
        self._first_site: int | None = None
        self._is_over = False

    def begin_loop(self, left_at: int | None) -> None:
        """`left_at` is that count now, if the latest loop is unfinished."""
        if self._is_over:
            return
        site = call_site()
        if self._first_site is None:
            self._first_site = site
        elif left_at == self._delivered + 1 and site != self._first_site:
            raise StateError(
                "a look at one batch took up the loaded state, so this loop would give up the rest "
                "of the saved epoch; load the state after that look, just before the loop"
            )
        else:
            self._is_over = True
