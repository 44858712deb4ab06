"""Sets up fsspec's file system for HTTP, and puts its errors in built-in terms."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from dataworkers.core.libraries import require
from dataworkers.formats.problems import name_of

SILENCE_SECONDS = 60.0  # after which a server counts as gone
# A URL with escapes, and nothing left that needs one.
_QUOTED_URL = re.compile(r"(?=.*%)([\w.~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+", re.ASCII)


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def web_options(url: str) -> dict[str, object]:
    """Return the options of the file system that is to fetch `url`."""
    require("aiohttp", "formats", "Reading over HTTP")
    # Quoting a URL afresh would undo some escapes, and so spoil a signature.
    quoting = {"encoded": True} if _QUOTED_URL.fullmatch(url) else {}
    return {"get_client": _new_session, **quoting}


async def _new_session(**options: object) -> object:
    aiohttp = require("aiohttp", "formats", "Reading over HTTP")
    # Each open shard holds a connection, so under the usual limit the 101st would wait for ever.
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    # The usual timeout is five minutes for the whole body, which a slow reader would exceed.
    silence = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    # A redirect often leads to a signed URL, whose signature covers the way that it is quoted.
    return aiohttp.ClientSession(**{"timeout": silence, "requote_redirect_url": False, **options})


@contextmanager
def plain_errors(url: str) -> Iterator[None]:
    """Replace the errors of HTTP, which show the whole of `url` and do not survive pickling."""
    if not any(map(is_web, url.split("::"))):
        yield
        return
    aiohttp, name = require("aiohttp", "formats", "Reading over HTTP"), name_of(url)
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"{name} was not found") from None
    except (aiohttp.InvalidURL, aiohttp.TooManyRedirects) as error:
        raise ValueError(f"{name} cannot be fetched ({type(error).__name__}); check it") from None
    except aiohttp.ClientConnectorCertificateError as error:
        raise PermissionError(
            f"{name} cannot be fetched: {error}. If you trust the certificate's issuer, name its "
            "file in SSL_CERT_FILE before Python starts"
        ) from None
    except TimeoutError:
        raise ConnectionError(f"the server of {name} fell silent") from None
    except aiohttp.ClientError as error:
        # aiohttp gives the status 400, and a cause, to an answer that is not HTTP.
        if isinstance(error, aiohttp.ClientResponseError) and error.__cause__ is None:
            plain = _error_for_status(name, error.status, error.message)
            # `retries` waits for as long as this header asks.
            vars(plain)["headers"] = {"Retry-After": (error.headers or {}).get("Retry-After")}
            raise plain from None
        detail = re.sub(r"https?://\S+", lambda found: name_of(found[0]), str(error))
        raise ConnectionError(f"reading {name} failed: {detail}") from None


def _error_for_status(name: str, status: int, reason: str) -> Exception:
    """Choose the built-in error that tells `retries` whether the failure may pass."""
    message = f"the server answered {status} {reason} for {name}"
    if status in (404, 410):
        return FileNotFoundError(message)
    if status in (401, 403, 407):
        return PermissionError(message)
    return OSError(message) if status in (408, 429) or status >= 500 else ValueError(message)
