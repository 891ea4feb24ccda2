"""The way through a job's files, with a position at every step from which a later run can go on."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..records import chunk as chunks
from ..records.chunk import Chunk, Fault, Mark
from ..records.files import COLUMNAR, File
from ..records.read import Reader, joined
from ..records.select import take
from .encoder import Encoder
from .stretches import Stretch

# The most that a resumed job reads again of small files.
_LEG_CHUNKS = 128
_LEG_FILES = 2**14


class Leg(NamedTuple):
    """What is read in one go: some small files, one large file, or one file from `start` up to the offset `stop`."""

    files: list[File]
    size: int
    start: Mark | None = None
    stop: int | None = None


class Position(NamedTuple):
    """Steps are records, stretches of long documents and faults: unlike chunks, they are the same in every run."""

    leg: int = 0
    mark: Mark | None = None
    steps: int = 0  # Since the mark, or else since the leg's start.
    strays: Sequence[str] = ()  # In the archives of earlier legs.

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Position":
        leg, mark, steps, strays = fields
        return cls(leg, mark and Mark(*mark), steps, strays)


def whole_legs(files: Sequence[File]) -> list[Leg]:
    legs: list[Leg] = []
    held: list[File] = []
    size = 0
    for file in files:
        if held and (size + file.size > _LEG_CHUNKS * chunks.CHUNK_BYTES or len(held) == _LEG_FILES):
            legs.append(Leg(held, size))
            held, size = [], 0
        held.append(file)
        size += file.size
    return [*legs, Leg(held, size)] if held else legs


class Route:
    """What remains to be tokenized after `start`, each item with the position that follows it."""

    def __init__(self, legs: Sequence[Leg], encoder: Encoder, workers: int, start: Position) -> None:
        self._legs, self._encoder, self._workers, self._start = legs, encoder, workers, start
        self._reader: Reader | None = None
        self._bytes_before = sum(leg.size for leg in legs[: start.leg])
        self._bytes_passed = 0  # Of the leg under way, by seeking.
        if start.mark and (leg := legs[start.leg]).files[0].kind not in COLUMNAR:
            self._bytes_passed = start.mark.offset - (leg.start.offset if leg.start else 0)
        self.size = sum(leg.size for leg in legs)
        self.strays = list(start.strays)

    @property
    def bytes_read(self) -> int:
        return self._bytes_before + self._bytes_passed + (self._reader.bytes_read if self._reader else 0)

    def __iter__(self) -> Iterator[tuple[Chunk | Stretch, Position]]:
        _, mark, done, _ = self._start
        for number in range(self._start.leg, len(self._legs)):
            leg, steps = self._legs[number], 0
            reader = self._reader = Reader(leg.files, self._encoder.options, self._encoder.keys, self._workers)
            alone = len(leg.files) == 1
            source = joined(reader.from_mark(leg.files[0], mark or leg.start, leg.stop)) if alone else reader
            for item in self._encoder.divide(source):
                latest = item.record.mark if isinstance(item, Stretch) else item.mark
                if alone and latest and latest is not mark:
                    mark, steps = latest, 0
                count = 1 if isinstance(item, Stretch | Fault) else len(item.lines)
                skipped = min(done, count)
                steps, done = steps + count, done - skipped
                if not skipped:
                    yield item, Position(number, mark, steps, self.strays)
                elif skipped < count and isinstance(item, Chunk):
                    yield take(item, np.arange(skipped, count)), Position(number, mark, steps, self.strays)
            self._bytes_before += leg.size or reader.bytes_read  # A pipe has no size.
            self._reader, self._bytes_passed, mark = None, 0, None
            self.strays = self.strays + reader.strays  # A new list: earlier positions hold the old one.
