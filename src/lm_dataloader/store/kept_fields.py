"""Writes the fields that batches of documents bring, and finds the type of those that come from CSV files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..corpus.documents import DocumentBatch
from ..corpus.field_values import STRING, named_type
from ..errors import DataError
from ..records.fields import CSV_TEXT
from ..storage.atomic import SCRATCH
from ..tables.csv_types import TYPES, fitting_types
from ..util.reports import log
from .fields import FieldWriter, TypeChange, WrittenFields, write_field

# How R, databases and spreadsheets write a missing number. Among other text, these stay text: NA is also Namibia.
_MISSING = pa.array(["NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"], STRING)


class KeptFields:
    """A `FieldWriter` for batches. A field that a batch lacks is null there.

    Only the whole of a CSV column shows its type: "12345" is a number, unless "00501" follows. So a field that begins
    with CSV cells is written as text, and converted at the end if all of it is numbers or booleans.

    Args:
        folder: Where the Arrow files go.
        saved: A `state()`, to go on from there.
    """

    def __init__(self, folder: Path, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {}
        self._folder = folder
        self.writer = FieldWriter(folder, saved.get("writer"))
        self._names: list[str] = list(saved.get("names", ()))
        self.absent: list[str] = list(saved.get("absent", ()))  # No record so far has these, not even as a null.
        # For each field that is written as text, the types that all of it would fit, the best first.
        self._possible: dict[str, list[str]] = dict(saved.get("possible", {}))
        # For each field that has had values from another format than CSV, whether those were strings.
        self._is_string: dict[str, bool] = dict(saved.get("is_string", {}))

    def keep(self, names: Sequence[str]) -> None:
        """Name the fields, before the first batch."""
        if not self._names:
            self._names, self.absent = list(names), list(names)
            self.writer.append(dict.fromkeys(names, pa.nulls(0)))

    def state(self) -> dict[str, Any]:
        return {
            "writer": self.writer.state(),
            "names": self._names,
            "absent": self.absent,
            "possible": dict(self._possible),
            "is_string": dict(self._is_string),
        }

    def append(self, batch: DocumentBatch, unit: str = "line") -> None:
        """Add the fields of the documents that end in this batch. `unit` is what its origins count."""
        if unknown := batch.fields.keys() - set(self._names):
            raise ValueError(f"A batch has the fields {sorted(unknown)}, which were not named first.")
        if not (self._names and (count := batch.num_finished)):
            return
        self.absent = [name for name in self.absent if name not in batch.fields]
        place_of = partial(_place, batch, unit)
        try:
            for name in self._names:
                values = batch.fields[name][:count] if name in batch.fields else pa.nulls(count)
                self.writer.append({name: self._to_write(name, values, place_of)})
        except TypeChange as change:
            raise DataError(f"{place_of(change.index)}{change}") from None

    def _to_write(self, name: str, values: pa.Array, place_of: Callable[[int], str]) -> pa.Array:
        if values.null_count == len(values):
            return values
        if values.type == CSV_TEXT:
            return self._from_cells(name, values.cast(STRING), place_of)
        self._is_string[name] = values.type == STRING
        if name not in self._possible:
            return values
        if values.type == STRING:
            self._possible[name] = []
            return values
        # Numbers or booleans after CSV cells join those as text, from which they come back unchanged.
        is_float = pa.types.is_floating(values.type)
        texts = (values.cast(pa.float64()) if is_float else values).cast(STRING)
        own = ["float64"] if is_float else fitting_types(texts.drop_null(), TYPES)
        self._possible[name] = [kind for kind in self._possible[name] if kind in own]
        if not self._possible[name]:
            raise _type_change(name, pc.index(values.is_valid(), True).as_py())
        return texts

    def _from_cells(self, name: str, texts: pa.Array, place_of: Callable[[int], str]) -> pa.Array:
        if self._is_string.get(name):
            return texts
        before = self._possible.get(name, TYPES)
        filled = _without_missing(texts)
        possible = fitting_types(filled.drop_null(), before) if filled.null_count < len(filled) else before
        if name in self._is_string and not possible:  # Another file had numbers or booleans.
            raise _type_change(name, _first_misfit(filled, before))
        if name in self._is_string and name not in self._possible:
            return filled.cast(possible[0]) if _has_a_type(possible) else pa.nulls(len(texts))
        if before and not possible:
            misfit = _first_misfit(filled, before)
            if _has_a_type(before) or filled[:misfit].null_count < misfit:  # Earlier cells did fit.
                log.warning(
                    "%sThe column %r is kept as text, since %r is not of its earlier cells' type."
                    " For a missing value, leave the cell empty.",
                    place_of(misfit),
                    name,
                    texts[misfit].as_py()[:60],
                )
        self._possible[name] = possible
        return texts

    def complete(self, documents: int) -> WrittenFields:
        """Write the Arrow files."""
        written = self.writer.complete(documents)
        for name, possible in self._possible.items():
            if _has_a_type(possible):
                path, value_type = self._folder / written.fields[name]["file"], named_type(possible[0])
                as_text = path.replace(self._folder / SCRATCH / "text.arrow")
                field, written.checksums[path.name] = write_field(path, name, value_type, _arrays_in(as_text))
                written.fields[name] = field.described()
                as_text.unlink()
        return written


def _place(batch: DocumentBatch, unit: str, document: int) -> str:
    """The start of a message about a document."""
    if (origins := batch.origins) is None:
        return ""
    place = origins.places[document]
    return f"{origins.sources[place['source']]}, {unit} {place['line']}: "


def _arrays_in(path: Path) -> Iterator[pa.Array]:
    with pa.OSFile(str(path)) as source:
        file = pa.ipc.open_file(source)
        for number in range(file.num_record_batches):
            yield _without_missing(file.get_batch(number).column(0).cast(STRING))


def _has_a_type(possible: list[str]) -> bool:
    """Whether the cells so far are numbers or booleans. Text fits no type, and only missing values fit them all."""
    return bool(possible) and possible != TYPES


def _without_missing(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(texts, _MISSING), pa.scalar(None, STRING), texts)


def _first_misfit(texts: pa.Array, possible: list[str]) -> int:
    for place in range(len(texts)):
        if texts[place].is_valid and not (possible := fitting_types(texts[place : place + 1], possible)):
            return place
    return 0


def _type_change(name: str, index: int) -> TypeChange:
    return TypeChange(f"The column {name!r} has another type here than before. Give it one, or leave it out.", index)
