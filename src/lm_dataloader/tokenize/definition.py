"""Reads and edits the text of a `tokenizer.json`. Parsing all of it would take as long as loading the tokenizer."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class AddedToken(NamedTuple):
    """A token that is found in the text before the model runs."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


def section(definition: str, name: str) -> Any:
    """One value of a `tokenizer.json`."""
    return _find(definition, name)[0]


def with_section(definition: str, name: str, value: Any) -> str:
    """`definition` with another value under `name`."""
    _, start, end = _find(definition, name)
    if not end:
        return definition.replace("{", f'{{"{name}":{json.dumps(value)},', 1)
    return definition[:start] + json.dumps(value) + definition[end:]


def with_entries(definition: str, name: str, entries: Mapping[str, Any]) -> str:
    """`definition` with more entries in the object under `name`, which has some already."""
    text = "".join(f"{json.dumps(key)}:{json.dumps(value)}," for key, value in entries.items())
    return re.sub(rf'"{name}"\s*:\s*{{', lambda opening: opening[0] + text, definition, count=1)


def without(definition: str, *names: str) -> str:
    for name in names:
        if section(definition, name) is not None:
            definition = with_section(definition, name, None)
    return definition


def with_added_tokens(definition: str, tokens: Mapping[int, AddedToken]) -> str:
    """`definition` with these added tokens too. What `tokenizers` 1 itself would write, no 0.x could read."""
    entries = {entry["content"]: entry for entry in section(definition, "added_tokens") or ()}
    for id, token in tokens.items():
        entries[token.content] = entries.get(token.content, {}) | {"id": id, **token._asdict()}
    return with_section(definition, "added_tokens", list(entries.values()))


def is_second_format(definition: str) -> bool:
    """Whether `tokenizers` 1 wrote it. Nothing else reads that format."""
    return re.search(r'"version"\s*:\s*"2\.', definition) is not None


def _find(definition: str, name: str) -> tuple[Any, int, int]:
    if not (match := re.search(rf'"{name}"\s*:\s*(?=[{{\[n])', definition)):
        return None, 0, 0
    value, end = json.JSONDecoder().raw_decode(definition, match.end())
    return value, match.end(), end
