"""Tells whether a folder in the cache is as it was written, without reading its large files."""

from contextlib import suppress
from pathlib import Path

from ..util.checksum import digest_of

_SEAL = ".seal"


def _digest(folder: Path) -> bytes:
    files = [(path, path.stat()) for path in sorted(folder.glob("[!.]*"))]
    return digest_of([(path.name, status.st_size, status.st_mtime_ns) for path, status in files]).encode()


def write_manifest(folder: Path) -> None:
    (folder / _SEAL).write_bytes(_digest(folder))


def matches_manifest(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _SEAL).read_bytes() == _digest(folder)
    return False
