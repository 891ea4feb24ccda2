"""The n-grams of evaluation texts, and the rule for when a document holds enough of a text.

An n-gram is 8 words, or as many more as make 20 letters. One that many records share is *boilerplate*. A text's
*own words* are those outside boilerplate, and a document is judged by how many of them its n-grams cover.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..util.ranges import Ints, bounds, expand
from .evaluation import Evaluation
from .letters import Words, words_of
from .lookup import MIN_LETTERS, StringSet, hash_strings

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

NGRAM_WORDS = 8
MAX_LETTERS = 1000  # Of anything that is looked up.
MANY = 8  # Records, or documents, that make an n-gram boilerplate.
_MIN_DISTINCT_LETTERS = 6  # With fewer, as in a row of zeros, an n-gram is found anywhere.
_MIN_OWN_WORDS = 4  # A text with fewer is a filled-in template, and must be found whole.
_MIN_ANSWER_WORDS = 20
# A document must have this share of a text's own words, but no fewer and no more than these numbers.
_SHARE, _FEWEST_WORDS, _MOST_WORDS = 0.7, 13, 50


class Ranges(NamedTuple):
    """Ranges of words, in order."""

    starts: Ints
    ends: Ints

    def pick(self, which: Mask | Ints) -> "Ranges":
        return Ranges(self.starts[which], self.ends[which])

    def plus(self, other: "Ranges") -> "Ranges":
        both = Ranges(np.append(self.starts, other.starts), np.append(self.ends, other.ends))
        return both.pick(both.starts.argsort())

    def cover(self, num_words: int) -> Mask:
        """Whether each word lies in any of them."""
        changes = np.bincount(self.starts, minlength=num_words + 1) - np.bincount(self.ends, minlength=num_words + 1)
        covered: Mask = changes.cumsum()[:-1] > 0
        return covered


class Hits(NamedTuple):
    """Documents that hold texts, in order. Each has the share of the text's own words that it holds."""

    documents: Ints
    texts: Ints
    shares: Floats

    @staticmethod
    def concat(parts: list["Hits"]) -> "Hits":
        none = Hits(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        return Hits(*map(np.concatenate, zip(none, *parts, strict=True)))


class NgramIndex:
    """What to look for in a corpus. `own` says which words of the texts count."""

    def __init__(self, evaluation: Evaluation) -> None:
        words = self._words = words_of([text.text for text in evaluation.texts])
        self._text_of = np.arange(len(evaluation.texts)).repeat(np.diff(words.text_edges))
        self._record_of = np.array([text.record for text in evaluation.texts], np.int64)[self._text_of]
        # Among a few records, what most of them share is boilerplate too.
        self._many_records = min(max(len(set(evaluation.first_copies)) // 2 + 1, 3), MANY)
        is_answer = np.array([text.is_answer for text in evaluation.texts], bool)
        is_short_answer = is_answer & (self._totals(words.weights) < _MIN_ANSWER_WORDS)
        is_joined = np.array([text.is_joined for text in evaluation.texts], bool)

        ngrams = _ngrams_of(words, self._text_of)
        joined = np.intersect1d(self._text_of[ngrams.starts], np.flatnonzero(is_joined))
        ngrams = ngrams.pick(~(is_short_answer | is_joined)[self._text_of[ngrams.starts]])
        is_shared, is_first = self._sharing(ngrams)
        kept = ngrams.pick(is_first & ~is_shared)
        own = kept.cover(len(words.weights)) & ~ngrams.pick(is_shared).cover(len(words.weights))

        is_template = self._totals(words.weights * own) < _MIN_OWN_WORDS
        wholes = self._whole_texts(np.unique(self._text_of[ngrams.starts[is_template[self._text_of[ngrams.starts]]]]))
        kept = kept.pick(~is_template[self._text_of[kept.starts]])
        searched = self._record_of[np.append(kept.starts, wholes.starts)]
        joined = joined[~np.isin(self._record_of[words.text_edges[joined]], searched)]
        wholes = wholes.plus(self._whole_texts(joined))
        self.own: Mask = own & ~is_template[self._text_of] | wholes.cover(len(own))
        self._ranges = kept.plus(wholes)

        starts, lengths = self._letter_ranges(self._ranges)
        hashes, firsts, self._string_of, self._counts = np.unique(
            hash_strings(words.letters, starts, lengths), return_index=True, return_inverse=True, return_counts=True
        )
        self.strings = StringSet(words.letters, starts[firsts], lengths[firsts], hashes)
        self.num_strings = len(hashes)
        self._by_string, self._string_edges = self._string_of.argsort(), bounds(self._counts)

    def _totals(self, values: Floats) -> Floats:
        """For each text, the sum of its words' values."""
        return np.diff(_running_total(values)[self._words.text_edges])

    def _letter_ranges(self, ranges: Ranges) -> tuple[Ints, Ints]:
        starts = self._words.edges[ranges.starts]
        return starts, self._words.edges[ranges.ends] - starts

    def _sharing(self, ranges: Ranges) -> tuple[Mask, Mask]:
        """Whether many records have each range's letters, and whether it is the first in its text that has them."""
        _, strings = np.unique(hash_strings(self._words.letters, *self._letter_ranges(ranges)), return_inverse=True)
        _, first_in_record = np.unique(self._record_of[ranges.starts] * len(strings) + strings, return_index=True)
        _, first_in_text = np.unique(self._text_of[ranges.starts] * len(strings) + strings, return_index=True)
        is_first = np.zeros(len(strings), bool)
        is_first[first_in_text] = True
        return np.bincount(strings[first_in_record])[strings] >= self._many_records, is_first

    def _whole_texts(self, texts: Ints) -> Ranges:
        """Those of these texts that can be looked up in one piece, and that are not boilerplate as a whole."""
        wholes = Ranges(self._words.text_edges[texts], self._words.text_edges[texts + 1])
        wholes = wholes.pick(self._letter_ranges(wholes)[1] <= MAX_LETTERS)
        is_shared, _ = self._sharing(wholes)
        return wholes.pick(~is_shared)

    @property
    def searched_records(self) -> Ints:
        return np.unique(self._record_of[self._ranges.starts])

    def own_without(self, is_common: Mask) -> Mask:
        """`own`, less the words of these strings. A text that would keep next to nothing is itself what is common."""
        rest = self.own & ~self._ranges.pick(is_common[self._string_of]).cover(len(self.own))
        keeps_enough = self._totals(self._words.weights * rest) >= NGRAM_WORDS
        return np.where(keeps_enough[self._text_of], rest, self.own)

    def own_before(self, own: Mask) -> Floats:
        """For each word, and for the end, how many own words come before it."""
        return _running_total(self._words.weights * own)

    def judge(self, documents: Ints, strings: Ints, own_before: Floats) -> Hits:
        """The texts that documents hold, given each distinct string that was found in each."""
        counts = self._counts[strings]
        documents, found = documents.repeat(counts), self._by_string[expand(self._string_edges[strings], counts)]
        order = np.lexsort((found, documents))
        documents, (starts, ends) = documents[order], self._ranges.pick(found[order])
        texts = self._text_of[starts]
        is_first = (np.diff(documents, prepend=-1) != 0) | (np.diff(texts, prepend=-1) != 0)
        new_starts = np.where(is_first, starts, np.maximum(starts, np.roll(ends, 1)))  # Neighbours overlap.
        held = np.bincount(is_first.cumsum() - 1, own_before[ends] - own_before[new_starts])
        documents, texts, edges = documents[is_first], texts[is_first], self._words.text_edges
        totals = own_before[edges[texts + 1]] - own_before[edges[texts]]
        is_hit = held >= np.minimum(totals, (_SHARE * totals).clip(_FEWEST_WORDS, _MOST_WORDS))
        return Hits(documents[is_hit], texts[is_hit], held[is_hit] / totals[is_hit])


def _running_total(values: Floats) -> Floats:
    return np.append(0.0, values.cumsum())


def _ngrams_of(words: Words, text_of: Ints) -> Ranges:
    """The n-gram that starts at each word, if its text has room for one."""
    weight_before = _running_total(words.weights)
    ends = np.maximum(
        weight_before.searchsorted(weight_before[:-1] + NGRAM_WORDS),
        words.edges.searchsorted(words.edges[:-1] + MIN_LETTERS),
    )
    text_ends = words.text_edges[text_of + 1]
    starts = np.flatnonzero(ends <= text_ends)
    is_last = np.diff(text_of[starts], append=-1) != 0  # It takes the rest, so that a text's last word counts too.
    ngrams = Ranges(starts, np.where(is_last, text_ends[starts], ends[starts]))
    if not len(starts):
        return ngrams
    # A bit for each letter that a word has, and then for each that an n-gram has.
    in_word = np.bitwise_or.reduceat(np.uint64(1) << (words.letters & 63), words.edges[:-1])
    in_ngram = np.bitwise_or.reduceat(np.append(in_word, np.uint64(0)), np.stack(ngrams, axis=1).ravel())[::2]
    lengths = words.edges[ngrams.ends] - words.edges[ngrams.starts]
    return ngrams.pick((np.bitwise_count(in_ngram) >= _MIN_DISTINCT_LETTERS) & (lengths <= MAX_LETTERS))
