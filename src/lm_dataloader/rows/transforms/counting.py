"""Counts the targets of transformed rows. A plan cannot tell what a transform will do, so this reads them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...util.ranges import Ints
from ..plan import Plan
from ..rows import Rows
from .base import Transformer

if TYPE_CHECKING:
    from ..base import RowDataset
    from ..loadable import Loadable

_TOKENS_AT_ONCE = 2**21


def has_transform(dataset: "Loadable[Any, Any]") -> bool:
    return bool(getattr(dataset, "transforms", list)())


def _targets(rows: Rows) -> Ints:
    if rows.no_loss is None:
        return np.full(len(rows.lengths), rows.targets.shape[1])
    counts: Ints = rows.targets.shape[1] - np.count_nonzero(rows.no_loss, axis=1)
    return counts


def transformed_targets(dataset: "RowDataset", plan: Plan, isolate: bool | None) -> Ints:
    """How many targets each row has. Only the rows of sources with a transform are read."""
    assert plan.sources
    targets, step = plan.targets(), _TOKENS_AT_ONCE // dataset.seq_length + 1
    must_read = np.zeros(len(targets), bool)
    for finisher, has_source in dataset._finisher_groups():
        if isinstance(finisher, Transformer):
            must_read |= has_source[plan.sources.numbers] & ~finisher.transform.keeps_count(plan, dataset.seq_length)
    places = np.flatnonzero(must_read)
    for first in range(0, len(places), step):
        chosen = places[first : first + step]
        targets[chosen] = _targets(dataset.read(plan.pick(chosen), isolate))
    return targets


def count_transformed(dataset: "RowDataset", count: int, isolate: bool) -> tuple[int, int, int]:
    """In a source's first `count` rows: the targets, the places that are not padding, and the tokens that were lost."""
    assert dataset.transform
    transformer = Transformer(dataset.transform, dataset.transform_key())
    trained = unpadded = lost = 0
    step = _TOKENS_AT_ONCE // dataset.seq_length + 1
    for first in range(0, count, step):
        plan = dataset.plan_rows(np.arange(first, min(first + step, count)), isolate)
        rows = plan.read(dataset.seq_length, isolate, dataset.align)
        rows, more = dataset.transform.apply_and_count(rows, transformer.keys(rows), plan)
        gaps = 0 if rows.gaps is None else int(np.count_nonzero(rows.gaps))
        trained += int(_targets(rows).sum())
        unpadded += int((rows.lengths - (not dataset.masked)).sum()) - gaps  # A causal row's first token is no target.
        lost += more
    return trained, unpadded, lost
