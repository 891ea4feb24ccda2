"""What the user sees of a job."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from tqdm import tqdm

from ..errors import DataError
from ..util.reports import describe_counts, log


class ProgressBar:
    """A bar of bytes read, with tokens a second and the time left."""

    def __init__(self, size: int | None, shown: bool | None, label: str | None = None, done: int = 0) -> None:
        if shown is None:
            shown = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=label, total=size, initial=done, unit="B", unit_scale=True, disable=not shown, smoothing=0.05
        )
        self._start = time.perf_counter()
        self._tokens = 0

    def show(self, bytes_read: int, new_tokens: int) -> None:
        self._tokens += new_tokens
        rate = self._tokens / (time.perf_counter() - self._start)
        self._bar.set_postfix_str(f"{tqdm.format_sizeof(rate)} tokens/s", refresh=False)
        self._bar.update(bytes_read - self._bar.n)

    def skip(self, size: int) -> None:
        """Show `size` more bytes as done by an earlier run, and so leave them out of the rate."""
        self._bar.n += size
        if not self._bar.disable:
            self._bar.initial += size
            self._bar.last_print_n += size

    def restart(self, bytes_read: int) -> None:
        """Measure the rates from here on."""
        self._bar.reset()
        self._bar.initial = 0
        self.skip(bytes_read)
        self._start, self._tokens = time.perf_counter(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()


def report_unfinished(folder: Path, advice: str) -> None:
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    log.warning("Unfinished work (%s MB) is kept in %r. %s", f"{size / 1e6:,.1f}", str(folder), advice)


def no_documents(counts: Mapping[str, int], first_problem: str = "") -> DataError:
    problem = first_problem and f" The first problem: {first_problem}"
    return DataError(f"The input has no documents ({describe_counts(counts) or 'it is empty'}).{problem}")
