"""Images as side data: files, each with the range of token positions that it stands in."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..ranges import Ints, bounds, expand
from .files import DataFile

# One entry of `images.idx` for each image, in the order of their positions. `offset` and `size` are in `images.bin`.
IMAGE = np.dtype([("start", "<i8"), ("length", "<i8"), ("offset", "<i8"), ("size", "<i8")])


class ImageFile(NamedTuple):
    """Nothing is read until it is needed, on whichever thread decodes it."""

    read: Callable[[], bytes]
    place: Callable[[], str]  # Its row, for a message.


class Images(NamedTuple):
    starts: Ints  # Ascending.
    lengths: Ints
    files: Sequence[ImageFile]

    def pick(self, which: Ints) -> "Images":
        return Images(self.starts[which], self.lengths[which], [self.files[number] for number in which.tolist()])

    def moved(self, shift: Ints | int) -> "Images":
        return self._replace(starts=self.starts + shift)

    def same_as(self, others: "Images") -> bool:
        return np.array_equal(self[:2], others[:2]) and all(
            ours.read() == theirs.read() for ours, theirs in zip(self.files, others.files, strict=True)
        )

    def within(self, starts: Ints, lengths: Ints) -> "Images":
        """Those that begin in these ranges, at their positions in the ranges laid end to end."""
        numbers, shifts = _found(self.starts.searchsorted, starts, lengths)
        return self.pick(numbers).moved(shifts)

    def relocated(self, lengths: Ints, places: Ints) -> "Images":
        """Each of the ranges that lay end to end, with these lengths, moves to its place."""
        edges = bounds(lengths)
        return self.moved((places - edges[:-1])[edges.searchsorted(self.starts, "right") - 1])


NO_IMAGES = Images(np.empty(0, np.int64), np.empty(0, np.int64), ())


def combined(parts: Sequence[Images]) -> Images:
    starts, lengths, files = zip(NO_IMAGES, *parts, strict=True)
    images = Images(np.concatenate(starts), np.concatenate(lengths), [file for part in files for file in part])
    return images.pick(images.starts.argsort())


def _found(count_before: Callable[[Ints], Ints], starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """The numbers of the images that begin in these ranges, and how far each moves as the ranges are joined."""
    firsts, ends = count_before(np.concatenate([starts, starts + lengths])).reshape(2, -1)
    return expand(firsts, ends - firsts), (bounds(lengths)[:-1] - starts).repeat(ends - firsts)


class StoredImages:
    def __init__(self, index: DataFile, data: DataFile) -> None:
        self._data, self._count = data, index.size // IMAGE.itemsize
        self._entries = index.array(IMAGE, self._count)
        last = self._entries[np.arange(max(self._count - 1, 0), self._count)]
        if index.size % IMAGE.itemsize or (last["offset"] + last["size"]).sum() != data.size:
            raise DataError(f"{index.path} does not match {data.path}. Copy the store again.")

    def within(self, starts: Ints, lengths: Ints, place: Callable[[int], str]) -> Images:
        """`place` names the row that has a position."""
        numbers, shifts = _found(self._count_before, starts, lengths)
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
