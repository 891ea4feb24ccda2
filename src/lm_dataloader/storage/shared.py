"""Large arrays of which the processes of a machine need only one copy."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from .mapped import MappedFile

_LARGE = 2**23  # Bytes.


def shared(
    name: str,
    inputs: Iterable[NDArray[Any]],
    blocks: Callable[[], Iterable[NDArray[Any]]],
    dtype: DTypeLike,
    count: int,
) -> NDArray[Any]:
    """The `count` values that `blocks` gives, which `name` and `inputs` alone must decide.

    If they are many and the cache has room, one process writes them there, and all map them.
    """
    dtype = np.dtype(dtype)

    def write(file: BinaryIO) -> None:
        for block in blocks():
            file.write(np.ascontiguousarray(block, dtype).data)

    if count * dtype.itemsize >= _LARGE:
        from .downloads import Downloads, NoRoom, key_of

        hashes = [(given.dtype.str, xxhash.xxh3_128_hexdigest(np.ascontiguousarray(given).data)) for given in inputs]
        with suppress(NoRoom, OSError):
            pin = Downloads().obtain(key_of(name, hashes, dtype.str), count * dtype.itemsize, "A view's index", write)
            file = MappedFile(pin.path)
            pin.keep_for(file.buffer())
            mapped: NDArray[Any] = file.array(dtype, count)
            return mapped
    return np.concatenate([np.empty(0, dtype), *(block.astype(dtype) for block in blocks())])
