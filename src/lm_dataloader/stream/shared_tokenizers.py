"""Lets the streams of a process share a tokenizer. Each takes tens of megabytes, and more as it meets words."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

from ..encoding.encoder import Encoder
from ..tokenize.tokenizer import Tokenizer

_in_use = WeakValueDictionary[Hashable, Tokenizer]()


def share_tokenizer(encoder: Encoder, workers: int) -> bool:
    """Give `encoder` the tokenizer of an earlier stream if both are from the same file, and say whether it did."""
    if (own := encoder.tokenizer) and encoder.info.definition:  # Nothing shows that two callables are the same.
        key = (repr(encoder.info), own.reference.split_special_tokens, encoder.options.engine, workers)
        encoder.tokenizer = _in_use.setdefault(key, own)
    return encoder.tokenizer is not own
