"""A reference is a tokenizer as its own library runs it: the definition of the right ids."""

import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..errors import DataError
from ..util.cached import cached
from ..util.per_process import OwningProcess
from ..util.ragged import Ragged, text_array, utf8

_IMPORTED_IN = OwningProcess()


def in_child_process() -> bool:
    """A forked child has its parent's thread pools without their threads, and would wait for them for ever."""
    return not _IMPORTED_IN.is_current or multiprocessing.parent_process() is not None


def library(package: str) -> str:
    return f"{package} {version(package)}"


class Reference(ABC):
    """A tokenizer as its own library runs it. Every faster engine must give the same ids."""

    name: str
    library: str
    definition: tuple[str, bytes] | None = None  # A file that defines it: name and contents.
    eos: int | None = None  # Only as declared, never inferred.
    prefix: tuple[int, ...] = ()  # What the library puts around every text.
    suffix: tuple[int, ...] = ()
    specials: Mapping[str, int] = {}  # Control tokens that the library also finds in text.
    split_special_tokens = False
    chat_templates: Mapping[str, str] = {}  # By name; the usual one is "default".
    named_tokens: Mapping[str, str] = {}  # What a template may use: bos_token, eos_token and the like.
    model_type: str | None = None  # Of the model that it came with, as transformers names it.
    seam_chars = 128  # So many characters on each side show whether a long text can be cut at some place.
    cuts_exactly = True

    @abstractmethod
    def encode(self, texts: pa.Array) -> Ragged:
        """Each text's own ids, without `prefix` and `suffix`."""

    def decode(self, ids: Sequence[int]) -> str:
        raise DataError(f"The tokenizer {self.name} cannot decode.")

    def tokenizer_json(self) -> str | None:
        """The same tokenizer in the format that the fast engines load, if it can be put so."""
        return None

    def vocabulary(self) -> Mapping[str, int] | None:
        """Tokens, spelled as in `tokenizer.json`."""
        return None

    @cached
    def summary(self) -> tuple[str | None, int | None]:
        """The vocabulary's fingerprint, and its highest id plus one."""
        vocabulary = self.vocabulary()
        return self.summarize(vocabulary) if vocabulary else (None, None)

    @staticmethod
    def summarize(vocabulary: Mapping[str, int]) -> tuple[str, int]:
        ids = np.fromiter(vocabulary.values(), "<i8", len(vocabulary))
        order = ids.argsort(kind="stable")
        data, offsets = utf8(text_array(list(vocabulary)).take(order))
        parts = (ids[order], offsets.astype("<i8"), data)
        return xxhash.xxh3_64_hexdigest(b"".join(part.tobytes() for part in parts)), int(ids.max()) + 1

    def encode_strings(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode(text_array(texts)).tolist()


class Bytes(Reference):
    """Ids 0 to 255 are UTF-8 bytes, and 256 ends a document."""

    name = library = "bytes"
    definition = ("tokenizer.bytes", b"")
    eos = 256

    def encode(self, texts: pa.Array) -> Ragged:
        data, offsets = utf8(texts)
        return Ragged(data.astype(np.uint16), np.diff(offsets))

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(b"<|end|>" if id == self.eos else bytes([id]) for id in ids).decode(errors="replace")

    def vocabulary(self) -> Mapping[str, int]:
        return {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<|end|>": 256}


class HuggingFace(Reference):
    """A `tokenizer.json`, run by the `tokenizers` library."""

    def __init__(self, name: str, definition: str, split_special_tokens: bool) -> None:
        from tokenizers import Tokenizer

        self.name, self.library, self.definition = name, library("tokenizers"), ("tokenizer.json", definition.encode())
        try:
            self.tokenizer = tokenizer = Tokenizer.from_str(definition)
        except Exception as error:
            raise DataError(f"{name} is not a tokenizer.json that `tokenizers` can load ({error}).") from None
        if getattr(tokenizer.model, "dropout", None):
            raise DataError(f"{name} has BPE dropout, so its ids are random. Set the model's dropout to null.")
        # Many a tokenizer.json still has the lengths of its last fine-tuning run, which would cut every document.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = self.split_special_tokens = split_special_tokens

        added = tokenizer.get_added_tokens_decoder()
        unknown = getattr(tokenizer.model, "unk_token", "<unk>")
        self.specials = {token.content: id for id, token in added.items() if token.special and token.content != unknown}
        sample = tokenizer.encode(f"a 1 {tokenizer.id_to_token(tokenizer.get_vocab_size(False) // 2)}")
        own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        if own:
            self.prefix, self.suffix = tuple(sample.ids[: own[0]]), tuple(sample.ids[own[-1] + 1 :])

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.name, self.tokenizer_json(), self.split_special_tokens
        return (
            HuggingFace,
            arguments,
            {key: getattr(self, key) for key in ("eos", "chat_templates", "named_tokens", "model_type")},
        )

    def encode(self, texts: pa.Array) -> Ragged:
        if in_child_process() or (len(texts) == 1 and texts.nbytes < 2**12):
            encodings = [self.tokenizer.encode(text, add_special_tokens=False) for text in texts.to_pylist()]
        else:
            encodings = self.tokenizer.encode_batch_fast(texts.to_pylist(), add_special_tokens=False)
        return Ragged.of([np.array(encoding.ids, np.uint32) for encoding in encodings])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False))

    def tokenizer_json(self) -> str:
        assert self.definition
        return self.definition[1].decode()

    def vocabulary(self) -> Mapping[str, int]:
        return dict(self.tokenizer.get_vocab())


class SentencePiece(Reference):
    """A SentencePiece model, run by its library."""

    def __init__(self, name: str, model: bytes, add_bos: bool = False, add_eos: bool = False) -> None:
        from sentencepiece import SentencePieceProcessor

        self.name, self.library, self.definition = name, library("sentencepiece"), ("tokenizer.model", model)
        self.processor = processor = SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(model)
        except (RuntimeError, OSError, ValueError):
            raise DataError(
                f"{name} is not a SentencePiece model. If it is a tiktoken rank file, it lacks the rule that splits "
                "text into words: pass a tiktoken.Encoding built from it, or the model's tokenizer.json."
            ) from None
        self.eos = processor.eos_id() if processor.eos_id() >= 0 else None
        self.prefix = (processor.bos_id(),) if add_bos else ()
        self.suffix = (processor.eos_id(),) if add_eos else ()
        if not all(processor.get_score(id).is_integer() for id in range(len(processor))):
            # Unigram sums float32 scores along the text, so its choices grow coarser as a text grows.
            self.cuts_exactly = False

    def encode(self, texts: pa.Array) -> Ragged:
        kind = "numpy" if texts.nbytes > 256 * len(texts) else int  # An array costs more than a short list.
        return Ragged.of(
            self.processor.encode(texts.cast(pa.large_binary()).to_pylist(), return_type=kind, num_threads=1)
        )

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.processor.decode(list(ids)))

    def tokenizer_json(self) -> str | None:
        from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

        assert self.definition
        if not self.processor.is_byte(self.processor.piece_to_id("<0x00>")) or not self.cuts_exactly:
            return None
        return sentencepiece_to_tokenizer_json(self.definition[1])

    def vocabulary(self) -> Mapping[str, int]:
        return {self.processor.id_to_piece(id): id for id in range(len(self.processor))}
