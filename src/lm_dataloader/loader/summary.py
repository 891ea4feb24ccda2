"""The ledger of an epoch: what becomes of each source's tokens."""

from typing import Any

import numpy as np

from ..rows.dataset import LMDataset
from ..rows.provenance import sources
from ..util.ranges import Ints
from .prefetch import Feed
from .report import table

_TOKENS_AT_ONCE = 2**25
_COUNTS = ("rows", "trained", "masked", "padded", "dropped", "dropped_rows")


def summarize(feed: Feed) -> dict[str, Any]:
    dataset, phase = feed.dataset, feed.phase
    if not all(isinstance(source, LMDataset) for source, _ in sources(dataset).values()):
        raise TypeError("summary counts the tokens of LMDatasets. Those of a stream or a table are not known ahead.")
    dataset.check_alignment(feed.isolate)
    steps = phase.steps_for(len(dataset))
    rows = min(len(dataset), steps * phase.step_rows)
    undropped = sources(dataset, len(dataset))
    ledger: dict[str, dict[str, Any]] = {}
    for name, (source, used) in sources(dataset, rows).items():
        assert isinstance(source, LMDataset)
        trained, held = _tally(source, used, feed.isolate)
        ledger[name] = {
            "share": used / rows,
            "passes": used / source.rows_per_pass,
            "rows": used,
            "trained": trained,
            "masked": held - trained,
            "padded": used * source.seq_length - held,
            "dropped": source.dropped_tokens,
            "dropped_rows": undropped[name][1] - used,
        }
    filler = steps * phase.step_rows - rows
    total = {key: sum(line[key] for line in ledger.values()) for key in _COUNTS}
    total["rows"] += filler
    total["padded"] += filler * dataset.seq_length
    return {"steps": steps, "seq_length": dataset.seq_length, "sources": ledger, "filler_rows": filler, "total": total}


def _tally(dataset: LMDataset, rows: int, isolate: bool | None) -> tuple[int, int]:
    """The targets of the first `rows` rows, and their places for targets that are not padding."""
    if not (dataset.padded or isolate or dataset.evaluation) and dataset.weight_dtype is None:
        return rows * dataset.seq_length, rows * dataset.seq_length
    passes, rest = divmod(rows, dataset.rows_per_pass)
    step, sums = _TOKENS_AT_ONCE // dataset.seq_length + 1, np.zeros(2, np.int64)
    for first in range(0, dataset.rows_per_pass if passes else 0, step):  # Every whole pass has the same rows.
        sums += passes * _count(dataset, np.arange(first, min(first + step, dataset.rows_per_pass)), isolate)
    for first in range(rows - rest, rows, step):
        sums += _count(dataset, dataset.rows_at(np.arange(first, min(first + step, rows))), isolate)
    return int(sums[0]), int(sums[1])


def _count(dataset: LMDataset, rows: Ints, isolate: bool | None) -> Ints:
    isolate = dataset.isolated if isolate is None else isolate
    plan = dataset.layout.plan(rows, isolate)
    # Weights are read only for the rows that have any: with `exclude`, those are few.
    targets = plan._replace(spans=plan.spans._replace(corpora=())).targets()
    has_weights = np.array([corpus.weight_dtype is not None for corpus in plan.spans.corpora])[plan.spans.corpus]
    if (weighted := np.logical_or.reduceat(has_weights, plan.span_edges[:-1])).any():
        targets[weighted] = dataset.layout.plan(rows[weighted], isolate).targets()
    return np.array([targets.sum(), (plan.token_counts() - 1).sum()])


def summary_table(summary: dict[str, Any]) -> str:
    total, filler, seq_length = summary["total"], summary["filler_rows"], summary["seq_length"]
    lines = [
        [name, 100 * line["share"], line["passes"], *(line[key] for key in _COUNTS)]
        for name, line in summary["sources"].items()
    ]
    if filler:
        lines.append(["(filler)", None, None, filler, 0, 0, filler * seq_length, 0, 0])
    lines.append(["total", 100.0, None, *(total[key] for key in _COUNTS)])
    header = ["source", "share %", "passes", *_COUNTS[:4], "dropped a pass", "rows dropped"]
    return (
        f"{table(header, lines)}\nSteps in an epoch: {summary['steps']:,}. Trained + masked + padded ="
        f" {total['rows']:,} rows of {seq_length:,} = {total['rows'] * seq_length:,} tokens."
    )
