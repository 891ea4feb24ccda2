"""Counts the targets of a step over all ranks. Any rank can plan every rank's rows, so none has to ask another."""

from typing import NamedTuple

import numpy as np

from .phases import BatchSizePhase
from .prefetch import Feed

_COUNTED_ROWS = 4096


class CountedSteps(NamedTuple):
    """The targets of some consecutive steps. A plan has a fixed cost, so many steps are counted at once."""

    phase: BatchSizePhase
    first_step: int
    targets: list[int]

    def has(self, phase: BatchSizePhase, step: int) -> bool:
        return phase == self.phase and 0 <= step - self.first_step < len(self.targets)


def count_steps(feed: Feed, phase: BatchSizePhase, first_step: int) -> CountedSteps:
    later_steps = _COUNTED_ROWS // phase.step_rows if feed.dataset.is_random_access else 0
    steps = np.arange(first_step, first_step + later_steps + 1)
    plan = feed.plan_rows(phase.positions(steps, np.zeros_like(steps), slots_per_step=1, batch_size=phase.step_rows))
    return CountedSteps(phase, first_step, plan.targets().reshape(len(steps), -1).sum(axis=1).tolist())
