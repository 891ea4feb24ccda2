"""A Jinja chat template in a sandbox, rendered as `transformers` renders it."""

import json
import os
import re
from collections.abc import Mapping, Sequence, Sized
from datetime import UTC, datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from ..errors import DataError
from ..io.places import place
from ..io.urls import StorageOptions
from ..records.objects import BadRecord
from ..tokenize.reference import Reference

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Variables that a template with generation tags writes at each end of a tagged block.
TAG_START, TAG_END = "_generation_start", "_generation_end"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0"))
_MAX_STEPS = _MAX_PRODUCT = 10**7


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str], now: datetime | None = None) -> None:
        self.source, self.named_tokens = source, dict(named_tokens)
        self.now = now or _now()  # One moment for a whole job.
        self.tagged = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        sandbox.filters["tojson"] = _to_json
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        self._defaults = {**sandbox.globals, **named_tokens, "tools": None, "documents": None}
        self._defaults |= {"raise_exception": _raise, "strftime_now": self.now.strftime, TAG_START: "", TAG_END: ""}

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.source, self.named_tokens, self.now)

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any], prompt: bool = False) -> str:
        """With `prompt`, it ends with the header of a reply that is still to come."""
        names = {**self._defaults, **variables, "messages": messages, "add_generation_prompt": prompt}
        names["range"] = _Ranges()
        try:
            return "".join(self._template.root_render_func(self._template.new_context(names, shared=True)))
        except DataError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(
                f"the chat template refused this chat: {str(error)!r:.300}. Fix the row, or pass another chat_template."
            ) from None


def find_templates(
    choice: str | None, reference: Reference, tokens: Mapping[str, str], storage_options: StorageOptions = None
) -> tuple[Template, Template]:
    """The templates for chats without tools and with them. `choice` is a name, a path, a URL or Jinja text."""
    own = reference.chat_templates
    if choice is None or choice in own:
        if (source := own.get(choice or "default")) is None:
            raise DataError(
                f"The tokenizer {reference.name} has no default chat template. Pass chat_template (--chat-template):"
                f" {', '.join(map(repr, [*own, 'chatml']))}, a .jinja file, or Jinja text."
            )
    elif choice == "chatml":
        source = CHATML
    elif "{{" in choice or "{%" in choice:
        source = choice
    else:
        try:
            source = re.sub(r"\r\n?", "\n", place(choice, storage_options).read_bytes().decode("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise DataError(
                f"chat_template is not Jinja text, one of {', '.join(map(repr, [*own, 'chatml']))}, or a UTF-8 file"
                f" that can be read ({error})."
            ) from None
    template = Template(source, tokens)
    if choice is None and "tool_use" in own:
        return template, Template(own["tool_use"], tokens, template.now)
    return template, template


def _now() -> datetime:
    fixed = os.environ.get("SOURCE_DATE_EPOCH")
    return datetime.fromtimestamp(int(fixed), UTC) if fixed else datetime.now()


class _Ranges:
    """`range`, for one rendering. Jinja limits each range, but not loops within loops."""

    _steps = 0

    def __call__(self, *arguments: int) -> range:
        numbers = safe_range(*arguments)
        self._steps += len(numbers)
        if self._steps > _MAX_STEPS:
            raise _too_much(f"takes more than {_MAX_STEPS:,} steps of range() for one chat")
        return numbers


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        value, times = (right, left) if isinstance(right, Sized) else (left, right)
        size = len(value) if isinstance(value, Sized) else 0
        if operator == "**" and isinstance(value, int):
            size = value.bit_length()
        if isinstance(times, int) and size * times > _MAX_PRODUCT:
            raise _too_much(f"makes a value of more than {_MAX_PRODUCT:,} characters, items or bits with {operator}")
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`message.role` and `loop.last` are plain data. The usual checks on them take most of a rendering's time."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.Output([nodes.Name(name, "load")]) for name in (TAG_START, TAG_END))
        return nodes.Scope([start, *body, end]).set_lineno(line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _too_much(deed: str) -> DataError:
    """No BadRecord: with `skip_bad`, every row would take as long to fail."""
    return DataError(f"The chat template {deed}. Fix it, or pass another chat_template.")


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
