"""The files that corpora read: mapped from a disk, or fetched from a server."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ...storage.mapped import MappedFile, MappedItems
from ...storage.paths import AnyPath

if TYPE_CHECKING:
    from .fetched import FetchedFile

DataFile: TypeAlias = "MappedFile | FetchedFile"


def on_disk(file: DataFile, dtype: np.dtype[Any], offset: int = 0) -> list[MappedItems]:
    return [MappedItems(file, dtype.itemsize, offset)] if isinstance(file, MappedFile) else []


def open_file(path: AnyPath, checksums: list[str] | None = None) -> DataFile:
    if isinstance(path, Path):
        return MappedFile(path)
    from .fetched import FetchedFile

    return FetchedFile(path.file(), checksums, path.site.download)
