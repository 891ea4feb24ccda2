"""Between a dataset's rows and its sources' documents, both ways. Nothing here reads a token."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..corpus.base import Corpus
from ..util.ranges import Ints, bounds, expand, groups
from .base import RowDataset
from .blend import BlendableDataset
from .dataset import LMDataset
from .overlong import kept_numbers, original_numbers
from .plan import Plan

ONLY_SOURCE = "dataset"  # The name of a source that is in no blend.


class Piece(NamedTuple):
    """The tokens from `start` to `end` of a document, which begin at `column` of `row`."""

    row: int
    column: int
    source: str
    corpus: Corpus  # A stream's is a pool in memory, whose document numbers mean nothing outside it.
    document: int
    start: int
    end: int


def sources(dataset: RowDataset, rows: int = 0, name: str = "") -> dict[str, tuple[RowDataset, int]]:
    """Each source by name (`outer/inner` in nested blends), with how many of the first `rows` rows it gives."""
    if not isinstance(dataset, BlendableDataset):
        return {name or ONLY_SOURCE: (dataset, rows)}
    found = {}
    for inner, used in dataset.counts(rows).items():
        found.update(sources(dataset.datasets[inner], used, _path(name, inner)))
    return found


def _path(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer else inner


def pieces_at(dataset: RowDataset, positions: Ints) -> list[Piece]:
    """What the rows at `positions` hold, in order. Rows are numbered by their place in `positions`."""
    return sorted(_pieces(dataset, positions, np.arange(len(positions)), ""), key=lambda piece: piece[:2])


def _pieces(dataset: RowDataset, positions: Ints, rows: Ints, name: str) -> Iterator[Piece]:
    if isinstance(dataset, BlendableDataset):
        for inner, places, own in dataset.deal(positions):
            yield from _pieces(dataset.datasets[inner], own, rows[places], _path(name, inner))
        return
    name = name or ONLY_SOURCE
    if isinstance(dataset, LMDataset):
        edges, starts, lengths = dataset.layout.ranges(dataset.rows_at(positions))
        fields = _by_document(dataset.fitting, *_placed(rows, edges, dataset.layout.widths(lengths)), starts, lengths)
        fields[2] = original_numbers(dataset.fitting, fields[2])
        yield from (Piece(row, column, name, dataset.corpus, *rest) for row, column, *rest in fields.T.tolist())
        return
    plan = dataset.plan(positions, None)
    if not isinstance(plan, Plan):
        raise TypeError("The rows of a table are its records, and have no documents. Use loader.batch(step).")
    spans = plan.spans
    ranges = np.stack([*_placed(rows, plan.span_edges, plan.span_widths()), spans.starts, spans.lengths])
    for number, chosen in groups(spans.corpus):
        pool = spans.corpora[number]
        fields = _by_document(pool, *ranges[:, chosen])
        yield from (Piece(row, column, name, pool, *rest) for row, column, *rest in fields.T.tolist())


def _placed(rows: Ints, edges: Ints, widths: Ints) -> tuple[Ints, Ints]:
    """The row and the column of each range, where row i has the ranges from `edges[i]` to `edges[i + 1]`."""
    counts, before = np.diff(edges), bounds(widths)
    return rows.repeat(counts), before[:-1] - before[edges[:-1]].repeat(counts)


def _by_document(corpus: Corpus, rows: Ints, columns: Ints, starts: Ints, lengths: Ints) -> Ints:
    """Cut ranges where documents end. Gives the pieces' rows, columns, documents, starts and ends."""
    first, last = corpus.document_at(np.concatenate([starts, starts + lengths - 1])).reshape(2, -1)
    documents, which = expand(first, last - first + 1), np.arange(len(rows)).repeat(last - first + 1)
    offsets = corpus.offsets(documents)
    begins = np.maximum(offsets, starts[which])
    ends = np.minimum(corpus.offsets(documents + 1), (starts + lengths)[which])
    fields = [rows[which], columns[which] + begins - starts[which], documents, begins - offsets, ends - offsets]
    return np.stack(fields)[:, ends > begins]


def origins_of(corpus: Corpus, documents: Ints) -> list[tuple[str | None, int | None]]:
    """The file and line of each document, or None twice."""
    if (origins := corpus.origins(documents)) is None:
        return [(None, None)] * len(documents)
    named = ((origins.sources[source], line) for source, line in origins.places.tolist())
    return [(file, line) if file else (None, None) for file, line in named]


def positions_of(dataset: RowDataset, source: str, document: int, end: int, name: str = "") -> Ints:
    """The positions before `end` of the rows that hold any of a source's document."""
    found = [np.empty(0, np.int64)]
    if isinstance(dataset, BlendableDataset):
        for inner, used in dataset.counts(end).items():
            if f"{source}/".startswith(f"{_path(name, inner)}/"):
                own = positions_of(dataset.datasets[inner], source, document, used, _path(name, inner))
                found.append(dataset.positions_of(inner, own))
    elif isinstance(dataset, LMDataset) and source == (name or ONLY_SOURCE):
        for kept in kept_numbers(dataset.fitting, np.array([document])).tolist():
            passes = np.arange(-(-end // dataset.rows_per_pass))[:, None]
            items = passes * dataset.rows_per_pass + dataset.layout.rows_of(kept)
            found.append(dataset.positions_of(items.ravel()))
    positions = np.concatenate(found)
    return positions[positions < end]
