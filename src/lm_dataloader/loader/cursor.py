"""Where a run stands: the arithmetic between steps, epochs and rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..rows.base import RowDataset
from ..util.ranges import Ints

UNKNOWN_LENGTH = 2**60  # The length of an epoch whose end has not been read yet.


class BatchSizePhase(NamedTuple):
    """From `step` on, which begins at `row`, a step takes `step_rows` rows, or what is left of its epoch.

    With a stream, each epoch has a pace of its own, whose `epoch_rows` is OPEN and then the row at which it ends.
    """

    step: int
    row: int
    step_rows: int
    epoch_rows: int
    drop_last: bool

    def steps_for(self, rows: int) -> int:
        return rows // self.step_rows if self.drop_last else -(-rows // self.step_rows)

    def epoch_end(self, row: Any) -> Any:
        return (row // self.epoch_rows + 1) * self.epoch_rows

    def rows_of(self, steps: Any) -> tuple[Any, Any]:
        """The first row and the number of rows, of one step or of an array of them."""
        steps, boundary = steps - self.step, self.epoch_end(self.row)
        head = self.steps_for(boundary - self.row)
        epochs, rest = divmod(steps - head, self.steps_for(self.epoch_rows))
        later = boundary + epochs * self.epoch_rows + rest * self.step_rows
        first = np.where(steps < head, self.row + steps * self.step_rows, later)
        return first, np.minimum(self.epoch_end(first) - first, self.step_rows)

    def step_at(self, row: int) -> int:
        boundary: int = self.epoch_end(self.row)
        if row < boundary:
            return self.step + self.steps_for(row - self.row)
        epochs, rest = divmod(row - boundary, self.epoch_rows)
        steps = self.steps_for(boundary - self.row) + epochs * self.steps_for(self.epoch_rows) + self.steps_for(rest)
        return self.step + steps

    def ended(self, dataset: RowDataset, row: int, end_step: int) -> "BatchSizePhase":
        """This pace, with its epoch's end if that bears on the steps before `end_step`. `row` is in the epoch."""
        if self.epoch_rows != UNKNOWN_LENGTH:
            return self
        # With drop_last, a step is the epoch's last if the one after it would not be full.
        limit = self.open_row(end_step + 1 if self.drop_last else end_step)
        return self._replace(epoch_rows=dataset.epoch_end(row, limit) or UNKNOWN_LENGTH)

    def open_row(self, step: int) -> int:
        """The first row of `step`, if no epoch ends before it."""
        return self.row + (step - self.step) * self.step_rows

    def positions(self, steps: Ints, slots: Ints, slots_per_step: int, batch_size: int) -> Ints:
        """The rows of some batches, end to end, with -1 for filler. A step's slots share its rows evenly, in order."""
        first, count = self.rows_of(steps)
        low, high = (first + -(-edge * count // slots_per_step) for edge in (slots, slots + 1))
        positions: Ints = low[:, None] + np.arange(batch_size)
        positions[positions >= high[:, None]] = -1
        return positions.ravel()


@dataclass
class Cursor:
    """The next batch is number `batch` of step `step`. The last pace is the current one."""

    phases: list[BatchSizePhase]
    batches_per_step: int
    epoch: int = 0
    step: int = 0
    batch: int = 0
    closing: bool = False  # The last epoch's final batch is out, but the loop over it has not been told yet.
    earliest_row: int = 0  # After a resume, streams cannot be read before this row.

    def copy(self) -> "Cursor":
        return replace(self, phases=list(self.phases))

    @property
    def step_start(self) -> int:
        """The first row of this step that streams can still give."""
        return max(int(self.phases[-1].rows_of(self.step)[0]), self.earliest_row) if self.batch else self.row

    @property
    def row(self) -> int:
        phase = self.phases[-1]
        if phase.epoch_rows == UNKNOWN_LENGTH and not self.batch:  # A stream asks at every step.
            return phase.open_row(self.step)
        first, count = phase.rows_of(self.step)
        return int(first + -(-self.batch * count // self.batches_per_step))

    def epoch_end(self) -> int:
        """The first step of the next epoch."""
        phase = self.phases[-1]
        return phase.step_at(phase.epoch_end(int(phase.rows_of(self.step)[0])))

    def phase_at(self, step: int) -> BatchSizePhase:
        if step < 0:
            raise IndexError(f"Steps count from 0; got {step}.")
        return next(phase for phase in reversed(self.phases) if phase.step <= step)

    def ended_phase_at(self, step: int, dataset: RowDataset) -> BatchSizePhase:
        """The pace of `step`. A stream is read far enough to know whether that step ends its epoch."""
        if not dataset.sized and step > self.step:
            raise IndexError(f"A stream cannot look past its next step, {self.step:,}.")
        phase = self.phase_at(step)
        return phase.ended(dataset, max(phase.open_row(step), self.earliest_row), step + 1)

    def resize(self, step_rows: int, batches_per_step: int, epoch_rows: int, drop_last: bool) -> None:
        """Go on from the same row at a new pace."""
        old, row = self.phases[-1], self.row
        new = BatchSizePhase(self.step, row, step_rows, epoch_rows, drop_last)
        batch, misfit = divmod(self.batch * batches_per_step, self.batches_per_step)
        if new[2:] != old[2:] or misfit:
            if self.batch and row % old.epoch_rows == 0:  # Only filler was left of the step.
                self.step, self.epoch, self.closing = self.step + 1, self.epoch + 1, True
            if self.closing and row % epoch_rows and epoch_rows != UNKNOWN_LENGTH:  # The epoch has been made longer.
                self.epoch, self.closing = self.epoch - 1, False
            if not new.steps_for(new.epoch_end(row) - row):  # What is left of the epoch is now dropped.
                self.epoch, self.closing = self.epoch + 1, True
            self._change(new._replace(step=self.step))
            batch = 0
        self.batch, self.batches_per_step = batch, batches_per_step

    def return_to_step_start(self) -> None:
        """Deliver this step's batches again, if streams can still give them."""
        if self.earliest_row <= self.phases[-1].rows_of(self.step)[0]:
            self.batch = 0

    def reopen(self) -> None:
        """Once a stream's epoch is over, begin one whose end is not known."""
        if self.row >= self.phases[-1].epoch_rows:
            self._open_here()

    def restart(self, epoch: int) -> None:
        """Begin a stream's epoch at the present row."""
        self._open_here()
        self.epoch, self.closing = epoch, False

    def _open_here(self) -> None:
        step = self.step + (self.batch > 0)
        self._change(self.phases[-1]._replace(step=step, row=self.row, epoch_rows=UNKNOWN_LENGTH))
        self.step, self.batch = step, 0

    def jump(self, epoch: int) -> None:
        """Go to the start of an epoch."""
        phase = self.phases[-1]
        row = max(int(phase.rows_of(self.step)[0]) // phase.epoch_rows + epoch - self.epoch, 0) * phase.epoch_rows
        self.phases = [earlier for earlier in self.phases if earlier.row <= row]
        self.epoch, self.step, self.batch, self.closing = epoch, self.phases[-1].step_at(row), 0, False
        if self.phases[-1] != phase:
            self._change(phase._replace(step=self.step, row=row))

    def _change(self, phase: BatchSizePhase) -> None:
        self.phases = [*(earlier for earlier in self.phases if earlier.step < phase.step), phase]
