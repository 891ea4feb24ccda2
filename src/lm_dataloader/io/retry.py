"""Which failures of a request pass with time, and how long to wait for that."""

import random
import time

from ..errors import DataError
from .settings import number_setting

_PASSING = {408, 425, 429, 500, 502, 503, 504, *range(520, 525)}
# By name, since the clients that define them need not be installed.
_NETWORK_FAULTS = {
    *("ConnectionError", "TimeoutError"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError"),  # botocore
    "TransportError",  # httpx, google-auth
}
_PATIENCE_SECONDS = 300.0
_FIRST_CONTACT_SECONDS = 3.0
_LONGEST_PAUSE = 20.0


class Refused(Exception):
    """An HTTP status other than the one hoped for."""

    def __init__(self, status: int, retry_after: str = "") -> None:
        self.status = status
        self.retry_after = float(retry_after) if retry_after.isdigit() else 0.0


class Garbled(ConnectionError):
    """An answer that is not what was asked for."""


class Missing(DataError):
    """There is no such object."""


class Denied(DataError):
    """The credentials do not allow this. S3 also says so of a missing object, to those who may not list."""


class Outage(DataError):
    """A server kept failing. The same request may well succeed later."""


class Backoff:
    """The pauses between the attempts at one request.

    Clients' own errors quote URLs and keys, so only their status or class goes into a message.
    """

    def __init__(self, name: str, answered_before: bool) -> None:
        self._name = name
        self._answered_before = answered_before
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._pause = 0.05

    def after(self, error: Exception) -> float:
        """Seconds to wait before the next attempt. Raises if there should be none."""
        if isinstance(error, DataError):
            raise error
        status = _status(error)
        if status == 404:
            raise Missing(f"There is nothing at {self._name}. Check the URL.") from None
        if status in (401, 403) or "Credential" in type(error).__name__:
            problem = f"HTTP {status}" if status else "no credentials were found"
            raise Denied(
                f"Access to {self._name} was denied ({problem}). Check the URL and the credentials, and that a signed"
                " URL has not expired. A public bucket needs storage_options={'anon': True} on S3."
            ) from None
        problem = f"HTTP {status}" if status else str(error) if isinstance(error, Garbled) else type(error).__name__
        if not (status in _PASSING if status else _is_network_fault(error)):
            raise DataError(f"{self._name} cannot be used ({problem}). Check the URL and storage_options.") from None
        if (patience := number_setting("LMD_RETRY_SECONDS")) is None:
            patience = _PATIENCE_SECONDS
        if not (status or self._answered_before):  # More likely a wrong address than an outage.
            patience = min(patience, _FIRST_CONTACT_SECONDS)
        if self._since is None:
            self._since = time.monotonic()
        elif (waited := time.monotonic() - self._since) > patience:
            raise Outage(
                f"{self._name} kept failing for {waited:.0f} s ({problem}). Check the URL and the network;"
                " LMD_RETRY_SECONDS sets how long to wait for a server that has answered before."
            ) from None
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        asked = min(error.retry_after, patience) if isinstance(error, Refused) else 0.0
        return max(asked, self._pause * random.uniform(0.5, 1))  # Or all ranks would come back at once.


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of ours, s3fs, gcsfs or the Hub."""
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            timed_out = response.get("Error", {}).get("Code") == "RequestTimeout"  # S3 gives this status 400.
            return 408 if timed_out else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status := getattr(response, "status_code", None), int):
            return status
    if isinstance(error, Refused):
        return error.status
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        return 403
    return getattr(error, "code", None) if type(error).__name__ == "HttpError" else None


def _is_network_fault(error: Exception) -> bool:
    return any(kind.__name__ in _NETWORK_FAULTS for kind in type(error).__mro__)
