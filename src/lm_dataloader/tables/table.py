"""A table: some rows and columns of memory-mapped Arrow files."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from ..errors import DataError
from ..order import permutation
from ..records.values import Record, to_records
from ..util.cached import cached
from ..util.checksum import digest_of
from ..util.extras import require
from ..util.ranges import Ints
from . import passes, saved
from .features import Padding, feature_of, from_hugging_face, note, to_hugging_face
from .formats import ColumnFormat, check_columns, lacking, listed, renamed
from .functions import ROWS_AT_ONCE, Call
from .splits import DatasetDict
from .storage import Mapped

if TYPE_CHECKING:
    from .tokenizing import Tokenize

_FINGERPRINT_ROWS = 256
_SHUFFLE, _SPLIT = 0x7AB1E, 0x7AB1F  # Purposes of `permutation`.


def _places_with_copies_together(rows: Ints, shuffle: bool, seed: int) -> Ints:
    """Line the rows up with the copies of each side by side, and give each row the place of its first copy."""
    _, firsts, groups, counts = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
    order = permutation(len(counts), seed, _SPLIT) if shuffle else firsts.argsort()
    starts = np.empty(len(counts), np.int64)
    starts[order] = np.cumsum(counts[order]) - counts[order]
    return starts[groups]


class Dataset:
    """Rows of named columns, on disk. `load_dataset` makes one, and every method that changes it gives a new one."""

    def __init__(self, data: Mapped) -> None:
        self._data = data
        self._rows: range | Ints = range(len(data))
        self._stored = data.schema.names  # What each column is called in the files.
        self.schema: pa.Schema = from_hugging_face(data.schema)
        self._format = ColumnFormat()

    def _with(self, **changes: Any) -> Self:
        other = copy(self)
        vars(other).pop("fingerprint", None)
        vars(other).update(changes)
        return other

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {len(self)}\n}})"

    def __getattr__(self, name: str) -> Any:
        raise lacking(self, name)

    @property
    def num_rows(self) -> int:
        return len(self)

    @property
    def column_names(self) -> list[str]:
        return list(self.schema.names)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.schema)

    @property
    def features(self) -> dict[str, Any]:
        return {field.name: feature_of(field) for field in self.schema}

    @property
    def dataset_size(self) -> int:
        """The bytes of the Arrow data that the table is a view of."""
        return self._data.nbytes

    @property
    def padding(self) -> Padding | None:
        """What `tokenize` recorded, if it made a column of this table."""
        return next((Padding(*found) for field in self.schema if (found := note(field, "padding"))), None)

    @cached
    def fingerprint(self) -> str:
        """A hash of the length and of evenly spaced rows, equal for any copy."""
        count = min(len(self), _FINGERPRINT_ROWS)
        sample = self.to_arrow(np.arange(count) * (len(self) - 1) // max(1, count - 1))
        return digest_of((len(self), self.column_names, to_records(sample)))

    def to_arrow(self, rows: Any = slice(None), columns: Sequence[str] | None = None) -> pa.Table:
        """A slice of the rows, or those with the given numbers, in any order and with any repeats."""
        schema, stored = self.schema, self._stored
        if columns is not None and columns != schema.names:
            schema, stored = self._projection(columns)
        picked = self._picked(rows)
        if isinstance(picked, range):
            batches = self._data.slice(picked.start, picked.stop, stored)
        else:
            batches = self._data.take(picked, stored)
        if batches and batches[0].schema != schema:
            batches = [pa.record_batch(batch.columns, schema=schema) for batch in batches]
        return pa.Table.from_batches(batches, schema)

    def _projection(self, names: Sequence[str]) -> tuple[pa.Schema, list[str]]:
        check_columns(names, self.schema.names)
        places = [self.schema.get_field_index(name) for name in dict.fromkeys(names)]
        return pa.schema([self.schema.field(place) for place in places]), [self._stored[place] for place in places]

    def _picked(self, rows: Any) -> range | Ints:
        """From places in this table to places in the files. A range has a step of 1."""
        if isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= len(self):
            rows = slice(rows.start, rows.stop)
        if isinstance(rows, slice):
            picked = self._rows[rows]
            strided = isinstance(picked, range) and picked.step != 1
            return np.asarray(picked, np.int64) if strided else picked
        numbers: Ints = np.asarray(rows if hasattr(rows, "__array__") else list(rows))
        if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
            raise TypeError("Rows are chosen by a list of whole numbers. For a mask, use numpy.flatnonzero(mask).")
        if len(numbers) and (numbers.max() >= len(self) or numbers.min() < -len(self)):
            raise self._outside(numbers.max() if numbers.max() >= len(self) else numbers.min())
        numbers = numbers.astype(np.int64)
        numbers[numbers < 0] += len(self)
        return numbers + self._rows.start if isinstance(self._rows, range) else self._rows[numbers]

    def _outside(self, row: int) -> IndexError:
        return IndexError(f"There is no row {row} in a table of {len(self)} rows.")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return Column(self.select_columns(key), key)
        if isinstance(key, int) or not (isinstance(key, slice | Iterable) and getattr(key, "ndim", 1) > 0):
            return self._row(operator.index(key))
        return self._format.batch(self.to_arrow(key, self._format.shown(self.schema.names)))

    def _row(self, row: int) -> Record:
        try:
            number, place = self._data.locate(int(self._rows[row]))
        except IndexError:
            raise self._outside(row) from None
        batch, stored = self._data.batches[number], dict(zip(self.schema.names, self._stored, strict=True))
        return {
            name: self._format.column(name, batch[stored[name]].slice(place, 1))[0]
            for name in self._format.shown(stored)
        }

    def __getitems__(self, rows: Sequence[int] | slice) -> list[Record]:
        """PyTorch's DataLoader takes each batch with this."""
        return self._format.records(self.to_arrow(rows, self._format.shown(self.schema.names)))

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(map(self._format.records, self._shown_pieces(ROWS_AT_ONCE // 4)))

    def iter(self, batch_size: int) -> Iterator[dict[str, Any]]:
        return map(self._format.batch, self._shown_pieces(batch_size))

    def _shown_pieces(self, size: int) -> Iterator[pa.Table]:
        return self.pieces(range(0, len(self), size), self._format.shown(self.schema.names))

    def pieces(self, starts: range, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """The `starts.step` rows from each start. Scattered rows are cheap to take only many at a time."""
        size = starts.step
        count = max(1, self._rows_at_once // size)
        for first in range(0, len(starts), count):
            own = starts[first : first + count]
            block = self.to_arrow(slice(own[0], own[-1] + size), columns)
            yield from (block[start - own[0] : start - own[0] + size] for start in own)

    @property
    def _rows_at_once(self) -> int:
        return max(
            1, len(self) if isinstance(self._rows, range) else len(self._data) * 2**22 // (self.dataset_size + 1)
        )

    def arrow_batches(self) -> Iterator[pa.RecordBatch]:
        """All rows in order, in batches of a handy size."""
        return chain.from_iterable(piece.to_batches() for piece in self.pieces(range(0, len(self), self._rows_at_once)))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self.arrow_batches()).__arrow_c_stream__(requested_schema)

    def with_format(
        self, type: str | None = None, columns: str | Sequence[str] | None = None, output_all_columns: bool = False
    ) -> Self:
        """Give numbers as "torch" tensors or "numpy" arrays; with `columns`, give only those."""
        check_columns(listed(columns), self.schema.names)
        return self._with(_format=ColumnFormat.of(type, columns, output_all_columns))

    def set_format(self, *arguments: Any, **options: Any) -> None:
        """`with_format`, in place."""
        self._format = self.with_format(*arguments, **options)._format

    def select(self, indices: Iterable[int]) -> Self:
        return self._with(_rows=self._picked(indices))

    def shuffle(self, seed: int | None = None) -> Self:
        """The same order for the same seed, which is 0 unless given, so that all ranks agree."""
        return self.select(permutation(len(self), seed or 0, _SHUFFLE))

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        *,
        version: int = 2,
    ) -> DatasetDict:
        """Sizes are counts or fractions. One that is not given is the rest; with neither, a quarter is for testing.

        Copies of a row, as `select` can make, stay in one part, which may move the sizes a little. `version=1` divides
        them as release 0.1.0 did, for a run that was saved then.
        """
        if version not in (1, 2):
            raise ValueError(f"version={version!r} is not 1 or 2.")
        test_size = 0.25 if test_size is None and train_size is None else test_size
        test = math.ceil(test_size * len(self)) if isinstance(test_size, float) else test_size
        train = math.floor(train_size * len(self)) if isinstance(train_size, float) else train_size
        test = len(self) - (train or 0) if test is None else test
        train = len(self) - test if train is None else train
        if min(train, test) < 1 or train + test > len(self):
            raise DataError(
                f"{len(self)} rows do not divide into {train} to train on and {test} to test. Change the sizes."
            )
        rows = self.select(permutation(len(self), seed or 0, _SPLIT)) if shuffle else self
        if version == 1 or not self._has_copies():
            return DatasetDict(train=rows.select(range(train)), test=rows.select(range(train, train + test)))
        places = _places_with_copies_together(np.asarray(rows._rows), shuffle, seed or 0)
        for_training, for_testing = places < train, (train <= places) & (places < train + test)
        if not for_testing.any():
            raise DataError("Copies of a row stay in one part, which leaves none to test. Split before repeating rows.")
        return DatasetDict(
            train=rows.select(np.flatnonzero(for_training)), test=rows.select(np.flatnonzero(for_testing))
        )

    def _has_copies(self) -> bool:
        if isinstance(self._rows, range):
            return False
        is_used = np.zeros(len(self._data), bool)
        is_used[self._rows] = True
        return bool(np.count_nonzero(is_used) < len(self))

    def select_columns(self, column_names: str | Sequence[str]) -> Self:
        schema, stored = self._projection(listed(column_names))
        return self._with(schema=schema, _stored=stored)

    def remove_columns(self, column_names: str | Sequence[str]) -> Self:
        check_columns(removed := listed(column_names), self.schema.names)
        return self.select_columns([name for name in self.schema.names if name not in removed])

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        names = renamed(self.schema.names, column_mapping)
        shown = self._format.columns and tuple(column_mapping.get(name, name) for name in self._format.columns)
        schema = pa.schema([field.with_name(name) for field, name in zip(self.schema, names, strict=True)])
        return self._with(schema=schema, _format=self._format._replace(columns=shown))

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
        num_proc: int | None = None,
        desc: str | None = None,
        load_from_cache_file: bool | None = None,
    ) -> Self:
        """Add or replace the columns that `function` returns. It always runs, whatever `load_from_cache_file` is."""
        given, removed = listed(input_columns), listed(remove_columns)
        check_columns(given + removed, self.schema.names)
        call = Call(function, batched, with_indices, given, fn_kwargs or {}, self._format, removed)
        if not len(self):
            return self.remove_columns(removed)
        size = batch_size if batched else ROWS_AT_ONCE
        return self._result(passes.mapped(self, call.map_table, size, desc or "Map", processes=num_proc))

    def _result(self, data: Mapped) -> Self:
        result = type(self)(data)
        hidden = set(self.schema.names) - set(self._format.columns or ())
        shown = self._format.columns and tuple(name for name in result.schema.names if name not in hidden)
        return result._with(_format=self._format._replace(columns=shown))

    def filter(
        self,
        function: Callable[..., Any],
        with_indices: bool = False,
        *,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = ROWS_AT_ONCE,
        fn_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | None = None,
        desc: str | None = None,
        load_from_cache_file: bool | None = None,
    ) -> Self:
        """The rows for which `function` is true."""
        call = Call(function, batched, with_indices, listed(input_columns), fn_kwargs or {}, self._format)
        source = self.select_columns(call.input_columns or self.schema.names)
        size = batch_size if batched else ROWS_AT_ONCE
        return self.select(passes.kept(source, call.keep, size, desc or "Filter", num_proc))

    def tokenize(self, tokenizer: Any, column: str = "text", pair: str | None = None, **options: Any) -> Self:
        """Add what `tokenizer(row[column], row[pair], ...)` of transformers gives. See `Tokenize` for the options."""
        from .tokenizing import Tokenize

        return self._tokenized(Tokenize(tokenizer, column, pair, **options))

    def _tokenized(self, step: "Tokenize") -> Self:
        check_columns([*step.columns, *step.removed], self.schema.names)
        run = partial(passes.mapped, self, step, step.batch_size, "Tokenize", threads=True)
        return self._result(step.run_with_engine_fallback(run)) if len(self) else self.remove_columns(step.removed)

    def save_to_disk(self, dataset_path: str | os.PathLike[str]) -> None:
        """Write a folder that `load_from_disk` opens, ours or that of `datasets`."""
        saved.save(self._contents(), dataset_path)

    def _contents(self) -> saved.Contents:
        return saved.Contents(self.schema, self.arrow_batches(), self._format)

    def to_datasets(self) -> Any:
        """The same table as a Hugging Face `datasets.Dataset`."""
        datasets = require("datasets", "to_datasets")
        whole = self if isinstance(self._rows, range) else type(self)(passes.stored(self.arrow_batches()))
        table = (whole if len(self) else self).to_arrow().replace_schema_metadata(to_hugging_face(self.schema).metadata)
        return datasets.Dataset(table, fingerprint=os.urandom(8).hex()).with_format(*self._format)


class Column(Sequence[Any]):
    """One column of a table, read as it is used."""

    def __init__(self, table: Dataset, name: str) -> None:
        self._table = table.with_format(table._format.kind if name in (table._format.columns or [name]) else None)
        self._name = name

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, key: Any) -> Any:
        return self._table[key][self._name]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(batch[self._name] for batch in self._table.iter(4 * ROWS_AT_ONCE))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Column) and list(self) == list(other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"Column([{', '.join([*map(repr, self[:5]), *['...'] * (len(self) > 5)])}])"
