"""The fastest exact way to run a tokenizer."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from ..util.ragged import Ragged, text_array, utf8
from ..util.reports import log
from ..util.resources import share_of_machine
from .cuts import Cutter
from .definition import is_second_format
from .engines.base import Engine, Fastokens, Tokie, Unsupported
from .engines.checked import CheckedEngine, EngineMismatch
from .engines.gigatoken import Gigatoken
from .engines.words import Words
from .reference import Reference

T = TypeVar("T")
ENGINES: tuple[type[Engine], ...] = (Tokie, Gigatoken, Fastokens, Words)


class Tokenizer:
    """A reference, and the first of `engines` that agrees with it, for `workers` threads or this rank's share."""

    def __init__(
        self, reference: Reference, engines: tuple[type[Engine], ...] = ENGINES, workers: int | None = None
    ) -> None:
        self.reference = reference
        self._workers, self._share = workers, share_of_machine(workers)
        self._engines = engines
        self._fast = self._first_exact()

    def _first_exact(self) -> CheckedEngine | None:
        definition = None
        while self._engines:
            try:
                if not (definition := definition or self.reference.tokenizer_json()):
                    break
                if is_second_format(definition) and self._engines[0] is not Words:
                    raise Unsupported("it reads only the first format")
                return CheckedEngine(self._engines[0], definition, self.reference, self._share)
            except (KeyboardInterrupt, MemoryError):
                raise
            except BaseException:  # Engines refuse a tokenizer with errors of every kind, Rust panics included.
                self._engines = self._engines[1:]
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.reference, self._engines, self._workers)

    @property
    def engine(self) -> str:
        return self._fast.name if self._fast else self.reference.library

    def run_with_engine_fallback(self, job: Callable[[], T]) -> T:
        """Run `job`, and again with the next engine whenever one proves wrong."""
        while True:
            try:
                return job()
            except EngineMismatch as mismatch:
                self._engines = self._engines[1:]
                self._fast = self._first_exact()
                log.warning("%s Starting again with %s.", mismatch.finding, self.engine)

    def reserve_memory(self, size: int) -> None:
        if self._fast:
            self._fast.engine.reserve_memory(size)

    def cutter(self, fine: bool = False) -> Cutter:
        return Cutter(self.reference, self._encode_whole, fine)

    def _encode_whole(self, texts: pa.Array) -> Ragged:
        return self._fast.encode(texts) if self._fast else self.reference.encode_on(self._share.cores, texts)

    def encode(self, texts: pa.Array) -> Ragged:
        """Each text's own ids, without the reference's `prefix` and `suffix`."""
        data, offsets = utf8(texts)
        cutter = self.cutter()
        is_long = np.diff(offsets) > cutter.long_bytes
        if not is_long.any():
            return self._encode_whole(texts)
        long, rows = is_long.nonzero()[0], []
        for row in long:
            pieces = cutter.pieces([data[offsets[row] : offsets[row + 1]].data])
            rows.append(np.concatenate([self.encode_pieces(text_array([p.text]), [p.skip]).ids for p in pieces]))
        short = self._encode_whole(pc.if_else(is_long, pa.scalar("", texts.type), texts))
        return Ragged(short.ids.astype(rows[0].dtype), short.sizes).replace(long, Ragged.of(rows, rows[0].dtype))

    def encode_pieces(self, texts: pa.Array, skips: ArrayLike) -> Ragged:
        """The ids of pieces of long texts, without those of their contexts."""
        ids, sizes = self._encode_whole(texts)
        skipped = np.asarray(skips, np.int64)
        halves = np.stack([skipped, sizes - skipped], axis=1).ravel()
        return Ragged(ids, halves).take(np.arange(1, len(halves), 2))
