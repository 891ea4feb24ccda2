"""Records to samples: prompt and completion, `messages`, ShareGPT and Alpaca."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..records.ledger import Ledger
from ..records.objects import REPEATED, BadRecord, MissingField, find_field, mended
from .sample import ASSISTANT, Chat, Image, Region, Sample, Turn, untrained, with_regions

_ROLES = {name: name for name in ("system", "developer", "user", ASSISTANT, "tool", "ipython", "environment")}
_ROLES |= {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), ASSISTANT)
_OWN_KEYS = frozenset(("role", "from", "content", "value", "weight", "loss_weight", "train", "masked"))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MAX_WEIGHT = 1e30  # Within float32.


@dataclass(frozen=True)
class Layout:
    """Where a record keeps its sample, and which turns to train on."""

    messages_key: str | None
    prompt_key: str | None
    completion_key: str | None
    train_on: str
    templated: bool  # Whether a prompt and completion that are plain strings become a chat.

    def __call__(self, record: Any, ledger: Ledger) -> Sample:
        if isinstance(record, list) and self.messages_key:
            record = {self.messages_key: record}
        return with_row_weight(self._sample(_mapping(record), ledger), record)

    def _sample(self, record: Mapping[str, Any], ledger: Ledger) -> Sample:
        prompt_weight = float(self.train_on == "all")
        if self.messages_key == "instruction":
            messages = _history(record) + _exchange(*self._pair(record, "instruction", "output", ledger))
        elif self.messages_key:
            messages = listed(_field(record, self.messages_key, "messages_key"), self.messages_key)
        else:
            prompt, completion = self._pair(record, str(self.prompt_key), str(self.completion_key), ledger)
            if isinstance(prompt, str) and isinstance(completion, str) and not self.templated:
                if record.get("system") or _history(record):
                    raise BadRecord(
                        "the row has a 'system' or a 'history', which only a chat can hold. Pass chat_template"
                        " (--chat-template), such as 'default', or remove the field."
                    )
                return [Region(prompt, prompt_weight), Region(completion, 1.0)] if completion else []
            messages = _history(record) + _exchange(prompt, completion, prompt_weight)
        turns = [_turn(message, prompt_weight, ledger) for message in messages]
        if turns and (system := record.get("system")):
            first = _turn({"role": "system", "content": system}, prompt_weight, ledger)
            if turns[0].role != "system":
                turns.insert(0, first)
            elif [region.text for region in turns[0].regions] != [region.text for region in first.regions]:
                ledger.counts["system_fields_replaced_by_a_system_message"] += 1
        if self.train_on == "last":
            turns = _only_last(turns)
        return Chat(turns, _variables(record, ledger), prompt_weight)

    def _pair(self, record: Mapping[str, Any], prompt_key: str, completion_key: str, ledger: Ledger) -> tuple[Any, Any]:
        prompt = _text_or_messages(record, prompt_key, "prompt_key", ledger)
        if prompt_key == "instruction" and record.get("input") and isinstance(prompt, str):  # Alpaca's second half.
            prompt = "\n\n".join(filter(None, [prompt, _text(record["input"], "'input'", ledger)]))
        return prompt, _text_or_messages(record, completion_key, "completion_key", ledger)


def _field(record: Mapping[str, Any], key: str, option: str) -> Any:
    try:
        return find_field(record, key)
    except MissingField:
        keys = ", ".join(repr(str(name)[:60]) for name in list(record)[:30]) or "none"
        remedy = f"Choose one with {option} (--{option.replace('_', '-')})."
        raise BadRecord(f"there is no key {key!r}; the keys are: {keys}. {remedy}") from None


def _text(value: Any, name: str, ledger: Ledger) -> str:
    if not isinstance(value, str):
        found = "appears twice" if value is REPEATED else f"holds {type(value).__name__}, not text"
        raise BadRecord(f"{name} {found}. Fix the value.")
    return mended(str.__str__(value), ledger)


def field_text(record: Any, key: str, option: str, ledger: Ledger) -> str:
    value = _field(_mapping(record), key, option)
    return _text("" if value is None else value, repr(key), ledger)


def _mapping(record: Any) -> Mapping[str, Any]:
    if not isinstance(record, Mapping):
        raise BadRecord(f"the record is {type(record).__name__}, not an object. Fix the row.")
    return record


def _text_or_messages(record: Mapping[str, Any], key: str, option: str, ledger: Ledger) -> Any:
    value = _field(record, key, option)
    return value if isinstance(value, list) else _text("" if value is None else value, repr(key), ledger)


def _parsed(value: Any, name: str) -> Any:
    """CSV files, and many Parquet files, hold lists and objects as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecord(f"{name!r} holds text that is not JSON. It should hold a list or an object.") from None


def listed(value: Any, name: str) -> list[Any]:
    value = _parsed(value, name)
    if value is not None and not isinstance(value, list):
        raise BadRecord(f"{name!r} holds {type(value).__name__}, not a list. Fix the value.")
    return value or []


def _exchange(prompt: Any, completion: Any, prompt_weight: float | None = None) -> list[Any]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(completion, str):
        completion = [{"role": ASSISTANT, "content": completion}]
    return [*(_with_default_weight(message, prompt_weight) for message in prompt), *completion]


def _with_default_weight(message: Any, weight: float | None) -> Any:
    return message | {"weight": weight} if isinstance(message, dict) and message.get("weight") is None else message


def _history(record: Mapping[str, Any]) -> list[Any]:
    pairs = listed(record.get("history"), "history")
    if not all(isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in pairs):
        raise BadRecord("'history' is not a list of [prompt, reply] pairs. Fix the value.")
    return [message for pair in pairs for message in _exchange(*pair)]


