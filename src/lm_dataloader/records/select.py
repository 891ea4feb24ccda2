"""Some of a chunk's records, still unparsed."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..util.ranges import Ints
from .chunk import ByteChunk, Chunk, byte_ranges
from .columnar import ArrowChunk
from .csv import CsvChunk
from .objects import ObjectChunk

C = TypeVar("C", bound=Chunk)


def take(chunk: C, records: Ints) -> C:
    """The records with these ascending numbers: at least one, or all."""
    if len(records) == len(chunk.lines):
        return chunk
    numbers = None if chunk.file_numbers is None else chunk.file_numbers[records]
    part = replace(chunk, lines=chunk.lines[records], file_numbers=numbers)
    if isinstance(part, ArrowChunk):
        part.batch = part.batch.take(records)
    if isinstance(part, ObjectChunk):
        part.records = [part.records[record] for record in records.tolist()]
    if isinstance(part, CsvChunk):
        part.malformed = np.isin(records, part.malformed).nonzero()[0].tolist()
    if isinstance(part, ByteChunk):
        starts, ends = part.starts[records], part.ends[records]
        positions = starts + np.broadcast_to(part.shifts, len(chunk.lines))[records]
        if records[-1] - records[0] == len(records) - 1:
            part.data = memoryview(part.data)[starts[0] : ends[-1]]
            part.starts, part.ends = starts - starts[0], ends - starts[0]
        else:
            part.data, part.starts, part.ends = as_lines(byte_ranges(part.data, starts, ends))
        part.shifts = positions - part.starts
    return part


def as_lines(records: pa.Array, before: bytes = b"", after: bytes = b"") -> tuple[memoryview, Ints, Ints]:
    """One buffer with a line for each value of a binary array, and where each starts and ends."""
    left, right, nothing = (pa.scalar(text, records.type) for text in (before, after + b"\n", b""))
    _, offset_buffer, data = pc.binary_join_element_wise(left, records, right, nothing).buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(records) + 1)
    return memoryview(data).cast("B")[: offsets[-1]], offsets[:-1], offsets[1:] - 1


def record_sizes(chunk: Chunk) -> Ints:
    """About how many bytes each record has. The same however the input was cut into chunks."""
    if isinstance(chunk, ByteChunk):
        return chunk.ends - chunk.starts + 1
    if isinstance(chunk, ObjectChunk):
        return np.array([len(text) + 1 if isinstance(text, str) else 2048 for text in chunk.records], np.int64)
    if isinstance(chunk, ArrowChunk) and chunk.batch.schema.types in ([pa.string()], [pa.large_string()]):
        return np.asarray(pc.binary_length(chunk.batch[0]).fill_null(0), np.int64) + 1
    return np.full(len(chunk.lines), 2048)
