"""How a store keeps its side columns: each in a file of its own, with one value for each token or each document."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..corpus.documents import KINDS, ORIGINS, WEIGHTS
from ..corpus.info import ORIGIN
from .format import WEIGHT_DTYPES

Per = Literal["token", "document"]

# The format fixes the files and the types of these. Any other column is described in `meta.json`.
STANDARD = (ORIGINS, WEIGHTS, KINDS)
_OTHER_SUFFIX = ".column"


class StoredColumn(NamedTuple):
    """Whether a column has a value for each token or for each document, and the values' type on disk."""

    per: Per
    dtype: np.dtype[Any]


def column_file(name: str) -> str:
    return f"{name}.bin" if name in STANDARD else f"{name}{_OTHER_SUFFIX}"


def is_column_file(file: str) -> bool:
    return file.endswith(_OTHER_SUFFIX) or file in map(column_file, STANDARD)


def check_column(name: str, column: StoredColumn) -> None:
    """Raise ValueError for a column, other than the standard ones, that a store cannot keep."""
    if not re.fullmatch(r"\w[\w.-]*", name) or name in STANDARD:
        raise ValueError(f"a column cannot have the name {name!r}")
    if column.per not in ("token", "document") or column.dtype.kind not in "biuf":
        raise ValueError(f"the column {name!r} does not have a number for each token or each document")


def describe_columns(columns: Mapping[str, StoredColumn]) -> dict[str, Any]:
    """As the keys `weights` and `columns` of `meta.json`, and of a checkpoint."""
    others = {name: column for name, column in columns.items() if name not in STANDARD}
    return {
        "weights": columns[WEIGHTS].dtype.name if WEIGHTS in columns else None,
        "columns": {name: {"per": column.per, "dtype": column.dtype.name} for name, column in others.items()},
    }


def stored_columns(
    files: Collection[str], weights: str | None, others: Mapping[str, Mapping[str, Any]]
) -> dict[str, StoredColumn]:
    """The columns of a store that has these files. `weights` and `others` are from `describe_columns`."""
    columns = {ORIGINS: StoredColumn("document", ORIGIN)}
    if weights:
        columns[WEIGHTS] = StoredColumn("token", WEIGHT_DTYPES[weights])
    if column_file(KINDS) in files:
        columns[KINDS] = StoredColumn("document", np.dtype(np.uint8))
    for name, description in others.items():
        columns[name] = StoredColumn(description["per"], np.dtype(description["dtype"]).newbyteorder("<"))
        check_column(name, columns[name])
    return columns