def role_of(name: Any) -> str:
    role = _ROLES.get(name.lower()) if isinstance(name, str) else None
    if role is None:
        # An unknown name may well be the assistant's, whose turns would then go untrained without a word.
        raise BadRecord(f"a message has the role {name!r:.60}. Use one of: system, user, assistant, tool.")
    return role


def _turn(message: Any, prompt_weight: float, ledger: Ledger) -> Turn:
    if not isinstance(message, dict):
        raise BadRecord(f"a message is {type(message).__name__}, not an object with a role and content. Fix it.")
    name = message.get("role") or message.get("from")
    role, content = role_of(name), message.get("content")
    content = message.get("value") if content is None else content
    weight = 1.0 if role == ASSISTANT else prompt_weight
    if len(message) == 2 and type(content) is str and name != "function_call":
        return Turn(role, (Region(mended(content, ledger), weight),), weight)

    scale = float(_is_trained(message))
    weight = _weight(message, weight) * scale
    fields = {key: _plain(one, ledger) for key, one in message.items() if key not in _OWN_KEYS and one is not None}
    blocks = [_text(fields[key], "a reasoning block", ledger) for key in _REASONING_KEYS if key in fields]
    if reasoning := next(filter(None, blocks), ""):  # Templates differ in the key that they read.
        fields |= {"thinking": fields.get("thinking") or reasoning, "reasoning_content": reasoning}
    if name == "function_call" or "function_call" in fields:  # ShareGPT's form of a call, and OpenAI's older one.
        calls = fields.pop("function_call", None) or _plain(_parsed(content, "function_call"), ledger)
        calls, content = calls if isinstance(calls, list) else [calls], "" if name == "function_call" else content
        fields["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if "tool_calls" in fields:
        fields["tool_calls"] = listed(fields["tool_calls"], "tool_calls")
        if not all(isinstance(call, dict) for call in fields["tool_calls"]):
            raise BadRecord("a tool call is not an object with a name and arguments. Fix it.")
    if isinstance(content, list):
        parts = _scaled([_part(part, weight, ledger) for part in content], scale)
        return Turn(role, parts, weight, fields, in_parts=True)
    if content is None and not (fields.get("tool_calls") or reasoning or message.keys() & {"content", "value"}):
        raise BadRecord(f"a message has no 'content'; its keys are {list(message)!r:.200}. Rename the one with text.")
    regions = [] if content is None else [Region(_text(content, "a message's content", ledger), weight)]
    return Turn(role, regions, weight, fields)


def _part(part: Any, weight: float, ledger: Ledger) -> Region | Image:
    if isinstance(part, dict) and part.get("type") == "image":  # One with no source gets the next of `image_key`.
        return Image(part.get("image") or part.get("path"))
    if not isinstance(part, dict) or part.get("type") not in ("text", None):
        raise BadRecord(f'a message has the part {part!r:.60}. Only the types "text" and "image" can be read.')
    return Region(_text(part.get("text"), "a part's text", ledger), _weight(part, weight))


def _weight(holder: Mapping[str, Any], default: float) -> float:
    weight = holder.get("loss_weight")
    weight = holder.get("weight") if weight is None else weight
    return default if weight is None else checked_weight(weight)


def _is_trained(message: Mapping[str, Any]) -> bool:
    train, masked = message.get("train"), message.get("masked")
    if train not in (True, False, None) or masked not in (True, False, None):
        raise BadRecord("a message's 'train' or 'masked' is neither true nor false. Fix the value.")
    return (train is None or bool(train)) and not masked


def with_row_weight(sample: Sample, record: Mapping[str, Any]) -> Sample:
    """A row's own weight multiplies all of those within it."""
    scale = next((record[key] for key in ("loss_weight", "weight") if record.get(key) not in (None, "")), None)
    if scale is None:
        return sample
    with suppress(ValueError):
        scale = float(scale) if isinstance(scale, str) else scale  # CSV has only text.
    scale = checked_weight(scale)
    if isinstance(sample, Chat):
        turns = [turn._replace(weight=checked_weight(turn.weight * scale)) for turn in sample.turns]
        sample = sample._replace(turns=turns, weight=sample.weight * scale)
    return with_regions(sample, lambda regions: _scaled(regions, scale))


def _scaled(regions: Sequence[Region | Image], scale: float) -> list[Region | Image]:
    return [Region(one.text, checked_weight(one.weight * scale)) if one.weight else one for one in regions]


def checked_weight(weight: Any) -> float:
    if not isinstance(weight, Real) or weight < 0 or not weight < _MAX_WEIGHT:
        raise BadRecord(f"a loss weight is {weight!r:.60}, but must be a finite number, 0 or more. Fix it.")
    return float(weight)


def _only_last(turns: list[Turn]) -> list[Turn]:
    last = max((number for number, turn in enumerate(turns) if turn.role == ASSISTANT), default=0)
    return [*map(untrained, turns[:last]), *turns[last:]]


def _variables(record: Mapping[str, Any], ledger: Ledger) -> dict[str, Any]:
    variables = _parsed(record.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadRecord("'chat_template_kwargs' is not an object. Fix the value.")
    if tools := listed(record.get("tools"), "tools"):
        variables = {**variables, "tools": tools}
    return _plain(variables, ledger) if variables else variables


def _plain(value: Any, ledger: Ledger) -> Any:
    """`value` made of JSON's types alone: the sandbox does not know which methods of other objects do harm."""
    if isinstance(value, str):
        return _text(value, "", ledger)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {_plain(key, ledger): _plain(inner, ledger) for key, inner in value.items()}
    if isinstance(value, list):
        return [_plain(inner, ledger) for inner in value]
    if value is REPEATED:
        raise BadRecord("a key appears twice in one object. Remove one.")
    return _plain(value.tolist(), ledger) if hasattr(value, "tolist") else str(value)
