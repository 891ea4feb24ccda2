"""What a step holds, and which steps hold a document."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..corpus.base import Corpus, item_number
from ..encoding.decoding import given_decoder, own_decoder
from ..errors import positive
from ..rows.base import RowDataset
from ..rows.dataset import LMDataset
from ..rows.provenance import origins_of, pieces_at, positions_of, sources
from ..tokenize.decode import Decoder
from ..util.ranges import Ints, Tokens
from .cursor import Cursor
from .report import table

_SHOWN_SPANS, _SHOWN_TOKENS = 200, 12


@dataclass(frozen=True)
class Span:
    """The tokens from `start` to `end` of one document, and their place in a step."""

    source: str
    document: int | None  # As the source's corpus numbers it. A stream's documents have no number, file or line.
    start: int
    end: int
    file: str | None
    line: int | None
    excluded: bool  # If so, the model gets blanks in the place of `ids`.
    rank: int | None  # None, like `batch`, where it is not known how many ranks had the step.
    batch: int | None  # Among that rank's batches of the step.
    row: int  # In that batch; where the rank is not known, in the step.
    column: int
    _read: Callable[[], Tokens] = field(repr=False, compare=False)
    _decoder: Callable[[], Decoder] = field(repr=False, compare=False)

    @property
    def ids(self) -> Tokens:
        return self._read()

    @property
    def text(self) -> str:
        """Where the tokenizer is not known, the ids, as in `<464><3290>`."""
        return self._decoder().text(self.ids.tolist())


class Explanation(list[Span]):
    """The spans of a step, in order. It prints as a table."""

    def __repr__(self) -> str:
        lines = []
        for span in self[:_SHOWN_SPANS]:
            ids, origin = span.ids.tolist(), span.file and f"{span.file}:{span.line}"
            text = span._decoder().text(ids[:_SHOWN_TOKENS]) + "..." * (len(ids) > _SHOWN_TOKENS)
            place = span.rank, span.batch, span.row, span.source, span.document
            lines.append([*place, f"{span.start}:{span.end}", origin, "(excluded) " * span.excluded + text])
        more = f"\n... and {len(self) - _SHOWN_SPANS:,} more spans" * (len(self) > _SHOWN_SPANS)
        return table(["rank", "batch", "row", "source", "document", "tokens", "from", "text"], lines) + more


class Run(NamedTuple):
    """A run's rows, and how they were cut into steps."""

    dataset: RowDataset
    cursor: Cursor
    batch_size: int
    evaluation: bool
    own_from: int  # Earlier steps were another process's, and a state does not say how many ranks shared them.

    def explain(self, step: int, rank: int | None, world_size: int | None, tokenizer: Any) -> Explanation:
        positions, places = self._rows(step, rank, world_size)
        leaves = {name: leaf for name, (leaf, _) in sources(self.dataset).items()}
        given = None if tokenizer is None else given_decoder(tokenizer, self.dataset.tokenizer)
        spans = []
        by_source = sorted(pieces_at(self.dataset, positions), key=lambda piece: piece.source)
        for name, group in groupby(by_source, lambda piece: piece.source):
            leaf, pieces = leaves[name], list(group)
            documents = np.array([piece.document for piece in pieces])
            numbered = isinstance(leaf, LMDataset)
            origins = origins_of(pieces[0].corpus, documents) if numbered else [(None, None)] * len(pieces)
            excluded = np.isin(documents, leaf.exclude if isinstance(leaf, LMDataset) else []).tolist()
            decoder = partial(_decoder, given, pieces[0].corpus if numbered else leaf)
            for piece, origin, is_excluded in zip(pieces, origins, excluded, strict=True):
                document = piece.document if numbered else None
                read = partial(_read, piece.corpus, piece.document, piece.start, piece.end)
                source = name, document, piece.start, piece.end, *origin, is_excluded
                spans.append((piece.row, Span(*source, *places[piece.row], piece.column, read, decoder)))
        return Explanation(span for _, span in sorted(spans, key=lambda item: (item[0], item[1].column)))

    def _rows(
        self, step: int, rank: int | None, stated: int | None
    ) -> tuple[Ints, list[tuple[int | None, int | None, int]]]:
        """The positions of a step's rows, and each one's rank, batch and row."""
        phase = self.cursor.ended_phase_at(step, self.dataset)
        if stated is None:
            world_size, misfit = divmod(phase.step_rows, self.batch_size * self.cursor.batches_per_step)
            known = not misfit and step >= self.own_from and phase.step_rows == self.cursor.phases[-1].step_rows
        else:
            world_size, known = positive("world_size", stated), True
            if phase.step_rows % (self.batch_size * world_size):
                raise ValueError(
                    f"Step {step:,} has {phase.step_rows:,} rows, which {world_size:,} ranks cannot take in batches of"
                    f" {self.batch_size:,}. Give the Loader the run's batch_size, and load the run's state."
                )
        if rank is not None and not known:
            raise ValueError(f"The ranks of step {step:,} are not known. Give its world_size, or leave rank out.")
        if rank is not None and not 0 <= rank < world_size:
            raise ValueError(f"There is no rank {rank} among {world_size:,}. Give the run's world_size.")
        size = self.batch_size if known else phase.step_rows
        slots = np.arange(phase.step_rows // size)
        positions = phase.positions(np.full(len(slots), step), slots, len(slots), size)
        chosen, places = [], list[tuple[int | None, int | None, int]]()
        for number in np.flatnonzero(positions >= 0).tolist():
            batch, holder = divmod(number // size, world_size) if known else (None, None)
            if rank in (None, holder):
                chosen.append(number)
                places.append((holder, batch, number % size))
        return positions[chosen] % phase.epoch_rows if self.evaluation else positions[chosen], places

    def find(self, document: int, source: str | int | None, until: int | None) -> list[int]:
        leaves = {name: leaf for name, (leaf, _) in sources(self.dataset).items()}
        name = next(iter(leaves)) if source is None and len(leaves) == 1 else str(source)
        if name not in leaves:
            raise ValueError(f"Give source=, as one of {', '.join(map(repr, leaves))}; got {source!r}.")
        if not isinstance(leaf := leaves[name], LMDataset):
            raise TypeError("Only an LMDataset numbers its documents, so find cannot search a stream or a table.")
        if until is None and not self.dataset.sized:
            raise ValueError("Nobody knows where a stream's epoch ends. Give until=, the step at which to stop.")
        if until is None:
            until = self.cursor.phases[-1].steps_for(len(self.dataset)) if self.evaluation else self.cursor.epoch_end()
        end = int(self.cursor.phase_at(until).rows_of(until)[0])
        end = min(end, len(self.dataset)) if self.evaluation else end
        positions = positions_of(self.dataset, name, item_number(document, len(leaf.corpus)), end)
        return sorted({step for step in map(self._step_of, positions.tolist()) if step is not None})

    def _step_of(self, position: int) -> int | None:
        """None for a row that `drop_last` leaves out."""
        phase = next(phase for phase in reversed(self.cursor.phases) if phase.row <= position)
        epoch_end = phase.epoch_end(position)
        first = max(phase.row, epoch_end - phase.epoch_rows)
        steps = (position - first) // phase.step_rows
        return phase.step_at(first) + steps if steps < phase.steps_for(epoch_end - first) else None


def _read(corpus: Corpus, document: int, start: int, end: int) -> Tokens:
    return corpus.read(corpus.offsets(np.array([document])) + start, np.array([end - start]))


def _decoder(given: Decoder | None, source: Any) -> Decoder:
    return given or own_decoder(source)
