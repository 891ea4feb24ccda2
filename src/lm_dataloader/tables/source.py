"""The start of a stream: the records of files, from any place."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..records.chunk import Chunk, SeekPoint
from ..records.options import FieldReading
from ..records.read import Reader
from ..records.skip_log import SkipLog
from ..records.values import Block
from ..util.cached import cached
from ..util.checksum import digest_of
from ..util.parallel import in_order
from ..util.ranges import Ints
from ..util.reports import counts_log
from .csv_types import column_types, typed_where_possible
from .files import Files, whole_documents
from .steps import Place, Run

_ROWS_FOR_TYPES = 1000
_PARSERS = 2  # Enough threads to keep ahead of the one that makes Python objects.


class Source:
    def __init__(self, split: Files) -> None:
        self.split = split

    @cached
    def identity(self) -> str:
        """Equal for a copy of the files in another folder."""
        files = [(os.path.basename(file.path), file.size) for file in self.split.files]
        reading = self.split.reading
        options = (reading.file_format, reading.split_on, reading.encoding, reading.delimiter, reading.quoted)
        if isinstance(reading, FieldReading):
            return digest_of((files, options, reading.field))
        return digest_of((files, options))

    @cached
    def _csv_types(self) -> dict[str, str]:
        first, wanted = [], _ROWS_FOR_TYPES
        for chunk in Reader(self.split.files, self.split.reading, None):
            first.append(chunk.table(SkipLog(skip_bad=True))[:wanted])
            if not (wanted := wanted - len(first[-1])):
                break
        # No error, since a later file or another split may have the column.
        if absent := set(self.split.column_types).difference(*(batch.schema.names for batch in first)):
            counts_log.warning("%s: column_types names %s, which its first rows lack.", self.split.name, sorted(absent))
        return column_types(first, self.split.column_types)

    def runs(self, order: Sequence[int], place: Place) -> Iterator[Run]:
        """A place here starts at a file's turn in `order`, and at the last mark in that file."""
        start, skip = place or ([0, None], 0)
        reader, total, since_start = Reader([], self.split.reading, None), SkipLog(skip_bad=True), 0
        try:
            for block_start, block, skip_log in in_order(self._tasks(reader, order, start, skip), _PARSERS):
                total.counts += skip_log.counts
                total.skipped = total.skipped or skip_log.skipped
                if block_start != start:
                    start, since_start = block_start, 0
                if skip < len(block):
                    yield Run(self._typed(block)[skip:], start, since_start + skip)
                skip, since_start = max(0, skip - len(block)), since_start + len(block)
        finally:
            self.split.report({**total.counts, "stray_files_skipped": len(reader.strays)}, total.first_problem)

    def _tasks(self, reader: Reader, order: Sequence[int], start: Any, skip: int) -> Iterator[Callable[[], Any]]:
        first_turn, mark = start
        for turn in range(first_turn, len(order)):
            file = self.split.files[order[turn]]
            for chunk in whole_documents(reader.from_mark(file, mark and SeekPoint(*mark))):
                file.check_unchanged()  # Or ranks, workers and a resumed run would each see other records.
                mark = list(chunk.mark) if chunk.mark else mark
                skip -= len(chunk.lines)
                yield partial(self._parse, chunk, [turn, mark], skip >= 0)
            file.check_unchanged()
            mark = None

    def _parse(self, chunk: Chunk, start: list[Any], skipped: bool) -> tuple[list[Any], Block | Ints, SkipLog]:
        """Of a chunk that is passed over, only the length matters, and that is known unless rows may be bad."""
        skip_log = SkipLog(self.split.reading.skip_bad)
        return (
            start,
            chunk.lines if skipped and len(chunk.lines) and not skip_log.skip_bad else chunk.block(skip_log),
            skip_log,
        )

    def _typed(self, block: Block) -> Block:
        return typed_where_possible(block, self._csv_types, self.split.column_types) if self.split.is_csv else block
