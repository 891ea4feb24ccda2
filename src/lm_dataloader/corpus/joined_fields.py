"""The fields of several corpora as one set, as a view of them has it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..errors import DataError
from ..util.ranges import Ints, groups
from ..util.reports import log
from .base import Corpus
from .field_values import STRING, common_type, type_name

_CODED_STRING = pa.dictionary(pa.int32(), STRING)


def joined_types(corpora: Sequence[Corpus]) -> dict[str, pa.DataType]:
    """Every field that any of them has. One on whose type they disagree is listed too, and reading it is an error."""
    types: dict[str, pa.DataType] = {}
    for corpus in corpora:
        for name, own in corpus.field_types.items():
            common = common_type(types.get(name, own), own)
            types[name] = types[name] if common is None else common
    return types


def read_joined(corpora: Sequence[Corpus], name: str, holder: Ints, documents: Ints, warn: bool) -> pa.ChunkedArray:
    """A field's value for each of `documents`, which is in the corpus that `holder` gives the place of.

    A corpus that lacks the field gives nulls. With `warn`, that is logged.
    """
    if len(corpora) == 1:
        return corpora[0].read_field(name, documents)
    wanted = _agreed_type(corpora, name)
    parts, places, lacking = [], [], []
    for number, chosen in groups(holder):
        corpus = corpora[number]
        if corpus.field_types.get(name, pa.null()) == pa.null():
            parts.append((corpus, pa.chunked_array([pa.nulls(len(chosen))])))
        else:
            parts.append((corpus, corpus.read_field(name, documents[chosen])))
        if name not in corpus.field_types:
            lacking.append((corpus, len(chosen)))
        places.append(chosen)
    if lacking and warn:
        log.warning(
            "The column %r is null for %s documents, since %s lacks it. Give it one with add_column.",
            name,
            f"{sum(count for _, count in lacking):,}",
            lacking[0][0],
        )
    if wanted == STRING and any(pa.types.is_dictionary(part.type) for _, part in parts):
        wanted = _CODED_STRING
    chunks = [chunk for corpus, part in parts for chunk in _cast(part, wanted, name, corpus).chunks]
    values = pa.chunked_array(chunks, wanted)
    if (holder[1:] >= holder[:-1]).all():
        return values
    order = np.empty(len(holder), np.int64)
    order[np.concatenate(places)] = np.arange(len(holder))
    return values.take(order)


def check_types(corpus: Corpus) -> None:
    """Raise if the stores of a corpus disagree on the type of a field."""
    for name in corpus.field_types:
        corpus.read_field(name, np.empty(0, np.int64))


def _agreed_type(corpora: Sequence[Corpus], name: str) -> pa.DataType:
    agreed, first = pa.null(), corpora[0]
    for corpus in corpora:
        own = corpus.field_types.get(name, pa.null())
        if (common := common_type(agreed, own)) is None:
            raise DataError(
                f"The column {name!r} is {type_name(first.field_types[name])} in {first}, but {type_name(own)} in"
                f" {corpus}. Give it one type, with add_column(..., overwrite=True)."
            )
        agreed, first = common, corpus if agreed == pa.null() else first
    return agreed


def _cast(values: pa.ChunkedArray, wanted: pa.DataType, name: str, corpus: Corpus) -> pa.ChunkedArray:
    if values.type == pa.null():
        return pa.chunked_array([pa.nulls(len(values), wanted)])
    try:
        return values.cast(wanted)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"The column {name!r} of {corpus} would change as {type_name(wanted)}, which the other stores need:"
            f" {error}. Give it one type, with add_column(..., overwrite=True)."
        ) from None
