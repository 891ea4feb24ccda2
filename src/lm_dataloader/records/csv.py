"""CSV and TSV with a header. A strict pattern finds the rows and their faults; Arrow splits the fields."""

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..errors import DataError
from ..util.ranges import Ints
from .chunk import NOT_UTF8, TEXT, ByteChunk, byte_ranges, column_named, missing_key
from .framing import NONE, Frame, Framer
from .skip_log import SkipLog

_QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'
_END = rb"(?:\r\n?|\n|\Z)"
_LF_END = rb"\r*+(?:\n|\Z)"
_HEADER = re.compile(rb"[\r\n]*+((?:" + _QUOTED + rb"|[^\r\n])++)" + _END)
_GOOD = 1  # The group of `_row_pattern` that holds a good row.


@dataclass(kw_only=True)
class CsvChunk(ByteChunk):
    """Rows of a CSV or TSV file, with the names from its header."""

    names: list[str]
    delimiter: str
    quoted: bool
    malformed: list[int]
    counted: bool  # If not, `malformed` is empty: Arrow counts each row's fields as it splits them.

    def column(self, key: str, kind: pa.DataType, skip_log: SkipLog) -> pa.Array:
        if kind != TEXT:
            raise DataError(f"{self.files[0]} holds text, so it needs a tokenizer (--tokenizer).")
        key = column_named(key, self.names)
        if self.names.count(key) != 1:
            problem = f"two columns are named {key!r}. Rename one."
            if key not in self.names:
                problem = missing_key(key, self.names, "column") + " The header must be the file's first line."
            skip_log.bad(self.files[0], 1, problem, count="damaged_files", is_wrong_key=True)
            return pa.nulls(len(self.lines), kind)
        return self._texts([self.names.index(key)], TEXT, skip_log)[0]

    def cells(self, names: list[str]) -> list[pa.Array]:
        """These columns as text, with a null for a cell that cannot be read."""
        return self._texts([self.names.index(name) for name in names], TEXT, SkipLog(skip_bad=True))

    def table(self, skip_log: SkipLog) -> pa.RecordBatch:
        """Every field as text: only the whole of a column shows whether it holds numbers."""
        names = [name or f"Unnamed: {number}" for number, name in enumerate(self.names)]  # As pandas has it.
        if repeated := [name for name in names if names.count(name) > 1]:
            raise DataError(f"{self.files[0]}, line 1: two columns are named {repeated[0]!r}. Rename one.")
        if any("\ufffd" in name for name in names):
            raise DataError(f"{self.files[0]}, line 1: {NOT_UTF8}")
        columns = self._texts(list(range(len(names))), pa.string(), skip_log)
        for number, column in enumerate(columns):  # Only an index, which comes first, has values and no name.
            if not self.names[number] and any(self.names[:number]) and pc.any(pc.not_equal(column, "")).as_py():
                raise DataError(
                    f"{self.files[0]}, line 1: column {number + 1} has no name. "
                    "The header must be the file's first line, so remove any title above it."
                )
        return pa.record_batch(columns, names).drop_null()

    def _texts(self, columns: list[int], kind: pa.DataType, skip_log: SkipLog) -> list[pa.Array]:
        data = pa.py_buffer(self.data)[self.starts[0] : self.ends[-1]]
        # Arrow would take a U+FEFF that starts the first row for a BOM, unless a newline is put before it.
        if not self.malformed and data[:3].to_pybytes() != codecs.BOM_UTF8:
            with suppress(pa.ArrowInvalid):  # A row has the wrong number of fields, or is not UTF-8.
                return self._fields(data, columns, kind)
        return [values.cast(kind) for values in self._checked_texts(columns, skip_log)]

    def _checked_texts(self, columns: list[int], skip_log: SkipLog) -> list[pa.Array]:
        rows, malformed = self.records(), self.malformed
        if not self.counted:
            pattern = _row_pattern(self.delimiter, len(self.names), self.quoted)
            found = map(pattern.match, rows.to_pylist())
            malformed = [number for number, row in enumerate(found) if not row or row.lastindex != _GOOD]
        good = np.ones(len(self.lines), bool)
        good[malformed] = False
        for record in malformed:
            self.bad(record, self._problem(rows[record].as_py()), skip_log)
        if not good.any():
            return [pa.nulls(len(good), TEXT)] * len(columns)
        nothing, newline = (pa.scalar(text, pa.large_binary()) for text in (b"", b"\n"))
        data = pc.binary_join_element_wise(newline, rows.filter(good), nothing).buffers()[2]
        places = pa.array(good.cumsum() - 1, mask=~good)
        return [
            self.decoded(values.take(places), skip_log) for values in self._fields(data, columns, pa.large_binary())
        ]

    def objects(self, skip_log: SkipLog) -> list[Any]:
        rows: list[Any] = [{} for _ in self.lines]
        for name in filter(None, self.names):
            problems = SkipLog(skip_log.skip_bad)
            for row, value in zip(rows, self.column(name, TEXT, problems).to_pylist(), strict=True):
                row[name] = value
            for entry in problems.skipped:  # A malformed row is bad in every column, but counts once.
                if entry not in skip_log.skipped:
                    skip_log.bad(*entry)
        return [None if None in row.values() else row for row in rows]

    def _problem(self, row: bytes) -> str:
        if b"\r" in (re.sub(_QUOTED, b"", row) if self.quoted else row).rstrip(b"\r"):
            return "the row has a carriage return that does not end its line. Remove it, or quote the field."
        problem = f"the row does not have the header's {len(self.names)} fields, divided by {self.delimiter!r}"
        if self.quoted:
            return f"{problem}, or a quote is misplaced. Fix it; if quotes are text, pass quoted=False (--no-quoted)."
        return f"{problem}. Fix it; if quotes enclose fields, pass quoted=True (--quoted)."

    def _fields(self, data: pa.Buffer, columns: list[int], kind: pa.DataType) -> list[pa.Array]:
        names = [str(number) for number in range(len(self.names))]
        wanted = {names[column]: kind for column in columns}
        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(use_threads=False, block_size=data.size + 1, column_names=names),
            pa.csv.ParseOptions(delimiter=self.delimiter, quote_char=self.quoted and '"', newlines_in_values=True),
            pa.csv.ConvertOptions(include_columns=list(wanted), column_types=wanted),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


