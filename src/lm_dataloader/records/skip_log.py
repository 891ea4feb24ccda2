"""The account of all that a job skipped or changed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import DataError


class Skipped(NamedTuple):
    file: str
    line: int
    problem: str


@dataclass
class SkipLog:
    skip_bad: bool
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[Skipped] = field(default_factory=list)

    def bad(self, file: str, line: int, problem: str, *, count: str = "bad_rows_skipped", unit: str = "line") -> None:
        """Stop the job, or record the problem if it may be skipped."""
        if not self.skip_bad:
            raise DataError(f"{file}, {unit} {line}: {problem} To go on without it, pass skip_bad=True (--skip-bad).")
        self.counts[count] += 1
        self.skipped.append(Skipped(file, line, problem))

    @property
    def first_problem(self) -> str:
        return next((f"{file}, line {line}: {problem}" for file, line, problem in self.skipped), "")
