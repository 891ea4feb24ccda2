"""Plain text: a file is one document, or is divided on lines, paragraphs or a separator."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError
from ..storage.compression import DamagedError
from ..util.ranges import Ints
from .chunk import NOT_UTF8, TEXT, ByteChunk, Chunk, between
from .framing import NONE, Frame, Framer, line_ranges
from .skip_log import SkipLog

# A document longer than this is never held whole, but passed on in fragments.
LONG_BYTES = 4 * 2**20


@dataclass(kw_only=True)
class TextChunk(ByteChunk):
    """Documents of plain text."""

    def column(self, key: str, kind: pa.DataType, skip_log: SkipLog) -> pa.Array:
        if kind != TEXT:
            raise DataError(f"{self.files[0]} is plain text, so it needs a tokenizer (--tokenizer).")
        texts = self.decoded(self.records(), skip_log)
        if (np.frombuffer(self.data, np.uint8) == 13).any():
            skip_log.counts["crlf_line_ends_changed"] += pc.sum(pc.count_substring(texts, "\r\n")).as_py() or 0
            texts = pc.replace_substring(texts, "\r\n", "\n")
        return texts

    @classmethod
    def of_files(cls, files: list[str], texts: Sequence[bytes]) -> Self:
        """Many files of one document each."""
        sizes = np.array(list(map(len, texts)), np.int64)
        ends = (sizes + 1).cumsum() - 1
        starts, numbers, lines = ends - sizes, np.arange(len(files)), np.ones(len(files), np.int64)
        data = b"\n".join(texts)
        return cls(files=files, file_numbers=numbers, lines=lines, data=data, starts=starts, ends=ends, shifts=-starts)

    def undecodable(self, record: int, error: UnicodeDecodeError, skip_log: SkipLog) -> str | None:
        file, line = self.file_of(record), int(self.lines[record]) + error.object.count(b"\n", 0, error.start)
        if len(error.object) <= LONG_BYTES and not isinstance(self, Fragment):
            skip_log.bad(file, line, NOT_UTF8)
            return None
        # Most of a long document may be written already, so only its bad bytes are skipped.
        for line, data in enumerate(error.object.split(b"\n"), int(self.lines[record])):
            if len(data.decode(errors="ignore").encode()) < len(data):
                skip_log.bad(file, line, NOT_UTF8, count="lines_with_bad_bytes_skipped")
        return error.object.decode(errors="ignore")


@dataclass(kw_only=True)
class Fragment(TextChunk):
    """One part of a long document, cut between characters."""

    last: bool


@lru_cache
def separator_pattern(split_on: str) -> re.Pattern[bytes]:
    """Matches only what lies between documents."""
    literal = b"\r?\n".join(map(re.escape, re.split(b"\r?\n", split_on.encode())))
    return re.compile({"line": b"\n", "paragraph": rb"\n[ \t\r]{0,64}\n"}.get(split_on, literal))


def with_known_line_ends(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, unless every line ends in a carriage return alone: all would be taken for one line."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if b"\n" in piece or size > LONG_BYTES:
            break
    if ends_lines_with_returns(b"".join(held)):
        raise DamagedError("its lines end in carriage returns alone. Convert them, as `mac2unix` does.")
    yield from held
    yield from pieces


def ends_lines_with_returns(head: bytes) -> bool:
    return b"\n" not in head and b"\r" in head.strip()


class TextFramer(Framer):
    """Finds the documents of a text file. One of over `LONG_BYTES` comes as several `Fragment` chunks."""

    def __init__(self, split_on: str | None) -> None:
        self._split_on = split_on
        self.takes_whole_file = split_on is None
        self._margin = 2 * len((split_on or "").encode()) + 4  # Where a separator may have begun.
        self._continued = False  # The buffer starts inside a long document.
        self._unfinished = False  # The frame ends inside one.

    def frame(self, data: bytes, newlines: Ints, final: bool) -> Frame:
        self._continued, self._unfinished = self._unfinished, False
        frame = self._documents(data, newlines, final)
        if len(frame.starts) or final:
            return frame
        if len(data) - frame.used > LONG_BYTES + self._margin:
            # Stop before a visible character, so that neither a line end nor a blank line is divided.
            end = len(data[: -self._margin].rstrip()) - 1
            for _ in range(3):
                if end > 0 and data[end] & 0xC0 == 0x80:  # Inside a character.
                    end -= 1
            if end > frame.used:
                self._unfinished = True
                return Frame(np.array([frame.used]), np.array([end]), end)
        self._unfinished = self._continued
        return frame

    def _documents(self, data: bytes, newlines: Ints, final: bool) -> Frame:
        if self._split_on is None:
            return Frame(np.array([0]), np.array([len(data)]), len(data)) if final else Frame(NONE, NONE, 0)
        if self._split_on == "line":
            return line_ranges(data, newlines, final)
        if self._split_on == "paragraph":
            return _paragraphs(data, line_ranges(data, newlines, final), final)
        separators = separator_pattern(self._split_on).finditer(data)
        bounds = [0, *(bound for match in separators for bound in match.span())]
        if final and data[bounds[-1] :].strip(b"\r\n"):  # A last separator, and its line end, open no document.
            bounds += [len(data), len(data)]
        return Frame(np.array(bounds[:-1:2], np.int64), np.array(bounds[1::2], np.int64), bounds[-1])

    def chunks(self, file: str, data: bytes, frame: Frame, lines: Ints) -> Iterable[ByteChunk]:
        starts, ends, view = frame.starts, frame.ends, memoryview(data)[: frame.used]
        if len(lines) and (self._continued or self._unfinished):
            last = not self._unfinished
            yield Fragment(files=[file], lines=lines[:1], data=view, starts=starts[:1], ends=ends[:1], last=last)
            starts, ends, lines = starts[1:], ends[1:], lines[1:]
        if len(lines):
            yield TextChunk(files=[file], lines=lines, data=view, starts=starts, ends=ends)

    def parser_state(self) -> dict[str, Any] | None:
        return None if self._unfinished else {}

    def finish(self, file: str, line: int) -> Iterable[Chunk]:
        if self._unfinished:
            start = np.zeros(1, np.int64)
            yield Fragment(files=[file], lines=start + line, data=b"", starts=start, ends=start, last=True)


def _paragraphs(data: bytes, lines: Frame, final: bool) -> Frame:
    """Runs of lines that are not blank."""
    blank = pc.ascii_is_space(between(data, np.append(lines.starts, lines.used))).to_numpy(zero_copy_only=False)
    edges = np.diff(np.concatenate([[True], blank, [True]]).astype(np.int8))
    starts, ends = lines.starts[edges[:-1] < 0], lines.ends[edges[1:] > 0]
    if not final and len(blank) and not blank[-1]:
        return Frame(starts[:-1], ends[:-1], int(starts[-1]))
    return Frame(starts, ends, lines.used)
