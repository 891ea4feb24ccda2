"""What a masked objective must know of a vocabulary: its special tokens, and where its words begin."""

import unicodedata
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .decode import decoder_of
from .reference import HuggingFace, Reference, SentencePiece
from .tiktoken import BYTE_TOKEN

MASK_TOKENS = ("[MASK]", "<mask>", "<|mask|>")
PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


def special_ids(reference: Reference) -> set[int]:
    """Control tokens, with the one that stands for unknown text."""
    ids = {*reference.specials.values(), *reference.prefix, *reference.suffix}
    if isinstance(reference, HuggingFace):
        ids.update(id for id, token in reference.added_tokens.items() if token.special)
    elif isinstance(reference, SentencePiece):
        processor = reference.processor
        ids.update(id for id in range(len(processor)) if processor.is_control(id) or processor.is_unknown(id))
    return ids if reference.eos is None else ids | {reference.eos}


def word_joints(reference: Reference, size: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each id, whether it can go on with a word, and whether a word can go on after it.

    Two tokens are of one word if the first is true of the later one, and the second of the earlier.
    """
    continues, is_open = np.zeros((2, size), bool)
    model = reference.model if isinstance(reference, HuggingFace) else None
    vocabulary = reference.vocabulary() or {}
    if marker := getattr(model, "continuing_subword_prefix", None):  # WordPiece's "##".
        continues[[id for token, id in vocabulary.items() if token.startswith(marker) and token != marker]] = True
        return continues, ~is_open
    if marker := getattr(model, "end_of_word_suffix", None):
        is_open[[id for token, id in vocabulary.items() if not token.endswith(marker)]] = True
        return ~continues, is_open
    for id, text in _texts(reference):
        if text:  # A space alone belongs to the word after it.
            continues[id], is_open[id] = _is_in_words(text[0]), text == " " or _is_in_words(text[-1])
    return continues, is_open


def _texts(reference: Reference) -> Iterator[tuple[int, str]]:
    """Each token's text, with U+FFFD for a part of a character."""
    vocabulary = reference.vocabulary() or {}
    if sum(token.startswith("▁") for token in vocabulary) < len(vocabulary) / 20:  # It spells bytes.
        decoder = decoder_of(reference)
        yield from ((id, decoder.piece(id).decode(errors="replace")) for id in vocabulary.values())
        return
    for token, id in vocabulary.items():
        byte = BYTE_TOKEN.fullmatch(token)
        yield id, bytes.fromhex(byte[1]).decode(errors="replace") if byte else token.replace("▁", " ")


def _is_in_words(character: str) -> bool:
    return character == "\ufffd" or unicodedata.category(character)[0] in "LMN"
