"""Folders in a bucket that appear whole or not at all, and have one writer at a time."""

import os
import random
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ...errors import DataError
from ...util.reports import log
from ..cache import Cache, cache_folder, key_of
from ..urls import StorageOptions, public, service
from .buckets import BucketClient
from .files import checked_client
from .retry import Missing, Outage

LEASE_SECONDS = 30.0
_REMINDER_SECONDS = 300.0


class BucketFolder:
    """A folder in a bucket, to be written by one job at a time."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        if service(url) not in ("s3", "gs"):
            raise DataError(f"{public(url)} cannot be written. Write to a path, or to an s3:// or gs:// URL.")
        client = checked_client(url, options)
        assert isinstance(client, BucketClient)
        self._client = client
        self.url = f"{service(url)}://{url.partition('://')[2].rstrip('/')}"
        parent, _, name = self.url.rpartition("/")
        self._claims, self._staging = f"{parent}/.{name}.lock", f"{parent}/.{name}.partial"
        self._claim: str | None = None

    def files(self, folder: str | None = None) -> dict[str, str]:
        """The version of each object in this folder or another, by its path from there."""
        folder = folder or self.url
        return {entry.url[len(folder) + 1 :]: entry.version for entry in self._client.listing(folder, wildcards=False)}

    def _do(self, action: str, *arguments: object, **options: object) -> None:
        self._client.call(self.url, partial(getattr(self._client.fs, action), *arguments, **options))

    def _transfer(self, action: str, source: str, target: str, file: Path) -> None:
        """Upload `file`, or copy the object that holds it."""
        self._do(action, source, target, **self._client.transfer_options(action, file.stat().st_size))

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
        # What waits in the cache for this folder is in use for the whole job, even between its writing and its upload.
        pin = Cache().use(cache_folder("uploads") / key_of(self.url))
        self._acquire(claim)
        self._claim = claim
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()
            self._claim = None
            del pin
            self._delete(f"{self._claims}/{claim}")

    def _acquire(self, claim: str) -> None:
        first_seen: dict[tuple[str, str], float] = {}
        next_message = time.monotonic()
        while True:
            if not (others := self.files(self._claims)):
                self._do("pipe_file", f"{self._claims}/{claim}", b"0")
                if set(self.files(self._claims)) == {claim}:
                    return
                self._delete(f"{self._claims}/{claim}")
            if time.monotonic() >= next_message:
                next_message = time.monotonic() + _REMINDER_SECONDS
                log.warning(
                    "Waiting for another job that writes %s. Its claim in %s lapses %.0f s after it stops.",
                    *(self.url, self._claims, LEASE_SECONDS),
                )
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

    def publish(self, files: Sequence[Path], is_staged: bool = False) -> None:
        """Make these the folder's only files. The last one marks it as whole: it is deleted first, and written last.

        `is_staged` says that `stage` has uploaded them already.
        """
        marker = files[-1].name
        with self.locked():
            old = self.files()
            if marker not in old and not is_staged:
                self._replace(old, files, "put_file", [os.fspath(file) for file in files])
            else:  # What is there stays whole during the upload, and is then replaced within the bucket.
                if not is_staged:
                    self.stage(files)
                try:
                    self._replace(old, files, "cp_file", self._staged_urls(files))
                except DataError as error:
                    raise type(error)(f"{error} The new files are all in {self._staging}.") from None
            for name in self.files(self._staging):
                self._delete(f"{self._staging}/{name}")

    def _staged_urls(self, files: Sequence[Path]) -> list[str]:
        return [f"{self._staging}/{file.name}" for file in files]

    def stage(self, files: Sequence[Path]) -> None:
        """Upload these beside the folder, and check that each arrived whole."""
        urls = self._staged_urls(files)
        for file, url in zip(files, urls, strict=True):
            self._transfer("put_file", os.fspath(file), url, file)
        sizes = {entry.url: entry.size for entry in self._client.listing(self._staging, wildcards=False)}
        for file, url in zip(files, urls, strict=True):
            if sizes.get(url) != file.stat().st_size:
                raise Outage(f"{url} did not arrive whole, so {self.url} is left as it was. Run the job again.")

    def _replace(self, old: Iterable[str], files: Sequence[Path], action: str, sources: Sequence[str]) -> None:
        first, marker = files[0].name, files[-1].name
        self._confirm()
        for name in sorted(old, key=lambda name: name != marker):
            if name != first:  # It stays, to show what the folder is if this is cut short.
                self._delete(f"{self.url}/{name}")
        for file, source in zip(files, sources, strict=True):
            self._confirm()
            self._transfer(action, source, f"{self.url}/{file.name}", file)
