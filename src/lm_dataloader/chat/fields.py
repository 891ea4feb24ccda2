"""Accounts for the fields that neither we nor the template use: each is metadata, or an error.

Trainers have many names for one thing, so a field is judged by the words of its name and by the shape of its value.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ..records.objects import BadRecord
from ..records.skip_log import SkipLog
from ..util.reports import METADATA
from .sample import Chat, Sample, regions_of
from .values import from_cell, is_empty

Holder = Literal["row", "message", "part", "call"]

_PAIR = "one side of a preference pair"
_LOSS = "a say in what is trained (a message's 'train' or 'weight' is honoured)"
_LABEL = "a verdict on the reply"
_TOOLS = "tools or calls (a chat's 'tools' and a reply's 'tool_calls' are read)"
_IMAGES = "images"
_MEDIA = "video or audio"
_ANSWER = "another answer, or reasoning"
_PROMPT = "more of the prompt"
_MESSAGES = "other messages"
# What a field may hold, by a word of its name in the singular. The first match counts.
_WORDS = {
    _PAIR: "chosen|reject|rejected|preferred|dispreferred|negative",
    _LOSS: "loss|mask|masked|weight|train|training|trainable|trained|learn|supervised?|skip|ignored?|excluded?",
    _LABEL: "label|kto|desirable",
    _TOOLS: "tool|function|api|plugin",
    _IMAGES: "image|img",
    _MEDIA: "video|audio",
    _ANSWER: "answer|response|reply|replie|completion|output|solution|refusal|reasoning|thinking|thought|cot"
    "|target|candidate|alternative|generation|choices|rationale",
    _PROMPT: "system|prompt|preamble|instruction|input|question|query|context|history|document",
}
# With one of these words, a field only describes such a thing, as `prompt_id` and `num_tools` do.
_DESCRIBING = re.compile(
    r"\b(id|uid|uuid|identifier|idx|index|n|num|number|count|counter|len|length|size|width|height|hash|score|rating"
    r"|reward|quality|model|generator|source|name|type|kind|category|split|lang|language|version|time|date|fingerprint"
    r"|signature|choice|effort|mode|format|formatting|config|temperature|top p)s?\b|\btokens$|\bturn$"
)
# Beside a word for the loss, these say where it falls, as in `mask_idx` and `train_turn`.
_SELECTING = re.compile(r"\b(idx|index|ids|n|num|len|length|type|kind|mode|config|turn|tokens)s?\b")
# Logs of chats remark on each message. With these values, a remark holds nothing against it.
_REMARKS = {"redacted": (False, True), "toxic": (False,), "flagged": (False,), "is_error": (False,)}
_SWITCHES = {"yes": True, "no": False, "on": True, "off": False, "1": 1, "0": 0}
_SCHEMA_KEYS = frozenset(("parameters", "input_schema", "inputSchema", "arguments"))
_NUMBERS = (int, float)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_BAD_LABELS = ("bad", "negative", "rejected", "undesirable")


class _FieldName(NamedTuple):
    """What a field's name says of it."""

    meaning: str | None
    describes: bool = False  # Whether a number in it is a measure, and so no flag.


@dataclass(frozen=True)
class KnownFields:
    """What is known of fields besides those that the layouts read."""

    ignored: frozenset[str] = frozenset()  # The user's `ignore_fields`.
    kept: frozenset[str] = frozenset()  # The user's `columns`: metadata, unless a layout reads them.
    template_variables: frozenset[str] = frozenset()
    template_keys: frozenset[str] = frozenset()  # What the template looks up in a message.
    remedy: str = ""  # For a reader that has no `ignore_fields`.
    reads_pairs: bool = False
    lacks_prompt_key: bool = False  # For pairs. To ignore their prompt's field would train them with no prompt.

    def without_ignored(self, values: Mapping[str, Any], skip_log: SkipLog) -> Mapping[str, Any]:
        if not self.ignored or self.ignored.isdisjoint(values):
            return values
        for name in self.ignored.intersection(values):
            if not is_empty(values[name]):
                note_metadata(name, skip_log)
        return {name: value for name, value in values.items() if name not in self.ignored}

    def is_metadata(self, name: str) -> bool:
        """Whether an unused field of a row is metadata whatever number, flag or text it holds, JSON text aside."""
        return name in self.ignored or name in self.kept or _by_name(name).meaning is None

    def _without_kept(self, name: str, value: Any) -> Any:
        if name in self.kept:
            return None
        if not (isinstance(value, Mapping) and any(one.startswith(f"{name}.") for one in self.kept)):
            return value
        inner = {key: self._without_kept(f"{name}.{key}", one) for key, one in value.items()}
        return {key: one for key, one in inner.items() if one is not None} or None

    def account(
        self, unused: Iterable[tuple[Any, Any]], holder: Holder, skip_log: SkipLog, sample: Sample = ()
    ) -> None:
        """Note each unused field as metadata, or raise BadRecord. Text that `sample` has too is only a copy."""
        refused = {}
        for key, value in unused:
            if is_empty(value):
                continue
            name = str(key)
            if self.kept and holder == "row":
                value = self._without_kept(name, value)
            if (
                name not in self.ignored
                and not is_empty(value)
                and (meaning := meaning_of(name, value, holder, sample))
            ):
                refused[name[:60]] = meaning
            else:
                note_metadata(name, skip_log)
        if not refused:
            return
        if holder == "row" and list(refused.values()) == [_IMAGES] and not self.remedy:
            [name] = refused
            raise BadRecord(f"the row has an image in {name!r}. Pass image_key (--image-key). {ignoring(refused)}")
        found = "; ".join(f"{name!r}, which may hold {meaning}" for name, meaning in refused.items())
        remedy = self.remedy or ignoring(refused)
        if holder == "row" and _PAIR in refused.values() and not (self.remedy or self.reads_pairs):
            remedy = f"For pairs, pass chosen_key and rejected_key (--chosen-key, --rejected-key). {remedy}"
        if holder == "row" and self.lacks_prompt_key and not {_PROMPT, _MESSAGES}.isdisjoint(refused.values()):
            remedy = f"Name the field that holds the prompt with prompt_key (--prompt-key). {remedy}"
        if _LABEL in refused.values():
            remedy = f"Leave out the records that it marks as bad, or their replies are trained too. {remedy}"
        raise BadRecord(f"a {holder} has fields that nothing would use: {found}. {remedy}")


