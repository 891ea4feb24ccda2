"""Finds the documents that a split must keep together."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ..storage.shared import shared_number
from ..util.ranges import Ints, bounds
from .base import Corpus
from .hashes import Hashes
from .kinds import FURTHER_SAMPLE
from .prompts import prompt_hashes
from .spans import Spans
from .views import Selection, View, held_documents, held_runs, holders


def may_be_related(corpus: Corpus) -> bool:
    """False only if `related_documents` is None, and far quicker."""
    held = holders(corpus)
    return corpus.has_pairs or any(holder.records_kinds for holder in held) or _has_copies(corpus, _same_as(held))


def _same_as(held: Sequence[Corpus]) -> Ints:
    first_with: dict[Hashable, int] = {}
    return np.array([first_with.setdefault(holder.identity, number) for number, holder in enumerate(held)])


def related_documents(corpus: Corpus) -> Ints | None:
    """A group number for each document, from 0 in order of appearance; None if each document is alone in its group.

    Copies of one document, as `select` can make, are one group. So are the samples that were made from one chat,
    and the preference pairs that have one prompt.
    """
    if corpus.has_pairs and len(corpus):  # Copies of a pair have one prompt too.
        groups = _numbered(prompt_hashes(corpus))
        return groups if groups.max() + 1 < len(corpus) else None
    held = holders(corpus)
    same_as = _same_as(held)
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
    if not isinstance(corpus, View) or (len(set(same_as.tolist())) == len(same_as) and _is_plainly_distinct(corpus)):
        return False

    def compare() -> bool:
        return _overlap((runs.spans for runs in held_runs(corpus)), same_as)

    work = len(corpus) if corpus.has_selections else 0
    return bool(shared_number(lambda: ("has copies", corpus.index_key, same_as.tolist()), compare, work))


def _is_plainly_distinct(corpus: Corpus) -> bool:
    """Whether the way in which a view was made shows that it takes nothing from a holder twice."""
    if isinstance(corpus, Selection):
        return corpus.distinct and _is_plainly_distinct(corpus.corpus)
    if not isinstance(corpus, View):
        return True
    spans = corpus.runs.spans
    return (
        sum(len(holders(part)) for part in spans.corpora) == len(holders(corpus))
        and all(map(_is_plainly_distinct, spans.corpora))
        and not _overlap([spans], np.arange(len(spans.corpora)))
    )


def _overlap(batches: Iterable[Spans], same_as: Ints) -> bool:
    starts, ends = [], []
    for spans in batches:
        bases = bounds(np.array([holder.num_tokens for holder in spans.corpora]))
        starts.append(bases[same_as[spans.corpus]] + spans.starts)
        ends.append(starts[-1] + spans.lengths)
    return bool((np.sort(np.concatenate(starts))[1:] < np.sort(np.concatenate(ends))[:-1]).any())


def first_samples(holder: Corpus) -> Ints | None:
    """For each document, the first that was made from the same chat. None if no chat gave several."""
    if not holder.records_kinds:
        return None
    documents = np.arange(len(holder))
    is_further = holder.kinds(documents) == FURTHER_SAMPLE
    return np.maximum.accumulate(np.where(is_further, 0, documents)) if is_further.any() else None
