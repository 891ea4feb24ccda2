"""Local folders and globs."""

import glob
import os
from collections.abc import Callable, Iterator

from ..errors import DataError


def expand(pattern: str) -> list[str]:
    """The files and folders that a path or glob names, sorted."""
    if os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(_escaped(pattern), recursive=True), key=lambda path: path.split(os.sep))


def _escaped(pattern: str) -> str:
    """A name that exists may hold brackets without being a glob."""
    if os.path.exists(pattern):
        return glob.escape(pattern)
    folder, name = os.path.split(pattern)
    return pattern if folder in ("", pattern) else os.path.join(_escaped(folder), name)


def walk(
    folder: str, keep: Callable[[os.DirEntry[str]], bool], above: tuple[str, ...] = ()
) -> Iterator[tuple[str, bool]]:
    """Each file and each empty folder, sorted, with whether it is a file. Links are followed."""
    real = os.path.realpath(folder)
    if real in above:
        raise DataError(f"{folder} is a link to a folder that holds it. Remove the link, or use a glob.")
    with os.scandir(folder) as listing:
        entries = list(filter(keep, sorted(listing, key=lambda entry: entry.name)))
    if not entries:
        yield folder, False
    for entry in entries:
        if entry.is_dir():
            yield from walk(entry.path, keep, (*above, real))
        else:
            yield entry.path, True
