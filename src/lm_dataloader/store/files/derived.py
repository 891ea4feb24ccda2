"""What takes a whole pass over a file to work out is kept in the cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...storage.mapped import MappedFile
from ...util.ranges import Ints
from .local_or_remote import DataFile


def derived(source: DataFile, compute: Callable[[], Ints], *settings: object) -> Callable[[], Ints]:
    """`compute`, but with its result kept in the cache for as long as `source` is unchanged."""
    return partial(_from_cache, (str(source.path), source.stamp, settings), compute)


def _from_cache(identity: object, compute: Callable[[], Ints]) -> Ints:
    from ...storage.downloads import Downloads, NoRoom, key_of

    cache, key = Downloads(), key_of(identity)
    if pin := cache.find(key):
        file = MappedFile(pin.path)
        ends: Ints = file.array("<i8", file.size // 8)
        return ends
    ends = compute()
    with suppress(NoRoom, OSError):
        cache.obtain(key, ends.nbytes, "An index", ends.astype("<i8").tofile)
    return ends
