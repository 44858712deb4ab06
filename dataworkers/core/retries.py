"""Tries a call again after an `OSError` that may pass."""

from __future__ import annotations

import errno
import gzip
import time
from collections.abc import Callable
from typing import TypeVar

from dataworkers.core.results import Abandoned, add_note
from dataworkers.core.scope import Scope

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 10.0
_LOOK_INTERVAL = 0.02  # for a stop, during a pause
_LASTING = (
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    gzip.BadGzipFile,
)
_GAVE_UP = "dataworkers: every one of the retries failed too"


def retrying(scope: Scope, retries: int, call: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return call()
        except OSError as error:
            failures += 1
            if not pause_for_retry(scope, error, failures, retries):
                raise


def pause_for_retry(scope: Scope, error: BaseException, failures: int, retries: int) -> bool:
    """Back off after the latest of so many `failures` in a row. False if it is time to give up."""
    if (pause := pause_before_retry(error, failures, retries)) is None:
        return False
    until = time.monotonic() + pause
    while (left := until - time.monotonic()) > 0:
        if scope.abandoned:
            raise Abandoned
        time.sleep(min(left, _LOOK_INTERVAL))
    return True


def pause_before_retry(error: BaseException, failures: int, retries: int) -> float | None:
    """In seconds, or None if it is time to give up."""
    if not retries or not _may_pass(error):
        return None
    if failures > retries:
        add_note(error, _GAVE_UP)  # so that an outer call does not begin all over again
        return None
    return min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 32), _LONGEST_PAUSE)


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, OSError) or isinstance(error, _LASTING):
        return False
    # The errors of urllib and requests are OSErrors, whatever the status.
    status = getattr(error, "code", getattr(getattr(error, "response", None), "status_code", None))
    is_refusal = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    has_given_up = _GAVE_UP in getattr(error, "__notes__", ())
    return not (is_refusal or has_given_up or error.errno == errno.ENAMETOOLONG)
