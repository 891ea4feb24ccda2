"""Finds stores that hold the same documents, as a merge or a split does beside what it was made from."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from ..corpus.base import Corpus
from ..corpus.documents import ORIGINS
from ..corpus.info import ORIGIN
from ..util.ranges import Ints
from .columns import column_file
from .files.local_or_remote import open_file
from .format import TOKENS
from .meta import read_sources
from .reader import MMapIndexedDataset, encoding_facts

_SAMPLED_DOCUMENTS = 2**17  # Among all the stores, so that opening stays quick.
_COMPARED_DOCUMENTS = 16
_COMPARED_TOKENS = 2**12


def find_overlap(corpora: Sequence[Corpus]) -> tuple[Corpus, Corpus] | None:
    """Two of `corpora` that share documents, if their first and last documents show it."""
    return _by_origin(corpora) or _by_total(corpora)


def _by_origin(corpora: Sequence[Corpus]) -> tuple[Corpus, Corpus] | None:
    """Two stores have the same tokens from the same line of the same file."""
    stores, contents = [], set()
    for store in corpora:
        if (
            isinstance(store, MMapIndexedDataset)
            and store.meta
            and column_file(ORIGINS) in store.meta.checksums
            and len(store)
        ):
            stores.append(store)
            contents.add(tuple(store.meta.checksums.get(TOKENS, ())))
    all_encoded = all("options" in encoding_facts(store) for store in stores)
    if len(stores) < 2 or (all_encoded and len(contents) == len(stores)):  # None is a merge, a split or a copy.
        return None
    source_numbers: dict[str, int] = {}
    samples = [_sample(store, max(32, _SAMPLED_DOCUMENTS // len(stores) // 2), source_numbers) for store in stores]
    documents, sources, lines = (np.concatenate(column) for column in zip(*samples, strict=True))
    owners = np.repeat(np.arange(len(stores)), [len(sample[0]) for sample in samples])
    order = np.lexsort((lines, sources))
    before, after = order[:-1], order[1:]
    alike = (sources[before] == sources[after]) & (lines[before] == lines[after]) & (owners[before] != owners[after])
    pairs = np.stack([before[alike], after[alike]], axis=1)
    for one, other in islice(pairs, 0, None, len(pairs) // _COMPARED_DOCUMENTS + 1):
        first, second = stores[owners[one]], stores[owners[other]]
        if _same_tokens(first, documents[one], second, documents[other]):
            return first, second
    return None


def _sample(store: MMapIndexedDataset, count: int, source_numbers: dict[str, int]) -> tuple[Ints, Ints, Ints]:
    """Up to `count` documents from each end of a store: their numbers, their files' numbers and their lines."""
    head = min(count, len(store))
    tail = max(head, len(store) - count)
    documents = np.append(np.arange(head), np.arange(tail, len(store)))
    file = open_file(store.path / column_file(ORIGINS))
    names = read_sources(store.path)
    if file.size != len(store) * ORIGIN.itemsize or not names:  # Damage is for `verify` to report.
        return documents[:0], documents[:0], documents[:0]
    starts, lengths = np.array([0, tail]), np.array([head, len(store) - tail])
    places = file.gather(np.dtype("u1"), starts * ORIGIN.itemsize, lengths * ORIGIN.itemsize).view(ORIGIN)
    numbers = np.array([source_numbers.setdefault(name, len(source_numbers)) for name in names])
    return documents, numbers.take(places["source"], mode="clip"), places["line"].astype(np.int64)


def _by_total(corpora: Sequence[Corpus]) -> tuple[Corpus, Corpus] | None:
    """For files that record no origins: one is as large as all the others together, and starts as one of them does."""
    if len(filled := sorted(filter(len, corpora), key=len)) < 3:  # A cluster job may leave empty parts.
        return None
    *parts, whole = filled
    if len(whole) != sum(map(len, parts)):
        return None
    if whole.num_tokens != sum(part.num_tokens for part in parts):
        return None
    return next(((part, whole) for part in parts if _same_tokens(part, 0, whole, 0)), None)


def _same_tokens(first: Corpus, first_document: int, second: Corpus, second_document: int) -> bool:
    def start_of(corpus: Corpus, document: int) -> tuple[int, list[int]]:
        start, end = corpus.offsets(np.array([document, document + 1]))
        tokens = corpus.read(np.array([start]), np.array([min(end - start, _COMPARED_TOKENS)]))
        return int(end - start), tokens.tolist()

    return start_of(first, first_document) == start_of(second, second_document)
