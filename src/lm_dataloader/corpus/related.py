"""Finds the documents that a split must keep together."""

from collections.abc import Hashable

import numpy as np

from ..ranges import Ints, bounds
from .base import Corpus
from .views import View, held_documents, holders


def related_documents(corpus: Corpus) -> Ints | None:
    """A group number for each document, from 0 in order of appearance; None if each document is alone in its group.

    Copies of one document, as `select` can make, are one group.
    """
    if not isinstance(corpus, View):
        return None
    first_with: dict[Hashable, int] = {}
    held = holders(corpus)
    same_as = np.array([first_with.setdefault(holder.location, number) for number, holder in enumerate(held)])
    spans = corpus.runs.spans
    starts = bounds(np.array([holder.num_tokens for holder in held]))[same_as[spans.corpus]] + spans.starts
    if (np.sort(starts)[1:] >= np.sort(starts + spans.lengths)[:-1]).all():  # No two runs overlap.
        return None
    holder, numbers = held_documents(corpus)
    keys = bounds(np.array([len(holder) for holder in held]))[same_as[holder]] + numbers
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[groups]
