"""The parts of raw input that can each be read from their own start: byte ranges where a file can seek, else files."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..encoding.encoder import Encoder
from ..encoding.inputs import Input
from ..encoding.long_documents import DocumentPart
from ..errors import DataError
from ..raw.units import reads_at_random
from ..records import chunk as chunks
from ..records.chunk import ByteChunk, Chunk
from ..records.columnar import row_group_chunks
from ..records.files import File, Kind
from ..records.framing import cut
from ..records.json import JsonFramer
from ..records.objects import BadRecord
from ..records.seeking import RowGroup, count_lines, has_separators, may_have_separators, records_between, row_groups
from ..records.skip_log import SkipLog
from ..records.text import TextFramer
from ..util.cached import cached
from ..util.parallel import in_order
from ..util.ranges import bounds
from .progress import Amount, MeasuredFile
from .split import in_sections

SEGMENT_BYTES = 2**18
_PEEK_BYTES = 2**12
_SAMPLES = 128
_FOOTERS = 64  # Among more Parquet files, reading every footer would delay the start, and the files mix well enough.
_UNKNOWN_SIZE = 2**30  # What a pipe counts as, or a URL whose server gives no size.


class Run(NamedTuple):
    """Consecutive segments."""

    first: int
    segments: int
    size: int  # In stored bytes.


class Segment(NamedTuple):
    chunks: Iterator[Chunk]
    size: int  # In stored bytes.
    stored_bytes: Callable[[Amount], int]  # How many of those its first records take.


class Segments:
    def __init__(self, source: Input, encoder: Encoder) -> None:
        self._source, self._encoder, self._options = source, encoder, encoder.options
        self.files = source.files
        parquet = [file for file in source.files if file.kind == Kind("parquet") and not file.remote]
        self._row_groups = {file.path: row_groups(file) for file in parquet if len(parquet) <= _FOOTERS}
        counts = [self._count(file) for file in source.files]
        self._edges = bounds(np.maximum(counts or [1], 1))
        self._separated: dict[str, bool] = {}
        self._spent = False
        self._pipe_readers: dict[str, int] = {}  # The process that reads each.

    def __len__(self) -> int:
        return int(self._edges[-1])

    def _count(self, file: File) -> int:
        return -(-file.size // SEGMENT_BYTES) if self._seeks(file) else len(self._row_groups.get(file.path, ()))

    def _seeks(self, file: File) -> bool:
        return may_have_separators(file, self._options) and reads_at_random(file, self._options.encoding)

    def is_one_document(self, kind: Kind) -> bool:
        return kind == Kind("text", kind.compression) and self._options.split_on is None

    def runs(self, number: int) -> list[Run]:
        """The segments of one file: each row group, or else all of them together."""
        file, first = self.files[number], int(self._edges[number])
        if groups := self._row_groups.get(file.path):
            return [Run(first + part, 1, size) for part, size in enumerate(_group_sizes(file, groups))]
        return [Run(first, int(self._edges[number + 1]) - first, _size(file))]

    def divided(self, records: Iterator[Chunk], for_split: bool = False) -> Iterator[Chunk | DocumentPart]:
        """The same records, with the pieces of long documents one by one."""
        encoder, latest = self._encoder, list[Chunk]()
        divide = partial(in_sections, encoder=encoder) if for_split else partial(encoder.divide, part_bytes=1)

        def remembered() -> Iterator[Chunk]:
            for chunk in records:
                latest[:] = [chunk]
                yield chunk

        try:
            yield from divide(remembered())
        except DataError:
            list(divide(map(self.with_true_lines, latest)))  # A long document fails again, with the file's own line.
            raise

    def open(self, segment: int, passes: int) -> Segment:
        if not self.files:
            if self._spent and not self._source.repeatable:
                raise DataError("An iterator can be read only once. For more epochs, pass files or an iterable.")
            self._spent = True
            return Segment(iter(self._source.for_epoch(passes).chunks(self._encoder.keys, 1)), 0, lambda used: 0)
        number = int(self._edges.searchsorted(segment, "right")) - 1
        file, part = self.files[number], segment - int(self._edges[number])
        file.check_unchanged()
        if self._seeks(file) and file.size > SEGMENT_BYTES and self._has_separators(file):
            size = min(SEGMENT_BYTES, file.size - part * SEGMENT_BYTES)
            return Segment(self._range(file, part * SEGMENT_BYTES), size, lambda used: min(used.size, size))
        if groups := self._row_groups.get(file.path):
            size, rows = _group_sizes(file, groups)[part], groups[part].rows
            return Segment(self._row_group(file, part), size, lambda used: size * used.records // max(rows, 1))
        if part:  # The file cannot seek after all, so its first segment has all of it.
            return Segment(iter(()), 0, lambda used: 0)
        self._check_pipe(file)
        measured = MeasuredFile(file, self._options, self._encoder.keys)
        return Segment(measured.chunks(), _size(file), measured.stored_bytes)

    def _check_pipe(self, file: File) -> None:
        """A forked child would wait for ever for what its parent has read."""
        if not (file.version or file.remote) and self._pipe_readers.setdefault(file.path, os.getpid()) != os.getpid():
            raise DataError(f"{file.path} is a pipe that another process has begun to read. Save it to a file first.")

    def _row_group(self, file: File, number: int) -> Iterator[Chunk]:
        row = 1 + sum(group.rows for group in self._row_groups[file.path][:number])
        with file.open() as stream:
            yield from row_group_chunks(file.path, stream, number, row, self._encoder.keys)

    def _has_separators(self, file: File) -> bool:
        if file.path not in self._separated:
            self._separated[file.path] = has_separators(file)
        return self._separated[file.path]

    def _range(self, file: File, start: int) -> Iterator[Chunk]:
        """A segment's records. Their lines count from the first."""
        with file.open() as stream:
            if not (own := records_between(file, stream, start, start + SEGMENT_BYTES, self._options)):
                return
            stream.seek(own.start)
            pieces = (stream.read(min(chunks.CHUNK_BYTES, own.stop - at)) for at in own[:: chunks.CHUNK_BYTES])
            framer = JsonFramer("lines") if file.kind.format == "json" else TextFramer(self._options.split_on)
            yield from cut(file.path, pieces, self._options.encoding, framer, start=own.start)

    def with_true_lines(self, chunk: Chunk) -> Chunk:
        """For a message. It reads the file up to the chunk."""
        file = next((file for file in self._source.files if file.path == chunk.files[0]), None)
        if not (file and self._seeks(file) and isinstance(chunk, ByteChunk)):
            return chunk
        line = 1 + count_lines(file, 0, int((chunk.starts + chunk.shifts)[0]))
        return replace(chunk, lines=chunk.lines - chunk.lines[0] + line)

    @property
    def is_whole_in_workers(self) -> bool:
        return self._source.is_whole_in_workers

    def contents(self, record: Any) -> bytes:
        """What is read of a Python record, so that its other fields decide nothing.

        Saved states hold hashes of this, so the `repr` of an ordinary chat's sample may never change.
        """
        if self._encoder.samples:
            with suppress(BadRecord):
                record = self._encoder.samples.read(record, SkipLog(skip_bad=True))
        return (record if isinstance(record, str) else ascii(record)).encode(errors="replace")

    @cached
    def fingerprint(self) -> str:
        """Equal for moved copies: the files' sizes and some of their bytes, or else the first records."""
        files = self._source.files
        digest = xxhash.xxh3_64(ascii([(file.size, tuple(file.kind)) for file in files]).encode())
        if description := self._source.description():
            digest.update(description.encode())
        elif not files and self._source.repeatable:
            for chunk in islice(self._source.chunks(self._encoder.keys, 1), 1):
                digest.update(b"".join(map(self.contents, chunk.objects(SkipLog(skip_bad=True))[:1])))
        chosen = [file for file in files[:: len(files) // _SAMPLES + 1] if file.version]
        seeking = [file for file in chosen if self._seeks(file)]
        parts = _SAMPLES // max(len(seeking), 1)
        places = [(file, 0) for file in chosen]
        places += [(file, file.size * part // parts) for file in seeking for part in range(1, parts)]
        for sample in in_order((partial(_sample, *place) for place in places), 16):
            digest.update(sample)
        return digest.hexdigest()


def _size(file: File) -> int:
    return file.size or (1 if file.version else _UNKNOWN_SIZE)


def _group_sizes(file: File, groups: list[RowGroup]) -> list[int]:
    rows = max(sum(group.rows for group in groups), 1)
    return [file.size * group.rows // rows for group in groups]


def _sample(file: File, offset: int) -> bytes:
    with file.open(offset) as stream:
        data = b""
        while len(data) < _PEEK_BYTES and (piece := stream.read(_PEEK_BYTES - len(data))):
            data += piece
        return data
