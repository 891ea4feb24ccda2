"""Repairs to text before it is tokenized, and the rule for documents that are too short."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..records.chunk import TEXT
from ..records.skip_log import SkipLog
from ..util.extras import require
from ..util.ranges import Ints
from .options import Options

# WikiText has spaces around its punctuation, and marks the hyphens, commas and points that had none.
_WIKITEXT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"s '", "s'"),
        (r" @([-,.])@ ", r"\1"),
        (r" ([:;.!?,])(?= )", r"\1"),
        (r"""\([^()]*\)|\[[^][]*]|\{[^{}]*}|"[^"]*"|'[^']*'""", lambda m: m[0][0] + m[0][1:-1].strip() + m[0][-1]),
        (r"(?<==) (?==)", ""),
        (r" ° ", "°"),
        (r" ?\n ?", "\n"),
        (r" N ", " 1 "),
        (r" 's", "'s"),
    )
]


class Cleaner:
    """Changes text before it is tokenized, as the options `strip`, `ftfy` and `wikitext` ask."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.repairs = bool(options.ftfy or options.wikitext)
        self.settings_text = require("ftfy", "Repairing text").__version__ if options.ftfy else ""

    def repaired(self, text: str, skip_log: SkipLog) -> str:
        fixed = text
        if form := self._options.ftfy:
            fixed = require("ftfy", "Repairing text").fix_text(fixed, normalization=None if form == "none" else form)
        if self._options.wikitext:
            for pattern, replacement in _WIKITEXT:
                fixed = pattern.sub(replacement, fixed)
        if fixed != text:
            skip_log.counts["texts_changed_by_cleaning"] += 1
        return fixed

    def column(self, texts: pa.Array, skip_log: SkipLog) -> pa.Array:
        if self._options.strip:
            import pyarrow.compute as pc

            texts = pc.utf8_trim_whitespace(texts)
        if self.repairs:
            texts = pa.array([text and self.repaired(text, skip_log) for text in texts.to_pylist()], TEXT)
        return texts

    def fragments(self, parts: Iterator[memoryview], skip_log: SkipLog) -> Iterator[memoryview]:
        """One long document, in parts that are cut between characters. Only repairs need all of it at once."""
        if self._options.strip:
            parts = _stripped(parts)
        if self.repairs:
            parts = iter([memoryview(self.repaired(b"".join(parts).decode(), skip_log).encode())])
        return parts


def long_enough(sizes: Ints, options: Options, skip_log: SkipLog) -> Ints:
    kept = np.flatnonzero(sizes >= options.min_tokens)
    if short := len(sizes) - len(kept):
        skip_log.counts[f"documents_under_{options.min_tokens}_tokens_skipped"] += short
    return kept


def _stripped(parts: Iterator[memoryview]) -> Iterator[memoryview]:
    space: str | None = None  # After the text so far, if there is any.
    for part in parts:
        text = str(part, "utf-8")
        text = text.lstrip() if space is None else space + text
        if body := text.rstrip():
            yield memoryview(body.encode())
        if text:
            space = text[len(body) :]
