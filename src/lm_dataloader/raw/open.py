"""Turns whatever names a corpus into one."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from ..corpus.base import Corpus
from ..errors import DataError
from ..records.files import kind_of
from ..records.strays import is_stray, may_describe_data
from ..storage.listing import list_paths
from ..storage.paths import as_path
from ..storage.remote.retry import Outage
from ..storage.urls import StorageOptions, is_url, public, shown
from ..store.find import SeveralCorpora, find_stores
from ..store.format import SUFFIX
from ..store.open import CorpusSource, open_tokenized


def open_corpus(
    source: CorpusSource,
    *,
    tokenizer: Any = None,
    dtype: DTypeLike | None = None,
    eod_token: int | None = None,
    storage_options: StorageOptions = None,
    download: bool = False,
    **options: Any,
) -> Corpus:
    """Open a store or another tool's token file, by path or URL. A list, glob or folder of them is their
    concatenation, with nothing copied.

    `dtype` is the type of tokens whose file does not record it, and `eod_token` divides a file that has no index into
    documents. With `download`, remote files are copied into the cache and read from there.

    Raw input, with a `tokenizer` and the other `options` of `encode`, is counted once and tokenized as it is read.
    """
    hinted = tokenizer is not None or bool(options)
    if isinstance(source, Iterator) and not hinted:
        source = list(source)
    if _is_raw(source, hinted, storage_options):
        from .cache import open_raw  # Stores have no need of the readers and engines.

        return open_raw(source, tokenizer, storage_options=storage_options, eod_token=eod_token, **options)
    if options:
        raise DataError(f"{', '.join(options)}: this applies to raw input, and the source is tokenized already.")
    corpus = open_tokenized(
        source, dtype=dtype, eod_token=eod_token, storage_options=storage_options, download=download
    )
    if tokenizer is not None:
        from ..encoding.decoding import given_reference

        given_reference(tokenizer, corpus.tokenizer, storage_options)
    return corpus


def _is_raw(source: Any, hinted: bool, storage_options: StorageOptions) -> bool:
    """Names tell. One that does not is raw if it holds no store, and a tokenizer or a reading option was given."""
    if isinstance(source, list | tuple):
        items = source if source and isinstance(source[0], Corpus | str | os.PathLike) else source[:1]
        kinds = {_is_raw(item, hinted, storage_options) for item in items}
        if len(kinds) > 1:
            raise DataError("The list has both stores and raw files. Open each kind alone, and list the corpora.")
        return kinds == {True}
    if not isinstance(source, str | os.PathLike):
        return not isinstance(source, Corpus)
    name = public(source) if is_url(source) else os.fspath(source)
    if _is_raw_name(name) and not os.path.isdir(name):
        return True
    if not hinted or name.rstrip("/").endswith(SUFFIX):
        return False
    try:
        stores = find_stores(as_path(source, storage_options))
    except (SeveralCorpora, Outage):
        raise
    except DataError:
        return True
    if stores and (os.path.isdir(name) or "*" in name) and (raw := _first_raw_file(source, storage_options)):
        if os.path.isdir(name) and not Path(str(stores[0])).is_relative_to(str(as_path(source))):
            return True  # It names the folder `books`, not the `books.lmd` beside it.
        raise DataError(f"{shown(source)} has both stores and raw files, such as {raw}. Choose one kind with a glob.")
    return not stores


def _is_raw_name(name: str) -> bool:
    kind = kind_of(name, None)
    return kind.format is not None or kind.tar


def _first_raw_file(source: str | os.PathLike[str], storage_options: StorageOptions) -> str | None:
    try:
        paths = list_paths(os.fspath(source), storage_options, is_stray).files
    except DataError:
        return None
    return next((path for path in paths if kind_of(path, None).format and not may_describe_data(path)), None)
