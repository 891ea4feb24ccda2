"""The records under one key of a file that is a single JSON object, as SQuAD's are under "data"."""

import json
from collections.abc import Iterator
from typing import Any

from ..storage.compression import DamagedError
from . import chunk
from .chunk import NOT_UTF8, Chunk
from .framing import cut, to_utf8
from .json import JsonFramer


def field_chunks(file: str, pieces: Iterator[bytes], encoding: str, field: str) -> Iterator[Chunk]:
    """Reads the whole file first. A chunk's lines are the numbers of its records."""
    whole = _parsed(pieces, encoding)
    if not isinstance(whole, dict):
        raise DamagedError("field needs a file that is one JSON object. Leave field out.")
    if field not in whole:
        raise DamagedError(f"there is no field {field!r}. The file has {', '.join(map(repr, list(whole)[:20]))}.")
    lines = (json.dumps(record).encode() + b"\n" for record in _records(whole[field], field))
    for part in cut(file, lines, "utf-8", JsonFramer("lines")):
        part.seek_point = None  # Its offsets are not those of the file.
        yield part


def _parsed(pieces: Iterator[bytes], encoding: str) -> Any:
    data = bytearray()
    for piece in to_utf8(pieces, encoding)[0]:
        data += piece
        if len(data) > chunk.MAX_RECORD_BYTES:
            raise DamagedError("field reads files of up to 1 GiB. Write the records as JSON Lines.")
    try:
        return json.loads(data.decode())
    except UnicodeDecodeError:
        raise DamagedError(NOT_UTF8) from None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"field needs a file that is one JSON object ({error}). Fix it, or leave it out.") from None


def _records(value: Any, field: str) -> list[Any]:
    """A list of records, a list of texts, or an object of columns."""
    if isinstance(value, list):
        return [{"text": text} for text in value] if all(isinstance(text, str) for text in value) else value
    has_columns = isinstance(value, dict) and all(isinstance(column, list) for column in value.values())
    if has_columns and len(set(map(len, value.values()))) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    raise DamagedError(f"the field {field!r} holds neither a list nor columns of one length. Choose another.")
