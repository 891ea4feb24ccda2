"""A chunk is some whole records, not yet parsed: cheap to cut from a file in order, and parsed on any thread."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from ..util.ranges import Ints
from .skip_log import SkipLog
from .values import Block

CHUNK_BYTES = 2 * 2**20
MAX_RECORD_BYTES = 2**30

TEXT = pa.large_string()
IDS = pa.large_list(pa.int64())
NOT_UTF8 = "the text is not valid UTF-8. Pass the file's encoding (--encoding cp1252, for one)."
# How a problem begins when a record lacks the key that the user chose, or has something else under it.
_ABOUT_A_KEY = re.compile(r"there is no key '(?P<missing>.+?)'[;,] |'(?P<mistyped>.+?)' holds ")


class SeekPoint(NamedTuple):
    """A place from which a file can be read again, as plain data."""

    offset: int  # In bytes, as `ByteChunk.shifts` counts them; in Parquet and Arrow files, in groups of rows.
    line: int
    parser_state: dict[str, Any]  # What the start of the file told of its layout.


@dataclass(kw_only=True)
class Chunk(ABC):
    """Some whole records, with the file and the line that each came from."""

    files: list[str]
    lines: Ints  # Where each record starts, from 1.
    file_numbers: Ints | None = None  # Each record's place in `files`, where there are several.
    seek_point: SeekPoint | None = None  # Where the chunk starts, if reading can start there.
    unit: ClassVar[str] = "line"

    @abstractmethod
    def column(self, key: str, kind: pa.DataType, skip_log: SkipLog) -> pa.Array:
        """Each record's `key`, as TEXT or IDS: empty for a null, and null for a bad record that was skipped."""

    def objects(self, skip_log: SkipLog) -> list[Any]:
        """Each record as Python objects with all of its fields, and None for a bad record that was skipped."""
        return [None if text is None else {"text": text} for text in self.column("text", TEXT, skip_log).to_pylist()]

    def table(self, skip_log: SkipLog) -> pa.RecordBatch:
        """Every field of the good records."""
        return pa.record_batch({"text": self.column("text", TEXT, skip_log).drop_null().cast(pa.string())})

    def block(self, skip_log: SkipLog) -> Block:
        """The good records, each with its own keys and types whatever its neighbours have."""
        return self.table(skip_log)

    def file_of(self, record: int) -> str:
        return self.files[0 if self.file_numbers is None else self.file_numbers[record]]

    def bad(self, record: int, problem: str, skip_log: SkipLog) -> None:
        """Report a record that cannot be used."""
        is_wrong_key = not skip_log.skip_bad and self._is_wrong_key(record, problem)
        skip_log.bad(self.file_of(record), int(self.lines[record]), problem, unit=self.unit, is_wrong_key=is_wrong_key)

    def _is_wrong_key(self, record: int, problem: str) -> bool:
        """Whether the problem is with a key, and no record here has anything better under that key."""
        if not (match := _ABOUT_A_KEY.match(problem)):
            return False
        if len(self.lines) == 1:  # It has no neighbours to compare with, but those before it may have been good.
            return bool(self.lines[record] == 1)
        key = match["missing"] or match["mistyped"]
        types = {_type_under(key, one) for one in self.objects(SkipLog(skip_bad=True))}
        if match["mistyped"]:  # Records that lack the key fail too.
            types.discard(None)
        return len(types - {type(None)}) == 1

    def decoded(self, values: pa.Array, skip_log: SkipLog) -> pa.Array:
        """Binary values as text."""
        try:
            return values.cast(TEXT)
        except pa.ArrowInvalid:
            return pa.array(
                [self._decode(record, data, skip_log) for record, data in enumerate(values.to_pylist())], TEXT
            )

    def _decode(self, record: int, data: bytes | None, skip_log: SkipLog) -> str | None:
        try:
            return None if data is None else data.decode()
        except UnicodeDecodeError as error:
            return self.undecodable(record, error, skip_log)

    def undecodable(self, record: int, error: UnicodeDecodeError, skip_log: SkipLog) -> str | None:
        self.bad(record, NOT_UTF8, skip_log)
        return None


def _type_under(key: str, record: object) -> type | None:
    """The type of a record's value for a dotted `key`, or None if it has no such key."""
    value = record
    for name in [key] if isinstance(record, Mapping) and key in record else key.split("."):
        if not isinstance(value, Mapping):
            break
        if name not in value:
            return None
        value = value[name]
    return type(value)


