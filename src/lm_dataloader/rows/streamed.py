"""Rows that exist only as far as the input has been read.

They come a pool at a time. A pool depends only on its mark, so a mark is all that a resumed run needs.
"""

import copy
import os
import threading
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, Self

from ..errors import DataError
from ..util.ranges import Ints
from .base import RowDataset

_ROW = attrgetter("row")


class PoolCheckpoint(NamedTuple):
    row: int = 0  # The pool's first, counted over all passes.
    passes: int = 0  # How many came before.
    epoch: int = 0  # Decides the order. The same as `passes` until `set_epoch` is called.
    cursor: Any = None  # Plain data that says where its input starts. None at the start of a pass.
    lengths_digest: Any = None  # Plain data by which a resumed run knows the pool again.
    version: int = 1  # Of the order. Marks that were saved without one have the first.


class BuiltPool(NamedTuple):
    size: int  # In rows.
    contents: Any
    following: Any  # The next pool's cursor. None after the last of a pass.
    lengths_digest: Any = None


class Streamed(RowDataset):
    sized = False
    is_random_access = False

    def __init__(self, version: int = 1) -> None:
        self._begin(PoolCheckpoint(version=version))

    @abstractmethod
    def _build(self, mark: PoolCheckpoint) -> BuiltPool: ...

    @abstractmethod
    def _why_empty(self, last: BuiltPool) -> str:
        """The error for a pass that had no row."""

    def resume(self, mark: PoolCheckpoint) -> None:
        """Go on from a saved mark, in the order version that it has."""
        self._begin(mark)

    def _begin(self, mark: PoolCheckpoint) -> None:
        self._marks, self._floor = [mark], mark.row
        self._forget()

    def restart(self, row: int = 0, passes: int = 0, epoch: int = 0) -> None:
        """Begin a pass in the order of `epoch`, with `row` as the number of its first row."""
        self._begin(PoolCheckpoint(row, passes, epoch, version=self._marks[0].version))

    def _forget(self) -> None:
        self._pools: dict[int, BuiltPool] = {}
        self._reading: tuple[Any, Any] | None = None  # For `_build`: a reader that stopped at some cursor.
        self._lock, self._process = threading.Lock(), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_marks": list(self._marks), "_pools": {}, "_reading": None, "_lock": None, "_process": 0}

    def reopened(self) -> Self:
        return copy.copy(self)

    def streams(self, position: int) -> dict[str, tuple["Streamed", int]]:
        return {"": (self, position)}

    def release(self, position: int) -> None:
        self._floor = position

    def checkpoint_at(self, position: int) -> PoolCheckpoint:
        """A mark from which the rows from `position` on follow. The same however far ahead we have read."""
        while self._marks[-1].row < position:
            self._pool(len(self._marks) - 1)
        number = bisect_left(self._marks, position, key=_ROW)
        mark = self._marks[number]
        return self._marks[number - 1] if mark.row > position else mark._replace(lengths_digest=None)

    def passes(self, position: int, most: float = float("inf")) -> int:
        while True:
            known = len(self._marks)
            number = self._number(position, known)
            if number + 1 < known or self._marks[number].passes >= most:
                return int(min(self._marks[number].passes, most))
            self._pool(number)

    def _number(self, position: int, known: int) -> int:
        if position < self._marks[0].row:
            raise IndexError("A stream cannot go back to before the place where it was resumed.")
        return bisect_right(self._marks, position, hi=known, key=_ROW) - 1

    def _located(self, positions: Ints) -> list[tuple[Any, Ints, Ints]]:
        """For each pool that has some of these rows: its contents, which rows, and their numbers in it."""
        found = []
        rest = positions.argsort(kind="stable")
        while len(rest):
            first = int(positions[rest[0]])
            self.passes(first)
            number = self._number(first, len(self._marks))
            pool, start = self._pool(number), self._marks[number].row
            count = positions[rest].searchsorted(start + pool.size)
            found.append((pool.contents, rest[:count], positions[rest[:count]] - start))
            rest = rest[count:]
        return found

    def _pool_before(self, mark: PoolCheckpoint) -> BuiltPool | None:
        """The pool that ends at `mark`, if it is still held."""
        return next((pool for number, pool in self._pools.items() if self._marks[number + 1] is mark), None)

    def _check_process(self) -> None:
        if self._process != os.getpid():  # A forked child must not share its parent's open files, or its lock.
            self._forget()

    def _pool(self, number: int) -> BuiltPool:
        self._check_process()
        if pool := self._pools.get(number):
            return pool
        with self._lock:
            if number not in self._pools:
                mark, pool = self._marks[number], self._build(self._marks[number])
                self._marks[number] = mark._replace(lengths_digest=pool.lengths_digest)
                if number + 1 == len(self._marks):
                    ended = pool.following is None
                    following = mark._replace(row=mark.row + pool.size, cursor=pool.following, lengths_digest=None)
                    if ended:
                        following = following._replace(passes=mark.passes + 1, epoch=mark.epoch + 1)
                    same_row = self._marks[bisect_left(self._marks, following.row, key=_ROW) :]
                    if ended and any(earlier.cursor is None for earlier in same_row):
                        raise DataError(self._why_empty(pool))
                    self._marks.append(following)
                self._pools[number] = pool
                needed = (held for held in self._pools if held == number or self._marks[held + 1].row > self._floor)
                self._pools = {held: self._pools[held] for held in needed}
            return self._pools[number]

    def __len__(self) -> NoReturn:
        raise TypeError("A stream has no length. LMDataset counts its input first, and has one.")

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError("A stream has no random access. LMDataset counts its input first, and has it.")
