"""Finds text in a corpus, however it was cut into tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...corpus.base import Corpus
from ...tokenize.decode import Decoder
from ...util.ragged import utf8

_TOKENS_AT_ONCE = 2**20


class Match(NamedTuple):
    """A document, and the token in it at which the text starts."""

    document: int
    token: int


class SearchProgress(NamedTuple):
    """The share of the corpus that has been searched, and the match once there is one."""

    searched: float
    match: Match | None


def search(corpus: Corpus, decoder: Decoder, text: str, start: int = 0) -> Iterator[SearchProgress]:
    """Go once round the corpus from token `start`, until a match. Text with no capitals ignores the case of A to Z."""
    wanted, total = text.encode(errors="surrogateescape"), corpus.num_tokens
    pieces = pa.array([*map(decoder.piece, range(decoder.size)), b"\0"], pa.large_binary())
    done = 0
    while done < total:
        first = (start + done) % total
        count = min(_TOKENS_AT_ONCE, total - first, total - done)
        ids = corpus.read(np.array([first]), np.array([min(count + len(wanted), total - first)])).astype(np.int64)
        data, offsets = utf8(pieces.take(np.where((ids >= 0) & (ids < decoder.size), ids, decoder.size)))
        place = (data.tobytes().lower() if wanted.islower() else data.tobytes()).find(wanted)
        done += count
        if place >= 0:
            position = first + offsets.searchsorted([place], "right") - 1
            document = corpus.document_at(position)
            token = position - corpus.offsets(document)
            yield SearchProgress(done / total, Match(document=document.item(), token=token.item()))
            return
        yield SearchProgress(done / total, None)
