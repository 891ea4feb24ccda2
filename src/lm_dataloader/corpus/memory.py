"""Documents in memory."""

from ..util.ranges import Ints, Tokens, bounds, copy_ranges, gather
from .base import Corpus
from .images import NO_IMAGES, Images
from .info import TokenizerInfo
from .kinds import Kinds
from .weights import Weights, narrowed


class MemoryCorpus(Corpus):
    def __init__(
        self,
        tokens: Tokens,
        sizes: Ints,
        tokenizer: TokenizerInfo | None,
        weights: Weights | None = None,
        images: Images = NO_IMAGES,
        kinds: Kinds | None = None,
    ) -> None:
        self.dtype, self.tokenizer = tokens.dtype, tokenizer
        self._tokens, self._edges, self._images = tokens, bounds(sizes), images
        self._kinds = kinds
        self._weights = None if weights is None else narrowed(weights)
        self.weight_dtype = None if self._weights is None else self._weights.dtype

    def __len__(self) -> int:
        return len(self._edges) - 1

    def offsets(self, documents: Ints) -> Ints:
        return self._edges[documents]

    def document_at(self, positions: Ints) -> Ints:
        return self._edges.searchsorted(positions, "right") - 1

    def read(self, starts: Ints, lengths: Ints) -> Tokens:
        return gather(self._tokens, starts, lengths)

    def read_into(self, target: Tokens, places: Ints, starts: Ints, lengths: Ints) -> None:
        copy_ranges(self._tokens, starts, target, places, lengths)

    def kinds(self, documents: Ints) -> Kinds:
        return self.guessed_kinds(documents) if self._kinds is None else self._kinds[documents]

    def read_images(self, starts: Ints, lengths: Ints) -> Images:
        return self._images.within(starts, lengths)

    def read_weights(self, starts: Ints, lengths: Ints) -> Weights:
        return (
            super().read_weights(starts, lengths) if self._weights is None else gather(self._weights, starts, lengths)
        )
