"""What becomes of each source's tokens in an epoch."""

from typing import Any

from .prefetch import Feed
from .report import shown_name, table

_COUNTS = ("rows", "trained", "masked", "padded", "dropped", "dropped_rows")


def summarize(feed: Feed) -> dict[str, Any]:
    dataset, phase = feed.dataset, feed.phase
    # Data with no length has a stream in it, which refuses to be counted whatever the number of rows.
    epoch_rows = len(dataset) if dataset.sized else 0
    steps = phase.steps_for(epoch_rows)
    rows = min(epoch_rows, steps * phase.step_rows)
    by_source, undropped = dataset.count_tokens(rows, feed.isolate), dataset.source_rows(epoch_rows)
    sources = {
        shown_name(name): {
            "share": counts.rows / rows,
            "passes": counts.passes,
            "rows": counts.rows,
            "trained": counts.trained,
            "masked": counts.masked,
            "padded": counts.padded,
            "dropped": counts.dropped,
            "dropped_rows": undropped[name] - counts.rows,
        }
        for name, counts in by_source.items()
    }
    seq_length, filler = next(iter(by_source.values())).seq_length, steps * phase.step_rows - rows
    total = {key: sum(line[key] for line in sources.values()) for key in _COUNTS}
    total["rows"] += filler
    total["padded"] += filler * seq_length
    summary = {"steps": steps, "seq_length": seq_length, "sources": sources, "filler_rows": filler, "total": total}
    if capped := dataset.capped_sources():
        summary["capped"] = {shown_name(name): cap._asdict() for name, cap in capped.items()}
    if lost := {shown_name(name): counts.lost for name, counts in by_source.items() if counts.lost is not None}:
        summary["lost_to_transform"] = lost
    return summary


def summary_table(summary: dict[str, Any]) -> str:
    total, filler, seq_length = summary["total"], summary["filler_rows"], summary["seq_length"]
    lines = [
        [name, 100 * line["share"], line["passes"], *(line[key] for key in _COUNTS)]
        for name, line in summary["sources"].items()
    ]
    if filler:
        lines.append(["(filler)", None, None, filler, 0, 0, filler * seq_length, 0, 0])
    lines.append(["total", 100.0, None, *(total[key] for key in _COUNTS)])
    header = ["source", "share %", "passes", "rows", "trained", "masked", "padded", "dropped a pass", "rows dropped"]
    text = (
        f"{table(header, lines)}\nSteps in an epoch: {summary['steps']:,}. Trained + masked + padded ="
        f" {total['rows']:,} rows of {seq_length:,} = {total['rows'] * seq_length:,} tokens."
    )
    if "capped" in summary:
        caps = [[name, cap["wanted_rows"], cap["rows"]] for name, cap in summary["capped"].items()]
        text += "\n\n" + table(["capped by max_passes", "rows by weight", "rows"], caps)
    if lost := [[name, tokens] for name, tokens in summary.get("lost_to_transform", {}).items() if tokens]:
        text += "\n\n" + table(["transformed", "tokens lost at the ends of rows"], lost)
    return text
