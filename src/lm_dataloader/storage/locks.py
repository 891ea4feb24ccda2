"""Locks between processes, which a killed holder does not keep."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import filelock
from filelock import BaseFileLock, FileLock, Timeout

from ..util.reports import log

LEASE_SECONDS = 30.0
_ABANDONED_SECONDS = 3600  # Far more than the clocks of two machines differ.


def lock_at(path: Path, thread_local: bool = True) -> BaseFileLock:
    """The lock whose file is `path`. It is reentrant.

    The system frees a `flock` however its holder ends, and never before. Where the file system has none, the lock is
    a lease: its holder keeps renewing it, and another process takes over one that stays the same for `LEASE_SECONDS`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if _has_flock(path.parent):
        return FileLock(path, is_singleton=True, thread_local=thread_local)
    return filelock.SoftFileLease(
        path,
        is_singleton=True,
        thread_local=thread_local,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 30,
    )


@cache
def _has_flock(folder: Path) -> bool:
    with tempfile.TemporaryFile(prefix=".", dir=folder) as file:
        try:
            filelock.lock_descriptor(file.fileno())
        except OSError:
            return False
    return True


@contextmanager
def holding(path: Path, activity: str, quiet_seconds: float = 1.0) -> Iterator[BaseFileLock]:
    """Hold the lock at `path`. A wait of over `quiet_seconds` is logged, with the holder's `activity`."""
    lock = lock_at(path)
    try:
        lock.acquire(timeout=quiet_seconds)
    except Timeout:
        lapse = "" if isinstance(lock, FileLock) else f" If it was killed, its claim lapses in {LEASE_SECONDS:g} s."
        log.warning("Waiting for another process that %s, and holds %r.%s", activity, str(path), lapse)
        lock.acquire()
    try:
        yield lock
    finally:
        lock.release()


def was_lost(lock: BaseFileLock) -> bool:
    """Whether this is a lease that lapsed while its holder was stalled."""
    return getattr(lock, "compromise", None) is not None


def is_held(path: Path) -> bool:
    """Whether a living process holds the lock at `path`. It does not wait."""
    # An object of its own, since the one that holds the lock would be let in again.
    has_flock = _has_flock(path.parent)
    lock = FileLock(path) if has_flock else filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS)
    try:
        with lock.acquire(blocking=False):
            return False
    except Timeout:
        try:
            return has_flock or time.time() - path.stat().st_mtime < _ABANDONED_SECONDS
        except FileNotFoundError:
            return False
