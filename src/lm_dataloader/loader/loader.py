"""Cuts a dataset into batches, and gives each rank its slice."""

import os
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..errors import DataError, positive
from ..rows.base import RowDataset, check_unchanged_items
from ..rows.formats import Format
from ..rows.plan import Rows
from ..util.extras import require
from ..util.fixed import fixed
from ..util.reports import log
from .batches import BatchMaker, trim_multiple
from .cursor import UNKNOWN_LENGTH, BatchSizePhase, Cursor
from .deepspeed import fill_auto_batch_size
from .prefetch import Feed
from .ranks import find_rank
from .state import load_state, save_state
from .under_lightning import watched

if TYPE_CHECKING:
    from .explain import Explanation, Run
    from .iterable import LoaderDataset

_COUNTED_ROWS = 4096


@fixed("batch_size", "global_batch_size", "format", "isolate_documents", "evaluation", "drop_last", "tensors", "device")
class Loader:
    """A cursor over batches of `batch_size` rows for this rank. Each `for` goes on to the end of an epoch.

    With `global_batch_size`, a step is `accumulation_steps` batches. With `evaluation=True`, every `for` gives
    the same batches, and each target comes once. Rank and world size come from the arguments, from `group`
    (a process group or a DeviceMesh), from `set_mpu`, from `torch.distributed`, from JAX, or from the launcher.

    `model` is tried on a few tokens, to find a layout in which it keeps packed documents apart.
    `pad_to="longest"` cuts each batch to its longest row.
    A table or a stream of records also takes `shuffle`, `seed`, `pad_token_id`, and a number as `pad_to`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        global_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        format: str | Format = "hf",
        isolate_documents: bool | None = None,
        evaluation: bool = False,
        drop_last: bool = False,
        tensors: str | None = None,
        device: Any = None,
        model: Any = None,
        pad_to: int | Literal["longest"] | None = None,
        pad_to_multiple_of: int = 1,
        **record_options: Any,
    ) -> None:
        trim = None
        if not isinstance(dataset, RowDataset):
            from .records.datasets import as_dataset  # Rows of tokens have no need of the tables.

            width = None if pad_to == "longest" else pad_to
            dataset = as_dataset(
                dataset, evaluation, pad_to=width, pad_to_multiple_of=pad_to_multiple_of, **record_options
            )
        elif record_options:
            raise TypeError(
                f"{', '.join(record_options)}: a Loader takes that only with a table. Give it to the dataset."
            )
        else:
            trim = trim_multiple(pad_to, pad_to_multiple_of)
        check_unchanged_items(dataset)
        if evaluation and drop_last:
            raise ValueError("Evaluation scores every target, so it cannot drop the last rows.")
        self.dataset: RowDataset = (dataset.for_evaluation() if evaluation else dataset).reopened()
        tensors = tensors or ("np" if format == "segments" else "pt")
        self._make_batch = BatchMaker(self.dataset, format, isolate_documents, tensors, device, trim)
        self.batch_size = positive("batch_size", batch_size)
        self.format, self.evaluation, self.drop_last = format, evaluation, bool(drop_last)
        self.global_batch_size = None if global_batch_size is None else positive("global_batch_size", global_batch_size)
        self.isolate_documents, self.tensors, self.device = isolate_documents, tensors, device
        self._place = rank, world_size, group
        self._cursor = self._start()
        self._loaded: Cursor | None = None  # As the last state had it.
        self._skip_next_loop = False
        self._ahead: tuple[tuple[int, Feed, int], Iterator[Rows]] | None = None
        self._counted: tuple[BatchSizePhase, int, list[int]] | None = None
        self._cursor = self._current()[0]
        self._has_model = False
        if model is not None:
            self.use_model(model)
        if not evaluation:
            fill_auto_batch_size(self.batch_size)

    def use_model(self, model: Any) -> None:
        """Do what `model=` does, for a model that is ready only after the Loader is made."""
        self._make_batch.use_model(model)
        self._has_model = True

    def _start(self) -> Cursor:
        return Cursor([BatchSizePhase(0, 0, 1, len(self.dataset) if self.dataset.sized else UNKNOWN_LENGTH, False)], 1)

    def _current(self) -> tuple[Cursor, Feed]:
        """The cursor as it would go on at this Loader's sizes, and this rank's batches. The Loader does not change.

        It asks for the ranks each time: frameworks such as Lightning start them after the Loader is made.
        """
        rank, world_size = find_rank(*self._place)
        batch_rows = self.batch_size * world_size
        step_rows = self.global_batch_size or batch_rows
        if step_rows % batch_rows:
            raise ValueError(
                f"global_batch_size, {step_rows:,}, is not a multiple of batch_size {self.batch_size:,}"
                f" times {world_size:,} ranks."
            )
        cursor = self._cursor.copy()
        epoch_rows = len(self.dataset) if self.dataset.sized else cursor.phases[-1].epoch_rows
        self._check_steps(epoch_rows, step_rows)
        cursor.resize(step_rows, step_rows // batch_rows, epoch_rows, self.drop_last)
        if not self.dataset.sized:
            cursor.reopen()
        phase = cursor.phases[-1]
        return cursor, Feed(
            self.dataset, phase, rank, world_size, self.batch_size, self.isolate_documents, self.evaluation
        )

    def _feed(self) -> Feed:
        return self._current()[1]

    def _check_steps(self, epoch_rows: int, step_rows: int) -> None:
        if self.drop_last and epoch_rows < step_rows:
            raise DataError(f"drop_last would drop all {epoch_rows:,} rows, as a step takes {step_rows:,}.")

    def _check_last_step(self, cursor: Cursor, end: int) -> None:
        """On every rank alike, so that none is left waiting for one that failed."""
        phase = cursor.phases[-1]
        if phase.epoch_rows != UNKNOWN_LENGTH and phase.rows_of(end - 1)[1] < phase.step_rows // self.batch_size:
            self.dataset.check_filler()

    def _look_for_end(self, cursor: Cursor) -> int:
        """Read a stream far enough to know whether this step ends its epoch. Returns the next epoch's first step."""
        phase = cursor.ended_phase_at(cursor.step, self.dataset)
        self._check_steps(phase.epoch_rows, phase.step_rows)
        cursor.phases[-1] = phase
        return phase.step_at(phase.epoch_rows)

    @property
    def rank(self) -> int:
        return self._feed().rank

    @property
    def world_size(self) -> int:
        return self._feed().world_size

    @property
    def accumulation_steps(self) -> int:
        """Batches in a step."""
        return self._feed().batches_per_step

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._current()[0].epoch

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number of whole steps delivered since the run began."""
        return self._current()[0].step

    @property
    def dropped_rows(self) -> int:
        """Rows that `drop_last` leaves out of each epoch."""
        return len(self.dataset) % self._feed().phase.step_rows if self.drop_last else 0

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        feed = self._feed()
        return feed.phase.steps_for(len(self.dataset)) * feed.batches_per_step

    def __iter__(self) -> Iterator[Any]:
        return watched(self, self._loop())

    def _loop(self) -> Iterator[Any]:
        if self.evaluation:
            self._cursor = self._start()
        if self._skip_next_loop:
            self._skip_next_loop = self._cursor.closing = False
            return
        self._cursor, feed = self._current()
        cursor = self._cursor  # Each loop of an evaluation keeps its own.
        while not (yield from self._deliver(cursor, feed)):
            if not self.evaluation:  # It was moved in mid-loop: go on from there.
                self._cursor, feed = self._current()
                cursor = self._cursor

    def _deliver(self, cursor: Cursor, feed: Feed) -> Generator[Any, None, bool]:
        """Yield batches, and say whether that stopped at the end of the epoch."""
        streamed = not self.dataset.sized
        per_step = feed.batches_per_step
        number = cursor.step * per_step + cursor.batch
        self.dataset.release(cursor.step_start)
        end = (self._look_for_end(cursor) if streamed else cursor.epoch_end()) * per_step
        if number == end:  # After a resize, drop_last drops what was left of a stream's epoch.
            cursor.epoch += 1
            return True
        feed = replace(feed, phase=cursor.phases[-1])
        self._check_last_step(cursor, end // per_step)
        process = os.getpid()  # A forked child does not have the thread that reads.
        ahead, self._ahead = self._ahead, None
        batches = ahead[1] if ahead and ahead[0] == (process, feed, number) else feed.batches(number)
        del ahead
        while True:
            self._ahead = None  # After an error, the next loop starts afresh at the same batch.
            if not (self.dataset.is_random_access or cursor.batch):
                self.dataset.release(cursor.row)
                if streamed:
                    end = self._look_for_end(cursor) * per_step
                    self._check_last_step(cursor, end // per_step)
            batch = self._make_batch(next(batches))
            number += 1
            cursor.step, cursor.batch = divmod(number, per_step)
            cursor.closing = number == end
            cursor.epoch += number == end
            if streamed and number == end:
                cursor.reopen()
            mine = self._ahead = (process, feed, number), batches
            yield batch
            if number == end:
                cursor.closing = False
                return True
            if (self._ahead is not mine and not self.evaluation) or os.getpid() != process:
                return False

    def batch(self, step: int, index: int = 0) -> Any:
        """This rank's batch number `index` of any step. The cursor does not move."""
        cursor, feed = self._current()
        feed = replace(feed, phase=cursor.ended_phase_at(step, self.dataset))
        if not 0 <= index < feed.batches_per_step:
            raise IndexError(f"Step {step:,} has {feed.batches_per_step:,} batches; got index {index}.")
        rows = feed.read(feed.plan(step * feed.batches_per_step + index, 1))
        return self._make_batch(rows)

    def num_targets(self, step: int | None = None) -> int:
        """The targets of a step over all ranks and batches; by default, of the step of the latest batch."""
        cursor, feed = self._current()
        if step is None:
            step = cursor.step if cursor.batch else max(cursor.step - 1, 0)
        phase = cursor.ended_phase_at(step, self.dataset)
        counted_phase, first, counts = self._counted or (None, 0, [])
        if counted_phase != phase or not 0 <= step - first < len(counts):
            first, steps = (
                step,
                np.arange(step, step + self.dataset.is_random_access * _COUNTED_ROWS // phase.step_rows + 1),
            )
            plan = feed.plan_rows(phase.positions(steps, np.zeros_like(steps), 1, phase.step_rows))
            counts = plan.targets().reshape(len(steps), -1).sum(axis=1).tolist()
            self._counted = phase, first, counts
        return counts[step - first]

    def explain(
        self, step: int, *, rank: int | None = None, world_size: int | None = None, tokenizer: Any = None
    ) -> "Explanation":
        """Each span of a step, on every rank or on one: its source, document, token range, file, line and text.

        `world_size` states how many ranks had that step, which a saved state does not record. `tokenizer` decodes a
        corpus that does not hold its own.
        """
        return self._run().explain(step, rank, world_size, tokenizer)

    def find(self, document: int, source: str | int | None = None, *, until: int | None = None) -> list[int]:
        """The steps at which any rank sees a document, before step `until` or else the end of this epoch."""
        return self._run().find(document, source, until)

    def _run(self) -> "Run":
        from .explain import Run

        # A lone process that has only loaded a state is there to look at that run, so it keeps the run's steps.
        (cursor, feed), loaded, own_from = self._current(), self._loaded, 0
        looking = feed.world_size == 1 and self._place[1] is None and loaded and loaded.row == cursor.row
        if loaded:
            own_from = UNKNOWN_LENGTH if looking else loaded.step + (loaded.batch > 0)
            if looking and self.global_batch_size is None and loaded.phases[-1].step_rows != self.batch_size:
                cursor = loaded
        return Run(self.dataset, cursor, self.batch_size, self.evaluation, own_from)

    def summary(self, *, quiet: bool = False) -> dict[str, Any]:
        """Print and return the first epoch's ledger: each source's tokens trained, masked, padded and dropped."""
        from .summary import summarize, summary_table

        summary = summarize(self._feed())
        if not quiet:
            print(summary_table(summary))
        return summary

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless the cursor is in it."""
        if epoch < 0:
            raise ValueError(f"Epochs count from 0; got {epoch}.")
        if self.evaluation:
            return
        self._cursor = self._current()[0]
        # After a resume from an epoch's last batch, that epoch has nothing left; it must not start again.
        self._skip_next_loop = self._cursor.closing and epoch == self.epoch - 1
        if epoch != self.epoch and not self._skip_next_loop:
            if self._cursor.row and self._loaded and self._loaded.row == self._cursor.row:
                log.warning(
                    "set_epoch(%d) leaves the position just loaded, step %s in epoch %d, for the start of epoch %d."
                    " To resume there, count epochs from loader.epoch.",
                    *(epoch, f"{self.step:,}", self.epoch, epoch),
                )
            self._ahead = None
            if self.dataset.sized:
                self._cursor.jump(int(epoch))
            else:  # Nobody knows at which row that epoch would start, so it starts here.
                passes = self.dataset.passes(self._cursor.row)
                self.dataset = self.dataset.reopened()
                for stream, position in self.dataset.streams(self._cursor.row).values():
                    stream.restart(position, passes, int(epoch))
                self._cursor.restart(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered."""
        return save_state(self._cursor, self.dataset)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the row after a saved state's last, whatever the batch size and world size were."""
        self._cursor, dataset = load_state(state, self.dataset)
        if not self.evaluation:  # There, every loop needs its streams from their start.
            self.dataset = dataset
        self._ahead, self._skip_next_loop, self._counted = None, False, None
        self._loaded = self._cursor.copy()

    def as_dataset(self) -> "LoaderDataset":
        """This Loader as a PyTorch IterableDataset of batches, for `StatefulDataLoader(..., batch_size=None)`."""
        require("torch", "as_dataset")
        from .iterable import LoaderDataset

        return LoaderDataset(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ahead": None, "_cursor": self._cursor.copy()}

    def __repr__(self) -> str:
        if not self.dataset.sized:
            return f"Loader(rank {self.rank} of {self.world_size}, at step {self.step:,} in epoch {self.epoch:,})"
        return (
            f"Loader(rank {self.rank} of {self.world_size}, {len(self):,} batches of {self.batch_size:,} an epoch,"
            f" {self.dropped_rows:,} rows dropped, at step {self.step:,} in epoch {self.epoch:,})"
        )
