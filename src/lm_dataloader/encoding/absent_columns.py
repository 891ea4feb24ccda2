"""What to say of a column that no record has, which is most likely a slip in its name."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from ..errors import DataError
from ..records.objects import field_names
from .inputs import Input


def absent_columns(names: Sequence[str], source: Input) -> DataError:
    known: list[str] = []
    with suppress(DataError):
        known = [repr(name[:60]) for name in islice(field_names(source.first_record()), 30)]
    shown = f" The first record has {', '.join(known)}." if known else ""
    return DataError(
        f"No record has the field {' or '.join(map(repr, names))}.{shown} Correct columns (--columns), or leave it out."
    )
