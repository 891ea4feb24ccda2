"""Decides whether the ids of several corpora mean the same, so that they may be trained on together."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Protocol, TypeVar

from ..errors import DataError
from .info import TokenizerInfo

TokenizerFile = tuple[str, bytes]  # Its name and contents.


class Tokenized(Protocol):
    """A corpus or a dataset."""

    @property
    def tokenizer(self) -> TokenizerInfo | None: ...

    def tokenizer_file(self) -> TokenizerFile | None: ...


T = TypeVar("T", bound=Tokenized)


def widest_tokenizer(sources: Sequence[tuple[str, T]], check: bool = True) -> T:
    """Of these named sources, the one whose tokenizer knows the ids of all.

    Tokenizers must be alike, as far as they are recorded, except that one may add tokens after another's last id.
    """
    distinct: dict[tuple[TokenizerInfo | None, str | None], tuple[str, T]] = {}
    for name, source in sources:
        info = source.tokenizer
        distinct.setdefault((info, info.definition if info else None), (name, source))
    known = [(name, source, info) for (info, _), (name, source) in distinct.items() if info]

    for (name, source, info), (other_name, other, other_info) in combinations(known if check else (), 2):
        if info.images and other_info.images and info.images != other_info.images:
            raise DataError(f"{name} and {other_name} were made with different image processors. Use the same one.")
        if (info, other_info) == (TokenizerInfo(info.name), TokenizerInfo(other_info.name)):  # Names alone.
            raise DataError(
                f"{name} and {other_name} record different tokenizers: {info.name!r} and {other_info.name!r}."
                " Encode them with the same one; if these are one, give it one name in their .metadata files."
            )
        if difference := _difference(source, info, other, other_info):
            raise DataError(
                f"{name} and {other_name} were made with different tokenizers, {info.name} and {other_info.name}"
                f" ({difference}). Encode them with the same one."
            )
    return max((source for _, source in distinct.values()), key=_breadth)


def _breadth(source: Tokenized) -> tuple[bool, bool, bool, int, bool]:
    info = source.tokenizer or TokenizerInfo("")
    return (
        info.images is not None,
        info.fingerprint is not None,
        source.tokenizer is not None,
        info.vocab_size or 0,
        info.model_type is not None,  # The check of isolation needs it, and older stores do not record it.
    )


def _difference(first: Tokenized, ours: TokenizerInfo, second: Tokenized, theirs: TokenizerInfo) -> str | None:
    if ours.eod_token != theirs.eod_token and None not in (ours.eod_token, theirs.eod_token):
        return f"their end tokens, eod_token, are {ours.eod_token} and {theirs.eod_token}"
    if not (ours.fingerprint and theirs.fingerprint):
        differ = ours.vocab_size != theirs.vocab_size and None not in (ours.vocab_size, theirs.vocab_size)
        return f"their vocab_size is {ours.vocab_size} and {theirs.vocab_size}" if differ else None
    same_file = ours.definition and ours.definition == theirs.definition
    files = (None, None) if same_file else (first.tokenizer_file(), second.tokenizer_file())
    if files[0] is None or files[1] is None or files[0] == files[1]:
        return None if ours.fingerprint == theirs.fingerprint else "their vocabularies differ"
    return _difference_of_files(files[0], files[1])


@lru_cache(maxsize=4)
def _difference_of_files(first: TokenizerFile, second: TokenizerFile) -> str | None:
    from ..tokenize.compare import difference  # Stores of one tokenizer have no need of its library.

    return difference(first, second)
