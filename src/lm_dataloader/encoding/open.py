"""Turns whatever names a corpus into one."""

import glob
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from ..corpus.base import Corpus
from ..corpus.find import SeveralCorpora, find_stores, open_stores
from ..corpus.layout import SUFFIX
from ..corpus.views import concatenate, holders
from ..errors import DataError
from ..io.held_out import check_splits
from ..io.listing import list_paths, normalized
from ..io.parallel import in_order
from ..io.places import place
from ..io.retry import Outage
from ..io.urls import StorageOptions, is_url, public, shown, split_query
from ..records.files import kind_of
from ..records.strays import is_stray, may_describe_data
from ..reports import counts_log

Source = Corpus | str | os.PathLike[str] | Iterable["Source"]


def open_corpus(
    source: Source,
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
        from .live.open import open_raw  # Stores have no need of the readers and engines.

        return open_raw(source, tokenizer, storage_options=storage_options, eod_token=eod_token, **options)
    if options:
        raise DataError(f"{', '.join(options)}: this applies to raw input, and the source is tokenized already.")
    if tokenizer is not None:
        from .decoding import given_reference

        corpus = open_corpus(
            source, dtype=dtype, eod_token=eod_token, storage_options=storage_options, download=download
        )
        given_reference(tokenizer, corpus.tokenizer, storage_options)
        return corpus
    if isinstance(source, Corpus):
        return source
    if isinstance(source, str | os.PathLike):
        return concatenate(open_stores(place(source, storage_options, download), dtype, eod_token))
    if not (items := list(source)):
        raise DataError("The list of corpora is empty. Give at least one store.")
    open_item = partial(
        open_corpus, dtype=dtype, eod_token=eod_token, storage_options=storage_options, download=download
    )
    if any(map(is_url, items)):
        corpora = list(in_order((partial(open_item, item) for item in items), 32))
    else:
        corpora = [open_item(item) for item in items]
    return concatenate(_each_once(items, corpora))


def _each_once(items: list[Any], corpora: list[Corpus]) -> list[Corpus]:
    """The corpora of a list, less the stores that its folders, globs and links reach again. Naming one repeats it."""
    kept: list[Corpus] = []
    first_names: dict[str, str] = {}
    found = []
    for item, corpus in zip(items, corpora, strict=True):
        if not isinstance(item, str | os.PathLike):
            kept.append(corpus)
            continue
        given, stores = normalized(item), holders(corpus)
        paths = [normalized(str(getattr(store, "path", ""))) for store in stores]
        is_named = len(paths) == 1 and not paths[0].startswith(f"{given}/") and not glob.has_magic(given)
        found.append((given, [given] if is_named else paths))
        new = []
        for store, path in zip(stores, paths, strict=True):
            # A query may be all that tells two URLs apart.
            identity = path + split_query(item)[1] if is_url(item) else os.path.realpath(path)
            if identity in first_names and not (is_named and first_names[identity] == given):
                counts_log.warning("%s was reached twice, and is read once.", path)
            else:
                first_names[identity] = given
                new.append(store)
        kept += [corpus] if len(new) == len(stores) else new
    check_splits(found)
    return kept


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
        stores = find_stores(place(source, storage_options))
    except (SeveralCorpora, Outage):
        raise
    except DataError:
        return True
    if stores and (os.path.isdir(name) or "*" in name) and (raw := _first_raw_file(source, storage_options)):
        if os.path.isdir(name) and not Path(str(stores[0])).is_relative_to(str(place(source))):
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
