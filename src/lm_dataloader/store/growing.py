"""Files that are only ever added to, and so can be taken up again at any earlier size."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from . import meta


class GrowingFile:
    """A file that is open for appending, after it was cut back to `size`."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path, self.size = path, size
        path.touch()
        self._file = path.open("r+b")
        self._file.truncate(size)
        self._file.seek(size)

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self.size += len(data)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class CheckedFile(GrowingFile):
    """It has a checksum for each piece. `whole_pieces` are those of the pieces that are complete, if known."""

    def __init__(self, path: Path, size: int = 0, whole_pieces: Sequence[str] = ()) -> None:
        super().__init__(path, size)
        self.whole_pieces = list(whole_pieces)
        self._file.seek(len(whole_pieces) * meta.CHECKSUM_BYTES)
        while len(self.whole_pieces) < size // meta.CHECKSUM_BYTES:
            self.whole_pieces.append(xxhash.xxh3_64_hexdigest(self._file.read(meta.CHECKSUM_BYTES)))
        self._hash = xxhash.xxh3_64(self._file.read())

    def append(self, array: NDArray[Any]) -> None:
        data, step = np.ascontiguousarray(array).view(np.uint8).data, meta.CHECKSUM_BYTES
        while data:
            piece = data[: step - self.size % step]
            data = data[len(piece) :]
            self.write(piece)
            self._hash.update(piece)
            if self.size % step == 0:
                self.whole_pieces.append(self._hash.hexdigest())
                self._hash.reset()
                if hasattr(os, "posix_fadvise"):  # Starts the disk now, so that little is left for the next fsync.
                    os.posix_fadvise(self._file.fileno(), self.size - step, step, os.POSIX_FADV_DONTNEED)

    def checksums(self) -> list[str]:
        last_piece = [self._hash.hexdigest()] if self.size % meta.CHECKSUM_BYTES else []
        return self.whole_pieces + last_piece
