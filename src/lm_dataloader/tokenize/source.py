"""The type of a `tokenizer` argument. It imports no tokenizer library."""

import os
from collections.abc import Callable
from typing import Protocol


class HasEncode(Protocol):
    """A tokenizer object of transformers, tokenizers, tiktoken or SentencePiece, or one of the user's own."""

    def encode(self, text: str, /) -> object: ...


TokenizerSource = str | os.PathLike[str] | HasEncode | Callable[[str], object]
"""A name on the Hugging Face Hub, a path, a URL, "bytes", a tokenizer object, or a function from a text to its ids."""
