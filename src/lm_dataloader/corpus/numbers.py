"""Lists of document numbers, made a block at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage.shared import shared, shared_number
from ..util.ranges import Ints, bounds
from .base import Corpus

_BLOCK = 2**18


def number_type(corpus: Corpus) -> type[np.integer[Any]]:
    return np.uint32 if len(corpus) < 2**32 else np.int64


def in_blocks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (values[first : first + _BLOCK] for first in range(0, len(values), _BLOCK))


def numbers_where(masks: Iterable[NDArray[np.bool_]]) -> Iterator[Ints]:
    """The places that are true, in masks that lie end to end."""
    first = 0
    for mask in masks:
        places = np.flatnonzero(mask)
        places += first
        yield places
        first += len(mask)


def running_totals(blocks: Iterable[NDArray[Any]]) -> Iterator[Ints]:
    """`bounds` of blocks that lie end to end."""
    yield (edges := np.zeros(1, np.int64))
    for block in filter(len, blocks):
        own = block.astype(np.int64)
        own[0] += edges[-1]
        yield (edges := own.cumsum(out=own))


def histogram_of(codes: Iterable[NDArray[Any]], count: int) -> Ints:
    """How often each code below `count` occurs in these blocks."""
    histogram = np.zeros(count, np.int64)
    for block in codes:
        own = np.bincount(block)
        histogram[: len(own)] += own
    return histogram


def sorted_by_code(corpus: Corpus, codes: Iterable[NDArray[Any]], histogram: Ints) -> NDArray[Any]:
    """A stable `argsort` of blocks with a code for each document, in no more memory than the result takes."""
    documents, free, first = np.empty(len(corpus), number_type(corpus)), bounds(histogram)[:-1], 0
    for block in codes:
        order = block.astype(np.min_scalar_type(len(histogram))).argsort(kind="stable")  # A radix sort, when narrow.
        counts = np.bincount(block)
        present = np.flatnonzero(counts)
        counts = counts[present]
        documents[np.arange(len(block)) + (free[present] - bounds(counts)[:-1]).repeat(counts)] = first + order
        free[present] += counts
        first += len(block)
    return documents


def longer_than(corpus: Corpus, tokens: int) -> Ints:
    """The documents with more tokens than that."""

    def blocks() -> Iterator[Ints]:
        return numbers_where(sizes > tokens for sizes in corpus.size_blocks())

    work = len(corpus)
    count = shared_number(lambda: ("how many longer", corpus.index_key, tokens), lambda: sum(map(len, blocks())), work)
    if not count:
        return np.empty(0, np.int64)
    return shared(lambda: ("longer", corpus.index_key, tokens), blocks, np.int64, count, work)
