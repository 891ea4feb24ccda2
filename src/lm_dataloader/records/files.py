"""From paths, folders and globs to a list of files, each with its format."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ..errors import DataError
from ..io.compression import COMPRESSIONS
from ..io.folders import expand, walk
from ..io.parallel import in_order
from ..io.urls import StorageOptions, is_url, public, shown
from .options import FILE_FORMATS

if TYPE_CHECKING:
    from ..io.remote import RemoteFile

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".csv": "csv",
    ".tsv": "tsv",
}
# What systems and tools leave in a folder of data.
_STRAY_FOLDERS = r"\..*|__MACOSX|_temporary|.*\.lmd"
_STRAY_FILES = (
    rf"{_STRAY_FOLDERS}|~\$.*|_SUCCESS|_(common_)?metadata|_(started|committed)_.*|Thumbs\.db|desktop\.ini"
    r"|(README|LICEN[CS]E)(\.md|\.txt)?|dataset_(infos?|dict)\.json|state\.json|.*\.(crc|md5|sha256)"
)
_STRAY = {True: re.compile(_STRAY_FOLDERS, re.IGNORECASE), False: re.compile(_STRAY_FILES, re.IGNORECASE)}


class Kind(NamedTuple):
    """What a name says. In `a.jsonl.zst.tar` the format and compression are those of the members."""

    format: str | None
    compression: str | None = None
    tar: bool = False
    tar_compression: str | None = None


COLUMNAR = (Kind("parquet"), Kind("arrow"))


class File(NamedTuple):
    path: str  # Of a URL, only what may be stored and shown.
    kind: Kind
    size: int
    version: str  # Changes when the contents may have. Empty where nothing would tell.
    remote: "RemoteFile | None" = None

    @property
    def identity(self) -> str:
        """`path`, and a hash of what it leaves out of a URL: a query may be all that tells two files apart."""
        if not self.remote or self.remote.url == self.path:
            return self.path
        return f"{self.path} {hashlib.sha256(ascii(self.remote.url).encode()).hexdigest()}"

    def open(self, offset: int = 0) -> BinaryIO:
        if self.remote:
            from ..io.streams import open_remote

            return open_remote(self.remote, offset, seekable=self.kind in COLUMNAR)
        stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
        if offset:
            stream.seek(offset)
        return stream

    def check_unchanged(self) -> None:
        """For a file that is read again and again. A remote one is checked by every request."""
        if self.version and not self.remote:
            status = os.stat(self.path)
            if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version.partition(":")[0]):
                raise DataError(f"{self.path} changed while it was in use. Start again, or restore the file.")


def contents(files: Sequence[File]) -> Iterator[bytes]:
    """All of each small file. Remote ones are fetched together."""
    fetched: Iterator[bytes] = iter(())
    if ranges := [(file.remote, 0, file.size) for file in files if file.remote]:
        from ..io.remote import read_ranges

        fetched = iter(read_ranges(ranges))
    for file in files:
        if file.remote:
            yield next(fetched)
        else:
            with file.open() as stream:
                yield stream.read()


def kind_of(name: str, file_format: str | None) -> Kind:
    stem, suffix = os.path.splitext(name.lower())
    compression = COMPRESSIONS.get(suffix)
    if suffix == ".tgz":
        suffix, compression = ".tar", "gzip"
    elif compression:
        stem, suffix = os.path.splitext(stem)
    if suffix == ".tar":
        return kind_of(stem, file_format)._replace(tar=True, tar_compression=compression)
    return Kind(file_format or _FORMATS.get(suffix), compression)


def _is_stray(name: str, is_folder: bool) -> bool:
    return name not in (".", "..") and _STRAY[is_folder].fullmatch(name) is not None


def unknown_format(name: str) -> str:
    return (
        f"the name {name!r} does not tell its format. Choose files with a glob, "
        f"or pass file_format (--file-format): {', '.join(FILE_FORMATS)}."
    )


def find_files(
    paths: Iterable[str | os.PathLike[str]], file_format: str | None = None, storage_options: StorageOptions = None
) -> tuple[list[File], list[str]]:
    """The files to read, and the strays passed over. Arguments keep their order; what each one finds is sorted."""
    files: list[File] = []
    strays: list[str] = []
    paths = list(paths)
    searches = (partial(_find_remote, path, file_format, storage_options) for path in paths if is_url(path))
    listings = in_order(searches, workers=32)
    for given in paths:
        found, passed_over = next(listings) if is_url(given) else _find_local(given, file_format)
        if not found:
            raise DataError(f"No files at {shown(given)}. Check the path.")
        files += found
        strays += passed_over
    return files, list(dict.fromkeys(strays))


def _find_local(given: str | os.PathLike[str], file_format: str | None) -> tuple[list[File], list[str]]:
    pattern = os.path.expanduser(given).replace(os.sep, "/")
    paths: list[str] = []
    strays: list[str] = []

    def keep(entry: os.DirEntry[str]) -> bool:
        if stray := _is_stray(entry.name, entry.is_dir()):
            strays.append(entry.path)
        return not stray

    for match in expand(pattern):
        if stray := stray_part(match.replace(os.sep, "/"), pattern, os.path.isdir(match)):
            strays.append(os.path.abspath(stray))
        elif os.path.isdir(match):
            paths += [path for path, is_file in walk(os.path.abspath(match), keep) if is_file]
        else:
            paths.append(os.path.abspath(match))
    # `data/**` matches a folder and what is in it.
    return [_describe(path, file_format) for path in dict.fromkeys(paths)], strays


def _find_remote(url: str, file_format: str | None, options: StorageOptions) -> tuple[list[File], list[str]]:
    from ..io.remote import list_files

    files, strays = [], []
    for file in list_files(url, options):
        if stray := stray_part(file.name, public(url)):
            strays.append(stray)
        else:
            version = "" if file.size is None else file.version
            files.append(File(file.name, _known_kind(file.name, file_format), file.size or 0, version, file))
    return files, strays


def stray_part(path: str, pattern: str = "", is_folder: bool = False) -> str | None:
    """`path` up to its first stray name, unless the pattern asks for it, as `*/README.md` and `.run-*` do."""
    parts, asked_for = path.split("/"), pattern.split("/")
    for end, part in enumerate(parts, 1):
        is_stray = part not in asked_for and _is_stray(part, is_folder or end < len(parts))
        if is_stray and not any(glob[:1] == "." and fnmatchcase(part, glob) for glob in asked_for):
            return "/".join(parts[:end])
    return None


def _known_kind(path: str, file_format: str | None) -> Kind:
    kind = kind_of(path, file_format)
    if kind.format is None and not kind.tar:
        raise DataError(f"{path}: {unknown_format(os.path.basename(path))}")
    return kind


def _describe(path: str, file_format: str | None) -> File:
    kind, status = _known_kind(path, file_format), os.stat(path)
    # A pipe has no size, and never holds the same data twice.
    version = f"{status.st_mtime_ns}:{status.st_ctime_ns}" if stat.S_ISREG(status.st_mode) else ""
    return File(path, kind, status.st_size, version)
