"""The way through a job's files, with a position at every step from which a later run can go on."""

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..records import chunk as chunks
from ..records.chunk import Chunk, Fault, SeekPoint
from ..records.files import COLUMNAR, File
from ..records.json import JsonChunk
from ..records.read import joined
from ..records.select import take
from ..records.shards import Shard, ShardReader
from ..records.skip_log import SkipLog
from ..records.text import TextChunk
from .encoder import Encoder
from .long_documents import DocumentPart

# The most that a resumed job reads again of small files.
_LEG_CHUNKS = 128
_LEG_FILES = 2**14


class Leg(NamedTuple):
    """What is read in one go: some small files, one large file, or one file from `start` up to the offset `stop`."""

    files: list[File]
    size: int
    start: SeekPoint | None = None
    stop: int | None = None


class Position(NamedTuple):
    """Steps are records, stretches of long documents and faults: unlike chunks, they are the same in every run."""

    leg: int = 0  # The number of files before it, which later files cannot change.
    mark: SeekPoint | None = None
    steps: int = 0  # Since the mark, or else since the leg's start.
    strays: Sequence[str] = ()  # In the archives of earlier legs.
    leg_steps: int = 0  # Since the leg's start.

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Position":
        leg, mark, steps, strays, leg_steps = fields
        return cls(leg, mark and SeekPoint(*mark), steps, strays, leg_steps)


def whole_legs(files: Sequence[File]) -> list[Leg]:
    return [Leg([file], file.size) for file in files]


class Route:
    """What remains to be tokenized after `start`, each item with the position that follows it.

    `legs` have one file each. Small files are joined into longer legs on the way.
    """

    def __init__(self, legs: Sequence[Leg], encoder: Encoder, workers: int, start: Position) -> None:
        self._legs, self._encoder, self._workers, self.start = legs, encoder, workers, start
        self._reader: ShardReader | None = None
        self._bytes_before = sum(leg.size for leg in legs[: start.leg])
        self._bytes_passed = 0  # Of the leg under way, by seeking.
        if start.mark and (leg := legs[start.leg]).files[0].kind not in COLUMNAR:
            self._bytes_passed = start.mark.offset - (leg.start.offset if leg.start else 0)
        self._earlier_legs, self._legs_hashed = xxhash.xxh3_64(), 0
        self.size = sum(leg.size for leg in legs)
        self.strays = list(start.strays)

    @property
    def bytes_read(self) -> int:
        return self._bytes_before + self._bytes_passed + (self._reader.bytes_read if self._reader else 0)

    def _leg_at(self, number: int) -> Leg:
        """The leg that begins with file `number`, and takes in the small whole files after it."""
        first = self._legs[number]
        if first.start:
            return first
        files, size = list(first.files), first.size
        for following in range(number + 1, min(number + _LEG_FILES, len(self._legs))):
            leg = self._legs[following]
            if leg.start or size + leg.size > _LEG_CHUNKS * chunks.CHUNK_BYTES:
                break
            files += leg.files
            size += leg.size
        return Leg(files, size)

    def __iter__(self) -> Iterator[tuple[Chunk | DocumentPart, Position]]:
        number, mark, done = self.start.leg, self.start.mark, self.start.steps
        leg_steps = self.start.leg_steps - done
        while number < len(self._legs):
            leg, steps = self._leg_at(number), 0
            shards = [Shard(file, file.size, leg.start, leg.stop) for file in leg.files]
            reader = self._reader = ShardReader(shards, self._encoder.options, self._encoder.keys, self._workers)
            alone = len(leg.files) == 1
            source = joined(reader.chunks(mark)) if alone else reader.chunks()
            for item in self._encoder.divide(source):
                latest = item.record.mark if isinstance(item, DocumentPart) else item.mark
                if alone and latest and latest is not mark:
                    mark, steps = latest, 0
                count = 1 if isinstance(item, DocumentPart | Fault) else len(item.lines)
                skipped = min(done, count)
                steps, leg_steps, done = steps + count, leg_steps + count, done - skipped
                position = Position(number, mark, steps, self.strays, leg_steps)
                if not skipped:
                    yield item, position
                elif skipped < count and isinstance(item, Chunk):
                    yield take(item, np.arange(skipped, count)), position
            self._bytes_before += leg.size or reader.bytes_read  # A pipe has no size.
            self._reader, self._bytes_passed, mark, leg_steps = None, 0, None, 0
            self.strays = self.strays + reader.strays  # A new list: earlier positions hold the old one.
            number += len(leg.files)

    def version_before(self, number: int) -> str:
        """Equal only while the files before leg `number` are untouched. `number` never falls between calls."""
        for leg in self._legs[self._legs_hashed : number]:
            self._earlier_legs.update(_version(leg))
        self._legs_hashed = number
        return self._earlier_legs.hexdigest()

    def version_of(self, number: int) -> str:
        """Equal only while leg `number` has the same files, untouched."""
        return xxhash.xxh3_64_hexdigest(_version(self._leg_at(number))) if number < len(self._legs) else ""

    def check_unchanged(self, number: int) -> None:
        for file in self._leg_at(number).files:
            file.check_unchanged()

    def digests(self, number: int, step_counts: Collection[int]) -> dict[str, str]:
        """For each count, as text, a digest of that many steps from the start of leg `number`, if it has so many."""
        found: dict[str, str] = {}
        if not (last := max(step_counts, default=0)):
            return found
        digest, route = xxhash.xxh3_128(), Route(self._legs, self._encoder, self._workers, Position(number))
        items = takewhile(lambda pair: pair[1].leg == number, route)
        for count, step in enumerate((step for item, _ in items for step in _steps(item)), 1):
            digest.update(step)
            if count in step_counts:
                found[str(count)] = digest.hexdigest()
            if count == last:
                break
        return found


def _version(leg: Leg) -> bytes:
    files = [(file.identity, file.size, file.version) for file in leg.files]
    return ascii((files, leg.start and leg.start.offset, leg.stop)).encode()


def _steps(item: Chunk | DocumentPart) -> Iterator[bytes]:
    """All that each step of an item gives to the store: its origin and its contents."""
    if isinstance(item, DocumentPart):
        text = b"".join(piece.text for piece in item.pieces)
        yield ascii((item.record.file_of(0), int(item.record.lines[0]), item.last, len(text))).encode() + text
    elif isinstance(item, Fault):
        yield ascii((item.files, item.line, item.problem)).encode()
    else:
        if isinstance(item, JsonChunk | TextChunk):
            records = item.records().to_pylist()
        else:
            records = [repr(record).encode() for record in item.objects(SkipLog(skip_bad=True))]
        for number, (line, record) in enumerate(zip(item.lines.tolist(), records, strict=True)):
            yield ascii((item.file_of(number), line, len(record))).encode() + record
