"""From files to chunks, whatever the format."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, cast

import pyarrow as pa

from ..io.compression import DamagedError, decompress
from ..io.parallel import in_order
from . import chunk, columnar, tar
from .chunk import ByteChunk, Chunk, Fault, Mark
from .csv import CsvFramer
from .files import COLUMNAR, File, Kind, contents, kind_of, stray_part, unknown_format
from .framing import Framer, cut, is_unmarked
from .json import JsonChunk, JsonFramer
from .options import Reading
from .text import TextChunk, TextFramer

_TEXT = Kind("text")
_SLOW = {"xz", "bzip2"}  # One thread unpacks these more slowly than the others tokenize.
_CHUNKS_AHEAD = 16
_FILE_COST = 2048  # Opening a file takes about as long as reading this many bytes of it.


class Reader:
    """The chunks of some files, in order. `bytes_read` and `strays` grow as it goes."""

    def __init__(self, files: Sequence[File], reading: Reading, keys: columnar.Keys, workers: int = 1) -> None:
        self._files = files
        self._reading = reading
        self._keys = keys
        self._workers = workers
        self.bytes_read = 0
        self.strays: list[str] = []

    def __iter__(self) -> Iterator[Chunk]:
        for reader, chunks in in_order((partial(self._begin, group) for group in _groups(self._files)), self._workers):
            before = self.bytes_read
            for part in chunks:
                self.bytes_read = before + reader.bytes_read
                yield part
            self.bytes_read = before + reader.bytes_read
            self.strays += reader.strays

    def _begin(self, files: list[File]) -> tuple["Reader", Iterable[Chunk]]:
        """The reading that is worth doing ahead, on any thread, and so with counts of its own."""
        reader, file = Reader(files, self._reading, self._keys, self._workers), files[0]
        if _is_small(file):
            return reader, list(reader._small_files())
        chunks = joined(reader.chunks_of(file))
        slow = file.version and self._workers > 1 and {file.kind.compression, file.kind.tar_compression} & _SLOW
        return reader, chain(list(islice(chunks, _CHUNKS_AHEAD)), chunks) if slow else chunks

    def from_mark(self, file: File, mark: Mark | None, stop: int | None = None) -> Iterator[Chunk]:
        """One file's chunks from a mark, up to the offset of a later one. It gives marks only where a file can seek."""
        seekable = file.kind == Kind(file.kind.format) and self._reading.encoding.startswith("utf-8") and file.version
        if mark is None or file.kind in COLUMNAR:
            for part in self.chunks_of(file, mark):
                if part.mark and stop is not None and part.mark.offset >= stop:
                    return
                part.mark = part.mark if seekable else None
                yield part
        else:
            with file.open(mark.offset) as stream:
                end = file.size if stop is None else stop
                pieces = self._counted(lambda: stream.read(min(chunk.CHUNK_BYTES, end - stream.tell())))
                framer = self._framer(str(file.kind.format), **mark.learnt)
                yield from cut(file.path, pieces, "utf-8", framer, mark.offset, mark.line)

    def _small_files(self) -> Iterator[Chunk]:
        self.bytes_read = sum(file.size for file in self._files)
        undivided = self._reading.split_on is None and self._reading.encoding == "utf-8"
        files = zip(self._files, contents(self._files), strict=True)
        for as_it_is, run in groupby(files, lambda read: undivided and read[0].kind == _TEXT and is_unmarked(read[1])):
            if as_it_is:
                alike, texts = zip(*run, strict=True)
                yield TextChunk.of_files([file.path for file in alike], texts)
            else:
                yield from joined(
                    part for file, data in run for part in self._chunks(file.path, iter([data]), file.kind)
                )

    def chunks_of(self, file: File, mark: Mark | None = None) -> Iterator[Chunk]:
        before = self.bytes_read
        with file.open() as stream:
            if file.kind in COLUMNAR:
                workers = 1 if file.remote else self._workers  # A remote file is fetched ahead, in order.
                for part in columnar.file_chunks(file.path, stream, str(file.kind.format), self._keys, mark, workers):
                    self.bytes_read = before + min(stream.tell(), file.size)
                    yield part
            else:
                yield from self._chunks(file.path, self._counted(partial(stream.read, chunk.CHUNK_BYTES)), file.kind)
        self.bytes_read = max(self.bytes_read, before + file.size)

    def _counted(self, read: Callable[[], bytes]) -> Iterator[bytes]:
        while piece := read():
            self.bytes_read += len(piece)
            yield piece

    def _chunks(self, name: str, pieces: Iterator[bytes], kind: Kind) -> Iterator[Chunk]:
        if compression := kind.tar_compression if kind.tar else kind.compression:
            pieces = decompress(pieces, compression)
        try:
            if kind.tar:
                yield from self._members(name, pieces, kind)
            elif kind.format is None:
                raise DamagedError(unknown_format(os.path.basename(name)))
            elif Kind(kind.format) in COLUMNAR:
                source = pa.BufferReader(b"".join(pieces))
                yield from columnar.file_chunks(name, source, kind.format, self._keys)
            else:
                yield from cut(name, pieces, self._reading.encoding, self._framer(kind.format))
        except DamagedError as error:
            yield Fault.at(name, 1, str(error))

    def _members(self, archive: str, pieces: Iterator[bytes], outer: Kind) -> Iterator[Chunk]:
        for member, data in tar.members(pieces):
            name = f"{archive}/{member}"
            if stray_part(member):
                self.strays.append(name)
                continue
            kind = kind_of(member, self._reading.file_format)
            if kind_of(member, None) == Kind(None):  # In `a.jsonl.zst.tar`, members need no extensions.
                kind = Kind(outer.format, outer.compression)
            yield from self._chunks(name, data, kind)

    def _framer(self, file_format: str, **learnt: Any) -> Framer:
        if file_format == "json":
            return JsonFramer(**learnt)
        if file_format == "text":
            return TextFramer(self._reading.split_on)
        delimiter = self._reading.delimiter or ("\t" if file_format == "tsv" else None)
        return CsvFramer(**learnt) if learnt else CsvFramer(delimiter, self._reading.quoted)


def _weight(file: File) -> int:
    compressed = file.kind.compression or file.kind.tar_compression or file.kind.format == "parquet"
    return _FILE_COST + file.size * (4 if compressed else 1)


def _is_small(file: File) -> bool:
    return bool(file.version) and _weight(file) <= chunk.CHUNK_BYTES


def _groups(files: Iterable[File]) -> Iterator[list[File]]:
    """Small files a chunk's worth at a time, and the others alone."""
    for small, run in groupby(files, _is_small):
        group: list[File] = []
        weight = 0
        for file in run:
            group.append(file)
            if not small or (weight := weight + _weight(file)) >= chunk.CHUNK_BYTES:
                yield group
                group, weight = [], 0
        if group:
            yield group


def joined(chunks: Iterable[Chunk], enough: int = 0) -> Iterator[Chunk]:
    """Runs of small chunks as one."""
    for kind, run in groupby(chunks, type):
        if kind not in (JsonChunk, TextChunk):
            yield from run
            continue
        held: list[ByteChunk] = []
        size = 0
        for part in cast(Iterator[ByteChunk], run):
            held.append(part)
            if (size := size + len(part.data) + _FILE_COST) >= (enough or chunk.CHUNK_BYTES // 2):
                yield part if len(held) == 1 else part.join(held)
                held, size = [], 0
        if held:
            yield held[0].join(held)
