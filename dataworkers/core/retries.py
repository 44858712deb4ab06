"""Tries a call again after an error that may pass."""

from __future__ import annotations

import datetime
import email.utils
import errno
import gzip
import re
import time
from collections.abc import Callable
from typing import TypeVar

from dataworkers.core.libraries import is_kind_of
from dataworkers.core.results import Abandoned, add_note
from dataworkers.core.scope import Scope

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 10.0
_LONGEST_ASKED_PAUSE = 300.0  # A wrong header must not stop training for hours.
LOOK_INTERVAL = 0.02  # for a stop, during a wait
_LASTING = (
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    gzip.BadGzipFile,
)
_OF_HTTPX = ("NetworkError", "TimeoutException", "RemoteProtocolError", "HTTPStatusError")
# The network errors that are not OSErrors, by module.
_OF_CLIENTS = {
    "http.client": ("IncompleteRead",),
    "asyncio": ("IncompleteReadError",),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError", "ClientResponseError"),
    "httpx": _OF_HTTPX,
    "httpx2": _OF_HTTPX,
    "urllib3.exceptions": ("ProtocolError", "TimeoutError", "MaxRetryError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
}
_GAVE_UP = "dataworkers: every one of the retries failed too"


def retrying(
    scope: Scope, retries: int, call: Callable[[], T], progress: Callable[[], int] = int
) -> T:
    """Make a call, and repeat it after errors that may pass.

    Each time that `progress` has risen, the call has all its retries again.
    """
    failures, reached = 0, progress()
    while True:
        try:
            return call()
        except Exception as error:
            if (now := progress()) > reached:
                failures, reached = 0, now
            failures += 1
            if (pause := pause_before_retry(error, failures, retries)) is None:
                raise
        until = time.monotonic() + pause
        while (left := until - time.monotonic()) > 0:
            if scope.abandoned and not scope.has_only_copy:
                raise Abandoned
            time.sleep(min(left, LOOK_INTERVAL))


def pause_before_retry(error: BaseException, failures: int, retries: int) -> float | None:
    """Return the seconds to wait before the next try, or None if it is time to give up."""
    if not retries or not _may_pass(error):
        return None
    if failures > retries:
        add_note(error, _GAVE_UP)  # An outer call must not begin all over again.
        return None
    pause = min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 32), _LONGEST_PAUSE)
    return max(pause, min(_asked_pause(error), _LONGEST_ASKED_PAUSE))


def _asked_pause(error: BaseException) -> float:
    """Return the seconds for which a server's `Retry-After` asks, or 0 if there is no valid one."""
    response = getattr(error, "response", None)
    headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    asked = str(headers.get("Retry-After")) if headers and hasattr(headers, "get") else ""
    if re.fullmatch(r"\d+(\.\d*)?", asked):
        return float(asked)
    try:
        date = email.utils.parsedate_to_datetime(asked)
    except (ValueError, OverflowError):
        return 0.0
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time()


def _may_pass(error: BaseException) -> bool:
    if _GAVE_UP in getattr(error, "__notes__", ()):
        return False
    if isinstance(error, BaseExceptionGroup):  # as from a TaskGroup
        return all(map(_may_pass, error.exceptions))
    is_of_client = any(is_kind_of(type(error), at, *names) for at, names in _OF_CLIENTS.items())
    if not (is_of_client or isinstance(error, OSError)) or isinstance(error, _LASTING):
        return False
    # Clients raise one class whatever the status, and each keeps that in a place of its own.
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    is_refusal = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    return not (is_refusal or getattr(error, "errno", None) == errno.ENAMETOOLONG)
