"""Tokenizes input into a store, on one machine or many."""

import os
from typing import Any, Literal, overload

from ..corpus.base import Corpus
from ..errors import DataError
from ..storage.urls import StorageOptions, is_url
from ..store.format import store_path
from ..store.reader import MMapIndexedDataset, encoding_facts
from ..util.parallel import cpu_count
from ..util.reports import report_counts
from .encoder import Encoder
from .inputs import Input
from .job import Job
from .options import Options
from .output import output_at


@overload
def encode(
    paths: Any, output_prefix: str | os.PathLike[str], *, executor: Literal["local"] = ..., **options: Any
) -> MMapIndexedDataset: ...
@overload
def encode(paths: Any, output_prefix: str | os.PathLike[str], *, executor: str, **options: Any) -> Corpus: ...
def encode(
    paths: Any,
    output_prefix: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    tokenize_fn: Any = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    executor: str = "local",
    parts: int | None = None,
    shard: tuple[int, int] | None = None,
    **options: Any,
) -> Corpus:
    """Tokenize `paths` into the store `output_prefix`, and return it.

    `paths` are files, folders and globs, a table, or an iterator of strings or dicts. `tokenizer` (or `tokenize_fn`)
    is a Hub name, a path, a tokenizer object or a callable. `options` are the fields of `Options`. A store that
    already holds these very tokens is returned as it is; a different one is replaced only with `overwrite`.
    `progress` shows a bar; by default, only on a terminal. A job that was stopped carries on when it is run again.

    `executor="ray"` writes a folder of `parts` stores on a Ray cluster, and returns them as one corpus.
    `shard=(i, n)` writes and returns part `i` of `n`, counting from 0.
    """
    if tokenizer is not None and tokenize_fn is not None:
        raise DataError("tokenize_fn is another name for tokenizer. Pass only one.")
    if workers is not None and workers < 1:
        raise DataError(f"workers is {workers}, but must be at least 1.")
    _check_division(executor, parts, shard)
    workers = workers or (1 if executor == "ray" else cpu_count())
    settings = Options(**options)
    source = Input(paths, settings, storage_options)
    if not is_url(output_prefix):
        source.ignore_output(store_path(output_prefix))
    encoder = Encoder(tokenize_fn if tokenizer is None else tokenizer, settings, workers, storage_options)
    if executor == "ray":
        from .cluster.on_ray import encode_on_ray

        return encode_on_ray(source, encoder, output_prefix, storage_options, parts, workers, overwrite, progress)
    output = output_at(output_prefix, storage_options)
    if shard is None:
        store = Job(source, encoder, output, workers, progress).run(overwrite)
    else:
        from .cluster.part import encode_shard

        store = encode_shard(source, encoder, output, shard, workers, overwrite, progress)
    report_counts(str(store.path), encoding_facts(store).get("counts", {}))
    return store


def _check_division(executor: str, parts: int | None, shard: tuple[int, int] | None) -> None:
    if executor not in ("local", "ray"):
        raise DataError(f"executor is {executor!r}; choose 'local' or 'ray'.")
    if parts is not None and (executor != "ray" or parts < 1):
        raise DataError("parts must be at least 1, and goes with executor='ray' (--executor ray).")
    if shard is not None and executor == "ray":
        raise DataError("Ray divides the job itself. Pass shard or executor='ray', not both.")
    if shard is not None and not (len(shard) == 2 and 0 <= shard[0] < shard[1]):
        raise DataError(f"shard is {shard!r}. Give (I, N), or --shard I/N, with I from 0 to N - 1.")
