"""Folders in a bucket that appear whole or not at all, and have one writer at a time."""

import os
import random
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..errors import DataError
from ..reports import log
from .remote import checked_client, list_files
from .retry import Missing
from .urls import StorageOptions, public, service

LEASE_SECONDS = 30.0


class BucketFolder:
    def __init__(self, url: str, options: StorageOptions) -> None:
        if service(url) not in ("s3", "gs"):
            raise DataError(f"{public(url)} cannot be written. Write to a path, or to an s3:// or gs:// URL.")
        self._client, self._options = checked_client(url, options), options
        self.url = f"{service(url)}://{url.partition('://')[2].rstrip('/')}"
        parent, _, name = self.url.rpartition("/")
        self._claims, self._staging = f"{parent}/.{name}.lock", f"{parent}/.{name}.partial"
        self._claim: str | None = None

    def files(self, folder: str | None = None) -> dict[str, str]:
        """The version of each object in this folder or another, by its path from there."""
        folder = folder or self.url
        found = list_files(folder, self._options, wildcards=False)
        return {file.name[len(folder) + 1 :]: file.version for file in found}

    def _do(self, action: str, *arguments: object) -> None:
        self._client.call(self.url, partial(getattr(self._client.fs, action), *arguments))

    def _delete(self, url: str) -> None:
        with suppress(Missing):
            self._do("rm_file", url)

    def touch(self, name: str) -> None:
        self._do("pipe_file", f"{self.url}/{name}", b"0")

    def delete(self, name: str) -> None:
        self._delete(f"{self.url}/{name}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait until no other process, on any machine, writes this folder. Reentrant.

        A writer puts down a claim, and holds the lock if it then sees no other. It keeps rewriting the claim, so one
        that stays the same for `LEASE_SECONDS` is a dead writer's. That needs no conditional write or common clock.
        """
        if self._claim:
            yield
            return
        claim, done = uuid.uuid4().hex, threading.Event()
        heartbeat = threading.Thread(target=self._keep_alive, args=(claim, done), daemon=True)
        self._acquire(claim)
        self._claim = claim
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()
            self._claim = None
            self._delete(f"{self._claims}/{claim}")

    def _acquire(self, claim: str) -> None:
        first_seen: dict[tuple[str, str], float] = {}
        while True:
            if not (others := self.files(self._claims)):
                self._do("pipe_file", f"{self._claims}/{claim}", b"0")
                if set(self.files(self._claims)) == {claim}:
                    return
                self._delete(f"{self._claims}/{claim}")
            elif not first_seen:
                log.warning("Waiting for another job that writes %s.", self.url)
            for other in others.items():
                if time.monotonic() - first_seen.setdefault(other, time.monotonic()) > LEASE_SECONDS:
                    self._delete(f"{self._claims}/{other[0]}")
            time.sleep(random.uniform(0, LEASE_SECONDS / 30))

    def _keep_alive(self, claim: str, done: threading.Event) -> None:
        with suppress(DataError):  # `_confirm` finds out whether the lock was lost.
            while not done.wait(LEASE_SECONDS / 6) and claim in self.files(self._claims):
                self._do("pipe_file", f"{self._claims}/{claim}", uuid.uuid4().bytes)

    def _confirm(self) -> None:
        if set(self.files(self._claims)) != {self._claim}:
            raise DataError(f"Another job took over {self.url} while this one was stalled. Run this one again.")

    def publish(self, files: Sequence[Path]) -> None:
        """Make these the folder's only files. The last one marks it as whole: it is deleted first, and written last."""
        marker = files[-1].name
        with self.locked():
            old = self.files()
            action, sources = "put_file", [os.fspath(file) for file in files]
            if marker in old:  # What is there stays whole during the upload, and is then replaced within the bucket.
                action, sources = "cp_file", [f"{self._staging}/{file.name}" for file in files]
                for file, staged in zip(files, sources, strict=True):
                    self._do("put_file", os.fspath(file), staged)
            self._confirm()
            for name in sorted(old, key=lambda name: name != marker):
                if name != files[0].name:  # It stays, to show what the folder is if this is cut short.
                    self._delete(f"{self.url}/{name}")
            for file, source in zip(files, sources, strict=True):
                self._confirm()
                self._do(action, source, f"{self.url}/{file.name}")
            for name in self.files(self._staging):
                self._delete(f"{self._staging}/{name}")
