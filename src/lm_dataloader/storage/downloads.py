"""The entries of the cache that are single files: copies of remote files, blocks of them, and indexes."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO

from .cache import Cache, NoRoom, Pin, key_of
from .cache_contents import DOWNLOADS, INDEXES, PARTIAL
from .locks import holding

__all__ = ["Downloads", "Indexes", "NoRoom", "Pin", "key_of"]


class Downloads(Cache):
    """The cache, with ways to find and add files by key."""

    def __init__(self) -> None:
        super().__init__()
        self.entries = self.root / DOWNLOADS

    def find(self, key: str) -> Pin | None:
        path = self.entries / key
        if not os.path.exists(path):
            return None
        with self.lock():
            return self.pin(path) if path.exists() else None

    def obtain(self, key: str, size: int, name: str, fill: Callable[[BinaryIO], object]) -> Pin:
        """The entry `key`, which one process fills while the others wait. If that one dies, the next takes over."""
        self.entries.mkdir(parents=True, exist_ok=True)
        with self.lock(key):
            if pin := self.find(key):
                return pin
            partial = self.entries / f"{key}{PARTIAL}"
            try:
                with self.lock():
                    partial.unlink(missing_ok=True)
                    self.make_room(size, name)
                    pin = self.pin(self.entries / key)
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
        self.entries.mkdir(parents=True, exist_ok=True)
        with self.lock():
            self.make_room(sum(map(len, entries.values())), name)
            partial = self.entries / f"small{PARTIAL}"
            for key, data in entries.items():
                partial.write_bytes(data)
                partial.replace(self.entries / key)


class Indexes(Downloads):
    """The same for arrays that are worked out from a corpus."""

    def __init__(self) -> None:
        super().__init__()
        self.entries = self.root / INDEXES

    def lock(self, key: str = "all") -> AbstractContextManager[object]:
        """One index may need another while it is built, so no two share a lock."""
        if key == "all":
            return super().lock()
        return holding(self.entries / f"{key}.lock", "builds an index in the cache", quiet_seconds=10)

    def obtain(self, key: str, size: int, name: str, fill: Callable[[BinaryIO], object]) -> Pin:
        if (self.entries / key).exists() and not os.access(self.entries, os.W_OK):
            return Pin(self.entries / key, None)
        return self.find(key) or super().obtain(key, size, name, fill)
