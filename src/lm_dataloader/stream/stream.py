"""Rows from raw text of any size, with no first pass and nothing stored."""

import copy
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from ..corpus.documents import KINDS, DocumentBatch
from ..corpus.memory import MemoryCorpus
from ..corpus.split import check_fractions
from ..encoding.encoder import Encoder
from ..encoding.inputs import Input
from ..encoding.options import Options
from ..errors import DataError, positive
from ..order import keyed_hash, permute
from ..rows.arrangement import Arrangement
from ..rows.images import Transform, choose_transform
from ..rows.modes import Pack, RowLayout
from ..rows.plan import Plan
from ..rows.streamed import BuiltPool, PoolCheckpoint, Streamed
from ..storage.urls import StorageOptions
from ..tables.stream import IterableDataset
from ..util.parallel import cpu_count
from ..util.pytorch import IterableForTorch, SharedNumbers, worker_share
from ..util.ranges import Ints
from ..util.reports import describe_counts, report_counts
from .blocks import BLOCK_BYTES, Blocks, Item
from .blocks_v1 import BlocksV1
from .pools import shuffled, tail, tokenize
from .queues import deal
from .segments import Segments
from .split import WHOLE_BYTES, Share, Shares
from .versions import NEWEST, SplitVersion, check_version

_FIRST_POOL_BLOCKS = 8  # A pass starts with small pools, so that its first batch comes at once.
_POOLS_OF_MEMORY = 12  # Text, tokens and their copies, for the pool being built and those being read.
# On resume. If ignoring a field changes the documents, the check of their lengths notices.
_MAY_CHANGE = ("engine", "image_dir", "ignore_fields")
_SMALLEST_SHARE = 1 / 64  # A part reads more for each pool, to fill it, but no more than a part of this size does.

Cursor = Any  # Each order version has its own.


class _Place(NamedTuple):
    """Where a pool starts, and what it takes over from the one before."""

    number: int
    cursor: Cursor
    previous: Cursor = None
    overlap: int = 0  # Tokens of the previous pool that start this one. Below 0, tokens of this one to pass over.
    has_rows: bool = False  # Whether the pass has had any.

    @classmethod
    def of(cls, plain: Sequence[Any], blocks: Blocks | BlocksV1) -> "_Place":
        place = cls(*plain)
        return place._replace(cursor=blocks.cursor_of(place.cursor), previous=blocks.cursor_of(place.previous))


class _Contents(NamedTuple):
    layout: RowLayout
    order: Ints
    context: int  # In evaluation, how many targets of its first row an earlier pool has scored.
    tail: DocumentBatch


def _items(blocks: Iterator[tuple[list[Item], Cursor]], cursors: list[Cursor]) -> Iterator[Item]:
    """Lazily, so that later blocks are read while earlier ones are tokenized."""
    for items, cursor in blocks:
        cursors.append(cursor)
        yield from items


