"""Raw input as a sequence of small blocks of records, which can be taken up again at any block.

Saved states rely on this order, so it depends on the records alone and not on how reading happens to cut them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...order import keyed_hash, permute
from ...ranges import Ints, bounds
from ...records.chunk import Chunk, Fault
from ...records.objects import ObjectChunk
from ...records.select import record_sizes, take
from ..stretches import Stretch
from .segments import Segments

BLOCK_BYTES = 2**18
_LANES = 8  # So many files are read by turns where they cannot be read at random.

Item = Chunk | Stretch
Place = tuple[int, int]  # A place in the order of segments, and how many of that segment's items are used.


class Cursor(NamedTuple):
    turn: int
    lanes: tuple[Place, ...]


class Share(NamedTuple):
    """A part of a split: the documents whose hashes fall between two fractions."""

    key: int
    low: float
    high: float


def item_sizes(item: Item) -> Ints:
    """The bytes of each record. A piece or a fault counts as one."""
    if isinstance(item, Stretch):
        return np.array([len(item.pieces[0].text)])
    return np.ones(1, np.int64) if isinstance(item, Fault) else record_sizes(item)


@dataclass(frozen=True)
class Blocks:
    segments: Segments
    shuffle: bool
    seed: int
    shares: tuple[Share, ...] = ()

    def start(self) -> Cursor:
        lanes = min(_LANES, len(self.segments)) if self.shuffle else 1
        return Cursor(0, tuple((lane, 0) for lane in range(lanes)))

    def read(self, passes: int, cursor: Cursor) -> Iterator[tuple[list[Item], Cursor]]:
        """The rest of a pass: each block, with the cursor that follows it."""
        turn, places = cursor.turn, list(cursor.lanes)
        lanes = [self._lane(passes, place, len(places)) for place in places]
        idle = 0
        while idle < len(lanes):
            block = next(lanes[turn], None)
            idle = idle + 1 if block is None else 0
            if block is None:
                turn = (turn + 1) % len(lanes)
                continue
            items, places[turn] = block
            if not (items and isinstance(items[-1], Stretch) and not items[-1].last):  # A document stays in one piece.
                turn = (turn + 1) % len(lanes)
            yield items, Cursor(turn, tuple(places))

    def _lane(self, passes: int, start: Place, step: int) -> Iterator[tuple[list[Item], Place]]:
        count = len(self.segments)
        held: list[Item] = []
        room = BLOCK_BYTES
        for place in range(start[0], count, step):
            segment = int(permute(np.array([passes * count + place]), count, self.seed)[0]) if self.shuffle else place
            number, used = 0, start[1] * (place == start[0])
            for item in self.segments.items(segment, passes):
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
                        held, room = [], BLOCK_BYTES
                number += len(sizes)
        if held:
            yield held, (count, 0)

    def _kept(self, item: Item, segment: int, number: int, count: int) -> tuple[NDArray[np.bool_], Item]:
        """Which of an item's records are in this part of a split."""
        if not self.shares or isinstance(item, Fault):
            return np.ones(count, bool), item
        if isinstance(item, ObjectChunk):  # By contents, since another library's stream may change its order.
            hashes = [xxhash.xxh3_64_intdigest(self.segments.contents(record)) for record in item.records]
            return self._chosen(np.array(hashes, np.uint64)), item
        numbers = np.arange(number, number + count + 2, dtype=np.uint64)  # With the items on either side.
        chosen = self._chosen(keyed_hash(keyed_hash(0, segment), numbers))
        if isinstance(item, Stretch):  # Where its neighbour went to another part, the document ends.
            item = replace(item, first=item.first or not chosen[0], last=item.last or not chosen[2])
        return chosen[1:-1], item

    def _chosen(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        chosen = np.ones(len(hashes), bool)
        for key, low, high in self.shares:
            fractions = (keyed_hash(key, hashes) >> 11) / 2**53
            chosen &= (low <= fractions) & (fractions < high)
        return chosen
