"""The entries of the cache that are single files: copies of remote files, and blocks of them."""

import os
from collections.abc import Callable
from typing import BinaryIO

from .cache import Cache, NoRoom, Pin, key_of
from .cache_contents import DOWNLOADS, PARTIAL

__all__ = ["Downloads", "NoRoom", "Pin", "key_of"]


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
