"""Objects that a server sends compressed, under a name that does not say so."""

import posixpath
from collections.abc import Iterable, Iterator

from ...errors import DataError
from ..compression import COMPRESSIONS, DamagedError, decompress
from ..urls import public

_READ = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd"}
_NOT_READ = ("br", "deflate", "compress", "x-compress")


class Encoded(DataError):
    """An object turned out to have a Content-Encoding, after its listed size was relied on."""

    def __init__(self, name: str, compression: str) -> None:
        super().__init__(name, compression)
        self.name, self.compression = name, compression

    def __str__(self) -> str:
        return (
            f"{self.name} is stored with Content-Encoding: {self.compression}, which its listing did not show."
            " Name it by its own URL, or upload it without that header."
        )


def compression_of(url: str, content_encoding: str) -> str | None:
    """What must be undone to get the file that `url` names. Values such as `identity` and `utf-8` change no byte."""
    if not content_encoding:
        return None
    codings = [coding.strip() for coding in content_encoding.lower().split(",")]
    applied = [coding for coding in codings if coding in _READ or coding in _NOT_READ]
    if not applied:
        return None
    if len(applied) > 1 or applied[0] in _NOT_READ:
        raise DataError(
            f"{public(url)} is sent with Content-Encoding: {', '.join(applied)}, which cannot be read."
            " Upload it plain, or with gzip or zstd."
        )
    compression, suffix = _READ[applied[0]], posixpath.splitext(public(url))[1].lower()
    # Uploaders often mark `a.jsonl.gz` so. It is compressed only once, and its reader undoes that.
    by_name = "gzip" if suffix == ".tgz" else COMPRESSIONS.get(suffix)
    return None if compression == by_name else compression


def decoded(pieces: Iterable[bytes], compression: str, name: str) -> Iterator[bytes]:
    try:
        yield from decompress(pieces, compression)
    except DamagedError as error:
        raise DataError(f"{name} is sent with Content-Encoding: {compression}, but {error}") from None