class LMStream(Streamed, IterableForTorch):
    """Rows as `LMDataset` lays them out, from files or from a stream of records, tokenized as they are needed.

    Blocks from all over the input, in its proportions, are gathered in pools of `pool_bytes`, and shuffled within each
    by `seed`. With `shuffle=False` the input keeps its order. `workers` threads tokenize, and `options` are those of
    `encode`. `counts` has what was skipped, changed or dropped so far.

        for batch in Loader(LMStream("crawl/*.jsonl.zst", 2048, tokenizer="gpt2"), batch_size=8):
            ...
    """

    def __init__(
        self,
        source: Any,
        seq_length: int,
        *,
        tokenizer: Any = None,
        mode: str | None = None,
        stride: int | None = None,
        align: int | None = None,
        overlong: str = "drop",
        shuffle: bool = True,
        seed: int = 0,
        image_transform: Transform | None = None,
        pool_bytes: int = 2**25,
        workers: int | None = None,
        storage_options: StorageOptions = None,
        **options: Any,
    ) -> None:
        super().__init__(NEWEST)
        if shuffle not in (True, False):
            raise ValueError(f"shuffle={shuffle!r} is not True or False. With True, a stream is shuffled in blocks.")
        self._shuffle, self._seed = bool(shuffle), operator.index(seed)
        self._workers = positive("workers", workers or cpu_count())
        self._pool_blocks = -(-positive("pool_bytes", pool_bytes) // BLOCK_BYTES)
        settings = Options(**options)
        self._encoder = encoder = Encoder(tokenizer, settings, self._workers, storage_options)
        if encoder.tokenizer:
            encoder.tokenizer.reserve_memory(_POOLS_OF_MEMORY * pool_bytes)
        self._arrangement = Arrangement.of(seq_length, mode, stride, overlong, align, encoder.samples is not None)
        self.seq_length, self.tokenizer = self._arrangement.seq_length, encoder.info
        self.align = self._arrangement.align
        self.padded, self.isolated = self._arrangement.mode != "pack", self._arrangement.mode == "fit"
        self.shares_rows = self._arrangement.mode != "pad"
        self.weight_dtype = np.dtype(bool) if encoder.samples else None  # Fractions show only in a pool that has some.
        self.image_transform = choose_transform(self.tokenizer, self._arrangement.mode, image_transform)
        if isinstance(source, IterableDataset) and source.resume_point:
            raise DataError("The stream has a loaded state, which LMStream cannot use. Save and load the Loader's.")
        given = Input(source, settings, storage_options)
        self._segments = Segments(given, encoder)
        self._queues = deal(self._segments, self._shuffle)
        self._shares: Shares = ()
        self._split_version: SplitVersion | None = None  # Of the split that this is a part of.
        self._splits: dict[tuple[int, int | None], SplitVersion] = {}  # Made from this stream, by key and version.
        self._is_resumed = False
        self._evaluation, self._epoch = False, SharedNumbers(0)
        self.counts = +Counter(stray_files_skipped=len(given.strays))
        self._counted = set[tuple[int, int]]()

    def split(self, fractions: Sequence[float], *, seed: int = 0, version: int | None = None) -> list[Self]:
        """Streams that share no text, one for each of `fractions`, which add up to 1.

        A document's part depends on its content and `seed` alone, so the shares are approximate. A text of over 1 MiB
        is divided among the parts. `version=1` gives the parts and the order of release 0.1.0; without it, the parts
        take the version of a state that any of them loads.

            train, val = LMStream("crawl/*.jsonl.zst", 2048, tokenizer="gpt2").split([0.999, 0.001])
        """
        check_fractions(fractions)
        key = keyed_hash(operator.index(seed) % 2**64, len(self._shares))
        # Parts of two calls with one seed belong together, as do all the parts of a part.
        shared = self._split_version or self._splits.setdefault((key, version), SplitVersion(version))
        if version not in (None, shared.number):
            raise ValueError(f"This is a part of a split of version {shared.number}. Give both splits one version.")
        edges = [0.0, *accumulate(map(float, fractions[:-1])), 1.0]
        shares = ((*self._shares, Share(key, low, high)) for low, high in pairwise(edges))
        return [self._variant(_shares=share, _split_version=shared) for share in shares]

    def resume(self, mark: PoolCheckpoint) -> None:
        check_version(mark.version)
        if self._split_version:
            self._split_version.take_from_state(mark.version)
        super().resume(mark)
        self._is_resumed = True

    def restart(self, row: int = 0, passes: int = 0, epoch: int = 0) -> None:
        self._follow_split()
        super().restart(row, passes, epoch)

    def checkpoint_at(self, position: int) -> PoolCheckpoint:
        self._follow_split()
        return super().checkpoint_at(position)

    def passes(self, position: int, most: float = math.inf) -> int:
        self._follow_split()
        return super().passes(position, most)

    def _follow_split(self) -> None:
        """Take the version that another part's state has brought, since parts of two versions share documents."""
        if not self._split_version or self._split_version.number == self._marks[0].version:
            return
        if self._is_resumed:
            raise DataError(
                f"This part goes on from a state with version {self._marks[0].version} of its split, but a state with"
                f" version {self._split_version.number} was loaded since, so the parts would share documents. Load"
                " the states of one run, or make a new LMStream for each run."
            )
        self._check_process()
        with self._lock:
            self._marks = [self._marks[0]._replace(version=self._split_version.number, lengths_digest=None)]
            self._pools, self._reading = {}, None

    def _blocks(self, version: int) -> Blocks | BlocksV1:
        if version == 1:
            return BlocksV1(self._segments, self._shuffle, self._seed, self._shares)
        return Blocks(self._segments, self._queues, self._shuffle, self._seed, for_split=bool(self._shares))

    def for_evaluation(self) -> Self:
        return self._variant(_evaluation=True, padded=True)

    def twin_keys(self) -> Iterator[Hashable]:
        yield (self._seed, self._shares, self._arrangement) if self._shuffle and self._segments.files else object()
        yield tuple(self.describe(0).items())

    def reseeded(self, salt: int) -> Self:
        return self._variant(_seed=int(keyed_hash(self._seed % 2**64, salt)) >> 1)

    def _variant(self, **changes: Any) -> Self:
        stream = copy.copy(self)
        vars(stream).update(changes, counts=Counter(), _counted=set(), _epoch=SharedNumbers(self._epoch[0]))
        stream._is_resumed = False
        stream.restart()
        return stream

    def set_epoch(self, epoch: int) -> None:
        """The pass that a plain `for` gives. A Loader keeps its own."""
        if epoch < 0:
            raise ValueError(f"Epochs count from 0; got {epoch}.")
        self._epoch[0] = epoch

    def __iter__(self) -> Iterator[Any]:
        """One pass, or in a DataLoader's worker a share of it."""
        stream, share = self.reopened(), worker_share()
        if share and not self._segments.is_whole_in_workers:
            raise DataError("DataLoader workers cannot share this source. Use num_workers=0, or a Loader.")
        stream.restart(epoch=self._epoch[0])
        worker, workers = share or (0, 1)
        return islice(Streamed.__iter__(stream), worker, None, workers)

    def tokenizer_file(self) -> tuple[str, bytes] | None:
        return self._encoder.tokenizer_file

    def describe(self, position: int) -> dict[str, Any]:
        samples = self._encoder.samples
        template = samples and xxhash.xxh3_64_hexdigest(samples.recipe(False).encode())
        options = {name: value for name, value in self._encoder.options.plain().items() if name not in _MAY_CHANGE}
        return {
            "input": self._segments.fingerprint,
            "tokenizer": f"{self._encoder.info.fingerprint}, around {self._encoder.prefix + self._encoder.suffix}",
            **self._arrangement.describe(),
            **({"overlong": self._arrangement.overlong, "template": template} if template else {}),
            "shuffle": self._shuffle,
            "seed": self._seed,
            "pool_bytes": self._pool_blocks * BLOCK_BYTES,
            "split": ", ".join(f"{low} to {high} of {key:x}" for key, low, high in self._shares),
            **{name: repr(value)[:200] for name, value in options.items() if value != getattr(Options, name)},
        }

    def plan(self, positions: Ints, isolate: bool | None) -> Plan:
        parts = []
        for (layout, order, context, _), places, rows in self._located(positions):
            plan = layout.plan(order[rows], self.isolated if isolate is None else isolate)
            parts.append((plan._replace(context=np.maximum(plan.context, context)), places))
        if not parts:
            nothing = MemoryCorpus(DocumentBatch.empty(self._encoder.dtype), None)
            return Plan.of(nothing.locate(positions, positions), positions)
        return Plan.merge(parts, len(positions))

    def _build(self, mark: PoolCheckpoint) -> BuiltPool:
        blocks = self._blocks(mark.version)
        place = _Place.of(mark.cursor, blocks) if mark.cursor else _Place(0, blocks.start(mark.epoch))
        carried = [self._carried(mark, place)] if place.overlap > 0 else []
        fresh, cursor, counts = self._fresh(mark, place.number, place.cursor)
        pool = DocumentBatch.concat([*carried, fresh])
        lengths_digest = self._lengths_digest(pool, mark)
        passed_over = min(max(-place.overlap, 0), len(pool.tokens))
        pool = tail(pool, len(pool.tokens) - passed_over) if passed_over else pool
        # Version 1 guessed the documents' kinds.
        corpus = MemoryCorpus(pool if mark.version > 1 else pool.without(KINDS), self.tokenizer)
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
        if size and (self._shuffle or self._arrangement.mode == "fit"):
            order = permute(order, size, self._key(mark.epoch, place.number))
        contents = _Contents(layout, order, context, tail(pool, max(overlap, 0)))
        following = cursor and _Place(place.number + 1, cursor, place.cursor, overlap, place.has_rows or size > 0)
        return BuiltPool(size, contents, following, lengths_digest)

    def _lengths_digest(self, pool: DocumentBatch, mark: PoolCheckpoint) -> list[str | None]:
        """A tokenizer can change and keep its vocabulary. Documents of other lengths would move every row."""
        digest = xxhash.xxh3_64_hexdigest(pool.sizes.astype("<i8").tobytes())
        if mark.lengths_digest and mark.lengths_digest[0] != digest:
            raise DataError(
                "The stream's documents have other lengths than when they were last read, here or before the state was"
                " saved, so rows would be repeated or lost. The source must give the same records each time, and the"
                f" tokenizer ({mark.lengths_digest[1]}) the same ids."
            )
        return [digest, self._encoder.info.library]

    def _windows(self, layout: Pack, has_rows: bool, last: bool) -> tuple[int, int]:
        """How many windows a pool gives, and how many targets of the first an earlier pool has scored."""
        tokens = layout.corpus.num_tokens
        context = (self.seq_length - layout.stride) * (self._evaluation and has_rows)
        if self._evaluation and last:  # The tail is scored too, however short.
            return max(layout.size, int(has_rows and tokens > context + 1)), context
        return max((tokens - self.seq_length - 1) // layout.stride + 1, 0), context

    def _carried(self, mark: PoolCheckpoint, place: _Place) -> DocumentBatch:
        """The end of the previous pool. A resumed run tokenizes that pool again, so no state holds tokens."""
        if previous := self._pool_before(mark):
            carried: DocumentBatch = previous.contents.tail
            return carried
        assert place.previous
        return tail(self._fresh(mark, place.number - 1, place.previous)[0], place.overlap)

    def _fresh(
        self, mark: PoolCheckpoint, number: int, cursor: Cursor
    ) -> tuple[DocumentBatch, Cursor | None, Counter[str]]:
        """A pool's own documents: more than a row of tokens unless the pass ends, when the cursor is None."""
        reading, self._reading = self._reading, None
        passes, source = mark.epoch, self._blocks(mark.version)
        blocks = reading[1] if reading and reading[0] == (passes, cursor) else source.read(passes, cursor)
        shares = self._shares if isinstance(source, Blocks) else ()  # Version 1's blocks hold only the part's own.
        share = max(math.prod(share.high - share.low for share in shares), _SMALLEST_SHARE)
        wanted = min(_FIRST_POOL_BLOCKS << min(number, 32), int(self._pool_blocks / share))
        pools: list[DocumentBatch] = []
        counts, ended = Counter[str](), False
        while not ended and sum(len(pool.tokens) for pool in pools) <= self.seq_length:
            taken: list[Cursor] = []
            pool, more = tokenize(
                _items(islice(blocks, wanted), taken), shares, self._segments, self._encoder, self._workers
            )
            pools.append(pool)
            counts += more
            cursor, ended = taken[-1] if taken else cursor, len(taken) < wanted
        self._reading = None if ended else ((passes, cursor), blocks)
        pool = DocumentBatch.concat(pools)
        return (
            shuffled(pool, self._key(passes, number)) if self._shuffle else pool,
            None if ended else cursor,
            counts,
        )

    def _key(self, passes: int, number: int) -> int:
        seed = self._seed % 2**64 if self._shuffle else 0
        return int(keyed_hash(keyed_hash(seed, passes * self._shuffle), number))

    def _count(self, passes: int, number: int, counts: Counter[str], last: bool) -> None:
        if (passes, number) in self._counted:  # Another Loader on this stream was here first.
            return
        self._counted.add((passes, number))
        is_news = counts.keys() - self.counts.keys() - {"tokens_dropped"}
        self.counts.update(+counts)
        if (is_news or last) and self.counts.keys() - {"tokens_dropped"}:
            report_counts("LMStream, so far", self.counts)

    def _why_empty(self, last: BuiltPool) -> str:
        counts = describe_counts(self.counts)
        found = f"The stream has {last.contents.layout.corpus.num_tokens:,} tokens" + (counts and f" ({counts})")
        if self._shares and not last.contents.layout.corpus.num_tokens:
            share = math.prod(share.high - share.low for share in self._shares)
            return (
                f"This part of the split, {share:g} of the input, got no document{counts and f' ({counts})'}."
                f" A document of up to {WHOLE_BYTES // 2**20} MiB goes whole to one part, with all its copies. Ask for"
                " a larger part, or divide a text into documents with split_on='line' or 'paragraph'."
            )
        if self._arrangement.mode == "pack":
            larger = "Ask for a larger part of the split, lower" if self._shares else "Lower"
            return f"{found}, and a row needs {self.seq_length + 1:,}. {larger} seq_length, or use mode='fit'."
        return f"{found}, and nothing to train on. Check the input, the split and seq_length."

    def __repr__(self) -> str:
        counts = describe_counts(self.counts)
        align = f", align={self.align}" if self.align > 1 else ""
        return (
            f"LMStream(rows of {self.seq_length:,}, mode={self._arrangement.mode!r}{align}{counts and '; ' + counts})"
        )
