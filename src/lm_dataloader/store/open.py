"""Opens stores and token files, one or many, as one corpus."""

import glob
import os
from collections.abc import Iterable
from functools import partial

from numpy.typing import DTypeLike

from ..corpus.base import Corpus
from ..corpus.views import concatenate, holders
from ..errors import DataError
from ..storage.held_out import check_splits
from ..storage.listing import normalized
from ..storage.paths import as_path
from ..storage.urls import StorageOptions, is_url, split_query
from ..util.parallel import in_order
from ..util.reports import counts_log
from .find import open_stores

CorpusSource = Corpus | str | os.PathLike[str] | Iterable["CorpusSource"]
"""A corpus, the path or URL of stores or token files, or a list of those."""

_URLS_AT_ONCE = 32


def open_tokenized(
    source: CorpusSource,
    *,
    dtype: DTypeLike | None = None,
    eod_token: int | None = None,
    storage_options: StorageOptions = None,
    download: bool = False,
) -> Corpus:
    """What `open_corpus` does with input that is tokenized already."""
    if isinstance(source, Corpus):
        return source
    if isinstance(source, str | os.PathLike):
        return concatenate(open_stores(as_path(source, storage_options, download), dtype, eod_token))
    if not (items := list(source)):
        raise DataError("The list of corpora is empty. Give at least one store.")
    open_item = partial(
        open_tokenized, dtype=dtype, eod_token=eod_token, storage_options=storage_options, download=download
    )
    if any(map(is_url, items)):
        corpora = list(in_order((partial(open_item, item) for item in items), _URLS_AT_ONCE))
    else:
        corpora = [open_item(item) for item in items]
    return concatenate(_each_once(items, corpora))


def _each_once(items: list[CorpusSource], corpora: list[Corpus]) -> list[Corpus]:
    """The corpora of a list, less the stores that its folders, globs and links reach again. Naming one repeats it."""
    kept: list[Corpus] = []
    first_names: dict[str, str] = {}  # For each store, the item that first reached it.
    found: list[tuple[str, list[str]]] = []  # Each item, with the paths that it reaches.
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
