"""Memory for large batches, used again once nothing refers to it.

The system clears every page of a fresh large array, which costs more than filling it.
"""

import math
import weakref
from collections import deque
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LARGE = 2**18  # Items. The allocator keeps smaller blocks by itself.


@lru_cache(maxsize=4)
def _spare_blocks(size: int) -> deque[NDArray[np.uint8]]:
    return deque(maxlen=4)


def copy_as(values: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """`values.astype(dtype)`, contiguous."""
    if values.size < _LARGE:
        return values.astype(dtype, "C")
    result = empty(values.shape, dtype)
    np.copyto(result, values, casting="unsafe")
    return result


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = _spare_blocks(size)
    try:
        block = spare.pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    owner = np.frombuffer(block.data, dtype)  # Every view and tensor of the result keeps this one alive.
    weakref.finalize(owner, spare.append, block)
    return owner.reshape(shape)
