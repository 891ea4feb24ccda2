"""Order version 1 of a stream's blocks, and its split, for the runs that were saved with them. Neither may change.

It reads eight segments by equal turns, and deals a file's documents to the parts of a split by their places.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..encoding.long_documents import DocumentPart
from ..order import keyed_hash, permute
from ..records.chunk import Chunk, Fault
from ..records.objects import ObjectChunk
from ..records.select import take
from ..util.ranges import bounds
from . import blocks
from .blocks import Item, item_sizes
from .segments import Segments
from .split import Shares, chosen

_READERS = 8

Place = tuple[int, int]  # A place in the order of segments, and how many of that segment's items are used.


class Cursor(NamedTuple):
    turn: int
    readers: tuple[Place, ...]


@dataclass(frozen=True)
class BlocksV1:
    segments: Segments
    shuffle: bool
    seed: int
    shares: Shares

    def start(self, passes: int) -> Cursor:
        readers = min(_READERS, len(self.segments)) if self.shuffle else 1
        return Cursor(0, tuple((reader, 0) for reader in range(readers)))

    def cursor_of(self, plain: Sequence[Any]) -> Cursor:
        turn, readers = plain
        return Cursor(turn, tuple(map(tuple, readers)))

    def read(self, passes: int, cursor: Cursor) -> Iterator[tuple[list[Item], Cursor]]:
        """The rest of a pass: each block, with the cursor that follows it."""
        turn, places = cursor.turn, list(cursor.readers)
        readers = [self._blocks(passes, place, len(places)) for place in places]
        idle = 0
        while idle < len(readers):
            block = next(readers[turn], None)
            idle = idle + 1 if block is None else 0
            if block is None:
                turn = (turn + 1) % len(readers)
                continue
            items, places[turn] = block
            if not (
                items and isinstance(items[-1], DocumentPart) and not items[-1].last
            ):  # A document stays in one piece.
                turn = (turn + 1) % len(readers)
            yield items, Cursor(turn, tuple(places))

    def _blocks(self, passes: int, start: Place, step: int) -> Iterator[tuple[list[Item], Place]]:
        count = len(self.segments)
        held: list[Item] = []
        room = blocks.BLOCK_BYTES
        for place in range(start[0], count, step):
            segment = int(permute(np.array([passes * count + place]), count, self.seed)[0]) if self.shuffle else place
            number, used = 0, start[1] * (place == start[0])
            for item in self.segments.divided(self.segments.open(segment, passes).chunks):
                sizes = item_sizes(item)
                kept, item = self._kept(item, segment, number, len(sizes))
                edges = bounds(np.where(kept, sizes, sizes // 64 + 1))
                first = min(max(used - number, 0), len(sizes))
                while first < len(sizes):
                    end = min(int(edges.searchsorted(edges[first] + room)), len(sizes))
                    if len(records := first + kept[first:end].nonzero()[0]):
                        held.append(take(item, records) if isinstance(item, Chunk) and len(item.lines) else item)
                    room, first = room - int(edges[end] - edges[first]), end
                    if room <= 0:
                        yield held, (place, number + end)
                        held, room = [], blocks.BLOCK_BYTES
                number += len(sizes)
        if held:
            yield held, (count, 0)

    def _kept(self, item: Item, segment: int, number: int, count: int) -> tuple[NDArray[np.bool_], Item]:
        """Which of an item's records are in this part of a split."""
        if not self.shares or isinstance(item, Fault):
            return np.ones(count, bool), item
        if isinstance(item, ObjectChunk):  # By contents, since another library's stream may change its order.
            hashes = [xxhash.xxh3_64_intdigest(self.segments.contents(record)) for record in item.records]
            return chosen(np.array(hashes, np.uint64), self.shares), item
        numbers = np.arange(number, number + count + 2, dtype=np.uint64)  # With the items on either side.
        kept = chosen(keyed_hash(keyed_hash(0, segment), numbers), self.shares)
        if isinstance(item, DocumentPart):  # Where its neighbour went to another part, the document ends.
            item = replace(item, first=item.first or not kept[0], last=item.last or not kept[2])
        return kept[1:-1], item