@dataclass(kw_only=True)
class Fault(Chunk):
    """Stands where the rest of a file could not be read, so that it is reported in its turn."""

    problem: str
    line: int
    line_unit: str = "line"

    @classmethod
    def at(cls, file: str, line: int, problem: str, unit: str = "line") -> Self:
        return cls(files=[file], lines=np.empty(0, np.int64), problem=problem, line=line, line_unit=unit)

    def column(self, key: str, kind: pa.DataType, skip_log: SkipLog) -> pa.Array:
        skip_log.bad(self.files[0], self.line, self.problem, count="damaged_files", unit=self.line_unit)
        return pa.array([], kind)


@dataclass(kw_only=True)
class ByteChunk(Chunk):
    """Records that are ranges of a buffer."""

    data: bytes | memoryview
    starts: Ints
    ends: Ints
    shifts: Ints | int = 0  # From places in `data` to places in the file, once decompressed and in UTF-8.

    def records(self) -> pa.Array:
        return byte_ranges(self.data, self.starts, self.ends)

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self:
        """Chunks of one file each as a single chunk, so that tiny files are parsed many at a time."""
        counts = [len(chunk.lines) for chunk in chunks]
        shifts = np.repeat(np.cumsum([0] + [len(chunk.data) + 1 for chunk in chunks[:-1]]), counts)
        return replace(
            chunks[0],
            files=[chunk.files[0] for chunk in chunks],
            file_numbers=np.repeat(np.arange(len(chunks)), counts),
            lines=np.concatenate([chunk.lines for chunk in chunks]),
            data=b"\n".join(chunk.data for chunk in chunks),
            starts=np.concatenate([chunk.starts for chunk in chunks]) + shifts,
            ends=np.concatenate([chunk.ends for chunk in chunks]) + shifts,
            shifts=np.concatenate([np.full(len(chunk.lines), chunk.shifts) for chunk in chunks]) - shifts,
        )


def between(data: bytes | memoryview, offsets: Ints, kind: pa.DataType = TEXT) -> pa.Array:
    """The pieces of `data` between neighbouring offsets, uncopied and unchecked."""
    return pa.Array.from_buffers(kind, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def byte_ranges(data: bytes | memoryview, starts: Ints, ends: Ints) -> pa.Array:
    """Ascending ranges of `data`, as a binary array."""
    offsets = np.concatenate([np.stack([starts, ends], 1).ravel(), [len(data)]]).astype(np.int64)
    return between(data, offsets, pa.large_binary()).take(pa.array(np.arange(0, len(offsets) - 1, 2)))


def column_named(key: str, names: Sequence[str]) -> str:
    """`key`, or the one column that differs from it only as typed headers do: in case, or in spaces around it."""
    alike = [name for name in names if name.strip().casefold() == key.casefold()]
    return alike[0] if len(alike) == 1 else key


def missing_key(key: str, keys: Sequence[str], noun: str = "key") -> str:
    shown = ", ".join(repr(name[:60]) for name in keys[:30]) + (", ..." if len(keys) > 30 else "")
    remedy = "Text needs a tokenizer (--tokenizer)." if key == "input_ids" else "Choose one with json_key (--json-key)."
    if {"chosen", "rejected"} <= (tops := {name.partition(".")[0] for name in keys}):
        remedy += f" {pairs_remedy(tops)}"
    elif chats := {name for name in keys if name.partition(".")[0] in ("messages", "conversations", "instruction")}:
        remedy += f" To fine-tune, pass messages_key={min(chats).partition('.')[0]!r} (--messages-key)."
    elif {"prompt", "completion"} <= set(keys):
        remedy += " To fine-tune, pass prompt_key and completion_key (--prompt-key, --completion-key)."
    return f"there is no {noun} {key!r}; the {noun}s are: {shown or 'none'}. {remedy}"


def pairs_remedy(keys: Collection[str]) -> str:
    """What to write for records with these keys, among which are "chosen" and "rejected"."""
    options = {"chosen_key": "chosen", "rejected_key": "rejected"}
    if prompts := [key for key in ("prompt", "question", "conversations", "instruction", "messages") if key in keys]:
        options["prompt_key" if prompts[0] in ("prompt", "question") else "messages_key"] = prompts[0]
    keywords = ", ".join(f"{name}={key!r}" for name, key in options.items())
    flags = " ".join(f"--{name.replace('_', '-')} {key}" for name, key in options.items())
    return f"For preference pairs, pass {keywords} ({flags})."


def wrong_type(key: str, found: object, kind: pa.DataType) -> str:
    wanted = "text" if kind == TEXT else "a list of token ids"
    if key == "input_ids" and "str" in str(found):
        return f"{key!r} holds {found}, not {wanted}. Text needs a tokenizer (--tokenizer)."
    return f"{key!r} holds {found}, not {wanted}. Fix the value, or choose another key with json_key (--json-key)."
