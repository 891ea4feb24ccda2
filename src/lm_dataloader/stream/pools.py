"""Blocks of records to a pool of tokenized documents."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, groupby
from typing import NamedTuple, cast

import numpy as np

from ..corpus.images import NO_IMAGES, ImageFile, Images, combined
from ..corpus.kinds import Kinds
from ..encoding.encoder import Documents, Encoder
from ..encoding.long_documents import DocumentPart
from ..errors import DataError
from ..order import permutation
from ..records.chunk import Chunk
from ..records.read import joined
from ..records.skip_log import SkipLog
from ..util.parallel import in_order
from ..util.ragged import Ragged
from ..util.ranges import Ints, Tokens, bounds
from .blocks import Item, item_sizes
from .segments import Segments
from .split import Shares, own_records

_TASK_BYTES = 3 * 2**19


class Pool(NamedTuple):
    """Documents end to end. The first may have begun in the pool before, and the last may go on in the next."""

    tokens: Tokens
    sizes: Ints
    weights: Tokens | None
    continued: bool
    unfinished: bool
    images: Images = NO_IMAGES
    kinds: Kinds | None = None

    def shuffled(self, seed: int) -> "Pool":
        order = np.arange(len(self.sizes))
        whole = order[int(self.continued) : len(order) - self.unfinished]
        whole[:] = whole[permutation(len(whole), seed, purpose=1)]
        tokens, sizes = Ragged(self.tokens, self.sizes).take(order)
        weights = None if self.weights is None else Ragged(self.weights, self.sizes).take(order).ids
        images = self.images.within(bounds(self.sizes)[order], sizes) if self.images.files else NO_IMAGES
        kinds = None if self.kinds is None else self.kinds[order]
        return self._replace(tokens=tokens, sizes=sizes, weights=weights, images=images, kinds=kinds)

    def tail(self, count: int) -> "Pool":
        """A copy of the last `count` tokens."""
        start = len(self.tokens) - count
        sizes = np.diff(np.maximum(bounds(self.sizes), start))
        weights = None if self.weights is None else self.weights[start:].copy()
        kinds = None if self.kinds is None else self.kinds[sizes > 0]
        return Pool(self.tokens[start:].copy(), sizes[sizes > 0], weights, False, self.unfinished, kinds=kinds)


def concatenated(pools: list[Pool]) -> Pool:
    filled = [pool for pool in pools if len(pool.sizes)] or pools[:1]
    if len(filled) == 1:
        return filled[0]
    edges = bounds(np.concatenate([pool.sizes for pool in filled]))
    firsts = bounds(np.array([len(pool.sizes) for pool in filled]))
    inside = firsts[1:-1][np.array([pool.continued for pool in filled[1:]], bool)]
    weights = [pool.weights for pool in filled if pool.weights is not None]
    kinds = [pool.kinds for pool in filled if pool.kinds is not None]  # Documents that have them are never in pieces.
    return Pool(
        np.concatenate([pool.tokens for pool in filled]),
        np.diff(np.delete(edges, inside)).astype(np.int64),
        np.concatenate(weights) if weights else None,
        filled[0].continued,
        filled[-1].unfinished,
        combined([pool.images.moved(edges[first]) for pool, first in zip(filled, firsts, strict=False)]),
        np.concatenate(kinds) if kinds else None,
    )


def tokenize(
    items: Iterable[Item], shares: Shares, segments: Segments, encoder: Encoder, workers: int
) -> tuple[Pool, Counter[str]]:
    """The documents that `shares` keep, in order, and the counts of what was skipped or changed."""
    nothing = np.empty(0, np.float32) if encoder.samples else None
    pools, counts = [Pool(np.empty(0, encoder.dtype), np.empty(0, np.int64), nothing, False, False)], Counter[str]()

    def encode(group: list[Item]) -> list[tuple[Item, Documents]]:
        try:
            encoded = [(item, _encode(item, shares, encoder)) for item in _larger(group)]
        except DataError:
            for chunk in (item for item in group if isinstance(item, Chunk)):  # Again, with the file's own line.
                try:
                    _encode(chunk, shares, encoder)
                except DataError:
                    _encode(segments.with_true_lines(chunk), shares, encoder)
            raise
        numbers = count()
        for _, documents in encoded:
            places = (partial(_true_place, group, number, shares, segments, encoder) for number in numbers)
            files = [ImageFile(file.read, next(places)) for file in documents.images.files]
            documents.images = documents.images._replace(files=files)
        return encoded

    for encoded in in_order((partial(encode, group) for group in _groups(items)), workers):
        for item, documents in encoded:
            edges = (not item.first, not item.last) if isinstance(item, DocumentPart) else (False, False)
            pools.append(
                Pool(documents.tokens, documents.sizes, documents.weights, *edges, documents.images, documents.kinds)
            )
            counts += documents.skip_log.counts
    return concatenated(pools), counts


def _true_place(group: list[Item], image: int, shares: Shares, segments: Segments, encoder: Encoder) -> str:
    """The row of one of a group's images, with the file's own line."""
    chunks = [segments.with_true_lines(item) for item in group if isinstance(item, Chunk)]
    return [file for chunk in chunks for file in _encode(chunk, shares, encoder).images.files][image].place()


def _groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Enough for a task, since every call to an engine has a fixed cost."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        if (size := size + int(item_sizes(item).sum())) >= _TASK_BYTES:
            yield group
            group, size = [], 0
    yield group


def _larger(items: list[Item]) -> Iterator[Item]:
    for is_chunk, run in groupby(items, lambda item: isinstance(item, Chunk)):
        alike = list(run)
        yield from joined(cast(list[Chunk], alike), 2 * _TASK_BYTES) if is_chunk else alike


def _encode(item: Item, shares: Shares, encoder: Encoder) -> Documents:
    if isinstance(item, Chunk):
        records = own_records(item, shares, encoder)
        return encoder.encode(records) if records else Documents(np.empty(0, encoder.dtype), SkipLog(skip_bad=False))
    own = Ragged.of([encoder.encode_part(item).ids], encoder.dtype)
    if item.first and item.last and not len(own.ids):
        item.count_empty()
        return Documents(own.ids, item.skip_log)
    ids, sizes = own.wrap(encoder.prefix * item.first, encoder.suffix * item.last)
    return Documents(ids, item.skip_log, sizes)
