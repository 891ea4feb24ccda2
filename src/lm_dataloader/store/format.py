"""The names of a store's files, and the header of Megatron's index."""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np

SUFFIX = ".lmd"
TOKENS = "dset.bin"
INDEX = "dset.idx"
META = "meta.json"
SOURCES = "sources.json"
IMAGES = "images.bin"
IMAGE_INDEX = "images.idx"
SKIPPED = "skipped.jsonl"

# By their names in `meta.json`. The file has one for each token: a byte while all are 0 or 1.
WEIGHT_DTYPES: dict[str, np.dtype[Any]] = {"bool": np.dtype("?"), "float32": np.dtype("<f4")}

MAGIC = b"MMIDIDX\0\0"
# Magic, version, type code, sequences, entries in the document index (documents + 1).
HEADER = struct.Struct("<9sQBQQ")
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}


def store_path(prefix: str | os.PathLike[str]) -> Path:
    """The folder that an output prefix names: `web` and `web.lmd` are one store."""
    path = Path(prefix).expanduser().absolute()
    # A link to a store on another disk is written through, not replaced.
    return (path if path.suffix == SUFFIX else path.with_name(path.name + SUFFIX)).resolve()


def token_dtype(highest_id: int | None) -> np.dtype[Any]:
    """The narrower of the two types that every Megatron reads, if it is known to hold `highest_id`."""
    return DTYPES[8] if highest_id is not None and highest_id < 2**16 else DTYPES[4]
