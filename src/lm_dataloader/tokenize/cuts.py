"""Cuts a huge text into pieces whose ids, end to end, are those of the whole."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from ..errors import DataError
from ..util.ragged import Ragged, text_array
from .reference import Reference

# Stores depend on all of these: a Unigram model's ids can change with the places of the cuts.
UNCUT_BYTES = 4 * 2**20
COARSE_BYTES = 2**19
FINE_BYTES = 2**14
_SEARCH_CHARS = 512
_TRIES = 4
# The likeliest safe places first: before a lone space, at the end of a word, between unlike characters.
_PLACES = [re.compile(pattern, re.DOTALL) for pattern in (r"(?<=\S) \S", r"(?<=[^\W\d])[\W\d]", r"(?<=(.))(?!\1).")]

# A tokenizer may take 200 bytes of memory for each byte of one piece.
MAX_PIECE_BYTES = 8 * 2**20


class UncuttableError(DataError):
    """The caller knows which text."""


class TextPiece(NamedTuple):
    """A piece starts with some of the text before it, so that it is not taken for the start of a document."""

    text: bytes
    context: int  # How many bytes that is,
    skip: int  # and how many ids.


class _Cut(NamedTuple):
    """Where a text can be cut, and how much before that place the next piece must repeat."""

    offset: int
    context_bytes: int
    context_ids: int


class Cutter:
    """Cuts texts of over `long_bytes`. With `fine`, into pieces small enough to be read at random."""

    def __init__(self, reference: Reference, encode: Callable[[pa.Array], Ragged], fine: bool = False) -> None:
        self._encode, self._reach = encode, reference.seam_chars
        self._margin = 4 * (self._reach + _SEARCH_CHARS)  # In bytes, on each side of where a cut is sought.
        self._step = max(FINE_BYTES if fine or not reference.cuts_exactly else COARSE_BYTES, 2 * self._margin)
        self.long_bytes = 4 * FINE_BYTES if fine else UNCUT_BYTES
        self._uncut = self.long_bytes if reference.cuts_exactly else UNCUT_BYTES

    def pieces(self, fragments: Iterable[bytes | memoryview]) -> Iterator[TextPiece]:
        """The cuts depend only on the text, not on how it arrives."""
        held, context, skip, seen, target = bytearray(), 0, 0, 0, self._step
        for fragment in fragments:
            for start in range(0, len(fragment), UNCUT_BYTES):
                part = fragment[start : start + UNCUT_BYTES]
                held += part
                seen += len(part)
                while seen > self._uncut and len(held) >= target + self._margin:
                    while held[target] & 0xC0 == 0x80:
                        target -= 1
                    before = held[target - self._margin : target].decode(errors="ignore")
                    if found := self._safe_cut(before, held[target : target + self._margin].decode(errors="ignore")):
                        end = target + found.offset
                        yield TextPiece(bytes(held[:end]), context, skip)
                        context, skip, target = found.context_bytes, found.context_ids, 0
                        del held[: end - context]
                    target += self._step
                    if target > MAX_PIECE_BYTES:
                        raise UncuttableError(
                            f"a text goes on for over {MAX_PIECE_BYTES / 2**20:g} MiB, which is the limit, with no"
                            f" place where this tokenizer can cut it (near {before[-20:]!r}). Divide or remove it."
                        )
        yield TextPiece(bytes(held), context, skip)

    def count(self, piece: TextPiece) -> int:
        """How many ids a piece adds."""
        return len(self._encode(text_array([piece.text])).ids) - piece.skip

    def _safe_cut(self, before: str, after: str) -> _Cut | None:
        """A cut early in `after`, if there is one."""
        text, reach = before + after, self._reach
        for places in _PLACES:
            for match in islice(places.finditer(text, len(before), len(before) + _SEARCH_CHARS), _TRIES):
                cut = match.start()
                # Contexts with several starts must agree: in digits or repeats, the start decides all the rest.
                contexts = [text[cut - length : cut] for length in (reach, reach - 1, reach // 2 - 1)]
                wholes = [context + text[cut : cut + reach] for context in contexts]
                ids = self._encode(text_array(contexts + wholes)).tolist()
                pairs = list(zip(ids[:3], ids[3:], strict=True))
                rest = ids[3][len(ids[0]) :]
                if rest and all(left and left + rest == whole for left, whole in pairs):
                    offset = len(text[len(before) : cut].encode())
                    return _Cut(offset, context_bytes=len(contexts[0].encode()), context_ids=len(ids[0]))
        return None
