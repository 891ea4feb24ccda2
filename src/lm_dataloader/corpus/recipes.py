"""Views that choose documents by a mask, by a count for each, or by a column's values."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..order import Purpose, keyed_hash
from ..util.ranges import Ints, bounds, expand
from .base import Corpus
from .views import Selection, View, document_numbers, document_runs, numbers_in_mask, token_edges_of

_FEW = 2**16  # Up to so many documents, runs take little memory, and they are quicker to read.
_BLOCK = 2**16
_LONGEST_LIST_OF_BITS = 16


def select(corpus: Corpus, ids: ArrayLike) -> Corpus:
    chosen = _without_nulls(ids, "select", "as in `values == 1`, which is False for a null")
    if chosen.dtype == bool and chosen.shape == (len(corpus),):
        if np.count_nonzero(chosen) > _FEW:
            return Selection(corpus, numbers_in_mask(corpus, chosen))
        return _view_of(corpus, np.flatnonzero(chosen))
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
        raise TypeError(
            f"select takes a list of document numbers, or a mask of {len(corpus):,} booleans."
            f" It got {chosen.dtype} of the shape {chosen.shape}."
        )
    low, high = (int(chosen.min()), int(chosen.max())) if len(chosen) else (0, -1)
    if low < -len(corpus) or high >= len(corpus):
        raise IndexError(f"select got numbers from {low:,} to {high:,} for {len(corpus):,} documents.")
    if (low, high) == (0, 1) and len(chosen) == len(corpus) > _LONGEST_LIST_OF_BITS:
        raise TypeError(
            "select got a 0 or a 1 for each document, which would give only copies of the first two."
            " For a mask, give `values == 1`."
        )
    return _view_of(corpus, chosen.astype(np.int64) % max(len(corpus), 1))


def _view_of(corpus: Corpus, documents: Ints) -> Corpus:
    if len(documents) > _FEW:
        return Selection(corpus, document_numbers(corpus, documents))
    return View([corpus], partial(document_runs, corpus, documents, documents + 1))


def _without_nulls(given: Any, method: str, example: str) -> NDArray[Any]:
    """`given` as an array. NumPy would take a NaN for True, and would use the values under a masked array's mask."""
    values = np.asarray(given)
    if hasattr(given, "iloc") and (method == "repeat" or values.dtype == bool):
        from .field_values import check_order

        check_order(given.index)
    nulls: int | np.integer[Any] = 0
    if hasattr(given, "isna"):
        nulls = np.count_nonzero(given.isna())
    elif isinstance(given, np.ma.MaskedArray) and given.mask.any():
        nulls = np.count_nonzero(given.mask)
    elif values.dtype.kind == "f":
        nulls = np.count_nonzero(np.isnan(values))
    elif values.dtype == object:
        nulls = sum(value is None for value in values.flat)
    if nulls:
        raise TypeError(f"{method} got {nulls:,} nulls or NaNs. Say what becomes of those documents, {example}.")
    return values


def repeat(corpus: Corpus, counts: ArrayLike, seed: int) -> Corpus:
    """Saved states rely on this order.

    The view is a circle, and a document with `n` copies divides it into `n` arcs from a random place on. Each copy
    lies somewhere in the first half of its own arc. So copies are half an arc apart at least, each has other
    neighbours, and every stretch of the view has the same mix of documents.
    """
    wanted = _without_nulls(counts, "repeat", "as in `np.nan_to_num(counts, nan=1)`")
    if wanted.dtype.kind not in "biuf" or wanted.shape not in ((), (len(corpus),)):
        raise TypeError(
            f"repeat takes one number, or one for each of {len(corpus):,} documents."
            f" It got {wanted.dtype} of the shape {wanted.shape}."
        )
    if wanted.size and not 0 <= float(wanted.min()) <= float(wanted.max()) < 2**31:
        raise ValueError(f"repeat takes counts from 0 to below 2**31; got some from {wanted.min()} to {wanted.max()}.")
    wanted = np.broadcast_to(wanted, len(corpus))
    coin_key, start_key, shift_key = (keyed_hash(keyed_hash(seed % 2**64, Purpose.REPEAT), n) for n in range(3))
    number_bits = (1 << max(len(corpus).bit_length(), 32)) - 1
    parts = [np.empty(0, np.uint64)]
    for first in range(0, len(corpus), _BLOCK):
        fractions, whole = np.modf(wanted[first : first + _BLOCK].astype(np.float64))
        numbers = np.arange(first, first + len(whole), dtype=np.uint64)
        times = whole.astype(np.int64) + (keyed_hash(coin_key, numbers) >> 11 < fractions * 2.0**53)
        copy = expand(np.zeros_like(times), times).astype(np.uint64)
        arcs = (np.uint64(2**64 - 1) // np.maximum(times, 1).astype(np.uint64)).repeat(times)
        shifts = keyed_hash(keyed_hash(shift_key, numbers).repeat(times), copy) % (arcs >> 1)
        places = keyed_hash(start_key, numbers).repeat(times) + copy * arcs + shifts  # This wraps round the circle.
        parts.append(places & ~np.uint64(number_bits) | numbers.repeat(times))  # One plain sort then orders both.
    order = np.concatenate(parts)
    parts.clear()
    order.sort()
    order &= number_bits
    return _view_of(corpus, order.view(np.int64))


def group_by(corpus: Corpus, name: str) -> dict[Any, Corpus]:
    from .field_values import coded
    from .fields import read_column

    values, codes = coded(read_column(corpus, name))
    views = dict(zip(values, views_by_code(corpus, codes, len(values)), strict=True))
    return {value: views[value] for value in sorted(views, key=lambda v: (v is None, v)) if len(views[value])}


def views_by_code(corpus: Corpus, codes: NDArray[Any], count: int) -> list[Corpus]:
    """For each code below `count`, the documents that have it, in order. The views share one index."""
    order = codes.astype(np.min_scalar_type(count), copy=False).argsort(kind="stable")  # A radix sort, when narrow.
    documents = document_numbers(corpus, order)
    edges = token_edges_of(corpus, documents)
    ranges = pairwise(bounds(np.bincount(codes, minlength=count)).tolist())
    return [Selection(corpus, documents[first:end], edges[first : end + 1]) for first, end in ranges]
