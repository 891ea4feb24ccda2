"""The parts of raw input that can each be read from their own start: byte ranges where a file can seek, else files."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from ...cached import cached
from ...errors import DataError
from ...io.parallel import in_order
from ...ranges import bounds
from ...records import chunk as chunks
from ...records.chunk import ByteChunk, Chunk
from ...records.columnar import row_group_chunks
from ...records.files import File, Kind
from ...records.framing import cut
from ...records.json import JsonFramer
from ...records.ledger import Ledger
from ...records.objects import BadRecord
from ...records.read import Reader
from ...records.seeking import count_lines, has_separators, may_have_separators, records_between, row_groups
from ...records.text import TextFramer
from ..encoder import Encoder
from ..inputs import Input
from ..stretches import Stretch
from .units import reads_at_random

SEGMENT_BYTES = 2**18
_PEEK_BYTES = 2**12
_SAMPLES = 128
_FOOTERS = 64  # Among more Parquet files, reading every footer would delay the start, and the files mix well enough.


class Segments:
    def __init__(self, source: Input, encoder: Encoder) -> None:
        self._source, self._encoder, self._options = source, encoder, encoder.options
        parquet = [file for file in source.files if file.kind == Kind("parquet") and not file.remote]
        self._row_groups = {file.path: row_groups(file) for file in parquet if len(parquet) <= _FOOTERS}
        counts = [self._count(file) for file in source.files]
        self._edges = bounds(np.maximum(counts or [1], 1))
        self._separated: dict[str, bool] = {}
        self._spent = False

    def __len__(self) -> int:
        return int(self._edges[-1])

    def _count(self, file: File) -> int:
        return -(-file.size // SEGMENT_BYTES) if self._seeks(file) else len(self._row_groups.get(file.path, ()))

    def _seeks(self, file: File) -> bool:
        return may_have_separators(file, self._options) and reads_at_random(file, self._options.encoding)

    def items(self, segment: int, passes: int) -> Iterator[Chunk | Stretch]:
        """A segment's records, and the pieces of its long documents one by one."""
        return self._encoder.divide(self._chunks(segment, passes), stretch_bytes=1)

    def _chunks(self, segment: int, passes: int) -> Iterator[Chunk]:
        if not self._source.files:
            if self._spent and not self._source.repeatable:
                raise DataError("An iterator can be read only once. For more epochs, pass files or an iterable.")
            self._spent = True
            yield from self._source.for_epoch(passes).chunks(self._encoder.keys, 1)
            return
        number = int(self._edges.searchsorted(segment, "right")) - 1
        file, part = self._source.files[number], segment - int(self._edges[number])
        file.check_unchanged()
        if self._seeks(file) and file.size > SEGMENT_BYTES and self._has_separators(file):
            yield from self._range(file, part * SEGMENT_BYTES)
        elif groups := self._row_groups.get(file.path):
            row = 1 + sum(group.rows for group in groups[:part])
            with file.open() as stream:
                yield from row_group_chunks(file.path, stream, part, row, self._encoder.keys)
        elif part == 0:
            yield from Reader([file], self._options, self._encoder.keys).chunks_of(file)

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
        """What is read of a Python record, so that its other fields decide nothing."""
        if self._encoder.samples:
            with suppress(BadRecord):
                record = self._encoder.samples.read(record, Ledger(skip_bad=True))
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
                digest.update(b"".join(map(self.contents, chunk.objects(Ledger(skip_bad=True))[:1])))
        chosen = [file for file in files[:: len(files) // _SAMPLES + 1] if file.version]
        seeking = [file for file in chosen if self._seeks(file)]
        parts = _SAMPLES // max(len(seeking), 1)
        places = [(file, 0) for file in chosen]
        places += [(file, file.size * part // parts) for file in seeking for part in range(1, parts)]
        for sample in in_order((partial(_sample, *place) for place in places), 16):
            digest.update(sample)
        return digest.hexdigest()


def _sample(file: File, offset: int) -> bytes:
    with file.open(offset) as stream:
        data = b""
        while len(data) < _PEEK_BYTES and (piece := stream.read(_PEEK_BYTES - len(data))):
            data += piece
        return data
