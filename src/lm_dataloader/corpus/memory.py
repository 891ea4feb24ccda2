"""Documents in memory."""

from typing import Any

from numpy.typing import NDArray

from ..util.ranges import Ints, Tokens, copy_ranges, gather
from .columns import ColumnCorpus
from .documents import ORIGINS, WEIGHTS, DocumentBatch
from .images import Images
from .info import Origins, TokenizerInfo
from .weights import narrowed


class MemoryCorpus(ColumnCorpus):
    """A batch of documents as a corpus. A part of a document counts as a whole one."""

    def __init__(self, batch: DocumentBatch, tokenizer: TokenizerInfo | None) -> None:
        if WEIGHTS in batch.token_columns:
            batch = batch.with_columns(tokens={WEIGHTS: narrowed(batch.token_columns[WEIGHTS])})
        self.dtype, self.tokenizer = batch.tokens.dtype, tokenizer
        self._batch, self._edges = batch, batch.offsets
        self._set_columns(
            {name: values.dtype for name, values in batch.token_columns.items()},
            {name: values.dtype for name, values in batch.document_columns.items() if name != ORIGINS},
        )

    def __len__(self) -> int:
        return len(self._batch)

    def offsets(self, documents: Ints) -> Ints:
        return self._edges[documents]

    def document_at(self, positions: Ints) -> Ints:
        return self._edges.searchsorted(positions, "right") - 1

    def read(self, starts: Ints, lengths: Ints) -> Tokens:
        return gather(self._batch.tokens, starts, lengths)

    def read_into(self, target: Tokens, places: Ints, starts: Ints, lengths: Ints) -> None:
        copy_ranges(self._batch.tokens, starts, target, places, lengths)

    def read_images(self, starts: Ints, lengths: Ints) -> Images:
        return self._batch.images.within(starts, lengths)

    def origins(self, documents: Ints) -> Origins | None:
        origins = self._batch.origins
        return origins and Origins(origins.sources, origins.places[documents])

    def _token_values(self, name: str, starts: Ints, lengths: Ints) -> NDArray[Any]:
        return gather(self._batch.token_columns[name], starts, lengths)

    def _document_values(self, name: str, documents: Ints) -> NDArray[Any]:
        return self._batch.document_columns[name][documents]
