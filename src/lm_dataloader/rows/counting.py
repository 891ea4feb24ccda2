"""Counts the targets of a layout's rows, from their plans. It reads loss weights, and no token."""

from typing import NamedTuple

import numpy as np

from ..util.ranges import Ints
from .modes import RowLayout
from .pairs import PairRows


class TargetCounts(NamedTuple):
    """The places for targets in some rows."""

    trained: int
    unpadded: int  # Those that hold a token, with loss or without.


def count_targets(layout: RowLayout, rows: Ints, isolate: bool) -> TargetCounts:
    plan = layout.plan(rows, isolate)
    if isinstance(layout, PairRows):  # Its batches hold every token, and shift nothing.
        return TargetCounts(trained=int(plan.targets().sum()), unpadded=int(plan.lengths.sum()))
    # Weights are read only for the rows that have any: with `exclude`, those are few.
    targets = plan._replace(spans=plan.spans._replace(corpora=())).targets()
    has_weights = np.array([corpus.weight_dtype is not None for corpus in plan.spans.corpora])[plan.spans.corpus]
    if (weighted := np.logical_or.reduceat(has_weights, plan.span_edges[:-1])).any():
        targets[weighted] = layout.plan(rows[weighted], isolate).targets()
    return TargetCounts(trained=int(targets.sum()), unpadded=int((plan.token_counts() - 1).sum()))
