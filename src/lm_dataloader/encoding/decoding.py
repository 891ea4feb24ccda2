"""Finds the decoder for a corpus, from what the corpus itself holds."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..corpus.info import TokenizerInfo
from ..corpus.tokenizers import widest_tokenizer
from ..errors import DataError
from ..storage.urls import StorageOptions
from ..tokenize.decode import Decoder, decoder_of, stored_decoder
from ..tokenize.load import load_reference
from ..tokenize.reference import Reference
from ..tokenize.source import TokenizerSource

_known: WeakKeyDictionary[Any, Decoder] = WeakKeyDictionary()


class _Recorded(NamedTuple):
    """Decoding needs only the same vocabulary, so no file is compared."""

    tokenizer: TokenizerInfo | None

    def tokenizer_file(self) -> None:
        return None


def given_reference(
    tokenizer: TokenizerSource, recorded: TokenizerInfo | None, storage_options: StorageOptions = None
) -> Reference:
    """A tokenizer that the user names. It must be the recorded one, if any is."""
    reference = load_reference(tokenizer, storage_options=storage_options)
    given = TokenizerInfo(reference.name, *reference.summary)
    widest_tokenizer([("The corpus", _Recorded(recorded)), ("the given one", _Recorded(given))])
    return reference


def given_decoder(tokenizer: TokenizerSource, recorded: TokenizerInfo | None) -> Decoder:
    return decoder_of(given_reference(tokenizer, recorded))


def own_decoder(source: Any) -> Decoder:
    """The decoder of a corpus or an `LMStream`. Where the tokenizer is not known, it spells ids."""
    if source not in _known:
        file = source.tokenizer_file()
        try:
            _known[source] = stored_decoder(*file) if file else Decoder()
        except Exception as error:  # Each library fails in its own way.
            raise DataError(f"The {file[0]} of {source} is damaged ({error}). Copy the store again.") from None
    return _known[source]
