"""Tells whether a folder in the cache is as it was written, without reading its large files."""

from contextlib import suppress
from pathlib import Path

from ..util.checksum import digest_of

_MANIFEST = ".seal"  # Under this name, the folders that earlier releases cached stay valid.


def _digest(folder: Path) -> bytes:
    files = [(path, path.stat()) for path in sorted(folder.glob("[!.]*"))]
    return digest_of([(path.name, status.st_size, status.st_mtime_ns) for path, status in files]).encode()


def write_manifest(folder: Path) -> None:
    """Record the names, sizes and times of the folder's files."""
    (folder / _MANIFEST).write_bytes(_digest(folder))


def matches_manifest(folder: Path) -> bool:
    """Whether the folder has a manifest, and its files are as that says."""
    with suppress(OSError):
        return (folder / _MANIFEST).read_bytes() == _digest(folder)
    return False
