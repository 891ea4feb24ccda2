"""Whether two tokenizers give the same ids. One tokenizer can be written down in many ways, so both are run."""

import json
from collections.abc import Mapping

from .definition import section
from .probes import AWKWARD
from .reference import HuggingFace, Reference
from .stored import stored_reference

_RULES = {"normalizer": "normalizers", "pre_tokenizer": "splitting rules"}
_WORDS = 2000  # Of the vocabulary, which show whether the merges are the same.
_CHARACTERS = [*range(0x20, 0x600), *range(0x1E00, 0x2200), *range(0x3000, 0x3100), *range(0xFB00, 0xFFF0)]


def difference(first: tuple[str, bytes], second: tuple[str, bytes]) -> str | None:
    """What differs between the tokenizers in two files, other than tokens added at the end."""
    references = stored_reference(*first), stored_reference(*second)
    narrow, wide = sorted(references, key=lambda reference: reference.summary[1] or 0)
    size = narrow.summary[1] or 0
    if {token: id for token, id in (wide.vocabulary() or {}).items() if id < size} != narrow.vocabulary():
        return "their vocabularies differ"
    rules = [_rules(reference) for reference in references]
    texts = _probes(narrow, size) + [rule for own in rules for rule in own.values()]  # A rule holds what it replaces.
    for text, ours, theirs in zip(texts, narrow.encode_strings(texts), wide.encode_strings(texts), strict=True):
        if ours != theirs and max(theirs, default=0) < size:
            what = [name for name in _RULES.values() if all(rules) and rules[0][name] != rules[1][name]]
            return f"their {' and '.join(what) or 'rules'} differ, so that {text[:40]!r} gets other ids"
    return None


def _rules(reference: Reference) -> Mapping[str, str]:
    if not isinstance(reference, HuggingFace):
        return {}
    definition = reference.tokenizer_json()
    return {
        name: json.dumps(section(definition, key), ensure_ascii=False, sort_keys=True) for key, name in _RULES.items()
    }


def _probes(reference: Reference, size: int) -> list[str]:
    specials = set(reference.specials.values())
    ids = sorted(id for id in (reference.vocabulary() or {}).values() if id not in specials)
    words = [reference.decode([id]) for id in ids[:: size // _WORDS + 1]]
    characters = "".join(map(chr, _CHARACTERS))
    return [
        *AWKWARD,
        *("".join(words[first : first + 4]) for first in range(0, len(words), 4)),
        *(characters[first : first + 16] for first in range(0, len(characters), 16)),
    ]
