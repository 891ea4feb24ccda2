"""What a store says about itself, beyond Megatron's two files."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..io.checksum import checksum_of
from ..io.places import Place, is_provided
from .layout import META, SOURCES, WEIGHT_DTYPES

FORMAT_VERSION = 1
CHECKSUM_BYTES = 16 * 2**20
# One entry of `origins.bin` for each document: its file's place in `sources.json`, and its line or row, from 1.
ORIGIN = np.dtype([("source", "<u4"), ("line", "<u8")])
PATCHES = "patches"  # Each image has some positions, and its pixels may be made in any way.


@dataclass(frozen=True)
class TokenizerInfo:
    """Which tokenizer made a corpus."""

    name: str
    fingerprint: str | None = None  # Of the vocabulary: equal when ids mean the same. Unknown for a callable.
    vocab_size: int | None = None  # The highest id, plus one.
    eod_token: int | None = None
    library: str | None = None  # The reference for its ids, with version.
    file: str | None = None  # The name of the copy in the store's folder.
    images: str | None = None  # If the corpus may have images: PATCHES, or the settings of an image processor.
    definition: str | None = field(default=None, compare=False)  # A hash of that file, which saves reading it.
    model_type: str | None = None  # Of the model that it came with, as transformers names it.


class Origins(NamedTuple):
    """Where some documents came from: an `ORIGIN` array, and the file names that it points into."""

    sources: Sequence[str]
    places: NDArray[np.void]


@dataclass(frozen=True)
class Meta:
    """The contents of `meta.json`."""

    documents: int
    tokens: int
    checksums: dict[str, list[str]]  # For each file, XXH3-64 of every CHECKSUM_BYTES.
    tokenizer: TokenizerInfo | None = None
    encoding: dict[str, Any] = field(default_factory=dict)  # How `encode` made it, and what it skipped or changed.
    weights: str | None = None  # The type of the loss weights, if it has them.
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        fields = json.loads(json.dumps(asdict(self)))  # As they will be read.
        fields["checksum"] = checksum_of(fields)
        (folder / META).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    def __post_init__(self) -> None:
        """For a file that was edited, and has no checksum."""
        if not (isinstance(self.documents, int) and isinstance(self.tokens, int)):
            raise ValueError("its counts are not whole numbers")
        if not (isinstance(self.checksums, dict) and isinstance(self.encoding, dict)):
            raise ValueError("checksums and encoding must hold keys")
        if self.weights not in (None, *WEIGHT_DTYPES):
            raise ValueError(f"weights cannot be {self.weights!r}")
        for name in [*self.checksums, self.tokenizer and self.tokenizer.file]:
            if name and not re.fullmatch(r"\w[\w.-]*", name):  # It would be read, or written by `merge`.
                raise ValueError(f"{name!r} is not a file in the store")


def read_meta(folder: Place) -> Meta | None:
    """The metadata of a store, or None where another tool wrote it."""
    path = folder / META
    if not is_provided(path):
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            if "checksum" in fields and fields.pop("checksum") != checksum_of(fields):
                raise ValueError("it does not match its checksum")
            tokenizer = fields.pop("tokenizer")
            info = tokenizer and TokenizerInfo(**_known(TokenizerInfo, tokenizer))
            return Meta(**_known(Meta, fields), tokenizer=info)
    except (AttributeError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it from a copy, or encode the store again.") from None
    raise DataError(f"{folder} has format version {version}, newer than this release reads. Upgrade lm_dataloader.")


def _known(kind: type[Meta] | type[TokenizerInfo], values: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add keys. One that changed what the files mean would come with a new format version."""
    return {name: value for name, value in values.items() if name in kind.__dataclass_fields__}


def read_sources(folder: Place) -> list[str]:
    """The file names that a store's `origins.bin` points into."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        names = json.loads((folder / SOURCES).read_bytes())
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return names
    raise DataError(f"{folder / SOURCES} is missing or damaged. Copy the store again.")