def unused_fields(values: Mapping[str, Any], used: frozenset[str], path: str = "") -> Iterator[tuple[str, Any]]:
    """With those beside a nested key, such as `input.tools` beside `input.messages`."""
    for key, value in values.items():
        name = f"{path}{key}" if path else key
        if name in used:
            continue
        if isinstance(value, dict) and any(one.startswith(f"{name}.") for one in used):
            yield from unused_fields(value, used, f"{name}.")
        else:
            yield name, value


def ignoring(names: Iterable[str]) -> str:
    """The remedy for fields that cannot be honoured."""
    names = list(names)
    typed = repr(",".join(names))
    return f"To train as if that were not there, pass ignore_fields={names!r} (--ignore-fields {typed})."


def note_metadata(name: str, skip_log: SkipLog) -> None:
    skip_log.counts[METADATA + name[:60]] += 1


@lru_cache(4096)
def _by_name(name: str) -> _FieldName:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)).lower()
    if not _DESCRIBING.search(words):
        return _FieldName(_by_words(words))
    if _by_words(words) == _LOSS and _SELECTING.search(words):
        return _FieldName(_LOSS)
    # The last word says what a thing is: `model_response` is a response, and `response_model` a model.
    return _FieldName(_by_words(words.rpartition(" ")[2]), describes=True)


def _by_words(words: str) -> str | None:
    return next((meaning for meaning, known in _WORDS.items() if re.search(rf"\b({known})s?\b", words)), None)


def meaning_of(name: str, value: Any, holder: Holder, sample: Sample = ()) -> str | None:
    """How a field that is not empty could change what is trained. None for metadata."""
    meaning = _by_name(name).meaning
    if meaning is None and holder == "row" and type(value) is str and value[0] not in "[{":
        return None  # The usual case, such as an id.
    value = from_cell(value)
    if isinstance(value, str):
        if meaning == _PAIR and _by_name(name).describes and _NUMBER.fullmatch(value):
            return None  # CSV has only text, even for `score_chosen`.
        value = _SWITCHES.get(value.lower(), value)
    if isinstance(value, _NUMBERS):
        return _of_number(name, value, holder)
    if meaning == _LABEL and isinstance(value, str):
        return meaning if value.lower() in _BAD_LABELS else None
    if meaning is None and holder != "row" and name in ("text", "value", "content"):
        meaning = _ANSWER  # The message's own text is under another of these names.
    if meaning in (_ANSWER, _PROMPT):
        return None if _is_copy(value, sample) else meaning
    return meaning or _within(value, holder, sample)


def _of_number(name: str, value: float, holder: Holder) -> str | None:
    meaning, describes = _by_name(name)
    if value in _REMARKS.get(name, ()):
        return None
    if meaning == _LOSS or (meaning == _PAIR and not describes):
        return meaning
    if holder != "row" and (isinstance(value, bool) or (0 <= value <= 1 and not describes)):
        return _LOSS
    return meaning if meaning == _LABEL and value != 1 and not describes else None


def _within(value: Any, holder: Holder, sample: Sample) -> str | None:
    """Messages, tools, flags and rejected replies count at any depth. A list is judged by its first item."""
    first = from_cell(value[0]) if isinstance(value, list) and value else value
    if isinstance(first, list):
        return _within(first, holder, sample)
    if not isinstance(first, dict):
        return None
    if ("role" in first or "from" in first) and ("content" in first or "value" in first):
        return None if _is_copy(value, sample) else _MESSAGES
    if isinstance(first.get("function"), dict) or ("name" in first and not _SCHEMA_KEYS.isdisjoint(first)):
        return _TOOLS
    for key, cell in first.items():
        if is_empty(cell):
            continue
        meaning, inner = _by_name(str(key)).meaning, from_cell(cell)
        if meaning == _LOSS or (holder != "row" and isinstance(inner, bool) and _of_number(str(key), inner, holder)):
            return _LOSS
        if meaning == _PAIR and not isinstance(inner, _NUMBERS):
            return meaning
        if isinstance(inner, list | dict) and (
            found := meaning if meaning == _TOOLS else _within(inner, holder, sample)
        ):
            return found
    return None


def _is_copy(value: Any, sample: Sample) -> bool:
    """Many datasets keep the prompt, the answer or the messages a second time."""
    if isinstance(value, list):
        return all(_is_copy(item, sample) for item in value)
    if isinstance(value, dict):
        value = value.get("content") or value.get("value")
    if not isinstance(value, str):
        return False
    texts = [region.text for region in regions_of(sample)]
    if isinstance(sample, Chat):
        texts += [turn.fields.get("reasoning_content", "") for turn in sample.turns]
    return any(value.strip() in text for text in texts)
