"""Plans and reads a rank's batches, many at a time and ahead of their use."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from ..rows.base import RowDataset
from ..rows.plan import Plan, Rows
from ..util.ranges import Ints
from .cursor import BatchSizePhase

# Each plan and each read has a fixed cost for every source in it, which these spread thin.
_PLAN_ROWS = 2**17
_PLAN_SPANS = 2**19
_READ_TOKENS = 2**21
_CORPORA_IN_A_READ, _LARGEST_READ = 16, 8  # With more, a read grows, up to so many times its size.
_READS_AHEAD = 2


@dataclass(frozen=True)
class Feed:
    """One rank's endless batches. They are numbered as if the whole run had gone at this pace."""

    dataset: RowDataset
    phase: BatchSizePhase
    rank: int
    world_size: int
    batch_size: int
    isolate: bool | None
    repeat_first_epoch: bool

    @property
    def batches_per_step(self) -> int:
        return -(-self.phase.step_rows // (self.batch_size * self.world_size))

    def plan_rows(self, positions: Ints) -> Plan:
        real = np.flatnonzero(positions >= 0)
        chosen = positions[real] % self.phase.epoch_rows if self.repeat_first_epoch else positions[real]
        plan = self.dataset.plan(chosen, self.isolate)
        return plan if len(real) == len(positions) else plan.with_filler(positions < 0)

    def plan(self, first: int, count: int) -> Plan:
        steps, batches = np.divmod(np.arange(first, first + count), self.batches_per_step)
        slots, slots_per_step = batches * self.world_size + self.rank, self.batches_per_step * self.world_size
        return self.plan_rows(self.phase.positions(steps, slots, slots_per_step, self.batch_size))

    def read(self, plan: Plan) -> Rows:
        return self.dataset.read(plan, self.isolate)

    def _read_limit(self, rows_per_batch: int, scale: int = 1) -> int:
        """The most batches in a read. Pixels take far more room and time than tokens."""
        batches = scale * _READ_TOKENS // (rows_per_batch * self.dataset.seq_length)
        return 1 if self.dataset.image_transform else max(batches, 1)

    def batches(self, first: int) -> Iterator[Rows]:
        """Every batch from number `first` on."""
        yield self.read(self.plan(first, 1))  # At once, and with no thread for a caller who wants no more.
        reads = self._reads(first + 1) if self.dataset.is_random_access else self._short_reads(first + 1)
        size = self.batch_size
        pool = ThreadPoolExecutor(1, "lm_dataloader")  # Its thread ends when this generator is dropped.
        ahead = deque(pool.submit(next, reads) for _ in range(_READS_AHEAD))
        try:
            while True:
                rows, count = ahead.popleft().result()
                ahead.append(pool.submit(next, reads))
                for start in range(0, count * size, size):
                    yield rows.between(start, start + size)
        finally:
            for future in ahead:  # The pool's own shutdown fails while the interpreter exits.
                future.cancel()

    def _short_reads(self, first: int) -> Iterator[tuple[Rows, int]]:
        """For data that is read as it is planned. A stream reads every rank's rows, and not past its epoch."""
        feed, count, per_step = self, 1, self.batches_per_step
        limit = self._read_limit(self.batch_size * self.world_size)
        while True:
            if not self.dataset.sized:
                step, batch = divmod(first, per_step)
                row = feed.phase.open_row(step) + batch * self.batch_size * self.world_size
                phase = feed.phase.ended(self.dataset, row, (first + count - 1) // per_step + 1)
                feed, count = replace(self, phase=phase), min(count, phase.step_at(phase.epoch_rows) * per_step - first)
                if count <= 0:
                    return
            yield feed.read(feed.plan(first, count)), count
            first, count = first + count, min(2 * count, limit)

    def _reads(self, first: int) -> Iterator[tuple[Rows, int]]:
        """Plans and reads both start small and grow, so that the first batches do not wait for later ones."""
        size = self.batch_size
        per_plan, per_read = 16, 1
        while True:
            plan = self.plan(first, per_plan)
            read_limit = self._read_limit(size, min(len(plan.spans.corpora) // _CORPORA_IN_A_READ + 1, _LARGEST_READ))
            done = 0
            while done < per_plan:
                yield self.read(plan.between(done * size, (done + per_read) * size)), min(per_read, per_plan - done)
                done, per_read = done + per_read, min(2 * per_read, read_limit)
            first += per_plan
            entries = len(plan.spans.starts) + len(plan.cuts) + 1
            per_plan = max(min(16 * per_plan, _PLAN_ROWS // size, per_plan * _PLAN_SPANS // entries), 1)
