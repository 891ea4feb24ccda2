"""Counts the targets of a step over all ranks. Any rank can plan every rank's rows, so none has to ask another."""

from typing import NamedTuple

import numpy as np

from ..rows.counting import plan_targets
from ..rows.transforms.counting import has_transform, transformed_targets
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
    must_read = has_transform(feed.dataset)  # That costs too much to do ahead.
    later_steps = _COUNTED_ROWS // phase.step_rows if feed.dataset.is_random_access and not must_read else 0
    steps = np.arange(first_step, first_step + later_steps + 1)
    plan = feed.plan_rows(phase.positions(steps, np.zeros_like(steps), slots_per_step=1, batch_size=phase.step_rows))
    targets = transformed_targets(feed.dataset, plan, feed.isolate) if must_read else plan_targets(plan)  # type: ignore[arg-type]
    return CountedSteps(phase, first_step, targets.reshape(len(steps), -1).sum(axis=1).tolist())
