"""Images as side data: files, each with the range of token positions that it stands in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..util.ranges import Ints, bounds, expand


class ImageFile(NamedTuple):
    """Nothing is read until it is needed, on whichever thread decodes it."""

    read: Callable[[], bytes]
    place: Callable[[], str]  # Its row, for a message.


class Images(NamedTuple):
    """Images, each with the first of its token positions and how many it has."""

    starts: Ints  # Ascending.
    lengths: Ints
    files: Sequence[ImageFile]

    def pick(self, which: Ints) -> "Images":
        return Images(self.starts[which], self.lengths[which], [self.files[number] for number in which.tolist()])

    def moved(self, shift: Ints | int) -> "Images":
        return self._replace(starts=self.starts + shift)

    def same_as(self, others: "Images") -> bool:
        same_places = np.array_equal(self.starts, others.starts) and np.array_equal(self.lengths, others.lengths)
        return same_places and all(
            ours.read() == theirs.read() for ours, theirs in zip(self.files, others.files, strict=True)
        )

    def within(self, starts: Ints, lengths: Ints) -> "Images":
        """Those that begin in these ranges, at their positions in the ranges laid end to end."""
        numbers, shifts = images_in_ranges(self.starts.searchsorted, starts, lengths)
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


def images_in_ranges(count_before: Callable[[Ints], Ints], starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """The numbers of the images that begin in these ranges, and how far each moves as the ranges are joined."""
    firsts, ends = count_before(np.concatenate([starts, starts + lengths])).reshape(2, -1)
    return expand(firsts, ends - firsts), (bounds(lengths)[:-1] - starts).repeat(ends - firsts)
