"""The bounded part of the cache, shared by all processes of a machine.

An entry is one file, written under another name and then renamed, so whatever is there is whole. The least recently
used entries make room for new ones, except those that a living process has pinned.
"""

import os
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from ..errors import DataError
from .cache import cache_folder
from .settings import number_setting

_DEFAULT_LIMIT = 100 * 10**9
# Each process holds a lock for life, which the system frees however it ends. Process ids repeat across containers.
_lives: dict[tuple[int, Path], BaseFileLock] = {}


class NoRoom(DataError):
    """The cache cannot take this."""


def key_of(*identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())


class Pin:
    """Keeps the entry at `path` in the cache for as long as this object lives."""

    def __init__(self, cache: "Downloads", key: str) -> None:
        self.path = cache.entries / key
        if (process := (os.getpid(), cache.root)) not in _lives:
            life = FileLock(cache.root / "lives" / uuid.uuid4().hex, thread_local=False)
            life.acquire()
            _lives[process] = life
        marker = cache.root / "pins" / f"{key}.{Path(_lives[process].lock_file).name}.{uuid.uuid4().hex}"
        marker.touch()
        weakref.finalize(self, _unpin, marker, os.getpid())


def _unpin(marker: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child's copy.
        marker.unlink(missing_ok=True)


class Downloads:
    def __init__(self) -> None:
        self.root = cache_folder("downloads")
        self.entries = self.root / "entries"

    def lock(self, key: str = "all") -> BaseFileLock:
        """The lock on the whole cache, or the one that those who fetch `key` take turns at."""
        for folder in ("entries", "pins", "lives", "locks"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "locks" / key[:3])

    def find(self, key: str) -> Pin | None:
        if not os.path.exists(self.entries / key):
            return None
        with self.lock(), suppress(FileNotFoundError):
            path = self.entries / key
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))  # A map of it checks the other time.
            return Pin(self, key)
        return None

    def obtain(self, key: str, size: int, name: str, fill: Callable[[BinaryIO], object]) -> Pin:
        """The entry `key`, which one process fills while the others wait. If that one dies, the next takes over."""
        with self.lock(key):
            if pin := self.find(key):
                return pin
            partial = self.entries / f"{key}.partial"
            try:
                with self.lock():
                    partial.unlink(missing_ok=True)
                    self._make_room(size, name)
                    pin = Pin(self, key)
                    partial.touch()
                    os.truncate(partial, size)  # So that others count it in full.
                with partial.open("r+b") as file:
                    fill(file)
                    file.flush()
                    os.fsync(file.fileno())
                with self.lock():
                    partial.replace(pin.path)
            finally:
                partial.unlink(missing_ok=True)
            return pin

    def add(self, entries: dict[str, bytes], name: str) -> None:
        """Keep small entries, unpinned: whoever reads one must be ready to find it gone."""
        with self.lock():
            self._make_room(sum(map(len, entries.values())), name)
            partial = self.entries / "small.partial"
            for key, data in entries.items():
                partial.write_bytes(data)
                partial.replace(self.entries / key)

    def _make_room(self, size: int, name: str) -> None:
        # A running total spares most calls a look at every entry. It is never too low, and a look corrects it.
        tally = self.root / "bytes"
        try:
            used = int(tally.read_text())
        except (OSError, ValueError):
            used = None
        if used is None or used + size > self._limit(used):
            used = self._evict(size, name)
        tally.write_text(str(used + size))

    def _evict(self, size: int, name: str) -> int:
        """Delete entries until `size` more bytes fit. Returns the bytes left in use."""
        pinned, used, spare = self._pinned(), 0, []
        for path in self.entries.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                used += status.st_size
                if path.stem not in pinned:
                    spare.append((path.suffix != ".partial", status.st_atime_ns, status.st_size, path))
        limit, kept = self._limit(used), used - sum(entry[2] for entry in spare)
        if kept + size > limit:
            raise NoRoom(
                f"{name} needs {size / 1e9:,.3f} GB of the cache, which may hold {limit / 1e9:,.3f} GB and has"
                f" {kept / 1e9:,.3f} GB in use. Raise LMD_CACHE_GB, or set LMD_CACHE_DIR to a larger disk."
            )
        # With a little to spare, or a full cache would need this look for every block.
        goal = limit - size - min(limit // 20, 16 * size)
        for is_whole, _, freed, path in sorted(spare):
            if is_whole and used <= goal:
                break
            with suppress(PermissionError):  # Windows keeps a file that is open.
                path.unlink(missing_ok=True)
                used -= freed
        return used

    def _pinned(self) -> set[str]:
        living = set(_held(self.root.glob("lives/*")))
        pinned = set()
        for marker in self.root.glob("pins/*"):
            key, process, _ = marker.name.split(".")
            if process in living:
                pinned.add(key)
            else:
                marker.unlink(missing_ok=True)
        return pinned

    def _limit(self, used: int) -> int:
        if (gigabytes := number_setting("LMD_CACHE_GB")) is None:
            return min(_DEFAULT_LIMIT, (used + shutil.disk_usage(self.root).free) // 2)
        return int(gigabytes * 1e9)


def _held(locks: Iterable[Path]) -> Iterable[str]:
    """The names of the locks that are held. The others are deleted."""
    for path in locks:
        try:
            with FileLock(path, blocking=False):
                pass
        except Timeout:
            yield path.name
        else:
            path.unlink(missing_ok=True)
