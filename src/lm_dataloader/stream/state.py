"""Where a pool of an `LMStream` starts. This is all that a saved state has of the input: it holds no text or tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .blocks import QueuePosition, QueuePositions
from .blocks_v1 import ReaderPosition, ReaderPositions

InputPosition = QueuePositions | ReaderPositions  # Between two blocks, in order version 2 or 1.


class PoolStart(NamedTuple):
    """Where a pool starts, and what it takes over from the one before.

    States hold it, and the positions in it, as JSON lists. So the order of all their fields can never change.
    """

    pool: int  # Its number in the pass.
    start: InputPosition
    previous_start: InputPosition | None = None  # Of the pool before, which a resumed run may need again.
    overlap: int = 0  # Tokens of the previous pool that start this one. Below 0, tokens of this one to pass over.
    has_rows: bool = False  # Whether an earlier pool of the pass had any.

    @classmethod
    def from_saved(cls, saved: Sequence[Any], version: int) -> "PoolStart":
        pool, start, previous_start, overlap, has_rows = saved
        return cls(pool, _position(start, version), _position(previous_start, version), overlap, has_rows)


def _position(saved: Sequence[Any], version: int) -> InputPosition:
    if version == 1:
        turn, readers = saved
        return ReaderPositions(turn, tuple(ReaderPosition(*reader) for reader in readers))
    return tuple(QueuePosition(*queue) for queue in saved)
