"""The columns that users see: the fields kept from each record, and its file and line."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..util.ranges import Ints
from .base import Corpus

FILE, LINE = "file", "line"


def column_names(corpus: Corpus) -> list[str]:
    has_origins = corpus.origins(np.arange(min(len(corpus), 1))) is not None
    return [*corpus.field_types, *([FILE, LINE] if has_origins else [])]


def read_column(corpus: Corpus, name: str, documents: Ints | None = None) -> pa.ChunkedArray:
    """A column's values for these documents, or for all."""
    if name in (FILE, LINE):
        origins = corpus.origins(np.arange(len(corpus)) if documents is None else documents)
        if origins and name == LINE:
            return pa.chunked_array([origins.places["line"].astype(np.int64)])
        if origins:
            numbers = origins.places["source"].astype(np.int32)
            return pa.chunked_array([pa.DictionaryArray.from_arrays(numbers, pa.array(origins.sources, pa.string()))])
    return corpus.read_field(name, documents)


def to_numpy(values: pa.ChunkedArray) -> NDArray[Any]:
    array: NDArray[Any] = values.to_numpy()
    return array
