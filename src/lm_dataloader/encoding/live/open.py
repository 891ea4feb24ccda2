"""Raw input as a corpus, through the cache."""

import atexit
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import xxhash

from ...corpus.base import Corpus
from ...corpus.meta import read_meta
from ...corpus.store import MMapIndexedDataset, encoding_facts
from ...io.atomic import locked, staged
from ...io.cache import cache_folder
from ...io.parallel import cpu_count
from ...io.seal import is_intact, seal
from ...io.urls import StorageOptions
from ...reports import log, report_counts
from ..encoder import Encoder
from ..inputs import Input
from ..job import Job
from ..options import Options
from ..output import Output
from .count import count
from .raw import RawCorpus
from .units import SUMMARY, reads_at_random

_INDEX_VERSION = 1


def open_raw(
    paths: Any, tokenizer: Any, workers: int | None = None, storage_options: StorageOptions = None, **options: Any
) -> Corpus:
    workers = workers or cpu_count()
    settings = Options(**options)
    source = Input(paths, settings, storage_options)
    encoder = Encoder(tokenizer, settings, workers, storage_options)
    recipe, version = encoder.recipe(), source.version()
    folder = _folder(source, encoder) if recipe and version else _temporary_folder()
    if not (source.files and all(reads_at_random(file, settings.encoding) for file in source.files)):
        return _cached_store(source, encoder, folder.with_suffix(".lmd"), workers)

    def write() -> None:
        with staged(folder) as staging:
            count(source, encoder, workers, staging)
            seal(staging)

    def summary() -> Any:
        return json.loads((folder / SUMMARY).read_bytes())

    with locked(folder):  # Of many ranks that start at once, one counts.
        if not is_intact(folder) or summary()["version"] != version:
            encoder.exactly(write, source.repeatable)
        corpus = RawCorpus(source.files, encoder, folder, summary(), workers)
    report_counts(source.files[0].path + " and others" * (len(source.files) > 1), corpus.counts)
    return corpus


def _folder(source: Input, encoder: Encoder) -> Path:
    """Named for the job and not for the files' contents, so that a new count takes the place of a stale one."""
    job = ascii((_INDEX_VERSION, encoder.recipe(), [file.identity for file in source.files]))
    return cache_folder("raw") / xxhash.xxh3_128_hexdigest(job.encode())


def _temporary_folder() -> Path:
    """Nothing shows that a callable or an iterator is the same next time, so its count ends with this process."""
    parent, owner = cache_folder("raw") / f"temporary-{uuid.uuid4().hex}", os.getpid()
    atexit.register(lambda: shutil.rmtree(parent, ignore_errors=True) if os.getpid() == owner else None)
    return parent / "count"


def _cached_store(source: Input, encoder: Encoder, path: Path, workers: int) -> MMapIndexedDataset:
    job = Job(source, encoder, Output(path), workers, None)
    with locked(path):
        meta = read_meta(path)
        if meta is None or meta.encoding["identity"] != job.identity():
            job.encoder.exactly(lambda: job.write(overwrite=True), job.source.repeatable)
        store = MMapIndexedDataset(path)
    size = sum(file.stat().st_size for file in path.iterdir())
    log.warning(
        "This input cannot be read at random, so its tokens are cached: %s MB in %s", f"{size / 1e6:,.1f}", path
    )
    report_counts(str(path), encoding_facts(store).get("counts", {}))
    return store
