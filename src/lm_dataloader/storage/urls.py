"""URLs, and what may be shown of them."""

import re
from collections.abc import Mapping
from typing import Any, TypeGuard

StorageOptions = Mapping[str, Any] | None

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_ALIASES = {"https": "http", "s3a": "s3", "gcs": "gs"}
# The second form is a password with a slash in it: what follows its colon is no port.
_LOGIN = re.compile(r"(?<=://)(?:[^/?]*@|[^/@:\[]*:(?!\d*(?:/|$))[^@]*@)")


def is_url(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and _SCHEME.match(path) is not None


def service(url: str) -> str:
    """`http`, `s3`, `gs` or `hf`, however the scheme is spelt."""
    scheme = url.partition("://")[0].lower()
    return _ALIASES.get(scheme, scheme)


def split_query(url: str) -> tuple[str, str]:
    """The address, and the rest from its `?` on. In a bucket, a `?` with no `=` after it is a wildcard."""
    query = re.search(r"[?#].*" if service(url) == "http" else r"\?[^/]*=.*", url, re.DOTALL)
    return (url[: query.start()], query[0]) if query else (url, "")


def public(url: str) -> str:
    """The URL without its login and query string. No other form of it may be stored or shown."""
    login = _LOGIN.match(url, url.index("://") + 3)
    if login and (service(url) != "hf" or ":" in login[0]):  # On the Hub, `@` comes before a revision.
        url = url[: login.start()] + url[login.end() :]
    return split_query(url)[0]


def shown(path: object) -> str:
    """Any path or URL, fit for a message."""
    return public(path) if is_url(path) else str(path)


def with_credentials(name: str, given: str) -> str:
    """The public URL `name`, with the login and query string of `given`. One signature may serve a whole folder."""
    address, query = split_query(given)
    host = address.index("://") + 3
    login = address[host : host + len(address) - len(public(given))]
    return name.replace("://", f"://{login}", 1) + query


def options_for(url: str, options: StorageOptions) -> dict[str, Any]:
    """`storage_options` are either one service's own, or a dict of those for each scheme."""
    options = dict(options or {})
    if options and all(service(scheme) in ("http", "s3", "gs", "hf") for scheme in options):
        return next((dict(value) for scheme, value in options.items() if service(scheme) == service(url)), {})
    return options
