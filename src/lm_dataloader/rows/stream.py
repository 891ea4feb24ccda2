"""Rows from raw text of any size, with no first pass and nothing stored."""

import copy
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from ..corpus.memory import MemoryCorpus
from ..corpus.split import check_fractions
from ..encoding.encoder import Encoder
from ..encoding.inputs import Input
from ..encoding.live.blocks import BLOCK_BYTES, Blocks, Cursor, Item, Share
from ..encoding.live.pools import Pool, concatenated, tokenize
from ..encoding.live.segments import Segments
from ..encoding.options import Options
from ..errors import DataError, positive
from ..io.parallel import cpu_count
from ..io.pytorch import IterableForTorch, SharedNumbers, worker_share
from ..io.urls import StorageOptions
from ..order import keyed_hash, permute
from ..ranges import Ints
from ..reports import describe_counts, report_counts
from ..tables.stream import IterableDataset
from .arrangement import Arrangement
from .images import Transform, choose_transform
from .modes import Layout, Pack
from .plan import Plan
from .streamed import Built, Mark, Streamed

_FIRST_POOL_BLOCKS = 8  # A pass starts with small pools, so that its first batch comes at once.
_POOLS_OF_MEMORY = 12  # Text, tokens and their copies, for the pool being built and those being read.
_MAY_CHANGE = ("engine", "image_dir")  # On resume.


class _Place(NamedTuple):
    """Where a pool starts, and what it takes over from the one before."""

    number: int
    cursor: Cursor
    previous: Cursor | None = None
    overlap: int = 0  # Tokens of the previous pool that start this one. Below 0, tokens of this one to pass over.
    has_rows: bool = False  # Whether the pass has had any.

    @classmethod
    def of(cls, plain: Sequence[Any]) -> "_Place":
        number, *cursors, overlap, has_rows = plain
        cursor, previous = (Cursor(turn, tuple(map(tuple, lanes))) for turn, lanes in cursors)
        return cls(number, cursor, previous, overlap, has_rows)


class _Contents(NamedTuple):
    layout: Layout
    order: Ints
    context: int  # In evaluation, how many targets of its first row an earlier pool has scored.
    tail: Pool


def _items(blocks: Iterator[tuple[list[Item], Cursor]], cursors: list[Cursor]) -> Iterator[Item]:
    """Lazily, so that later blocks are read while earlier ones are tokenized."""
    for items, cursor in blocks:
        cursors.append(cursor)
        yield from items


