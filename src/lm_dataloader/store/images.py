"""The images of a store: their files end to end, and an index of the positions that each takes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..corpus.images import ImageFile, Images, images_in_ranges
from ..errors import DataError
from ..util.ranges import Ints
from .files.local_or_remote import DataFile

# One entry of `images.idx` for each image, in the order of their positions. `offset` and `size` are in `images.bin`.
IMAGE = np.dtype([("start", "<i8"), ("length", "<i8"), ("offset", "<i8"), ("size", "<i8")])


class StoredImages:
    """Reads `images.idx` and `images.bin`."""

    def __init__(self, index: DataFile, data: DataFile) -> None:
        self._data, self._count = data, index.size // IMAGE.itemsize
        self._entries = index.array(IMAGE, self._count)
        last = self._entries[np.arange(max(self._count - 1, 0), self._count)]
        if index.size % IMAGE.itemsize or (last["offset"] + last["size"]).sum() != data.size:
            raise DataError(f"{index.path} does not match {data.path}. Copy the store again.")

    def within(self, starts: Ints, lengths: Ints, place: Callable[[int], str]) -> Images:
        """`place` names the row that has a position."""
        numbers, shifts = images_in_ranges(self._count_before, starts, lengths)
        entries = self._entries[numbers]
        files = [
            ImageFile(partial(self._read, offset, size), partial(place, start))
            for start, _, offset, size in entries.tolist()
        ]
        return Images(entries["start"] + shifts, entries["length"], files)

    def _count_before(self, positions: Ints) -> Ints:
        """A binary search by look-ups alone, since the index may be on a server."""
        counts, step = np.zeros(len(positions), np.int64), 1 << self._count.bit_length()
        while step := step // 2:
            more = np.minimum(counts + step, self._count)
            counts = np.where(self._entries[more - 1]["start"] < positions, more, counts)
        return counts

    def _read(self, offset: int, size: int) -> bytes:
        return self._data.gather(np.dtype(np.uint8), np.array([offset]), np.array([size])).tobytes()
