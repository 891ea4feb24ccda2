"""Memory-mapped files, any number of them."""

import mmap
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError
from ..util.per_process import PerProcess
from ..util.ranges import Ints, Tokens, copy_ranges, expand, gather, windows

_PROBES = 4


def _open_limit() -> int:
    """Each map holds a file descriptor. Leave most of them to the rest of the program."""
    if sys.platform == "win32":
        return 2048
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 16384 if allowed == resource.RLIM_INFINITY else min(allowed // 3, 16384)


def can_hold_maps(count: int) -> bool:
    """Whether one read may keep so many files open at once."""
    return count <= _open_limit()


def _disk_waits() -> int:
    """How often this thread, or else this process, has waited for a mapped page."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_majflt


class MappedFile:
    """A file's bytes. The oldest maps are closed to make room, and opened again only if the file is unchanged."""

    _open: ClassVar[weakref.WeakValueDictionary[int, "MappedFile"]] = weakref.WeakValueDictionary()
    _lock = PerProcess(threading.Lock)

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.size, self.modified = status.st_size, status.st_mtime_ns
        self._map: mmap.mmap | None = None

    @property
    def stamp(self) -> tuple[int, int]:
        """Changes with the contents."""
        return self.size, self.modified

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_map": None}

    def buffer(self) -> mmap.mmap | bytes:
        if (mapped := self._map) is not None:
            return mapped
        if not self.size:
            return b""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise DataError(f"{self.path} changed after it was opened. Open the store again.")
            mapped = self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with self._lock.get():
            self._open[id(self)] = self
            while len(self._open) > _open_limit():
                oldest = next(self._open.values())
                del self._open[id(oldest)]
                oldest._map = None  # It closes once no array uses it.
        return mapped

    def whole(self) -> "MappedFile":
        return self

    def read_bytes(self) -> bytes:
        return self.buffer()[:]

    def array(self, dtype: DTypeLike, count: int, offset: int = 0) -> Any:
        return np.frombuffer(self.buffer(), dtype, count, offset)

    def gather(self, dtype: np.dtype[Any], starts: Ints, lengths: Ints, offset: int = 0) -> Tokens:
        """A copy of these ranges of the items from byte `offset` on, end to end."""
        return gather(self._items_for(dtype, starts, lengths, offset), starts, lengths)

    def gather_into(self, dtype: np.dtype[Any], starts: Ints, lengths: Ints, target: Tokens, places: Ints) -> None:
        copy_ranges(self._items_for(dtype, starts, lengths, 0), starts, target, places, lengths)

    def _items_for(self, dtype: np.dtype[Any], starts: Ints, lengths: Ints, offset: int) -> Tokens:
        """All items, with these ranges on their way into memory."""
        items = MappedItems(self, dtype.itemsize, offset)
        if items.is_cold(probes(starts)):
            items.prefetch(starts, lengths, wait=True)
        return np.frombuffer(self.buffer(), dtype, (self.size - offset) // dtype.itemsize, offset)


def probes(values: Ints) -> list[int]:
    """A few, to stand for all. None where there are too few to gain by prefetching."""
    if len(values) < 4 * _PROBES or sys.platform == "win32":
        return []
    return list(values[:: len(values) // _PROBES].tolist())


class MappedItems(NamedTuple):
    """Items of `width` bytes from `offset` on. Left to itself, the system reads half a megabyte around each."""

    file: MappedFile
    width: int
    offset: int = 0

    def is_cold(self, items: list[int]) -> bool:
        """Whether any was not in memory. Prefetching would halve the speed of warm reads."""
        if not (items and self.file.size):
            return False
        data, waits = self.file.buffer(), _disk_waits()
        for item in items:
            data[min(self.offset + item * self.width, self.file.size - 1)]
        return _disk_waits() != waits

    def prefetch(self, starts: Ints, lengths: Ints, wait: bool = False) -> None:
        """Ask the disk for all of these ranges at once."""
        if sys.platform == "win32" or not isinstance(mapped := self.file.buffer(), mmap.mmap):
            return
        starts, lengths = self.offset + starts[lengths > 0] * self.width, lengths[lengths > 0] * self.width
        firsts = starts // mmap.PAGESIZE
        counts = -(-(starts + lengths) // mmap.PAGESIZE) - firsts
        for first, count in zip(firsts.tolist(), counts.tolist(), strict=True):
            mapped.madvise(mmap.MADV_WILLNEED, first * mmap.PAGESIZE, count * mmap.PAGESIZE)
        if wait:  # Here, where the GIL is free.
            windows(np.frombuffer(mapped, np.uint8), 1)[expand(firsts, counts) * mmap.PAGESIZE]
