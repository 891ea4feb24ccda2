"""Corpora made of parts of others, with nothing copied."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..order import Purpose, permutation
from ..storage.shared import shared
from ..util.cached import cached
from ..util.ranges import Ints, Tokens, bounds, expand, groups, overlaps
from .base import Corpus, Spans, for_each
from .columns import ColumnCorpus, common_columns
from .images import Images
from .info import ORIGIN, Origins
from .tokenizers import widest_tokenizer

if TYPE_CHECKING:
    import pyarrow as pa

_BLOCK = 2**16


class Runs(NamedTuple):
    """Spans that each hold some consecutive documents. A span's first and last document may be cut short."""

    spans: Spans
    firsts: Ints
    counts: Ints


def _refuse_pairs_among_others(corpora: Sequence[Corpus]) -> None:
    pairs = next((corpus for corpus in corpora if corpus.has_pairs), None)
    for other in () if pairs is None else corpora:
        if not other.has_pairs and len(other):
            raise DataError(
                f"{getattr(pairs, 'path', pairs)} holds preference pairs, and {getattr(other, 'path', other)} other"
                " documents. No loss trains on both, so keep them apart."
            )


class View(ColumnCorpus):
    """Runs of other corpora, end to end. It pickles as the recipe for them.

    The runs never point into another view, so reading costs the same however deeply views are nested.
    """

    def __init__(self, parents: Sequence[Corpus], recipe: Callable[[], Runs]) -> None:
        _refuse_pairs_among_others(parents)
        self._recipe = recipe
        self.dtype = np.result_type(*{parent.dtype for parent in parents})
        self._set_columns(
            common_columns(parent.token_columns for parent in parents),
            common_columns(parent.document_columns for parent in parents),
        )
        self.parents = parents
        self._widest = parents[0]
        if len(parents) > 1:
            self._widest = widest_tokenizer([(str(getattr(parent, "path", parent)), parent) for parent in parents])
        self.tokenizer = self._widest.tokenizer

    @cached
    def runs(self) -> Runs:
        return self._recipe()

    @cached
    def document_edges(self) -> Ints:
        return bounds(self.runs.counts)

    @cached
    def token_edges(self) -> Ints:
        return bounds(self.runs.spans.lengths)

    def __len__(self) -> int:
        return int(self.document_edges[-1])

    def offsets(self, documents: Ints) -> Ints:
        documents = np.asarray(documents, np.int64)
        offsets = np.full(len(documents), self.token_edges[-1])
        inside = np.flatnonzero(documents != len(self))
        run, theirs = self._find(documents[inside])
        spans = self.runs.spans

        def look_up(corpus: Corpus, chosen: Ints) -> None:
            theirs[chosen] = corpus.offsets(theirs[chosen])

        for_each(spans.corpora, spans.corpus[run], look_up)
        offsets[inside] = self.token_edges[run] + np.maximum(theirs - spans.starts[run], 0)
        return offsets

    def size_table(self) -> NDArray[Any]:
        spans, _, counts = self.runs
        if 0 < len(counts) <= len(spans.corpora):  # As when stores are joined.
            held = [spans.corpora[number] for number in spans.corpus.tolist()]
            if [[len(c), c.num_tokens] for c in held] == np.stack([counts, spans.lengths], axis=1).tolist():
                return np.concatenate([corpus.size_table() for corpus in held])
        return self.sizes

    def _bracket(self, positions: Ints) -> tuple[int, Ints]:
        run = np.minimum(self.token_edges.searchsorted(positions, "right"), len(self.runs.counts)) - 1
        spans = self.runs.spans.pick(run)
        theirs = spans.starts + positions - self.token_edges[run]

        def look_up(corpus: Corpus, chosen: Ints) -> None:
            theirs[chosen] = corpus.document_at(theirs[chosen])

        for_each(spans.corpora, spans.corpus, look_up)
        documents = self.document_edges[run] + theirs - self.runs.firsts[run]
        return 1, np.where(positions < self.num_tokens, documents, len(self))

    def locate(self, starts: Ints, lengths: Ints) -> Spans:
        run, skipped, lengths = _cells(self.token_edges, starts, lengths)
        spans = self.runs.spans
        return Spans(spans.corpora, spans.corpus[run], spans.starts[run] + skipped, lengths)

    def read(self, starts: Ints, lengths: Ints) -> Tokens:
        return self.locate(starts, lengths).read().astype(self.dtype, copy=False)

    def _token_values(self, name: str, starts: Ints, lengths: Ints) -> NDArray[Any]:
        spans = self.locate(starts, lengths)
        edges = bounds(spans.lengths)
        values = np.empty(edges[-1], self._token_columns[name])
        spans.read_token_column_into(name, values, edges[:-1])
        return values

    def read_images(self, starts: Ints, lengths: Ints) -> Images:
        spans = self.locate(starts, lengths)
        return spans.read_images(bounds(spans.lengths)[:-1])

    def _document_values(self, name: str, documents: Ints) -> NDArray[Any]:
        run, theirs = self._find(np.asarray(documents, np.int64))
        values = np.empty(len(run), self._document_columns[name])
        for number, chosen in groups(self.runs.spans.corpus[run]):
            values[chosen] = self.runs.spans.corpora[number].read_document_column(name, theirs[chosen])
        return values

    @property
    def field_types(self) -> Mapping[str, "pa.DataType"]:
        from .joined_fields import joined_types

        return joined_types(holders(self))

    def read_field(self, name: str, documents: Ints | None = None) -> "pa.ChunkedArray":
        from .joined_fields import read_joined

        if name not in self.field_types:
            return super().read_field(name, documents)
        if documents is None:
            holder, theirs = held_documents(self)
        else:
            run, theirs = self._find(np.asarray(documents, np.int64))
            holder = self.runs.spans.corpus[run]
        return read_joined(holders(self), name, holder, theirs, warn=documents is None)

    def origins(self, documents: Ints) -> Origins:
        run, theirs = self._find(np.asarray(documents, np.int64))
        sources, places = [""], np.zeros(len(run), ORIGIN)
        for number, chosen in groups(self.runs.spans.corpus[run]):
            if known := self.runs.spans.corpora[number].origins(theirs[chosen]):
                places[chosen] = known.places
                places["source"][chosen] += len(sources)
                sources += known.sources
        used, places["source"] = np.unique(places["source"], return_inverse=True)
        return Origins([sources[number] for number in used.tolist()], places)

    def tokenizer_file(self) -> tuple[str, bytes] | None:
        return self._widest.tokenizer_file()

    def _find(self, documents: Ints) -> tuple[Ints, Ints]:
        """Each document's run, and its number in the corpus that holds it."""
        if len(documents) and not 0 <= documents.min() <= documents.max() < len(self):
            raise IndexError(f"The corpus has only {len(self):,} documents.")
        run = self.document_edges.searchsorted(documents, "right") - 1
        return run, self.runs.firsts[run] + documents - self.document_edges[run]


