"""How a template opens and ends a reply, learned by rendering small chats."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..cached import cached
from ..errors import DataError
from ..records.objects import BadRecord
from .sample import ASSISTANT
from .template import Template

CALL_ID = "call0id0x"  # Mistral's templates want nine letters or digits.
TOOL_NAME = "tool0name"
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_BEFORE, _REPLY, _AFTER = "Before0text", "Reply0text", "After0text"

Message = dict[str, Any]


class Opening(NamedTuple):
    """What follows the text of the message before a reply."""

    header: str  # Every reply has this.
    prompt: str  # A model is given this before it replies, so as much of it as a reply has is not trained.


class Grammar:
    def __init__(
        self, template: Template, variables: Mapping[str, Any], specials: Sequence[str], added: Iterable[str] = ()
    ) -> None:
        self._template, self._variables, self._tokens = template, variables, {*specials, *added}
        known = "".join(re.escape(text) + "|" for text in sorted(specials, key=len, reverse=True))
        self._tag = re.compile(known + _TAG)
        self._atom = re.compile(known + _TAG + r"|\w+|.", re.DOTALL)
        self._openings: dict[str | None, Opening | None] = {}
        text = f"{_BEFORE}'"  # A list that is merely printed shows its keys.
        as_parts = self._render([{"role": "user", "content": [{"type": "text", "text": text}]}], parts=False)
        self.takes_parts = text in as_parts and "'type'" not in as_parts and '"type"' not in as_parts
        self.needs_parts = self.takes_parts and text not in self._render([_says("user", text)], parts=False)

    def _render(self, messages: Sequence[Message], prompt: bool = False, parts: bool | None = None) -> str:
        """Empty where the template refuses them."""
        if self.needs_parts if parts is None else parts:
            messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self._template.render(messages, self._variables, prompt)
        except BadRecord:
            return ""

    def shared(self, known: str, text: str, start: int = 0) -> str:
        """The start of `known` that `text` has at `start` too, in whole tags and words."""
        if text.startswith(known, start):
            return known
        atoms = self._atom.finditer(known)
        return known[: next(atom.start() for atom in atoms if not text.startswith(atom[0], start + atom.start()))]

    def opening(self, role: str | None) -> Opening | None:
        """How a reply opens after a message of this role, or at the start of a chat."""
        if role not in self._openings:
            self._openings[role] = self._learn_opening(role)
        return self._openings[role]

    def _learn_opening(self, role: str | None) -> Opening | None:
        before = self._leading_to(role)

        def following(messages: list[Message], prompt: bool = False) -> str:
            text = self._render(before + messages, prompt)
            return text.partition(_BEFORE)[2] if before else text

        reply = _says(ASSISTANT, _REPLY)
        plain, found, _ = following([reply]).partition(_REPLY)
        if not found:
            return None
        prompt = following([], prompt=True)
        header = prompt = plain if prompt == following([]) else prompt  # Not every template has a generation prompt.
        reasoned = reply | {"reasoning_content": "Why", "thinking": "Why"}
        for messages in ([reply], [reply, _says("user", _AFTER)], [reasoned], [self._call]):
            header = self.shared(header, following(messages) or header)
        return Opening(header, prompt)

    def _leading_to(self, role: str | None) -> list[Message]:
        if role is None:
            return []
        if role in ("system", "developer", "user"):
            return [_says(role, _BEFORE)]
        if role == ASSISTANT:
            return [_says("user", "Hello"), _says(role, _BEFORE)]
        call = self._call | {"tool_calls": [_tool_call({"key": "value"}, self._arguments_as_text)]}
        return [_says("user", "Hello"), call, _result(role, _BEFORE)]

    @cached
    def _arguments_as_text(self) -> bool:
        return not self._render([_says("user", "Hello"), _says(ASSISTANT, "") | {"tool_calls": [_tool_call({})]}])

    @cached
    def _call(self) -> Message:
        return _says(ASSISTANT, "") | {"tool_calls": [_tool_call({"key": _REPLY}, self._arguments_as_text)]}

    def _endings(self, reply: Message, next_message: Message) -> tuple[str, str]:
        """What follows a reply's text in the middle of a chat, and at its end."""
        chat = [_says("user", _BEFORE), reply]
        middle = self._render([*chat, next_message]).partition(_REPLY)[2].partition(_AFTER)[0]
        return middle, self._render(chat).partition(_REPLY)[2]

    def _first_tag(self, text: str) -> list[str]:
        return [match[0]] if (match := self._tag.match(text.lstrip())) else []

    @cached
    def stops(self) -> list[str]:
        """The texts that end a reply, longest first."""
        middle, last = self._endings(_says(ASSISTANT, _REPLY), _says("user", _AFTER))
        first_header, _, asked = self._render([_says("user", _BEFORE)]).partition(_BEFORE)
        only_header = first_header.endswith(middle.lstrip()) and self._first_tag(middle) != self._first_tag(asked)
        common = self.shared(middle, last).strip()
        if common and asked == last and len(self._tag.findall(last)) > 2:  # It always adds the next reply's header.
            stops = self._first_tag(last)
        elif common:
            stops = [common]
        elif last.strip() and only_header:  # Only the last reply has an end of its own.
            stops = self._first_tag(last) or [last.strip()]
        else:  # The last reply ends differently, or, as in GLM, the next speaker's tag is what ends a reply.
            stops = self._first_tag(middle) + self._first_tag(last)
            if header := next((tag for tag in stops if tag in first_header and tag not in last + asked), None):
                stops = [tag for tag in stops if tag != header] + self._as_stop(header)

        after_call, last_call = self._endings(self._call, _result("tool", _AFTER))
        common = self.shared(after_call, last_call)
        if not last.strip():
            stops += [tag for tag in self._first_tag(after_call[len(common) :]) if tag in self._tokens or tag in stops]
        elif not any(stop in common for stop in stops):
            stops += self._tag.findall(common)[-1:]
        return sorted(set(stops), key=lambda stop: (-len(stop), stop))

    def _as_stop(self, header: str) -> list[str]:
        """Generation can stop at the next speaker's header only if that is one token."""
        if header in self._tokens:
            return [header]
        if self._template.tagged:
            return []
        raise DataError(
            f"The chat template has no end-of-turn token, and the next speaker's {header!r} is ordinary text to this"
            " tokenizer, so the model would not learn to stop. Pass a chat_template that writes {{ eos_token }} after"
            " each reply, or add that header to the tokenizer as a special token."
        )

    @cached
    def markup(self) -> str:
        """The text that the template puts around a user's message."""
        middle, _ = self._endings(_says(ASSISTANT, _REPLY), _says("user", _AFTER))
        return middle + self._render([_says("user", _BEFORE)], prompt=True).partition(_BEFORE)[2]


def _says(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _result(role: str, text: str) -> Message:
    return _says(role, text) | {"tool_call_id": CALL_ID, "name": TOOL_NAME}


def _tool_call(arguments: dict[str, str], as_text: bool = False) -> Message:
    function = {"name": TOOL_NAME, "arguments": json.dumps(arguments) if as_text else arguments}
    return {"id": CALL_ID, "type": "function", "function": function}
