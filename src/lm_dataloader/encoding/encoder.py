"""Chunks of records to documents of tokens."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ..corpus.images import NO_IMAGES, Images
from ..corpus.info import ORIGIN, PATCHES, Origins, TokenizerInfo
from ..corpus.kinds import Kinds
from ..errors import DataError
from ..images.processor import find_processor
from ..records import chunk as chunks
from ..records.chunk import IDS, TEXT, Chunk
from ..records.skip_log import SkipLog
from ..storage.urls import StorageOptions
from ..store.format import token_dtype
from ..tokenize.load import load_reference
from ..tokenize.tokenizer import ENGINES, Tokenizer
from ..util.parallel import in_order
from ..util.ragged import Ragged, text_array, utf8
from .cleaning import Cleaner, long_enough
from .given_ids import refuse_masks
from .long_documents import DocumentPart, LongDocumentSplitter
from .options import Options

if TYPE_CHECKING:
    from .samples import SampleEncoder

# Raised when some fine-tuning records come to give other tokens, so that no cached count or store passes for current.
_SAMPLES_VERSION = 2


@dataclass
class Documents:
    """Tokens, and the documents that they complete. A long document's first tokens come with no size yet."""

    tokens: NDArray[Any]
    skip_log: SkipLog
    sizes: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    origins: Origins = field(default_factory=lambda: Origins([], np.empty(0, ORIGIN)))
    weights: NDArray[np.float32] | None = None  # For fine-tuning: each token's loss weight, as a target.
    records: NDArray[np.int64] | None = None  # Which of a chunk's records they are. One record may give several.
    images: Images = NO_IMAGES
    kinds: Kinds | None = None  # For fine-tuning: each document's.


