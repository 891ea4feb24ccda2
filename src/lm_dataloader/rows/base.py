"""What every dataset offers."""

import copy
import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..corpus.base import item_number
from ..corpus.info import TokenizerInfo
from ..util.cached import Uncached
from ..util.ranges import Ints
from .cerebras import Cerebras
from .formats import FORMATS, Format, check_format, check_isolation
from .images import Transform, read_row_images
from .items import dict_items
from .models.families import check_family
from .plan import Plan, Rows

if TYPE_CHECKING:
    from .streamed import Streamed


class RowDataset(Uncached, ABC):
    """An endless sequence of rows, of which `len()` are one epoch."""

    seq_length: int
    tokenizer: TokenizerInfo | None
    padded: bool  # Whether any row can have padding.
    isolated: bool  # Whether any row isolates its documents unless told otherwise.
    shares_rows = False  # Whether a row can hold more than one document.
    align = 1  # Divides the length of every isolated sequence.
    sized = True  # False where only reading shows where an epoch ends.
    is_random_access = True  # False where planning reads the data, and so must not run far ahead.
    weight_dtype: np.dtype[Any] | None = None  # As on a corpus.
    image_transform: Transform | None = None  # None: it has no images.
    _format: str | None = None
    _isolate: bool | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def plan(self, positions: Ints, isolate: bool | None) -> Plan:
        """The rows at these positions, in any epoch. With `isolate=None`, each row's mode decides."""

    @abstractmethod
    def describe(self, position: int) -> dict[str, Any]:
        """All that decides the rows before `position`, as plain data with names that a user would know."""

    @abstractmethod
    def for_evaluation(self) -> "RowDataset":
        """A dataset whose first epoch has each of this one's targets once."""

    def order_versions(self) -> dict[str, int]:
        """For each kind of dataset within whose order is not that of version 1, the version that it follows."""
        return {}

    def with_order_versions(self, versions: Mapping[str, int]) -> Self:
        """The same dataset in the orders that a saved run followed. A kind that is left out follows version 1."""
        return self

    def twin_keys(self) -> Iterator[Hashable]:
        """Values that are all equal only for datasets with the same shuffled rows, the cheapest to work out first."""
        yield object()

    def reseeded(self, salt: int) -> Self:
        """The same rows in another order, which depends on `salt`."""
        raise NotImplementedError

    def tokenizer_file(self) -> tuple[str, bytes] | None:
        """As on a corpus."""
        return None

    def read(self, plan: Plan, isolate: bool | None) -> Rows:
        if self.align > 1:
            self.check_alignment(isolate)
            rows = plan.read(self.seq_length, isolated=True, align=self.align)
        else:
            rows = plan.read(self.seq_length, self.isolated if isolate is None else isolate)
        if self.image_transform is None:
            return rows
        images = read_row_images(plan.images(self.seq_length), self.seq_length, self.image_transform)
        return rows._replace(images=images)

    def passes(self, position: int, most: float = math.inf) -> int:
        """How many epochs end at or before `position`, counting no further than `most`."""
        return int(min(position // len(self), most))

    def epoch_end(self, position: int, limit: int) -> int | None:
        """Where the epoch that holds `position` ends, if no later than `limit`."""
        following = self.passes(position) + 1
        if self.passes(limit, following) < following:
            return None
        return bisect_left(range(limit), following, lo=position, key=lambda row: self.passes(row, following))

    def streams(self, position: int) -> dict[str, tuple["Streamed", int]]:
        """Each stream within, by name, with its own position."""
        return {}

    def release(self, position: int) -> None:
        """Say that the rows before `position` are done with, so that streams need not hold them."""
        for stream, own in self.streams(position).values():
            stream.release(own)

    def reopened(self) -> Self:
        """The same rows, from streams that nobody else moves."""
        return self

    def formatter(self, format: str | Format) -> Format:
        if callable(format):
            return format
        if format == "cerebras":
            return Cerebras(pad_id=(self.tokenizer and self.tokenizer.eod_token) or 0)
        return FORMATS[check_format(format, self.weight_dtype)]

    def check_alignment(self, isolate: bool | None) -> None:
        """Raise if this value of `isolate_documents` would defeat `align`."""
        if self.align > 1 and isolate is not None and not isolate:
            raise ValueError(
                "With isolate_documents=False a row is one sequence, and align would only put padding in the middle"
                " of it. Leave one of them out."
            )

    def check_filler(self) -> None:
        """Raise if a batch with no row cannot be kept out of the loss."""
        return None

    def __bool__(self) -> bool:
        return True

    def with_format(self, format: str, *, isolate_documents: bool | None = None) -> Self:
        """The same dataset with items in the `hf`, `pair`, `megatron` or `cerebras` format."""
        formatted = copy.copy(self)
        vars(formatted).update(vars(self), _format=check_format(format, self.weight_dtype), _isolate=isolate_documents)
        check_isolation(format, isolate_documents, self.isolated)
        self.check_alignment(isolate_documents)
        return formatted

    def __getitem__(self, index: int) -> Any:
        return self._items(self._positions([index]))[0]

    def __iter__(self) -> Iterator[Any]:
        if self.sized and _is_overridden(self, "__getitem__"):
            yield from (self[index] for index in range(len(self)))
            return
        first, step, end = 0, (2**12 if self.image_transform else 2**18) // self.seq_length + 1, None
        while end is None:
            self.release(first)
            end = self.epoch_end(first, first + step)
            yield from self._items(np.arange(first, end or first + step))
            first += step

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Several items in one read. PyTorch's DataLoader calls this."""
        if _is_overridden(self, "__getitem__"):
            return [self[index] for index in indices]
        return self._items(self._positions(indices))

    def _positions(self, indices: Sequence[int]) -> Ints:
        length = len(self)
        return np.array([item_number(index, length) for index in indices], np.int64)

    def _items(self, positions: Ints) -> list[Any]:
        if not len(positions):
            return []
        rows = self.read(self.plan(positions, self._isolate), self._isolate)
        check_format(self._format or "hf", self.weight_dtype)
        if self._format in (None, "hf") and rows.sequences and self.shares_rows:
            check_family(self.tokenizer)
        if self._format is None and not self.padded and self.weight_dtype is None:
            return list(rows.tokens.astype(np.int64))
        if self._format == "pair":
            return list(zip(*FORMATS["pair"](rows, self.padded, np.asarray), strict=True))
        return dict_items(rows, self.padded, None if self._format in (None, "hf") else self.formatter(self._format))


def _is_overridden(dataset: RowDataset, method: str) -> bool:
    """Whether a user's subclass has its own version of one of our methods."""
    return not getattr(type(dataset), method).__module__.startswith("lm_dataloader.")


def check_unchanged_items(dataset: RowDataset) -> None:
    """A Loader or a blend reads many rows at once and never asks for an item, so it would pass over such a method."""
    for method in ("__getitem__", "__getitems__", "__iter__"):
        if _is_overridden(dataset, method):
            raise TypeError(
                f"{type(dataset).__name__}.{method} would never be called, since a Loader or a blend reads whole"
                " batches. Change the batches that the Loader gives, or use a PyTorch DataLoader."
            )