class LMStream(Streamed, IterableForTorch):
    """Rows as `LMDataset` lays them out, from files or from a stream of records, tokenized as they are needed.

    Blocks from all over the input are gathered in pools of `pool_bytes`, and shuffled within each. `options` are
    those of `encode`. `counts` has what was skipped, changed or dropped so far.
    """

    def __init__(
        self,
        source: Any,
        seq_length: int,
        *,
        tokenizer: Any = None,
        mode: str | None = None,
        stride: int | None = None,
        overlong: str = "drop",
        shuffle: bool = True,
        seed: int = 0,
        image_transform: Transform | None = None,
        pool_bytes: int = 2**25,
        workers: int | None = None,
        storage_options: StorageOptions = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._workers = positive("workers", workers or cpu_count())
        self._pool_blocks = -(-positive("pool_bytes", pool_bytes) // BLOCK_BYTES)
        settings = Options(**options)
        self._encoder = encoder = Encoder(tokenizer, settings, self._workers, storage_options)
        if encoder.tokenizer:
            encoder.tokenizer.allow_for(_POOLS_OF_MEMORY * pool_bytes)
        self._arrangement = Arrangement.of(seq_length, mode, stride, overlong, weighted=encoder.samples is not None)
        self.seq_length, self.tokenizer = self._arrangement.seq_length, encoder.info
        self.padded, self.isolated = self._arrangement.mode != "pack", self._arrangement.mode == "fit"
        self.weight_dtype = np.dtype(bool) if encoder.samples else None  # Fractions show only in a pool that has some.
        self.image_transform = choose_transform(self.tokenizer, self._arrangement.mode, image_transform)
        if isinstance(source, IterableDataset) and source.resume_point:
            raise DataError("The stream has a loaded state, which LMStream cannot use. Save and load the Loader's.")
        given = Input(source, settings, storage_options)
        self._blocks = Blocks(Segments(given, encoder), bool(shuffle), operator.index(seed))
        self._evaluation, self._epoch = False, SharedNumbers(0)
        self.counts = +Counter(stray_files_skipped=len(given.strays))
        self._counted = set[tuple[int, int]]()

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list[Self]:
        """Streams that share no document. Each document goes to one at random, so the fractions are approximate."""
        check_fractions(fractions)
        key = keyed_hash(seed % 2**64, len(self._blocks.shares))
        edges = [0.0, *accumulate(map(float, fractions[:-1])), 1.0]
        shares = ((*self._blocks.shares, Share(key, low, high)) for low, high in pairwise(edges))
        return [self._variant(_blocks=replace(self._blocks, shares=share)) for share in shares]

    def for_evaluation(self) -> Self:
        return self._variant(_evaluation=True, padded=True)

    def _variant(self, **changes: Any) -> Self:
        stream = copy.copy(self)
        vars(stream).update(changes, counts=Counter(), _counted=set(), _epoch=SharedNumbers(self._epoch[0]))
        stream.resume(Mark())
        return stream

    def set_epoch(self, epoch: int) -> None:
        """The pass that a plain `for` gives. A Loader keeps its own."""
        self._epoch[0] = epoch

    def __iter__(self) -> Iterator[Any]:
        """One pass, or in a DataLoader's worker a share of it."""
        stream, share = self.reopened(), worker_share()
        if share and not self._blocks.segments.is_whole_in_workers:
            raise DataError("DataLoader workers cannot share this source. Use num_workers=0, or a Loader.")
        stream.resume(Mark(epoch=self._epoch[0]))
        worker, workers = share or (0, 1)
        return islice(Streamed.__iter__(stream), worker, None, workers)

    def tokenizer_file(self) -> tuple[str, bytes] | None:
        return self._encoder.tokenizer_file

    def describe(self, position: int) -> dict[str, Any]:
        samples = self._encoder.samples
        template = samples and xxhash.xxh3_64_hexdigest(samples.recipe(False).encode())
        options = {name: value for name, value in self._encoder.options.plain().items() if name not in _MAY_CHANGE}
        return {
            "input": self._blocks.segments.fingerprint,
            "tokenizer": f"{self._encoder.info.fingerprint}, around {self._encoder.prefix + self._encoder.suffix}",
            **self._arrangement.describe(),
            **({"overlong": self._arrangement.overlong, "template": template} if template else {}),
            "shuffle": self._blocks.shuffle,
            "seed": self._blocks.seed,
            "pool_bytes": self._pool_blocks * BLOCK_BYTES,
            "split": ", ".join(f"{low} to {high} of {key:x}" for key, low, high in self._blocks.shares),
            **{name: repr(value)[:200] for name, value in options.items() if value != getattr(Options, name)},
        }

    def plan(self, positions: Ints, isolate: bool | None) -> Plan:
        parts = []
        for (layout, order, context, _), places, rows in self._located(positions):
            plan = layout.plan(order[rows], self.isolated if isolate is None else isolate)
            parts.append((plan._replace(context=np.maximum(plan.context, context)), places))
        if not parts:
            nothing = MemoryCorpus(np.empty(0, self._encoder.dtype), positions, None)
            return Plan.of(nothing.locate(positions, positions), positions)
        return Plan.merge(parts, len(positions))

    def _build(self, mark: Mark) -> Built:
        place = _Place.of(mark.cursor) if mark.cursor else _Place(0, self._blocks.start())
        carried = [self._carried(mark, place)] if place.overlap > 0 else []
        fresh, cursor, counts = self._fresh(mark.epoch, place.number, place.cursor)
        pool = concatenated([*carried, fresh])
        witness = self._witness(pool, mark)
        passed_over = min(max(-place.overlap, 0), len(pool.tokens))
        pool = pool.tail(len(pool.tokens) - passed_over) if passed_over else pool
        corpus = MemoryCorpus(pool.tokens, pool.sizes, self.tokenizer, pool.weights, pool.images)
        fitting, overlong = self._arrangement.fitting(corpus)
        layout = self._arrangement.lay_out(fitting, exact=self._evaluation)
        counts += Counter(overlong)
        if isinstance(layout, Pack):
            size, context = self._windows(layout, place.has_rows, last=cursor is None)
            overlap = corpus.num_tokens - size * layout.stride + min(place.overlap + passed_over, 0)
            if not self._evaluation:  # Between windows that are far apart, and after the last.
                gap = layout.stride - self.seq_length - 1
                counts["tokens_dropped"] += max(gap, 0) * size + (cursor is None) * (overlap + min(gap, 0))
        else:
            size, context, overlap = layout.size, 0, int(pool.unfinished)  # One token joins a document's rows.
            counts["tokens_dropped"] += layout.dropped_tokens + corpus.num_tokens - fitting.num_tokens
        self._count(mark.epoch, place.number, counts, last=cursor is None)

        order = np.arange(size)
        if size and (self._blocks.shuffle or self._arrangement.mode == "fit"):
            order = permute(order, size, self._key(mark.epoch, place.number))
        contents = _Contents(layout, order, context, pool.tail(max(overlap, 0)))
        following = cursor and _Place(place.number + 1, cursor, place.cursor, overlap, place.has_rows or size > 0)
        return Built(size, contents, following, witness)

    def _witness(self, pool: Pool, mark: Mark) -> list[str | None]:
        """A tokenizer can change and keep its vocabulary. Documents of other lengths would move every row."""
        digest = xxhash.xxh3_64_hexdigest(pool.sizes.astype("<i8").tobytes())
        if mark.witness and mark.witness[0] != digest:
            raise DataError(
                "The stream's documents have other lengths than when they were last read, here or before the state was"
                " saved, so rows would be repeated or lost. The source must give the same records each time, and the"
                f" tokenizer ({mark.witness[1]}) the same ids."
            )
        return [digest, self._encoder.info.library]

    def _windows(self, layout: Pack, has_rows: bool, last: bool) -> tuple[int, int]:
        """How many windows a pool gives, and how many targets of the first an earlier pool has scored."""
        tokens = layout.corpus.num_tokens
        context = (self.seq_length - layout.stride) * (self._evaluation and has_rows)
        if self._evaluation and last:  # The tail is scored too, however short.
            return max(layout.size, int(has_rows and tokens > context + 1)), context
        return max((tokens - self.seq_length - 1) // layout.stride + 1, 0), context

    def _carried(self, mark: Mark, place: _Place) -> Pool:
        """The end of the previous pool. A resumed run tokenizes that pool again, so no state holds tokens."""
        if previous := self._pool_before(mark):
            tail: Pool = previous.contents.tail
            return tail
        assert place.previous
        return self._fresh(mark.epoch, place.number - 1, place.previous)[0].tail(place.overlap)

    def _fresh(self, passes: int, number: int, cursor: Cursor) -> tuple[Pool, Cursor | None, Counter[str]]:
        """A pool's own documents: more than a row of tokens unless the pass ends, when the cursor is None."""
        reading, self._reading = self._reading, None
        blocks = reading[1] if reading and reading[0] == (passes, cursor) else self._blocks.read(passes, cursor)
        wanted = min(_FIRST_POOL_BLOCKS << min(number, 32), self._pool_blocks)
        pools: list[Pool] = []
        counts, ended = Counter[str](), False
        while not ended and sum(len(pool.tokens) for pool in pools) <= self.seq_length:
            taken: list[Cursor] = []
            pool, more = tokenize(
                _items(islice(blocks, wanted), taken), self._blocks.segments, self._encoder, self._workers
            )
            pools.append(pool)
            counts += more
            cursor, ended = taken[-1] if taken else cursor, len(taken) < wanted
        self._reading = None if ended else ((passes, cursor), blocks)
        pool = concatenated(pools)
        return (
            pool.shuffled(self._key(passes, number)) if self._blocks.shuffle else pool,
            None if ended else cursor,
            counts,
        )

    def _key(self, passes: int, number: int) -> int:
        seed = self._blocks.seed % 2**64 if self._blocks.shuffle else 0
        return int(keyed_hash(keyed_hash(seed, passes * self._blocks.shuffle), number))

    def _count(self, passes: int, number: int, counts: Counter[str], last: bool) -> None:
        if (passes, number) in self._counted:  # Another Loader on this stream was here first.
            return
        self._counted.add((passes, number))
        is_news = counts.keys() - self.counts.keys() - {"tokens_dropped"}
        self.counts.update(+counts)
        if (is_news or last) and self.counts.keys() - {"tokens_dropped"}:
            report_counts("LMStream, so far", self.counts)

    def _why_empty(self, last: Built) -> str:
        counts = describe_counts(self.counts)
        found = f"The stream has {last.contents.layout.corpus.num_tokens:,} tokens" + (counts and f" ({counts})")
        if self._arrangement.mode == "pack":
            return f"{found}, and a row needs {self.seq_length + 1:,}. Lower seq_length, or use mode='fit'."
        return f"{found}, and nothing to train on. Check the input, the split and seq_length."

    def __repr__(self) -> str:
        counts = describe_counts(self.counts)
        return f"LMStream(rows of {self.seq_length:,}, mode={self._arrangement.mode!r}{counts and '; ' + counts})"