class Encoder:
    """A tokenizer with its options. With no tokenizer, records hold their own `input_ids`."""

    def __init__(
        self, tokenizer: Any, options: Options, workers: int = 1, storage_options: StorageOptions = None
    ) -> None:
        self.options = options
        self.tokenizer: Tokenizer | None = None
        self.key = options.json_key
        self.cleaner = Cleaner(options)
        self.samples: SampleEncoder | None = None
        self.prefix: tuple[int, ...] = ()
        self.suffix: tuple[int, ...] = ()
        self._specials: list[int] = []
        eod, size = options.eod_token, options.tokenizer_vocab_size
        if tokenizer is None:
            if options.fine_tuning:
                raise DataError("Chats, prompts and completions need a tokenizer (--tokenizer).")
            if options.strip or self.cleaner.repairs:
                raise DataError("strip, ftfy and wikitext change text, and so need a tokenizer (--tokenizer).")
            self.key = "input_ids" if self.key == Options.json_key else self.key
            self.info = TokenizerInfo("none", None, size, eod)
        else:
            processor = find_processor(tokenizer, options.use_processor, storage_options)
            tokenizer = processor.tokenizer if processor else tokenizer
            split = options.split_special_tokens and not options.fine_tuning
            reference = load_reference(tokenizer, split, workers, storage_options)
            if processor and processor.chat_template:
                reference.chat_templates = processor.chat_template
            fingerprint, known_size = reference.summary
            self.prefix, self.suffix, self._specials = (
                reference.prefix,
                reference.suffix,
                sorted(reference.specials.values()),
            )
            eod = next((id for id in (eod, reference.eos, *reference.suffix[-1:]) if id is not None), None)
            if options.append_eod and eod is None and not options.messages_key:
                known = ", ".join(f"{id} ({text})" for text, id in list(reference.specials.items())[:8])
                raise DataError(
                    f"The tokenizer {reference.name} declares no end token. Pass eod_token (--eod-token), or "
                    f"append_eod=False (--no-append-eod)." + (f" Its special tokens: {known}." if known else "")
                )
            if options.append_eod and eod is not None and self.suffix[-1:] != (eod,):
                self.suffix += (eod,)
            size = max(size or 0, known_size or 0) or None
            file = reference.definition and reference.definition[0]
            images = (processor.settings if processor else PATCHES) if options.has_images else None
            digest = xxhash.xxh3_64_hexdigest(reference.definition[1]) if reference.definition else None
            self.info = TokenizerInfo(
                reference.name, fingerprint, size, eod, reference.library, file, images, digest, reference.model_type
            )
            self.tokenizer = Tokenizer(reference, ENGINES if options.engine == "auto" else ())
            if options.fine_tuning:
                from . import samples  # Plain text has no need to import Jinja.

                self.samples = samples.SampleEncoder(reference, options, self.suffix, processor, storage_options)
        self.dtype = token_dtype(size and max(size - 1, eod or 0, *self.prefix, *self.suffix))

    @property
    def engine(self) -> str:
        return self.tokenizer.engine if self.tokenizer else "none"

    @property
    def notes(self) -> list[str]:
        """What a summary should say of these settings."""
        return self.samples.notes if self.samples else []

    @property
    def tokenizer_file(self) -> tuple[str, bytes] | None:
        return self.tokenizer.reference.definition if self.tokenizer else None

    @property
    def keys(self) -> list[str] | None:
        """The fields to read from each record. None: all of them."""
        return None if self.samples or self.key != self.options.json_key else [self.key]

    def settings_hash(self, dated: bool = True, ignoring: Collection[str] = ()) -> str | None:
        """A hash of all that decides the ids besides the input, or None for a callable: its code may have changed.

        Some chat templates write today's date. Without `dated`, ids made on another day count as the same.
        The options named in `ignoring` are left out.
        """
        options = {name: value for name, value in self.options.changed().items() if name not in ignoring}
        digest = xxhash.xxh3_64(repr((options, self.prefix, self.suffix, self.info.library)).encode())
        if self.tokenizer:
            if (definition := self.tokenizer_file) is None:
                return None
            digest.update(definition[1] + bytes([self.tokenizer.reference.split_special_tokens]))
        if hook := self.options.read_hook:
            if (hook_version := getattr(hook, "recipe", None)) is None:  # Only hooks of our own say what they do.
                return None
            digest.update(hook_version.encode())
        digest.update(self.cleaner.recipe.encode())
        if self.samples:
            digest.update(f"{_SAMPLES_VERSION} {self.samples.recipe(dated)}".encode())
        if self.samples and self.samples.placer:
            digest.update(self.samples.placer.folder.version.encode())
        return digest.hexdigest()

    def run_with_engine_fallback(self, job: Callable[[], None], repeatable: bool) -> None:
        """Run `job`, and again with the next engine whenever one proves wrong."""
        if self.tokenizer and repeatable:
            self.tokenizer.run_with_engine_fallback(job)
        else:
            job()

    def divide(
        self, source: Iterable[Chunk], fine: bool = False, part_bytes: int = 0
    ) -> Iterator[Chunk | DocumentPart]:
        """The chunks, with each long document of plain text in stretches."""
        if self.samples or not self.tokenizer:
            return iter(source)
        size, added = part_bytes or chunks.CHUNK_BYTES // 2, len(self.prefix + self.suffix)
        return LongDocumentSplitter(self.key, self.tokenizer.cutter(fine), size, self.options, self.cleaner, added)(
            source
        )

    def run(self, source: Iterable[Chunk], workers: int) -> Iterator[Documents]:
        """All the documents, in order."""
        return self.run_divided(self.divide(source), workers)

    def run_divided(self, items: Iterable[Chunk | DocumentPart], workers: int, length: int = 0) -> Iterator[Documents]:
        """One result for each item. `length` counts the tokens so far of a long document that is under way."""

        def encode(item: Chunk | DocumentPart) -> Documents | tuple[DocumentPart, NDArray[Any]]:
            return (item, self.encode_part(item).ids) if isinstance(item, DocumentPart) else self.encode(item)

        for part in in_order((partial(encode, item) for item in items), workers):
            if isinstance(part, Documents):
                yield part
                continue
            document_part, ids = part
            prefix = self.prefix if len(ids) and not length else ()
            suffix = self.suffix if document_part.last and length + len(ids) else ()
            documents = Documents(Ragged.of([ids], self.dtype).wrap(prefix, suffix).ids, document_part.skip_log)
            length += len(documents.tokens)
            if document_part.last and length:
                documents.sizes, documents.origins = np.array([length]), _origins(document_part.record, np.array([0]))
                length = 0
            elif document_part.last:
                document_part.count_empty()
            yield documents

    def encode_part(self, document_part: DocumentPart) -> Ragged:
        """Each piece's own ids."""
        assert self.tokenizer
        texts, _, skips = zip(*document_part.pieces, strict=True)
        ids, sizes = self.tokenizer.encode_pieces(text_array(texts), skips)
        return Ragged(self._accepted(ids, document_part.record, document_part.skip_log), sizes)

    def encode(self, chunk: Chunk) -> Documents:
        skip_log = SkipLog(self.options.skip_bad)
        if self.samples and self.tokenizer:
            records, tokens, weights, images, kinds = self.samples.encode(chunk, self.tokenizer, skip_log)
            ids = self._accepted(tokens.ids, chunk, skip_log, records, tokens.sizes)
            return Documents(ids, skip_log, tokens.sizes, _origins(chunk, records), weights.ids, records, images, kinds)
        if self.key != self.options.json_key:
            refuse_masks(chunk)
        values = chunk.column(self.key, TEXT if self.tokenizer else IDS, skip_log)
        records, encoded = self.encode_values(self.cleaner.column(values, skip_log), chunk, skip_log)
        if empty := len(values) - values.null_count - len(records):
            skip_log.counts["empty_documents_skipped"] += empty
        if len(kept := long_enough(encoded.sizes, self.options, skip_log)) < len(records):
            records, encoded = records[kept], encoded.take(kept)
        return Documents(encoded.ids, skip_log, encoded.sizes, _origins(chunk, records), records=records)

    def encode_values(self, values: pa.Array, chunk: Chunk, skip_log: SkipLog) -> tuple[NDArray[np.int64], Ragged]:
        """The values that have any tokens, and their documents."""
        sizes = np.diff(utf8(values)[1] if self.tokenizer else values.offsets.to_numpy())
        records = ((sizes > 0) & values.is_valid().to_numpy(zero_copy_only=False)).nonzero()[0]
        values = values if len(records) == len(values) else values.take(records)
        encoded = (
            self.tokenizer.encode(values) if self.tokenizer else Ragged(values.flatten().to_numpy(), sizes[records])
        )
        encoded = Ragged(self._accepted(encoded.ids, chunk, skip_log, records, encoded.sizes), encoded.sizes)
        if not encoded.sizes.all():
            kept = encoded.sizes > 0
            records, encoded = records[kept], Ragged(encoded.ids, encoded.sizes[kept])
        eod = self.info.eod_token
        if self.tokenizer is None and self.options.append_eod and eod is not None:
            unended = (encoded.ids[encoded.offsets[1:] - 1] != eod).nonzero()[0]
            return records, encoded.replace(unended, encoded.take(unended).wrap((), (eod,)))
        return records, encoded.wrap(self.prefix, self.suffix)

    def _accepted(
        self, ids: NDArray[Any], chunk: Chunk, skip_log: SkipLog, records: Any = (0,), sizes: Any = None
    ) -> NDArray[Any]:
        """`ids` in the store's type, with the control tokens among them counted."""
        if not len(ids):
            return ids.astype(self.dtype)
        low, high = int(ids.min()), int(ids.max())
        if low < 0 or high > np.iinfo(self.dtype).max:
            place = int(ids.argmin() if low < 0 else ids.argmax())
            record = records[0 if sizes is None else sizes.cumsum().searchsorted(place, "right")]
            remedy = "Ids cannot be negative." if low < 0 else "Give the true tokenizer_vocab_size."
            where = f"{chunk.file_of(record)}, {chunk.unit} {chunk.lines[record]}"
            raise DataError(f"{where}: token id {ids[place]:,} does not fit the store's {self.dtype}. {remedy}")
        ids = ids.astype(self.dtype)
        if not self.samples and (specials := [id for id in self._specials if low <= id <= high]):
            near = ids[(ids >= specials[0]) & (ids <= specials[-1])]
            if found := int(np.isin(near, specials).sum()):
                skip_log.counts["special_tokens_in_text"] += found
        return ids


def _origins(chunk: Chunk, records: NDArray[np.int64]) -> Origins:
    places = np.zeros(len(records), ORIGIN)
    places["line"] = chunk.lines[records]
    if chunk.file_numbers is not None:
        places["source"] = chunk.file_numbers[records]
    return Origins(chunk.files, places)
