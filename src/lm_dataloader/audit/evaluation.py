"""Reads the texts of evaluation records."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import NamedTuple

from ..errors import DataError
from ..records.chunk import Chunk
from ..records.csv import CsvChunk
from ..records.files import find_files
from ..records.options import Reading
from ..records.read import Reader
from ..records.skip_log import SkipLog
from ..storage.urls import StorageOptions
from .letters import letters_of

_LIST_INDEX = re.compile(r"\[\d+\]")
_ANSWER_NAME = re.compile(
    r"answer|choice|option|ending|target|label|solution|distractor|completion|output|response|title|licen[cs]e"
    r"|^[a-j]$|^op[a-j]$|^sol\d$",
    re.IGNORECASE,
)
_QUESTION_NAME = re.compile(r"question|prompt|turn|quer[yi]|problem|instruction", re.IGNORECASE)
_LABEL = re.compile(r"(?<![a-z])[a-j]$|(?<=^op)[a-j]$|\d$", re.IGNORECASE)  # As in "B", "option_b" and "ending1".
_SHORT_QUESTION_LETTERS = 80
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
    is_joined: bool = False  # A short question with its answers. It serves where its record has nothing better.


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
        is_new_file = not evaluation.records or evaluation.records[-1].file != chunk.files[0]
        for place, value in _records_in(chunk, is_new_file, fields):
            record, strings = len(evaluation.records), list(_strings(value, ""))
            evaluation.records.append(place)
            evaluation.first_copies.append(first_with.setdefault(tuple(text for _, text in strings), record))
            names.update(_name_of(path) for path, _ in strings)
            if evaluation.first_copies[-1] == record:
                evaluation.texts += _texts_of(record, strings, fields)
    evaluation.passed_over += reader.strays
    for wanted in fields or ():
        if not any(_is_under(name, wanted) for name in names):
            known = ", ".join(map(repr, sorted(names)[:30])) or "none"
            raise DataError(f"No evaluation record has text in {wanted!r}. The text fields are: {known}.")
    return evaluation


def _records_in(chunk: Chunk, is_new_file: bool, fields: Sequence[str] | None) -> Iterator[tuple[Record, object]]:
    values: list[object]
    if isinstance(chunk, CsvChunk) and _is_a_row(chunk.names, fields):
        if is_new_file:
            yield Record(chunk.files[0], 1), _named_cells(chunk.names)
        numbered = replace(chunk, names=[str(number) for number in range(len(chunk.names))])
        values = [_named_cells(list(row.values())) for row in numbered.objects(SkipLog(skip_bad=False))]
    else:
        values = chunk.objects(SkipLog(skip_bad=False))
    for number, value in enumerate(values):
        yield Record(chunk.file_of(number), int(chunk.lines[number])), value


def _is_a_row(names: list[str], fields: Sequence[str] | None) -> bool:
    """Whether a CSV file has no header, as MMLU's have none. Then its first line has a sentence."""
    has_sentence = any(len(name.split()) > 3 or name.endswith(("?", ":", "\uff1f")) for name in names)
    return has_sentence and not set(names) & set(fields or ())


def _named_cells(cells: list[str]) -> dict[str, object]:
    """A row with no header: its first cell with a space is the question, and a last letter is the right choice."""
    first = next((number for number, cell in enumerate(cells) if " " in cell), 0)
    rest = cells[first + 1 :]
    if rest and re.fullmatch("[A-J]", rest[-1]):
        rest.pop()
    return {"labels": cells[:first], "question": cells[first], "choices": rest}


def _texts_of(record: int, strings: list[tuple[str, str]], fields: Sequence[str] | None) -> list[Text]:
    if fields:
        chosen = [(path, text) for path, text in strings if any(_is_under(_name_of(path), one) for one in fields)]
        texts = [Text(record, path, text, _is_answer(path)) for path, text in chosen]
        if all(text.is_answer for text in texts):  # Then these are what the user is after, whatever their names.
            return [text._replace(is_answer=False) for text in texts]
    else:
        texts = [Text(record, path, text, _is_answer(path)) for path, text in strings]
    kept = [text for text in texts if fields or not _URL_OR_ID.fullmatch(text.text)]
    question = max((text for text in kept if not text.is_answer), key=lambda text: len(text.text), default=None)
    if question is None or len(letters_of(question.text[: 4 * _SHORT_QUESTION_LETTERS])) > _SHORT_QUESTION_LETTERS:
        return kept
    sequels = _sequels([text for text in texts if text.is_answer])
    return kept + [question._replace(text=f"{question.text} {sequel}", is_joined=True) for sequel in sequels]


def _is_answer(path: str) -> bool:
    return bool(_ANSWER_NAME.search(path)) or (path.endswith("]") and not _QUESTION_NAME.search(path))


def _sequels(answers: list[Text]) -> Iterator[str]:
    """The usual ways in which a page goes on after a question."""
    lists: dict[str, list[str]] = {}
    for answer in answers:
        lists.setdefault(_LABEL.sub("", _name_of(answer.field)), []).append(answer.text)
    for texts in lists.values():
        if len(texts) > 1:
            yield " ".join(texts)
            for labels in (ascii_uppercase, range(1, len(texts) + 1)):
                yield " ".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False))
        for text in texts:
            if len(text) > 1:  # Not the label of the right choice.
                yield from (text, f"A: {text}", f"Answer: {text}")


def _name_of(path: str) -> str:
    return _LIST_INDEX.sub("", path)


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
