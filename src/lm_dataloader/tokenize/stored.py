"""A tokenizer from the copy of its file that a store holds."""

import base64
import json
from typing import Any

from ..util.extras import require
from .reference import Bytes, HuggingFace, Reference, SentencePiece
from .tiktoken import Tiktoken


def stored_reference(file: str, contents: bytes, split_special_tokens: bool = False) -> Reference:
    if file == "tiktoken.json":
        return Tiktoken(stored_encoding(contents), split_special_tokens)
    if file == "tokenizer.json":
        return HuggingFace(file, contents.decode(errors="replace"), split_special_tokens)
    return SentencePiece(file, contents) if file == "tokenizer.model" else Bytes()


def stored_encoding(contents: bytes) -> Any:
    """The `tiktoken.Encoding` in a store's `tiktoken.json`."""
    saved = json.loads(contents)
    ranks = {base64.b64decode(token): id for token, id in saved["ranks"].items()}
    return require("tiktoken", "This store's tokenizer").Encoding(
        "tiktoken.json", pat_str=saved["pattern"], mergeable_ranks=ranks, special_tokens=saved["special_tokens"]
    )
