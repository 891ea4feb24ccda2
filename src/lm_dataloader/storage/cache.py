"""The cache: one folder under one bound, shared by all processes of a machine.

An entry is a file or a folder. It is written under another name and then renamed, so whatever is there is whole. The
least recently used entries make room for new ones, except those that a living process has pinned. Unfinished work,
such as a store that waits for its upload, counts towards the bound and is never evicted.
"""

import os
import re
import shutil
import stat
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import BaseFileLock

from ..errors import DataError
from ..util.settings import number_setting
from .atomic import locked
from .locks import holding, is_held, lock_at

# The folders of the cache. Whoever reads an entry of the first kind pins it, or is ready to find it gone.
_EVICTABLE = ("downloads/entries", "raw", "scratch")
_WORK = ("uploads", "splits")
_DEFAULT_LIMIT = 100 * 10**9
_LARGEST_RESERVATION = 64 * 2**20
PARTIAL = ".partial"  # Ends the name of an entry that is not whole, and of no use once nobody pins it.
# Each process holds a lock for life, which is freed however it ends. Process ids repeat across containers.
_process_locks: dict[tuple[int, Path], BaseFileLock] = {}


class NoRoom(DataError):
    """The cache cannot take this."""


def cache_folder(kind: str) -> Path:
    """One part of the cache, which is at `LMD_CACHE_DIR` or else `~/.cache/lm_dataloader`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lm_dataloader")
    return Path(os.environ.get("LMD_CACHE_DIR") or default).expanduser().absolute() / kind


def key_of(*identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())


class Pin:
    """Keeps the entry at `path` in the cache for as long as this object lives."""

    def __init__(self, path: Path, marker: Path | None) -> None:
        self.path = path
        if marker:
            marker.touch()
            weakref.finalize(self, _remove_own, marker, os.getpid())

    def keep_for(self, user: object) -> None:
        """Let the pin live at least as long as `user`."""
        weakref.finalize(user, lambda pin: None, self)


class _Entry(NamedTuple):
    path: Path
    size: int
    last_used: int

    @property
    def is_debris(self) -> bool:
        """Left by a killed process. A hidden staging folder is not: it may have a checkpoint."""
        is_cut_short = self.path.suffix == PARTIAL and not self.path.name.startswith(".")
        return is_cut_short or self.path.parent.name == "scratch"


class Cache:
    def __init__(self) -> None:
        self.root = cache_folder("")
        self._state = self.root / "state"

    def lock(self, key: str = "all") -> AbstractContextManager[object]:
        """The lock on the whole cache, or the one that those who fetch `key` take turns at."""
        activity = "makes room in the cache" if key == "all" else "downloads into the cache"
        return holding(self._state / "locks" / key[:3], activity, quiet_seconds=10)

    def get_or_build(self, path: Path, is_valid: Callable[[], bool], build: Callable[[], object]) -> Pin:
        """Pin the folder at `path`. Unless it `is_valid`, one process builds it while the others wait.

        `build` writes it with `staged`. If it may be large, `build` asks for room as it goes, with `reserver`.
        """
        if path.exists() and not os.access(path.parent, os.W_OK) and is_valid():  # A read-only cache evicts nothing.
            return Pin(path, None)
        with self.lock():
            pin = self.pin(path)
        with locked(path):
            if not is_valid():
                build()
                self.count_written(path)
            _mark_used(path)
        return pin

    def scratch(self) -> Pin:
        """An empty folder that lasts as long as its pin. Those of killed processes are removed."""
        path = self.root / "scratch" / uuid.uuid4().hex
        with self.lock():
            pin = self.pin(path)
            path.mkdir(parents=True)
            pinned = self._pinned()
            for other in path.parent.iterdir():
                if _pin_name(other) not in pinned:
                    shutil.rmtree(other, ignore_errors=True)
        weakref.finalize(pin, _remove_own, path, os.getpid())
        return pin

    def pin(self, path: Path) -> Pin:
        """Pin an entry, which need not exist yet, and count it as just used. The caller holds the lock."""
        if (process := (os.getpid(), self.root)) not in _process_locks:
            lock = lock_at(self._state / "processes" / uuid.uuid4().hex, thread_local=False)
            lock.acquire()
            _process_locks[process] = lock
        owner = Path(_process_locks[process].lock_file).name
        (self._state / "pins").mkdir(exist_ok=True)
        _mark_used(path)
        return Pin(path, self._state / "pins" / f"{_pin_name(path)}.{owner}.{uuid.uuid4().hex}")

    def reserver(self, name: str, remedy: str = "", is_work: bool = False) -> Callable[[int], None]:
        """A function to call with the number of bytes before each write to a growing folder.

        It evicts other entries, and raises `NoRoom` if that is not enough. Work is never refused.
        """
        spare = 0

        def reserve(size: int) -> None:
            nonlocal spare
            if size > spare:
                with self.lock():
                    # Some more than is needed, so that few writes take the lock.
                    wanted = size + min(self._limit(0) // 100, _LARGEST_RESERVATION)
                    try:
                        self.make_room(wanted, f"The next piece of {name}", remedy)
                    except NoRoom:
                        if not is_work:
                            raise
                        self._count(wanted)
                spare += wanted
            spare -= size

        return reserve

    def make_room(self, size: int, name: str, remedy: str = "") -> None:
        """Count `size` more bytes, for which other entries may be evicted. The caller holds the lock."""
        if (used := self._total_if_room_for(size)) is None:
            spare, kept = self._survey()
            limit = self._limit(kept + sum(entry.size for entry in spare))
            if kept + size > limit:
                work = " and ".join(str(self.root / kind) for kind in _WORK if any((self.root / kind).glob("*")))
                raise NoRoom(
                    f"{name} needs {size / 1e9:,.3f} GB of the cache, which may hold {limit / 1e9:,.3f} GB and has"
                    f" {kept / 1e9:,.3f} GB in use{work and f', counting the unfinished work in {work}'}."
                    f" Raise LMD_CACHE_GB, or set LMD_CACHE_DIR to a larger disk. {remedy}".rstrip()
                )
            # With a little to spare, or a full cache would need this survey for every block.
            used = kept + _evict(spare, limit - kept - size - min(limit // 20, 16 * size))
        (self._state / "bytes").write_text(str(used + size))

    def count_written(self, path: Path) -> None:
        """Count a folder that was written without asking for room."""
        self._count(_entry(path).size)

    def _count(self, size: int) -> None:
        """Count bytes that cannot be refused, and evict as much as the bound asks and the pins allow."""
        with self.lock():
            if (used := self._total_if_room_for(size)) is None:
                spare, kept = self._survey()
                used = kept + _evict(spare, self._limit(kept + sum(entry.size for entry in spare)) - kept)
            (self._state / "bytes").write_text(str(used + size))

    def _total_if_room_for(self, size: int) -> int | None:
        """A running total spares most calls a survey. It may be too high, which a survey corrects."""
        try:
            used = int((self._state / "bytes").read_text())
        except (OSError, ValueError):
            return None
        return used if used + size <= self._limit(used) else None

    def _survey(self) -> tuple[list[_Entry], int]:
        """The entries that may be evicted, and the bytes of all the rest."""
        pinned, spare = self._pinned(), []
        kept = sum(_entry(self.root / kind).size for kind in _WORK)
        for kind in _EVICTABLE:
            for path in (self.root / kind).glob("*"):
                if _pin_name(path) in pinned or path.suffix == ".lock":
                    kept += _entry(path).size
                else:
                    spare.append(_entry(path))
        return spare, kept

    def _pinned(self) -> set[str]:
        """The names of the pins of living processes. What the others left is deleted."""
        living, pinned = set(), set()
        for lock in self._state.glob("processes/*"):
            if is_held(lock):
                living.add(lock.name)
            else:
                lock.unlink(missing_ok=True)
        for marker in self._state.glob("pins/*"):
            name, process, _ = marker.name.split(".")
            if process in living:
                pinned.add(name)
            else:
                marker.unlink(missing_ok=True)
        return pinned

    def _limit(self, used: int) -> int:
        if (gigabytes := number_setting("LMD_CACHE_GB")) is None:
            return min(_DEFAULT_LIMIT, (used + shutil.disk_usage(self.root).free) // 2)
        return int(gigabytes * 1e9)


def _pin_name(path: Path) -> str:
    """The same for an entry and for the names that it has while it is written: all up to the first suffix."""
    return re.sub(r"^\.?([^.]*).*", r"\1", path.name)


def _mark_used(path: Path) -> None:
    """A file's time of change must stay, since a map of it checks that. Listing a folder moves its other time."""
    with suppress(FileNotFoundError, PermissionError):  # It may be another user's.
        now = time.time_ns()
        os.utime(path, ns=(now, now if path.is_dir() else path.stat().st_mtime_ns))


def _entry(path: Path) -> _Entry:
    """What has vanished, as files do while others write, has no size."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return _Entry(path, sum(_entry(child).size for child in path.iterdir()), status.st_mtime_ns)
    except FileNotFoundError:
        return _Entry(path, 0, 0)
    return _Entry(path, status.st_size, status.st_atime_ns)


def _evict(entries: list[_Entry], goal: int) -> int:
    """Delete debris, and then the least recently used entries until `goal` bytes are left. Returns what is left."""
    left = sum(entry.size for entry in entries)
    for entry in sorted(entries, key=lambda entry: (not entry.is_debris, entry.last_used)):
        if left <= goal and not entry.is_debris:
            break
        with suppress(PermissionError):  # Windows keeps a file that is open.
            with suppress(FileNotFoundError):
                if entry.path.is_dir():  # Renamed first, so that a kill leaves no half of it under its own name.
                    shutil.rmtree(entry.path.rename(entry.path.with_name(uuid.uuid4().hex + PARTIAL)))
                else:
                    entry.path.unlink()
            left -= entry.size
    return left


def _remove_own(path: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked child's copy.
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
