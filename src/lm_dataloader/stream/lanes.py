"""The lanes of a stream: independent streams, each of a portion of the input, that give rows in turn.

Row `g` is row `g // n` of lane `g % n`. A lane is opened when one of its rows is first asked for, so a rank pays only
for the lanes of its own rows.

How many rows a portion gives depends on its tokens, which only its reader knows. So no rank can tell where a pass over
the whole input ends, and a lane never ends: it goes on to another pass, with the next portion. The user says how long
an epoch is, and every rank knows that.

A lane's rows depend on the settings alone. So a checkpoint only saves time, and any earlier one, or none, is as exact.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..rows.streamed import PoolCheckpoint, Streamed
from ..util.ranges import Ints, groups


class Lanes:
    """The lanes that have been opened here, and the saved checkpoints of the others."""

    def __init__(self, count: int, saved: dict[str, Any] | None = None) -> None:
        self.count = count
        self._saved = {int(lane): PoolCheckpoint(*checkpoint) for lane, checkpoint in (saved or {}).items()}
        self._open: dict[int, Streamed] = {}
        self._first_needed_row = 0

    def rows_before(self, lane: int, position: int) -> int:
        """How many of the stream's first `position` rows a lane gives."""
        return -(-(position - lane) // self.count)

    def deal(self, positions: Ints, make: Callable[[int], Streamed]) -> Iterator[tuple[Streamed, Ints, Ints]]:
        """Each lane that has any of these rows, which of them it has, and its own positions there."""
        for lane, places in groups(positions % self.count):
            rows = positions[places] // self.count
            yield self.at(int(lane), int(rows.min()), make), places, rows

    def at(self, lane: int, row: int, make: Callable[[int], Streamed]) -> Streamed:
        """A lane that can give its rows from `row` on. `make` gives one that is at its start."""
        stream = self._open.get(lane)
        if stream is None or row < stream.first_row:
            stream, saved = make(lane), self._saved.get(lane)
            if saved and saved.row <= row:
                stream.resume(saved)
            stream.release(self.rows_before(lane, self._first_needed_row))
            self._open = self._open | {lane: stream}  # A new dict, since another thread may be going through the old.
        return stream

    def release(self, position: int) -> None:
        self._first_needed_row = position
        for lane, stream in self._open.items():
            stream.release(self.rows_before(lane, position))

    def checkpoints(self, position: int) -> dict[str, PoolCheckpoint]:
        """For each lane of which one is known, the latest from which the stream's row `position` can be reached."""
        known = {lane: one for lane, one in self._saved.items() if one.row <= self.rows_before(lane, position)}
        for lane, stream in self._open.items():
            if stream.first_row <= (row := self.rows_before(lane, position)):
                known[lane] = stream.known_checkpoint(row)
        return {str(lane): known[lane] for lane in sorted(known)}

    def one_pass(self, lanes: range, step: int, make: Callable[[int], Streamed]) -> Iterator[Ints]:
        """The positions of the first pass of these lanes, `step` rows of each at a time."""
        first, going = 0, list(lanes)
        while going:
            self.release(first * self.count)
            ends = {lane: self.at(lane, first, make).epoch_end(first, first + step) for lane in going}
            rows = [np.arange(first, end or first + step) * self.count + lane for lane, end in ends.items()]
            yield np.sort(np.concatenate(rows))
            first, going = first + step, [lane for lane, end in ends.items() if end is None]

    def __copy__(self) -> "Lanes":
        lanes = Lanes(self.count)
        lanes._saved, lanes._first_needed_row = self._saved, self._first_needed_row
        lanes._open = {lane: stream.reopened() for lane, stream in self._open.items()}
        return lanes
