"""Reads the texts of evaluation records."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import DataError
from ..records.files import find_files
from ..records.options import Reading
from ..records.read import Reader
from ..records.skip_log import SkipLog
from ..storage.urls import StorageOptions

_LIST_INDEX = re.compile(r"\[\d+\]")
_ANSWER_NAME = re.compile(
    r"answer|choice|option|ending|target|label|solution|distractor|completion|output|response|title|licen[cs]e"
    r"|^[a-j]$|^op[a-j]$|^sol\d$|\]$",
    re.IGNORECASE,
)
_URL_OR_ID = re.compile(r"[!-~]*")


class Record(NamedTuple):
    """Where an evaluation record is."""

    file: str
    line: int


class Text(NamedTuple):
    """One string of an evaluation record."""

    record: int  # Its place in `Evaluation.records`.
    field: str  # As in `choices[2].text`.
    text: str
    is_answer: bool  # By its field's name, or as an item of a list. A short answer says nothing of a document.


@dataclass
class Evaluation:
    """Evaluation records and their texts. A record that equals an earlier one has no texts of its own."""

    records: list[Record] = field(default_factory=list)
    first_copies: list[int] = field(default_factory=list)  # For each record, the first with the same strings.
    texts: list[Text] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # Files that are not data, such as a README.


def read_evaluation(
    paths: Sequence[str | os.PathLike[str]],
    fields: Sequence[str] | None,
    reading: Reading,
    storage_options: StorageOptions,
) -> Evaluation:
    """The strings in or under `fields`, or else all but the likes of URLs and ids."""
    # Without `named`, files of several splits may be mixed. All of a benchmark's are worth searching for.
    found = [find_files([path], reading.file_format, storage_options, named=False) for path in paths]
    files = list({file.path: file for some, _ in found for file in some}.values())
    strays = [stray for _, some in found for stray in some]
    evaluation = Evaluation(passed_over=strays)
    first_with: dict[tuple[str, ...], int] = {}
    names: set[str] = set()
    reader = Reader(files, reading, None)
    for chunk in reader:
        for number, value in enumerate(chunk.objects(SkipLog(skip_bad=False))):
            record, strings = len(evaluation.records), list(_strings(value, ""))
            evaluation.records.append(Record(chunk.file_of(number), int(chunk.lines[number])))
            evaluation.first_copies.append(first_with.setdefault(tuple(text for _, text in strings), record))
            for path, text in strings:
                name = _LIST_INDEX.sub("", path)
                names.add(name)
                is_wanted = any(_is_under(name, one) for one in fields) if fields else not _URL_OR_ID.fullmatch(text)
                if is_wanted and evaluation.first_copies[-1] == record:
                    is_answer = not fields and _ANSWER_NAME.search(path) is not None
                    evaluation.texts.append(Text(record, path, text, is_answer))
    evaluation.passed_over += reader.strays
    for wanted in fields or ():
        if not any(_is_under(name, wanted) for name in names):
            known = ", ".join(map(repr, sorted(names)[:30])) or "none"
            raise DataError(f"No evaluation record has text in {wanted!r}. The text fields are: {known}.")
    return evaluation


def _is_under(name: str, wanted: str) -> bool:
    return name == wanted or name.startswith(f"{wanted}.")


def _strings(value: object, path: str) -> Iterator[tuple[str, str]]:
    """Each string in a record, with the way to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _strings(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list | tuple):
        for number, inner in enumerate(value):
            yield from _strings(inner, f"{path}[{number}]")
