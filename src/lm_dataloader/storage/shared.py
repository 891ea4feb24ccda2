"""Large arrays of which the processes of a machine need only one copy."""

from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .mapped import MappedFile

_LARGE = 2**23  # Bytes.


def shared(array: NDArray[Any]) -> NDArray[Any]:
    """The same values, mapped from the cache if they are many and it has room. The file is named by its contents."""
    if array.nbytes < _LARGE:
        return array
    from .downloads import Downloads, NoRoom, key_of

    key = key_of("array", xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data))
    with suppress(NoRoom, OSError):
        pin = Downloads().obtain(key, array.nbytes, "A view's index", array.tofile)
        file = MappedFile(pin.path)
        array = file.array(array.dtype, len(array))
        pin.keep_for(file.buffer())
    return array
