"""Finds the documents that a split must keep together."""

from collections.abc import Hashable

import numpy as np

from ..util.ranges import Ints, bounds
from .base import Corpus
from .hashes import Hashes
from .kinds import FURTHER_SAMPLE
from .prompts import prompt_hashes
from .views import View, held_documents, holders


def related_documents(corpus: Corpus) -> Ints | None:
    """A group number for each document, from 0 in order of appearance; None if each document is alone in its group.

    Copies of one document, as `select` can make, are one group. So are the samples that were made from one chat,
    and the preference pairs that have one prompt.
    """
    if corpus.has_pairs and len(corpus):  # Copies of a pair have one prompt too.
        groups = _numbered(prompt_hashes(corpus))
        return groups if groups.max() + 1 < len(corpus) else None
    held = holders(corpus)
    first_with: dict[Hashable, int] = {}
    same_as = np.array([first_with.setdefault(holder.identity, number) for number, holder in enumerate(held)])
    chats = {number: firsts for number, holder in enumerate(held) if (firsts := first_samples(holder)) is not None}
    if not chats and not _has_copies(corpus, same_as):
        return None
    holder, numbers = held_documents(corpus)
    for number, firsts in chats.items():
        numbers[holder == number] = firsts[numbers[holder == number]]
    return _numbered(bounds(np.array([len(holder) for holder in held]))[same_as[holder]] + numbers)


def _numbered(keys: Ints | Hashes) -> Ints:
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[groups]


def _has_copies(corpus: Corpus, same_as: Ints) -> bool:
    """Whether two of a view's runs overlap. `same_as` has, for each holder, the first that is on the same files."""
    if not isinstance(corpus, View):
        return False
    spans = corpus.runs.spans
    starts = bounds(np.array([holder.num_tokens for holder in spans.corpora]))[same_as[spans.corpus]] + spans.starts
    return bool((np.sort(starts)[1:] < np.sort(starts + spans.lengths)[:-1]).any())


def first_samples(holder: Corpus) -> Ints | None:
    """For each document, the first that was made from the same chat. None if no chat gave several."""
    if not holder.records_kinds:
        return None
    documents = np.arange(len(holder))
    is_further = holder.kinds(documents) == FURTHER_SAMPLE
    return np.maximum.accumulate(np.where(is_further, 0, documents)) if is_further.any() else None
