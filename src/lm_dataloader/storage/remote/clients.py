"""One client for each service, in each process."""

import atexit
import os

from ...errors import DataError
from ..urls import StorageOptions, options_for, public, service
from .buckets import GcsClient, S3Client
from .client import Client
from .hub import HubClient

_KINDS: dict[str, type[Client]] = {"http": Client, "s3": S3Client, "gs": GcsClient, "hf": HubClient}
# A forked child keeps its parent's entries, unused: closing them would disturb sockets that the two share.
_clients: dict[tuple[int, str, str], Client] = {}


def client_for(url: str, storage_options: StorageOptions) -> Client:
    options = options_for(url, storage_options)
    key = (os.getpid(), service(url), repr(options))
    if key not in _clients:
        if service(url) not in _KINDS:
            raise DataError(f"{public(url)} cannot be read. Use a path, or an http(s), s3, gs or hf URL.")
        try:
            _clients.setdefault(key, _KINDS[service(url)](options))
        except ImportError:
            raise
        except Exception as error:  # Its message may quote a token.
            raise DataError(
                f"No client could be made for {public(url)} ({type(error).__name__}). Check storage_options."
            ) from None
    return _clients[key]


@atexit.register
def _close() -> None:
    for (process, _, _), client in list(_clients.items()):
        if process == os.getpid():
            client.session.close()
