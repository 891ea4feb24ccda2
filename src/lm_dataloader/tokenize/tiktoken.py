"""tiktoken as a reference, and its ranks restated as a `tokenizer.json`."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..util.ragged import Ragged
from .reference import Reference, library

# Byte-level vocabularies spell the bytes that do not print as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_SPELLING = {byte: byte for byte in range(256)} | {byte: 0x100 + place for place, byte in enumerate(_UNPRINTABLE)}
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # How the other vocabularies spell a byte.


class Tiktoken(Reference):
    """A `tiktoken.Encoding`."""

    def __init__(self, encoding: Any, split_special_tokens: bool) -> None:
        self.name, self.library, self.encoding = encoding.name, library("tiktoken"), encoding
        self.specials = dict(encoding._special_tokens)
        self.eos = self.specials.get("<|endoftext|>")
        self.split_special_tokens = split_special_tokens
        self._allowed = set() if split_special_tokens else set(self.specials)
        ranks = {base64.b64encode(token).decode(): id for token, id in encoding._mergeable_ranks.items()}
        contents = {"pattern": encoding._pat_str, "special_tokens": self.specials, "ranks": ranks}
        self.definition = "tiktoken.json", json.dumps(contents).encode()

    def encode(self, texts: pa.Array) -> Ragged:
        options = {"allowed_special": self._allowed, "disallowed_special": ()}
        return Ragged.of([self.encoding.encode_to_numpy(text, **options) for text in texts.to_pylist()])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.encoding.decode(list(ids)))

    def vocabulary(self) -> Mapping[str, int]:
        return self._ranks() | dict(self.specials)

    def _ranks(self) -> dict[str, int]:
        ranks = sorted(self.encoding._mergeable_ranks.items(), key=lambda item: item[1])
        return {token.decode("latin-1").translate(BYTE_SPELLING): id for token, id in ranks}

    def tokenizer_json(self) -> str:
        ranks = self._ranks()
        # tiktoken joins any two neighbours that make a token, the lowest rank first.
        merges = [
            (token[:cut], token[cut:])
            for token in ranks
            for cut in range(1, len(token))
            if token[:cut] in ranks and token[cut:] in ranks
        ]
        pattern = _SAME_PATTERNS.get(self.encoding._pat_str, self.encoding._pat_str)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        spell = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return json.dumps(
            {
                "added_tokens": [
                    {"id": id, "content": text, "special": True, **flags} for text, id in self.specials.items()
                ],
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, spell]},
                "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": merges},
            }
        )


# gigatoken knows a splitting rule by its spelling. These are tiktoken's spellings for GPT-2 and cl100k, and its own.
_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"  # noqa: E501
_SAME_PATTERNS = {
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s": _GPT2,
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+": _GPT2,
    _CL100K: _CL100K + "+",
}
