"""What a job tells its user along the way."""

import logging
from collections.abc import Mapping

log = logging.getLogger("lm_dataloader")
counts_log = logging.getLogger("lm_dataloader.counts")  # All that is skipped or changed.


def describe_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items() if count)


def report_counts(name: str, counts: Mapping[str, int]) -> None:
    if counts:
        counts_log.warning("%s: %s", repr(name)[1:-1], describe_counts(counts))
