"""Finds the documents that hold evaluation texts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..corpus.base import Corpus
from ..util.ranges import Ints
from .blocks import Block, Scanner
from .letters import Speller
from .ngrams import MANY, MAX_LETTERS, Hits, NgramIndex

_OVERLAP = 8 * MAX_LETTERS  # Tokens. One may be a single byte of a character, or a space.
_COMMON_SHARE = 1e-4  # In a large corpus, a benchmark too has many copies.


class Contamination(NamedTuple):
    """What a search of a corpus found."""

    hits: Hits
    excused: Hits  # These would be hits, but for passages that many documents share.


def find_contamination(corpus: Corpus, speller: Speller, index: NgramIndex, scanner: Scanner) -> Contamination:
    """Search the corpus. If a part of some text proves common in it, as a licence is, judge again without that."""
    num_documents = np.zeros(index.num_strings, np.int64)
    has_any = np.zeros(len(corpus), bool)
    own_before, parts = index.own_before(index.own), []
    for documents, strings in _strings_in(corpus, speller, index, scanner, "Contamination"):
        np.add.at(num_documents, strings, 1)
        has_any[documents] = True
        parts.append(index.judge(documents, strings, own_before))
    first_hits = Hits.concat(parts)

    own = index.own_without(num_documents >= max(MANY, _COMMON_SHARE * len(corpus)))
    if np.array_equal(own, index.own):
        return Contamination(first_hits, Hits.concat([]))
    suspects, own_before = np.flatnonzero(has_any), index.own_before(own)
    again = _strings_in(corpus.select(suspects), speller, index, scanner, "Boilerplate")
    hits = Hits.concat([index.judge(suspects[documents], strings, own_before) for documents, strings in again])
    is_excused = ~np.isin(first_hits.documents, hits.documents)
    excused = Hits(first_hits.documents[is_excused], first_hits.texts[is_excused], first_hits.shares[is_excused])
    return Contamination(hits, excused)


def _strings_in(
    corpus: Corpus, speller: Speller, index: NgramIndex, scanner: Scanner, label: str
) -> Iterator[tuple[Ints, Ints]]:
    """Batches of documents, each beside a string of the index that it has. All of a document is in one batch."""
    size = index.num_strings  # A pair is held as one number: its document times this, plus its string.

    def search(block: Block) -> tuple[Ints, int]:
        letters, offsets = speller.spell(block.tokens)
        documents, strings = index.strings.find(letters, offsets[block.edges.clip(0, len(block.tokens))])
        last_document = block.first_document + len(block.edges) - 2
        return np.unique((block.first_document + documents) * size + strings), last_document

    waiting = np.empty(0, np.int64)  # The pairs of a document that may go on in the next block.
    for pairs, last_document in scanner.scan(corpus, label, search, _OVERLAP):
        pairs = np.union1d(waiting, pairs) if len(waiting) else pairs
        finished, waiting = np.split(pairs, [pairs.searchsorted(last_document * size)])
        yield np.divmod(finished, size)
    yield np.divmod(waiting, size)
