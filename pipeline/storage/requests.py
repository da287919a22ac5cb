"""Requests to a server: retried, never silent for long, and failing as an OSError."""

from __future__ import annotations

import errno
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from convert_large.pipeline.errors import without_secrets

T = TypeVar("T")

# fsspec's HTTP client never retries. The other file systems do so themselves.
HTTP_WAITS = (0.2, 1.0, 4.0)
STALL_SECONDS, SLOW_SECONDS = 20.0, 10.0
_LONGEST_WAIT = 300  # The Hub counts requests in windows of five minutes.
_log = logging.getLogger("convert_large")


def http_file_system() -> Any:
    import aiohttp
    import fsspec

    # aiohttp's own limit is on the whole request, which would cut off a slow but healthy one.
    timeout = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    return fsspec.filesystem(
        "http",
        # A signature covers the URL as it is spelled, and so it is in a redirect.
        encoded=True,
        client_kwargs={"trust_env": True, "requote_redirect_url": False, "timeout": timeout},
        headers={"Accept-Encoding": "identity"},  # A range would count compressed bytes.
    )


def attempt(request: Callable[[], T], url: object, *, retry: bool, is_long: bool = False) -> T:
    """Return a request's result. No error's text holds a credential."""
    timeouts = 0
    for wait in (*(HTTP_WAITS if retry else ()), None):
        try:
            with _noting_delay(None if is_long else url):
                return request()
        except Exception as error:  # Each library has errors of its own.
            cause = _cause(error)
            failure, asked = _as_os_error(error, cause), _retry_after(cause)
            timeouts += isinstance(cause, TimeoutError)
        if wait is None or failure.errno != errno.EIO or timeouts > 1:
            break
        if asked > _LONGEST_WAIT:
            failure.strerror = f"{failure.strerror}; the server asks to wait {asked:,.0f} s"
            break
        if (wait := max(wait, asked)) >= 1 or timeouts:
            _log.warning("%s: %s. Trying again in %.0f s.", url, failure.strerror, wait)
        time.sleep(wait)
    raise failure  # Outside the handler, so that the original, with its URL, is not attached.


@contextmanager
def _noting_delay(url: object) -> Iterator[None]:
    answered = threading.Event()

    def watch() -> None:
        while not answered.wait(SLOW_SECONDS):
            _log.warning("Still waiting for %s.", url)

    if url:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        answered.set()


def _cause(error: BaseException) -> BaseException:
    """fsspec reports every failed HTTP request as a missing file."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _as_os_error(error: BaseException, cause: BaseException) -> OSError:
    status = getattr(cause, "status", None)
    if isinstance(cause, TimeoutError):
        return OSError(errno.EIO, "the server stopped answering")
    is_missing = isinstance(error, FileNotFoundError) and "aiohttp" not in type(cause).__module__
    if status == 404 or is_missing:
        return FileNotFoundError(errno.ENOENT, "No such file")
    text = f"HTTP {status} {getattr(cause, 'message', '')}" if status else str(cause) or repr(cause)
    if isinstance(error, ValueError) and "range" in text.lower():
        return OSError(errno.ENOTSUP, "the server ignores Range requests, so it cannot be streamed")
    is_final = isinstance(error, PermissionError) or status in (400, 401, 403, 416)
    return OSError(errno.EACCES if is_final else errno.EIO, without_secrets(text).rstrip(". "))


def _retry_after(error: BaseException) -> float:
    """Return the seconds that a reply asks to wait. RFC 9110 allows a count or a date."""
    from email.utils import parsedate_to_datetime

    value = str((getattr(error, "headers", None) or {}).get("Retry-After", "")).strip()
    with suppress(ValueError, OverflowError):
        if value.isdigit():
            return float(value)
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0
