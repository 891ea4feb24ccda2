"""Tables and streams of records as datasets: each record is a row."""

import copy
import operator
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...errors import positive
from ...order import permute
from ...records.values import to_batch
from ...rows.base import RowDataset
from ...rows.formats import Batch, Convert, Format
from ...rows.streamed import BuiltPool, PoolCheckpoint, Streamed
from ...tables import stream, table
from ...tables.features import Padding
from ...tables.storage import common_schema, conformed
from ...util.ranges import Ints, bounds
from .collate import Collate

_POOL_RECORDS = 1000


class Records(NamedTuple):
    """The records of some rows, in the place of both a `Plan` and its `Rows`. Filler has no record."""

    parts: list[pa.RecordBatch]  # Those of a stream may differ in their types.
    edges: Ints
    example: pa.RecordBatch  # One record, for a batch that has none.

    def between(self, first: int, end: int) -> "Records":
        edges = self.edges[first : end + 1]
        parts, low, high = [], int(edges[0]), int(edges[-1])
        for part in self.parts:
            if max(low, 0) < min(high, len(part)):
                parts.append(part[max(low, 0) : high])
            low, high = low - len(part), high - len(part)
        return Records(parts, edges - edges[0], self.example)

    def joined(self) -> pa.RecordBatch:
        if len(self.parts) <= 1:
            return self.parts[0] if self.parts else self.example
        schema = common_schema([part.schema for part in self.parts])
        return pa.concat_batches([conformed(part, schema) for part in self.parts])

    def with_filler(self, is_filler: NDArray[np.bool_]) -> "Records":
        return self._replace(edges=self.edges[bounds(~is_filler)])

    def targets(self) -> Ints:
        return np.diff(self.edges)

    def read(self, seq_length: int, isolated: bool) -> "Records":
        return self


class _Batched(RowDataset):
    seq_length = 512  # A guess, which only sets how far the Loader reads ahead.
    tokenizer = None
    padded, isolated, is_random_access = True, False, False
    _collate: Collate

    def formatter(self, format: str | Format) -> Format:
        if format != "hf":
            raise ValueError(f"Records come as dicts, so there is no format {format!r} for them. See LMDataset.")
        return self._batch

    def _batch(self, records: Any, padded: bool, convert: Convert) -> Batch:
        return self._collate(records.joined(), convert, is_filler=not records.parts)

    def check_filler(self) -> None:
        self._batch(self.plan(np.empty(0, np.int64), None), True, np.asarray)


class _Table(_Batched):
    def __init__(self, records: table.Dataset, collate: Collate, shuffle: bool, seed: int) -> None:
        if not len(records):
            raise ValueError("The table is empty.")
        self._table, self._collate, self._shuffle, self._seed = records, collate, shuffle, seed

    def __len__(self) -> int:
        return len(self._table)

    def plan(self, positions: Ints, isolate: bool | None) -> Any:
        rows = permute(positions, len(self), self._seed) if self._shuffle else positions % len(self)
        parts = [part for part in self._table.to_arrow(rows).combine_chunks().to_batches() if len(part)]
        return Records(parts, np.arange(len(rows) + 1), self._table.to_arrow(slice(1)).to_batches()[0])

    def describe(self, position: int) -> dict[str, Any]:
        return {"rows": len(self), "fingerprint": self._table.fingerprint, "shuffle": self._shuffle, "seed": self._seed}

    def for_evaluation(self) -> Self:
        return self


class _Stream(_Batched, Streamed):
    def __init__(self, records: stream.IterableDataset, collate: Collate) -> None:
        super().__init__()
        self._stream, self._collate = copy.copy(records), collate
        self._example: pa.RecordBatch | None = None

    def _build(self, mark: PoolCheckpoint) -> BuiltPool:
        reading, self._reading = self._reading, None
        if reading and reading[0] is mark.cursor:
            blocks, block = reading[1]
        else:
            blocks = self._stream.blocks(_POOL_RECORDS, mark.cursor, epoch=self._stream.epoch + mark.epoch)
            _, block = next(blocks, (None, []))
        following, next_block = next(blocks, (None, None))
        self._reading = following and (following, (blocks, next_block))
        records = to_batch(block)
        self._example = self._example or records.slice(0, 1)
        return BuiltPool(len(records), records, following)

    def _why_empty(self, last: BuiltPool) -> str:
        return "The stream has no records."

    def plan(self, positions: Ints, isolate: bool | None) -> Any:
        parts = [records.take(rows) for records, _, rows in self._located(positions)]  # The positions ascend.
        example = self._example or self._pool(0).contents.slice(0, 1)
        return Records(parts, np.arange(len(positions) + 1), example)

    def describe(self, position: int) -> dict[str, Any]:
        return {name: ascii(value) for name, value in self._stream.identity().items()}

    def for_evaluation(self) -> Self:
        return self


def as_dataset(
    records: Any,
    evaluation: bool,
    *,
    shuffle: bool | None = None,
    seed: int = 0,
    pad_to: int | None = None,
    pad_to_multiple_of: int = 1,
    pad_token_id: int | None = None,
) -> RowDataset:
    if not isinstance(records, table.Dataset | stream.IterableDataset):
        kind = f"{type(records).__module__.partition('.')[0]}.{type(records).__name__}"
        raise TypeError(
            f"A Loader takes one of our datasets, tables or streams, not {kind}. Wrap a corpus in LMDataset."
        )
    padding = records.padding or Padding(None, "right")
    padding = padding if pad_token_id is None else padding._replace(id=pad_token_id)
    collate = Collate(
        padding, pad_to and positive("pad_to", pad_to), positive("pad_to_multiple_of", pad_to_multiple_of)
    )
    if isinstance(records, table.Dataset):
        return _Table(records, collate, not evaluation if shuffle is None else bool(shuffle), operator.index(seed))
    if shuffle or seed:
        raise ValueError("A stream keeps its own order. Call its shuffle(seed) method.")
    if records.resume_point:
        raise ValueError("The stream has a loaded state, but a Loader keeps its own. Save and load the Loader's.")
    return _Stream(records, collate)
