"""Tells two corpora apart by every token, where their stores have checksums."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..corpus.base import Corpus
from ..corpus.documents import WEIGHTS
from ..corpus.views import View, holders, span_column
from ..storage.shared import shared
from ..util.checksum import checksum_of
from .columns import column_file
from .format import INDEX, TOKENS
from .reader import MMapIndexedDataset

CHECKSUMS = "checksums"


def checksums_of(corpus: Corpus) -> list[str] | None:
    """Hashes of the sizes of a corpus's stores, of their contents, and of which parts of them it takes."""
    distinct = {holder.identity: holder for holder in holders(corpus)}
    stores = [
        (store, store.meta) for store in distinct.values() if isinstance(store, MMapIndexedDataset) and store.meta
    ]
    if len(stores) < len(distinct):
        return None
    places = {identity: place for place, identity in enumerate(distinct)}
    numbers = np.array([places[holder.identity] for holder in holders(corpus)])
    sizes = [[meta.documents, meta.tokens, store.dtype.name, meta.weights] for store, meta in stores]
    contents = [[meta.checksums.get(name) for name in (TOKENS, INDEX, column_file(WEIGHTS))] for _, meta in stores]

    def hash_parts() -> list[NDArray[np.uint8]]:
        whole = xxhash.xxh3_64()
        for column in range(3):
            for values in span_column(corpus, column):
                whole.update(np.ascontiguousarray(values if column else numbers[values], "<i8").data)
        return [np.frombuffer(whole.digest(), np.uint8)]

    work = len(corpus) if isinstance(corpus, View) and corpus.has_selections else 0
    parts = shared(lambda: ("parts", corpus.index_key, numbers.tolist()), hash_parts, np.uint8, 8, work)
    return [checksum_of(sizes), checksum_of(contents), parts.tobytes().hex()]


def checksums_differ(first: Any, second: Any) -> bool:
    """Whether two results of `checksums_of` show that the corpora differ.

    The same documents can be stored in many ways, as after a merge. So only two cases are proof: the same parts of
    stores that are alike but for their contents, and other parts of the very same stores.
    """
    if not all(isinstance(checksums, list) and len(checksums) == 3 for checksums in (first, second)):
        return False
    same_sizes, same_contents, same_parts = (ours == theirs for ours, theirs in zip(first, second, strict=True))
    return bool(same_sizes and same_contents != same_parts)
