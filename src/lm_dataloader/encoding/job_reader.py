"""Reads a job's shards for the tokenizer, with a position after each item from which a later run can go on."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..records.chunk import Chunk, Fault, SeekPoint
from ..records.files import COLUMNAR
from ..records.json import JsonChunk
from ..records.read import Reader, Run, begun_early
from ..records.select import take
from ..records.shards import PositionTracker, ReadPosition, Shard, group_at, group_runs
from ..records.skip_log import SkipLog
from ..records.text import TextChunk
from .encoder import Encoder
from .long_documents import DocumentPart


class JobPosition(NamedTuple):
    """How far a job has read. A part of a long document counts as one record, and so does a file's damage.

    Small files are read in groups (see `group_at`), and `read.shard` is then the first of the group. That number is
    also how many shards are finished, so no change to a later file can alter what it means.
    """

    read: ReadPosition = ReadPosition()
    records_in_group: int = 0  # Unlike a seek point, this still holds in a file that was mended further on.
    strays: Sequence[str] = ()  # What was passed over in the archives of earlier groups.

    def saved(self) -> dict[str, Any]:
        return {**self.read._asdict(), "records_in_group": self.records_in_group, "strays": self.strays}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "JobPosition":
        seek_point = SeekPoint(*saved["seek_point"]) if saved["seek_point"] else None
        read = ReadPosition(saved["shard"], seek_point, saved["records"])
        return cls(read, saved["records_in_group"], saved["strays"])


class JobReader:
    """What remains to be tokenized after `start`. It also tells whether the input is what an earlier run read."""

    def __init__(self, shards: Sequence[Shard], encoder: Encoder, workers: int, start: JobPosition) -> None:
        self._shards, self._encoder, self._workers = shards, encoder, workers
        self.start = start
        self.size = sum(shard.size for shard in shards)
        self.strays = list(start.strays)
        self._reader: Reader | None = None  # Of the group under way.
        self._bytes_before = sum(shard.size for shard in shards[: start.read.shard])
        self._bytes_sought_past = 0  # In the group under way.
        if start.read.seek_point and (shard := shards[start.read.shard]).file.kind not in COLUMNAR:
            self._bytes_sought_past = start.read.seek_point.offset - (shard.start.offset if shard.start else 0)
        self._finished_versions, self._shards_hashed = xxhash.xxh3_64(), 0

    @property
    def bytes_read(self) -> int:
        return self._bytes_before + self._bytes_sought_past + (self._reader.bytes_read if self._reader else 0)

    def __iter__(self) -> Iterator[tuple[Chunk | DocumentPart, JobPosition]]:
        """Each chunk, or part of a long document, with the position after it.

        Take a run that stopped 3 records after a seek point, itself 100 records into its file. This one seeks there.
        If its first chunk has 5 records, it yields the last 2, with `records=5` and `records_in_group=105`.
        """
        tracker = PositionTracker(self.start.read)
        records_in_group = self.start.records_in_group - self.start.read.records
        with closing(self._groups()) as groups:
            for number, chunks in groups:
                for item in self._encoder.divide(chunks):
                    chunk = item.record if isinstance(item, DocumentPart) else item
                    records = 1 if isinstance(item, DocumentPart | Fault) else len(item.lines)
                    used = tracker.advance(number, chunk.seek_point, records)
                    records_in_group += records
                    position = JobPosition(tracker.position, records_in_group, self.strays)
                    if used == 0:
                        yield item, position
                    elif used < records:
                        yield take(chunk, np.arange(used, records)), position
                records_in_group = 0

    def _groups(self) -> Generator[tuple[int, Iterator[Chunk]], None, None]:
        """The number of each group's first shard, and its chunks. Files are read ahead across the ends of groups."""
        with closing(begun_early(self._runs(), self._workers)) as runs:
            for number, own in groupby(runs, lambda run: run.group):
                reader = self._reader = Reader([], self._encoder.options, self._encoder.keys)
                yield number, reader.follow(own)
                size = sum(shard.size for shard in group_at(self._shards, number))
                self._bytes_before += size or reader.bytes_read  # A pipe has no size.
                self._reader, self._bytes_sought_past = None, 0
                self.strays = self.strays + reader.strays  # A new list: earlier positions hold the old one.

    def _runs(self) -> Iterator[Run]:
        number, seek_point = self.start.read.shard, self.start.read.seek_point
        while number < len(self._shards):
            group = group_at(self._shards, number)
            for run in group_runs(group, self._encoder.options, self._encoder.keys, self._workers, seek_point):
                yield replace(run, group=number)
            number, seek_point = number + len(group), None

    def version_before(self, number: int) -> str:
        """Equal only while the shards before `number` are untouched. `number` never falls between calls."""
        for shard in self._shards[self._shards_hashed : number]:
            self._finished_versions.update(_version(shard))
        self._shards_hashed = number
        return self._finished_versions.hexdigest()

    def version_of_group(self, number: int) -> str:
        """Equal only while the group that starts at shard `number` has the same files, untouched."""
        if number >= len(self._shards):
            return ""
        return xxhash.xxh3_64_hexdigest(b"".join(map(_version, group_at(self._shards, number))))

    def check_unchanged(self, number: int) -> None:
        for shard in group_at(self._shards, number):
            shard.file.check_unchanged()

    def digests(self, number: int, counts: Collection[int]) -> dict[int, str]:
        """For each of `counts`, a digest of so many records of the group at shard `number`, if it has them."""
        found: dict[int, str] = {}
        if not (last := max(counts, default=0)):
            return found
        again = JobReader(self._shards, self._encoder, self._workers, JobPosition(ReadPosition(number)))
        in_group = takewhile(lambda pair: pair[1].read.shard == number, again)
        digest = xxhash.xxh3_128()
        for count, record in enumerate((record for item, _ in in_group for record in _records(item)), 1):
            digest.update(record)
            if count in counts:
                found[count] = digest.hexdigest()
            if count == last:
                break
        return found


def _version(shard: Shard) -> bytes:
    file = shard.file
    return ascii((file.identity, file.size, file.version, shard.start and shard.start.offset, shard.stop)).encode()


def _records(item: Chunk | DocumentPart) -> Iterator[bytes]:
    """All that each record of an item gives to the store: its origin and its contents."""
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
