"""A stream: records read as they are needed, through lazy steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import xxhash

from ..errors import DataError
from ..records.values import Block, Record, to_batch, to_records
from ..util.extras import require
from ..util.pytorch import IterableForTorch, SharedNumbers, worker_share
from .features import Padding
from .formats import ColumnFormat, check_columns, lacking, listed, renamed
from .functions import ROWS_AT_ONCE, Call
from .pipeline import Pipeline
from .state import WHOLE, State, WorkerShare
from .steps import Batched, Columns, Filter, Map, Run, Shuffle, Slice, Step, passing, regrouped

if TYPE_CHECKING:
    from .tokenizing import Tokenize

# Shared with workers: the epoch, whether the position is theirs, and the ticket of a state that is not yet used.
_EPOCH, _IN_WORKERS, _TICKET = range(3)


@dataclass
class _Cursor:
    """How far the last iteration has come."""

    share: WorkerShare = WHOLE
    run: Run | None = None  # The last that was begun.
    delivered: int = 0  # Of its records.


class IterableDataset(IterableForTorch):
    """Records in a fixed order, with nothing stored. `load_dataset(..., streaming=True)` makes one."""

    def __init__(self, pipeline: Pipeline, format: ColumnFormat | None = None, padding: Padding | None = None) -> None:
        self._pipeline = pipeline
        self._format = format or ColumnFormat()
        self.padding = padding  # What `tokenize` recorded, if it is one of the steps.
        self.epoch = 0
        self._loaded: State | None = None
        self._ticket = 0  # Of `_loaded`, where copies in workers could each use it.
        self._cursor = _Cursor()
        self._shared = SharedNumbers(0, False, 0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": _Cursor()}

    def __copy__(self) -> Self:
        return self._with(self._pipeline, self._format)

    def __getattr__(self, name: str) -> Any:
        raise lacking(self, name)

    def __repr__(self) -> str:
        return f"IterableDataset({{\n    features: Unknown,\n    num_shards: {self.num_shards}\n}})"

    @property
    def num_shards(self) -> int:
        return len(self._pipeline.source.split.files)

    @property
    def column_names(self) -> list[str]:
        """Those of the first record."""
        return next((list(to_records(block)[0]) for _, block in self.blocks(1)), [])

    def _then(self, step: Step) -> Self:
        if self.resume_point and (step.positional or isinstance(step, Shuffle)):
            raise DataError(
                "A stream with a loaded state cannot then be shuffled, sliced or numbered. "
                "Build the whole stream first, and call load_state_dict last."
            )
        return self._with(self._pipeline.then(step), self._format)

    def _with(self, pipeline: Pipeline, format: ColumnFormat) -> Self:
        stream = type(self)(pipeline, format, self.padding)
        stream.set_epoch(self.epoch)
        if state := self.resume_point:
            place = state["place"]
            for _ in pipeline.steps[len(self._pipeline.steps) :]:  # A new step begins where the others go on.
                place = [[place, 0], 0]
            stream.load_state_dict(pipeline.envelope().wrap(place, state["epoch"], state["worker"]))
        return stream

    def map(
        self,
        function: Callable[..., Any],
        with_indices: bool = False,
        *,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = ROWS_AT_ONCE,
        remove_columns: str | Sequence[str] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Add or replace the columns that `function` returns."""
        given, removed = listed(input_columns), listed(remove_columns)
        call = Call(function, batched, with_indices, given, fn_kwargs or {}, self._format, removed)
        return self._then(Batched("map", call.map_block, _size(batch_size), with_indices) if batched else Map(call))

    def filter(
        self,
        function: Callable[..., Any],
        with_indices: bool = False,
        *,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = ROWS_AT_ONCE,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        call = Call(function, batched, with_indices, listed(input_columns), fn_kwargs or {}, self._format)
        step = Batched("filter", partial(passing, call), _size(batch_size), with_indices) if batched else Filter(call)
        return self._then(step)

    def tokenize(self, tokenizer: Any, column: str = "text", pair: str | None = None, **options: Any) -> Self:
        """Add what `tokenizer(record[column], record[pair], ...)` of transformers gives. See `Tokenize`."""
        from .tokenizing import Tokenize

        return self._tokenized(Tokenize(tokenizer, column, pair, **options))

    def _tokenized(self, step: "Tokenize") -> Self:
        stream = self._then(Batched(step.describe(), step, step.batch_size or ROWS_AT_ONCE))
        stream.padding = step.padding
        return stream

    def take(self, n: int) -> Self:
        return self._then(Slice(0, _count(n)))

    def skip(self, n: int) -> Self:
        return self._then(Slice(_count(n)))

    def shuffle(self, seed: int | None = None, *, buffer_size: int = ROWS_AT_ONCE) -> Self:
        """Shuffle the files, and the records `buffer_size` at a time. The seed is 0 unless given."""
        if buffer_size < 1:
            raise DataError(f"buffer_size is {buffer_size}, but must be at least 1.")
        return self._then(Shuffle(seed or 0, buffer_size))

    def select_columns(self, column_names: str | Sequence[str]) -> Self:
        return self._then(Columns(partial(_selected, listed(column_names))))

    def remove_columns(self, column_names: str | Sequence[str]) -> Self:
        return self._then(Columns(partial(_remaining, listed(column_names))))

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        return self._then(Columns(partial(_new_names, dict(column_mapping))))

    def with_format(self, type: str | None = None) -> Self:
        """Give numbers as "torch" tensors or "numpy" arrays."""
        return self._with(self._pipeline, ColumnFormat.of(type))

    def to_datasets(self) -> Any:
        """The same records as a Hugging Face `datasets.IterableDataset`."""
        stream = require("datasets", "to_datasets").IterableDataset.from_generator(self.all_records)
        return stream.with_format(self._format.kind)

    def all_records(self, later_epochs: int = 0) -> Iterator[Record]:
        """From the beginning, with no worker's share and no format."""
        for run in self._pipeline.runs(None, self.epoch + later_epochs):
            yield from to_records(run.records)

    def set_epoch(self, epoch: int) -> None:
        """Shuffle anew, except before `take`, `skip` or a step `with_indices`, where records would change sides."""
        if epoch != self.epoch:
            self.epoch, self._cursor = epoch, _Cursor()
            self._start_at(None)
        if not worker_share():
            self._shared[_EPOCH], self._shared[_IN_WORKERS] = epoch, False

    def __iter__(self) -> Iterator[Record]:
        """From the beginning, or once from a state just loaded. In a DataLoader's worker, that worker's share."""
        worker, state = worker_share(), self._unused_state()
        if worker:
            if self._shared[_TICKET] and not state:
                return _loaded_too_late()
            self.epoch = state["epoch"] if state else self._shared[_EPOCH]
        share = worker or WHOLE
        place = self._pipeline.envelope().unwrap(state, share) if state else None
        self._shared[_IN_WORKERS], self._shared[_TICKET] = worker is not None, 0
        self._loaded, self._cursor = None, _Cursor(share, Run([], *place) if place else None)
        return self._records(self._pipeline.runs(place, self.epoch, share), self._cursor)

    def _records(self, runs: Iterator[Run], cursor: _Cursor) -> Iterator[Record]:
        for run in runs:
            records = self._format.records(to_batch(run.records)) if self._format.kind else to_records(run.records)
            cursor.run = run
            for cursor.delivered, record in enumerate(records, 1):
                yield record

    def blocks(self, size: int, state: State | None = None, epoch: int | None = None) -> Iterator[tuple[State, Block]]:
        """All records from `state` on, `size` at a time, each block with the state before it.

        This neither uses nor moves the stream's own position, and takes no worker's share.
        """
        epoch = state["epoch"] if state else self.epoch if epoch is None else epoch
        envelope = self._pipeline.envelope()
        start = envelope.unwrap(state) if state else None
        for place, block in regrouped(self._pipeline.runs(start, epoch), size):
            yield envelope.wrap(place, epoch), block

    def state_dict(self) -> State:
        """The position after the last record delivered, as plain data."""
        if state := self._unused_state():
            return state
        if self._shared[_IN_WORKERS] and not worker_share():
            raise DataError(
                "The stream's position is in the DataLoader's workers. "
                "Save the state of a Loader or of torchdata's StatefulDataLoader, or use num_workers=0."
            )
        cursor = self._cursor
        place = cursor.run.place(cursor.delivered) if cursor.run else None
        return self._pipeline.envelope().wrap(place, self.epoch, cursor.share)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration start where `state` was taken."""
        self._pipeline.envelope().check(state)
        self.set_epoch(state["epoch"])
        self._start_at(dict(state))

    def _start_at(self, state: State | None) -> None:
        """Each epoch's workers get new copies of us, so a shared ticket says whether the state is still to be used."""
        self._loaded, self._ticket = state, 0
        if not worker_share():
            if state and state["place"]:
                self._ticket = xxhash.xxh32_intdigest(ascii(state).encode()) + 1
            self._shared[_TICKET] = self._ticket

    def _unused_state(self) -> State | None:
        return self._loaded if self._ticket in (0, self._shared[_TICKET]) else None

    @property
    def resume_point(self) -> State | None:
        """The loaded state that the next iteration starts from, unless that is the beginning."""
        state = self._unused_state()
        return state if state and state["place"] else None

    def identity(self) -> State:
        """What a state must share with this stream."""
        return self._pipeline.envelope().identity()


def _loaded_too_late() -> Iterator[Record]:
    """Fails at the first record, since an error in `__iter__` would kill a persistent worker."""
    yield from ()
    raise DataError("The state was loaded after these persistent workers began. Make a new DataLoader.")


def _size(batch_size: int | None) -> int | None:
    return batch_size if batch_size and batch_size > 0 else None


def _count(n: int) -> int:
    if n < 0:
        raise DataError(f"A stream cannot take or skip {n} records. Give 0 or more.")
    return n


def _selected(wanted: list[str], names: list[str]) -> dict[str, str]:
    check_columns(wanted, names)
    return {name: name for name in wanted}


def _remaining(removed: list[str], names: list[str]) -> dict[str, str]:
    return {name: name for name in names if name not in removed}


def _new_names(mapping: dict[str, str], names: list[str]) -> dict[str, str]:
    return dict(zip(names, renamed(names, mapping), strict=True))
