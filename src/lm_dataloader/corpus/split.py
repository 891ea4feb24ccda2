"""Divides a corpus into parts that share no token, in time and memory that do not grow with it."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral

import numpy as np

from ..errors import DataError
from ..order import keyed_hash, permutation
from ..ranges import Ints, bounds, expand
from .base import Corpus
from .views import Runs, View, document_runs, joined, runs_of

# These decide which documents a seed holds out, so they can never change.
_STRATA = 2**16
_SMALLEST_PIECE = 2**16
_PIECES_IN_SMALLEST_PART = 64


def split(corpus: Corpus, sizes: Sequence[float], seed: int, shuffle: bool) -> list[Corpus]:
    key = int(seed) if shuffle else None
    if all(isinstance(size, Integral) for size in sizes):
        recipe, edges = _by_document, _count_edges([int(size) for size in sizes], len(corpus))
    else:
        check_fractions(sizes)
        fractions = [0, *accumulate(size / math.fsum(sizes) for size in sizes)]
        recipe, edges = _by_document, [round(fraction * len(corpus)) for fraction in fractions]
        token_edges = [round(fraction * corpus.num_tokens) for fraction in fractions]
        smallest = int(np.diff(token_edges).min())
        may_cut = corpus.weight_dtype is None  # A conversation stays whole.
        if may_cut and (len(_larger_than(corpus, smallest)) or len(set(edges)) < len(edges)):
            piece = max(smallest // _PIECES_IN_SMALLEST_PART, _SMALLEST_PIECE)
            recipe, edges = partial(_by_token, piece=piece), token_edges
    parts: list[Corpus] = [View([corpus], partial(recipe, corpus, low, high, key)) for low, high in pairwise(edges)]
    for size, part in zip(sizes, parts, strict=True):
        if not part.num_tokens:
            raise DataError(f"A part of {size} would be empty in {corpus}. Ask for a larger part.")
    return parts


def check_fractions(fractions: Sequence[float]) -> None:
    if not all(fraction > 0 for fraction in fractions) or not math.isclose(math.fsum(fractions), 1, abs_tol=1e-6):
        raise DataError(f"Fractions must be above 0 and add up to 1; got {list(fractions)}.")


def _count_edges(counts: list[int], documents: int) -> list[int]:
    if counts.count(-1) == 1:
        counts[counts.index(-1)] = max(documents - sum(counts) - 1, 0)
    if sum(counts) != documents or min(counts, default=0) < 1:
        raise DataError(
            f"Counts of documents must be above 0 and add up to {documents:,}; got {counts}."
            " Give -1 for the rest, or fractions such as [0.98, 0.01, 0.01]."
        )
    return [0, *accumulate(counts)]


def _even_edges(corpus: Corpus) -> Ints:
    strata = min(len(corpus), _STRATA)
    return np.arange(strata + 1) * len(corpus) // max(strata, 1)


def _larger_than(corpus: Corpus, tokens: int) -> Ints:
    """The documents with more tokens than that. Only stretches that are large enough are looked into."""
    edges = _even_edges(corpus)
    large = np.diff(corpus.offsets(edges)) > tokens
    documents = expand(edges[:-1][large], np.diff(edges)[large])
    return documents[corpus.offsets(documents + 1) - corpus.offsets(documents) > tokens]


def _by_document(corpus: Corpus, low: int, high: int, seed: int | None) -> Runs:
    """Deal one card for each document round the corpus's strata, in a random order; take cards `low` to `high`.

    In a corpus of up to `_STRATA` documents that is a plain random sample. In a larger one, each stratum gives
    its share, from a random place on.
    """
    if seed is None:
        return document_runs(corpus, np.array([low]), np.array([high]))
    strata = min(len(corpus), _STRATA)
    turns = permutation(strata, seed, purpose=2)
    before, through, sizes = ((cards + strata - 1 - turns) // strata for cards in (low, high, len(corpus)))
    rotations = (keyed_hash(seed % 2**64, turns.astype(np.uint64)) >> 1).astype(np.int64)
    firsts = (before + rotations) % sizes
    ends = firsts + through - before
    bases = bounds(sizes)[:-1, None]
    # A share that passes its stratum's end goes on at the start.
    lows = bases + np.stack([np.zeros_like(firsts), firsts], axis=1)
    highs = bases + np.stack([ends - sizes, np.minimum(ends, sizes)], axis=1)
    return document_runs(corpus, lows.ravel(), highs.ravel())


def _by_token(corpus: Corpus, low: int, high: int, seed: int | None, piece: int = _SMALLEST_PIECE) -> Runs:
    """Shuffle the documents, long ones in pieces of `piece` tokens, and take the tokens from `low` to `high`."""
    starts, ends = np.array([low]), np.array([high])
    if seed is not None:
        grid = np.arange(0, corpus.num_tokens, piece)
        inside_long = np.isin(corpus.document_at(grid), _larger_than(corpus, piece))
        edges = np.union1d(corpus.offsets(_even_edges(corpus)), grid[inside_long])
        lengths = np.diff(edges)
        order = permutation(len(lengths), seed, purpose=2)
        places = np.empty_like(lengths)
        places[order] = bounds(lengths[order])[:-1]
        starts, ends = (edges[:-1] + np.clip(edge - places, 0, lengths) for edge in (low, high))
    starts, ends = joined(starts, ends)
    firsts = corpus.document_at(starts)
    return runs_of(corpus, firsts, corpus.document_at(ends - 1) + 1 - firsts, starts, ends)
