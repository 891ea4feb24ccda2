"""Accounts for the fields that neither we nor the template use: each is metadata, or an error.

Trainers have many names for one thing, so a field is judged by the words of its name and by the shape of its value.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from ..records.ledger import Ledger
from ..records.objects import BadRecord
from ..reports import METADATA
from .sample import Chat, Sample, regions_of
from .values import from_cell, is_empty

Holder = Literal["row", "message", "part"]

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
    _TOOLS: "tool|function",
    _IMAGES: "image|img",
    _MEDIA: "video|audio",
    _ANSWER: "answer|response|reply|replie|completion|output|solution|refusal|reasoning|thinking|thought|cot",
    _PROMPT: "system|prompt|instruction|input|question|query|context|history|document",
}
# With one of these words, a field only describes such a thing, as `prompt_id` and `num_tools` do.
_DESCRIBING = re.compile(
    r"\b(id|uid|uuid|idx|index|n|num|number|count|len|length|size|width|height|hash|score|rating|reward|quality"
    r"|model|generator|source|name|type|kind|category|split|lang|language|version|time|date|fingerprint"
    r"|choice|effort|mode|format|config)s?\b|(?<!loss )(?<!mask )\btokens$|\bturn$"
)
_NUMBERS = (int, float)
_BAD_LABELS = ("0", "bad", "no", "negative", "rejected", "undesirable")


@dataclass(frozen=True)
class Fields:
    """What is known of fields besides those that the layouts read."""

    ignored: frozenset[str] = frozenset()  # The user's `ignore_fields`.
    template_variables: frozenset[str] = frozenset()
    template_keys: frozenset[str] = frozenset()  # What the template looks up in a message.

    def without_ignored(self, values: Mapping[str, Any], ledger: Ledger) -> Mapping[str, Any]:
        if not self.ignored or self.ignored.isdisjoint(values):
            return values
        for name in self.ignored.intersection(values):
            if not is_empty(values[name]):
                note_metadata(name, ledger)
        return {name: value for name, value in values.items() if name not in self.ignored}

    def account(self, unused: Iterable[tuple[Any, Any]], holder: Holder, ledger: Ledger, sample: Sample = ()) -> None:
        """Note each unused field as metadata, or raise BadRecord. Text that `sample` has too is only a copy."""
        refused = {}
        for key, value in unused:
            if is_empty(value):
                continue
            name = str(key)
            if name not in self.ignored and (meaning := _meaning(name, from_cell(value), holder, sample)):
                refused[name[:60]] = meaning
            else:
                note_metadata(name, ledger)
        if holder == "row" and list(refused.values()) == [_IMAGES]:
            [name] = refused
            raise BadRecord(f"the row has an image in {name!r}. Pass image_key (--image-key). {ignoring(refused)}")
        if refused:
            found = "; ".join(f"{name!r}, which may hold {meaning}" for name, meaning in refused.items())
            raise BadRecord(f"a {holder} has fields that nothing would use: {found}. {ignoring(refused)}")


def ignoring(names: Iterable[str]) -> str:
    """The remedy for fields that cannot be honoured."""
    names = list(names)
    typed = repr(",".join(names))
    return f"To train as if that were not there, pass ignore_fields={names!r} (--ignore-fields {typed})."


def note_metadata(name: str, ledger: Ledger) -> None:
    ledger.counts[METADATA + name[:60]] += 1


@lru_cache(4096)
def _by_name(name: str) -> tuple[str | None, bool]:
    """What the name says that the field holds, and whether it only describes something."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)).lower()
    if _DESCRIBING.search(words):
        return None, True
    return next((meaning for meaning, known in _WORDS.items() if re.search(rf"\b({known})s?\b", words)), None), False


def _meaning(name: str, value: Any, holder: Holder, sample: Sample) -> str | None:
    """How the field could change what is trained. None for metadata."""
    meaning, describes = _by_name(name)
    if meaning is None and holder == "row":
        meaning = _by_shape(value)
        return None if meaning == _MESSAGES and _is_copy(value, sample) else meaning
    is_number = isinstance(value, _NUMBERS)
    if meaning in (_PAIR, _LOSS):
        return meaning
    if holder != "row" and is_number and (isinstance(value, bool) or (value in (0, 1) and not describes)):
        return _LOSS
    if meaning == _LABEL:
        is_harmless = value.lower() not in _BAD_LABELS if isinstance(value, str) else is_number and value == 1
        return None if is_harmless else meaning
    meaning = meaning or _by_shape(value)
    if meaning is None or is_number:
        return None
    if meaning in (_ANSWER, _PROMPT, _MESSAGES) and _is_copy(value, sample):
        return None
    return meaning


def _by_shape(value: Any) -> str | None:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return None
    if ("role" in first or "from" in first) and ("content" in first or "value" in first):
        return _MESSAGES
    if "function" in first or ("name" in first and first.keys() & {"parameters", "input_schema", "arguments"}):
        return _TOOLS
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