@lru_cache
def _row_pattern(
    delimiter: str, fields: int, quoted: bool, strict: bool = False, returns_end_rows: bool = False
) -> re.Pattern[bytes]:
    """Matches a good row, a bad one, or one whose quote is still open. Strictly, only a quoted field has quotes."""
    end, line_ends = (_END, rb"\r\n") if returns_end_rows else (_LF_END, rb"\n")
    comma = re.escape(delimiter.encode())
    field = plain = b"[^" + comma + (b'"' if strict else b"") + rb"\r\n]*+"
    any_field, still_open = b"[^" + comma + line_ends + b"]*+", b"(?!)"
    if quoted:
        field = b"(?:" + _QUOTED + b'|(?!")' + plain + b")"
        any_field = b"(?:" + _QUOTED + b")?+" + any_field
        still_open = b"(?:" + field + comma + rb')*+"[^"]*+(?:""[^"]*+)*+\Z'
    good = b"%b(?:%b%b){%d}" % (field, comma, field, fields - 1)
    bad = b"%b(?:%b%b)*+" % (any_field, comma, any_field)
    return re.compile(rb"(?=[^\r\n])(?:(%b)%b|(?!%b)(%b)%b|(?s:(.++)))" % (good, end, still_open, bad, end))


class CsvFramer(Framer):
    """Finds the header and the rows of a CSV or TSV file. A quoted field may hold line ends."""

    def __init__(
        self,
        delimiter: str | None,
        quoted: bool | None,
        names: list[str] | None = None,
        returns_end_rows: bool | None = None,
    ) -> None:
        self._returns_end_rows = returns_end_rows  # Whether a carriage return alone ends a row. The first line tells.
        self._delimiter = delimiter or ""
        self._quoted = quoted
        self._names = names
        self._malformed: list[int] | None = None  # None where fields were not counted.

    def frame(self, data: bytes, newlines: Ints, final: bool) -> Frame:
        start = 0
        if self._names is None:
            header = _HEADER.match(data)
            if header is None or (header.end() == len(data) and not final):
                return Frame(NONE, NONE, 0)
            self._names, start = self._read_header(header[1].decode(errors="replace")), header.end()
        if self._returns_end_rows is None and (first_line := _HEADER.match(data)):
            self._returns_end_rows = re.compile(_LF_END).match(data, first_line.end(1)) is None
        if self._quoted is None and (data.startswith(b'"') or b'\t"' in data or b'\n"' in data):
            # Some writers of TSV quote fields and some never do. The first quotes show which this was.
            def faults(quoted: bool) -> int:
                return sum(row.lastindex != _GOOD for row in self._rows(data, start, final, quoted, strict=quoted)[0])

            self._quoted = faults(True) <= faults(False)
        if frame := self._tidy_rows(data, newlines[newlines >= start], start, final):
            self._malformed = None
            return frame
        rows, used = self._rows(data, start, final, bool(self._quoted))
        self._malformed = [number for number, row in enumerate(rows) if row.lastindex != _GOOD]
        starts, ends = np.array([row.span(row.lastindex or 0) for row in rows], np.int64).reshape(-1, 2).T
        return Frame(starts, ends, used)

    def _tidy_rows(self, data: bytes, newlines: Ints, start: int, final: bool) -> Frame | None:
        """The rows, found on whole arrays, if none is blank and their quotes only enclose fields."""
        chars = np.frombuffer(data, np.uint8)

        def places(char: str, end: int) -> Ints:
            return np.asarray(start + (chars[start:end] == ord(char)).nonzero()[0])

        quotes = places('"', len(data)) if self._quoted else NONE
        line_ends = newlines[quotes.searchsorted(newlines) & 1 == 0]
        if not len(line_ends) or (final and line_ends[-1] + 1 < len(data)):
            return None
        used = int(line_ends[-1]) + 1
        quotes = quotes[quotes < used]
        before, after = chars[quotes[::2][quotes[::2] > start] - 1], chars[quotes[1::2] + 1]
        starts, ends = np.append(start, line_ends[:-1] + 1), line_ends - (chars[line_ends - 1] == ord("\r"))
        if np.count_nonzero(chars[start:used] == ord("\r")) != (line_ends - ends).sum():  # Some end no row.
            returns = places("\r", used)
            if (chars[returns[quotes.searchsorted(returns) & 1 == 0] + 1] != ord("\n")).any():
                return None
        indented = chars[starts] <= ord(" ")
        tidy = (
            np.isin(np.append(before, after), list(f'{self._delimiter}"\r\n'.encode())).all()
            and (starts < ends).all()
            and not any(map(bytes.isspace, byte_ranges(data, starts[indented], ends[indented]).to_pylist()))
        )
        return Frame(starts, ends, used) if tidy else None

    def _rows(
        self, data: bytes, start: int, final: bool, quoted: bool, strict: bool = False
    ) -> tuple[list[re.Match[bytes]], int]:
        pattern = _row_pattern(self._delimiter, len(self._names or ()), quoted, strict, bool(self._returns_end_rows))
        rows = list(pattern.finditer(data, start))
        used = rows.pop().start() if rows and not final and rows[-1].end() == len(data) else len(data)
        return [row for row in rows if row.lastindex == _GOOD or row[0].strip()], used  # Blank lines are no rows.

    def _read_header(self, header: str) -> list[str]:
        bare = re.sub(_QUOTED.decode(), "", header)
        self._delimiter = self._delimiter or max(",;\t|", key=bare.count)
        if self._quoted is None and self._delimiter != "\t":
            self._quoted = True
        comma = re.escape(self._delimiter)
        names = re.findall(f"{comma}({_QUOTED.decode()}(?={comma}|$)|[^{comma}]*)", self._delimiter + header)
        return [name[1:-1].replace('""', '"') if re.fullmatch(_QUOTED.decode(), name) else name for name in names]

    def parser_state(self) -> dict[str, Any]:
        return {
            "delimiter": self._delimiter,
            "quoted": self._quoted,
            "names": self._names,
            "returns_end_rows": self._returns_end_rows,
        }

    def chunks(self, file: str, data: bytes, frame: Frame, lines: Ints) -> Iterable[ByteChunk]:
        if self._names is not None and len(lines):
            yield CsvChunk(
                files=[file],
                lines=lines,
                data=data,
                starts=frame.starts,
                ends=frame.ends,
                names=self._names,
                delimiter=self._delimiter,
                quoted=bool(self._quoted),
                malformed=self._malformed or [],
                counted=self._malformed is not None,
            )