class Selection(View):
    """Whole documents of one corpus, which it asks for everything. It works out runs only for those who ask for them.

    It keeps a number and a position for each document, and the processes of a machine share both.
    """

    def __init__(self, corpus: Corpus, documents: NDArray[Any], edges: Ints | None = None) -> None:
        super().__init__([corpus], partial(_selected, corpus, documents))
        self.corpus, self.documents = corpus, documents
        if edges is not None:
            vars(self)["_edges"] = edges

    def __getstate__(self) -> dict[str, Any]:
        return {"corpus": self.corpus, "documents": self.documents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Selection.__init__(self, state["corpus"], document_numbers(state["corpus"], state["documents"]))

    @cached
    def _edges(self) -> Ints:
        """Where each document starts, from any base: the groups of a corpus have slices of one array."""
        return token_edges_of(self.corpus, self.documents)

    def __len__(self) -> int:
        return len(self.documents)

    def offsets(self, documents: Ints) -> Ints:
        documents = np.asarray(documents, np.int64)
        if len(documents) and not 0 <= documents.min() <= documents.max() <= len(self):
            raise IndexError(f"The corpus has only {len(self):,} documents.")
        offsets: Ints = self._edges[documents] - self._edges[0]
        return offsets

    def size_table(self) -> NDArray[Any]:
        return np.diff(self._edges)

    def document_at(self, positions: Ints) -> Ints:
        documents: Ints = self._edges.searchsorted(positions + self._edges[0], "right") - 1
        return documents

    def locate(self, starts: Ints, lengths: Ints) -> Spans:
        documents, skipped, lengths = _cells(self._edges, starts, lengths)
        return self.corpus.locate(self.corpus.offsets(self._theirs(documents)) + skipped, lengths)

    def _document_values(self, name: str, documents: Ints) -> NDArray[Any]:
        return self.corpus.read_document_column(name, self._theirs(documents))

    def read_field(self, name: str, documents: Ints | None = None) -> "pa.ChunkedArray":
        return self.corpus.read_field(name, self._theirs(np.arange(len(self)) if documents is None else documents))

    def origins(self, documents: Ints) -> Origins:
        return self.corpus.origins(self._theirs(documents)) or Origins([""], np.zeros(len(documents), ORIGIN))

    def _theirs(self, documents: Ints) -> Ints:
        documents = np.asarray(documents, np.int64)
        if len(documents) and not 0 <= documents.min() <= documents.max() < len(self):
            raise IndexError(f"The corpus has only {len(self):,} documents.")
        return self.documents[documents].astype(np.int64)

    def runs_in(self, firsts: Ints, counts: Ints, starts: Ints, ends: Ints) -> Runs:
        """`runs_of`, at a cost in step with these ranges and not with the whole."""
        theirs, edges = self._theirs(expand(firsts, counts)), bounds(counts)
        is_edge = np.ones(len(theirs) + 1, bool)
        is_edge[1:-1] = np.diff(theirs) != 1
        is_edge[edges] = True
        run_edges = np.flatnonzero(is_edge)
        run_firsts, run_counts = theirs[run_edges[:-1]], np.diff(run_edges)
        lows, highs = self.corpus.offsets(run_firsts), self.corpus.offsets(run_firsts + run_counts)
        lows[run_edges.searchsorted(edges[:-1])] += starts - self.offsets(firsts)
        highs[run_edges.searchsorted(edges[1:]) - 1] -= self.offsets(firsts + counts) - ends
        return runs_of(self.corpus, run_firsts, run_counts, lows, highs)


def _selected(corpus: Corpus, documents: NDArray[Any]) -> Runs:
    firsts = documents.astype(np.int64)
    return document_runs(corpus, firsts, firsts + 1)


def _number_type(corpus: Corpus) -> type[np.integer[Any]]:
    return np.uint32 if len(corpus) < 2**32 else np.int64


def document_numbers(corpus: Corpus, documents: NDArray[Any]) -> NDArray[Any]:
    """These numbers as a `Selection` keeps them."""

    def blocks() -> Iterator[Ints]:
        return (documents[first : first + _BLOCK] for first in range(0, len(documents), _BLOCK))

    return shared("numbers", [documents], blocks, _number_type(corpus), len(documents))


def numbers_in_mask(corpus: Corpus, mask: NDArray[np.bool_]) -> NDArray[Any]:
    """The same, for the documents where `mask` is true."""

    def blocks() -> Iterator[Ints]:
        return (first + np.flatnonzero(mask[first : first + _BLOCK]) for first in range(0, len(mask), _BLOCK))

    return shared("numbers in a mask", [mask], blocks, _number_type(corpus), int(np.count_nonzero(mask)))


def token_edges_of(corpus: Corpus, documents: NDArray[Any]) -> Ints:
    """Where these documents start when laid end to end, and then where the last one ends."""
    if len(documents) > len(corpus) // 64:  # Then the index is best read in order.
        sizes, places = corpus.size_table(), documents
    else:
        numbers = documents.astype(np.int64)
        sizes, places = corpus.offsets(numbers + 1) - corpus.offsets(numbers), np.arange(len(numbers))
    items = sizes.view(f"V{sizes.itemsize}")  # `take` would copy all of an unaligned array of numbers.

    def blocks() -> Iterator[Ints]:
        yield (edges := np.zeros(1, np.int64))
        for first in range(0, len(places), _BLOCK):
            own = items.take(places[first : first + _BLOCK]).view(sizes.dtype).astype(np.int64)
            own[0] += edges[-1]
            yield (edges := own.cumsum())

    return shared("token edges", [sizes, places], blocks, np.int64, len(documents) + 1)


def _cells(edges: Ints, starts: Ints, lengths: Ints) -> tuple[Ints, Ints, Ints]:
    """Token ranges, counted from the first edge and cut at each: every piece's cell, place in it, and length."""
    starts, lengths = np.asarray(starts, np.int64) + edges[0], np.asarray(lengths, np.int64)
    if not lengths.all():
        starts, lengths = starts[lengths != 0], lengths[lengths != 0]
    ends = starts + lengths
    if len(starts) and (starts.min() < edges[0] or ends.max() > edges[-1]):
        raise IndexError(f"The corpus has only {edges[-1] - edges[0]:,} tokens.")
    counts, cells = overlaps(edges, starts, ends)
    begins = np.maximum(starts.repeat(counts), edges[cells])
    return cells, begins - edges[cells], np.minimum(ends.repeat(counts), edges[cells + 1]) - begins


def span_batches(corpus: Corpus) -> Iterator[Spans]:
    """The spans of all of a corpus's runs. Those of a `Selection` come some at a time, and no run is cut for that."""
    cuts = [0]
    if isinstance(corpus, Selection):
        for first in range(_BLOCK, len(corpus), _BLOCK):
            gaps = np.flatnonzero(np.diff(corpus.documents[first - 1 : first + _BLOCK]) != 1)
            cuts += (first + gaps[:1]).tolist()
    for first, end in zip(cuts, [*cuts[1:], len(corpus)], strict=True):
        yield document_runs(corpus, np.array([first]), np.array([end])).spans


def holders(corpus: Corpus) -> Sequence[Corpus]:
    """The corpora that really hold the tokens."""
    if isinstance(corpus, Selection):
        return holders(corpus.corpus)
    return corpus.runs.spans.corpora if isinstance(corpus, View) else [corpus]


def held_documents(corpus: Corpus) -> tuple[Ints, Ints]:
    """For each document: the place among `holders` of the corpus that holds it, and its number there."""
    spans, firsts, counts = document_runs(corpus, np.array([0]), np.array([len(corpus)]))
    return spans.corpus.repeat(counts), expand(firsts, counts)


def runs_of(corpus: Corpus, firsts: Ints, counts: Ints, starts: Ints, ends: Ints) -> Runs:
    """These ranges of documents, each cut to a range of tokens, as runs of the corpora that hold them."""
    if not isinstance(corpus, View):
        return Runs(Spans((corpus,), np.zeros(len(firsts), np.int64), starts, ends - starts), firsts, counts)
    if isinstance(corpus, Selection):
        return corpus.runs_in(firsts, counts, starts, ends)
    repeats, run = overlaps(corpus.document_edges, firsts, firsts + counts)

    def clip(edges: Ints, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        lows, highs = np.maximum(lows.repeat(repeats), edges[run]), np.minimum(highs.repeat(repeats), edges[run + 1])
        return lows - edges[run], highs - lows

    skipped_documents, counts = clip(corpus.document_edges, firsts, firsts + counts)
    skipped_tokens, lengths = clip(corpus.token_edges, starts, ends)
    spans = corpus.runs.spans.pick(run)
    spans = spans._replace(starts=spans.starts + skipped_tokens, lengths=lengths)
    return Runs(spans, corpus.runs.firsts[run] + skipped_documents, counts)


def joined(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """These ranges without the empty ones, and with neighbours that touch made one."""
    starts, ends = starts[ends > starts], ends[ends > starts]
    apart = starts[1:] != ends[:-1]
    return np.concatenate([starts[:1], starts[1:][apart]]), np.concatenate([ends[:-1][apart], ends[-1:]])


def document_runs(corpus: Corpus, firsts: Ints, ends: Ints) -> Runs:
    """Runs for these ranges of whole documents."""
    firsts, ends = joined(firsts, ends)
    return runs_of(corpus, firsts, ends - firsts, corpus.offsets(firsts), corpus.offsets(ends))


def join_spans(parts: Sequence[Spans]) -> Spans:
    """Spans end to end. A corpus that several of them use is listed once, so that it is read once."""
    corpora = {id(corpus): corpus for spans in parts for corpus in spans.corpora}
    numbers = {key: number for number, key in enumerate(corpora)}
    return Spans(
        list(corpora.values()),
        np.concatenate([np.array([numbers[id(corpus)] for corpus in spans.corpora])[spans.corpus] for spans in parts]),
        np.concatenate([spans.starts for spans in parts]),
        np.concatenate([spans.lengths for spans in parts]),
    )


def concatenate(corpora: Sequence[Corpus]) -> Corpus:
    """The documents of each corpus in turn."""
    return corpora[0] if len(corpora) == 1 else View(corpora, partial(concatenated_runs, list(corpora)))


def concatenated_runs(corpora: Sequence[Corpus]) -> Runs:
    parts = [document_runs(corpus, np.array([0]), np.array([len(corpus)])) for corpus in corpora]
    spans, firsts, counts = zip(*parts, strict=True)
    return Runs(join_spans(spans), np.concatenate(firsts), np.concatenate(counts))


def shuffle(corpus: Corpus, seed: int) -> Corpus:
    return View([corpus], partial(_shuffled, corpus, int(seed)))


def _shuffled(corpus: Corpus, seed: int) -> Runs:
    order, edges = (
        permutation(len(corpus), seed, Purpose.SHUFFLE_DOCUMENTS),
        bounds(corpus.sizes),
    )  # Read the index in order.
    return runs_of(corpus, order, np.broadcast_to(np.int64(1), order.shape), edges[order], edges[1:][order])
