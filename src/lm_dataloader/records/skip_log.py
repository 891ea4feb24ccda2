"""The account of all that a job skipped or changed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import DataError


class Skipped(NamedTuple):
    """A bad row or a damaged file that was left out."""

    file: str
    line: int
    problem: str


@dataclass
class SkipLog:
    """Counts what was skipped or changed. Without `skip_bad`, it turns the first bad row into an error instead."""

    skip_bad: bool
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[Skipped] = field(default_factory=list)

    def bad(
        self,
        file: str,
        line: int,
        problem: str,
        *,
        count: str = "bad_rows_skipped",
        unit: str = "line",
        is_wrong_key: bool = False,
    ) -> None:
        """Stop the job, or record the problem if it may be skipped.

        The error offers `skip_bad` only where that is a good remedy. With a wrong key it would skip every row, and
        where `ignore_fields` is offered it would lose rows that can be kept.
        """
        if not self.skip_bad:
            message = f"{file}, {unit} {line}: {problem}"
            if is_wrong_key or "ignore_fields=" in problem:
                raise DataError(message)
            raise DataError(f"{message} To go on without it, pass skip_bad=True (--skip-bad).")
        self.counts[count] += 1
        self.skipped.append(Skipped(file, line, problem))

    @property
    def first_problem(self) -> str:
        return next((f"{file}, line {line}: {problem}" for file, line, problem in self.skipped), "")
