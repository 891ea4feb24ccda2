"""Adds a field to stores that are finished.

The new file is written in full under a hidden name. The field then appears, or changes, at one rename: that of the list
of fields. Several stores have a list each, so each first lists it as *pending*, with the path of one marker file.
Readers take a pending field if that file exists, so making it adds the field to all of the stores at once.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..corpus.field_values import plain_type
from ..errors import DataError
from ..storage import atomic
from ..storage.cache import cache_folder
from ..util.checksum import checksum_of
from .columns import StoredField, field_file, is_field_file
from .field_list import FieldList, WithFields, with_field
from .fields import write_field
from .growing import GrowingFile

_STAGING = ".new-column"


class _Addition(NamedTuple):
    """A field's file in the staging folder of one store."""

    target: FieldList
    folder: Path
    field: StoredField
    checksums: list[str]


def add_field(stores: Sequence[WithFields], name: str, values: pa.ChunkedArray, overwrite: bool) -> None:
    """`values` are for the documents of `stores`, end to end."""
    targets = [store.field_list for store in stores]
    folders = list(map(_writable_folder, targets))
    if len(set(folders)) < len(folders):
        raise DataError("A store is in this corpus twice, and has one value for each document. Name each store once.")
    with _staging(folders):
        _check_free(targets, name, overwrite)
        additions, start = [], 0
        for store, folder in zip(stores, folders, strict=True):
            additions.append(_stage(store.field_list, folder, name, values[start : start + len(store)]))
            start += len(store)
        if len(additions) == 1:
            _commit(additions[0], name)
        else:
            _commit_together(additions, name)


def _writable_folder(target: FieldList) -> Path:
    if not isinstance(target.folder, Path):
        raise DataError(
            f"{target.folder} is remote, and add_column writes to a disk. Download the store and add the column; then"
            f" upload the column's file, and {target.path.name} after it."
        )
    folder = target.folder.resolve()
    if any(folder.is_relative_to(cache_folder(kind).resolve()) for kind in ("raw", "scratch")):
        raise DataError(f"{folder} is in the cache, which may drop it. Write a store with encode, and add to that.")
    if not os.access(folder if folder.exists() else folder.parent, os.W_OK):
        raise DataError(f"{folder} cannot be written. Copy the store to a folder that can, and add the column there.")
    return folder


@contextmanager
def _staging(folders: Sequence[Path]) -> Iterator[None]:
    """Wait for others who add to these folders, and give each an empty staging folder."""
    # The parts of a job share a lock, since each lock holds a file open.
    lock_folders = {folder.parent if os.access(folder.parent, os.W_OK) else folder for folder in folders}
    with ExitStack() as stack:
        for folder in sorted(lock_folders):
            stack.enter_context(atomic.locked(folder / _STAGING))
        for folder in folders:
            shutil.rmtree(folder / _STAGING, ignore_errors=True)
            stack.callback(shutil.rmtree, folder / _STAGING, ignore_errors=True)
        yield


def _check_free(targets: Sequence[FieldList], name: str, overwrite: bool) -> None:
    for target in targets:
        target.read()
        target.check_not_replaced()
    taken = [target for target in targets if name in target.fields]
    if taken and not overwrite:
        raise DataError(f"{taken[0].folder} has a column {name!r}. Choose another name, or pass overwrite=True.")


def _stage(target: FieldList, folder: Path, name: str, values: pa.ChunkedArray) -> _Addition:
    (folder / _STAGING).mkdir(parents=True)
    path = folder / _STAGING / field_file(name, target.checksums)
    field, checksums = write_field(path, name, plain_type(values.type), values.chunks)
    return _Addition(target, folder, field._replace(documents_hash=target.documents_hash(), added=True), checksums)


def _commit_together(additions: Sequence[_Addition], name: str) -> None:
    marker = additions[0].folder / f"added-{uuid.uuid4().hex}"
    for addition in additions:
        _commit(addition, name, marker)
    with closing(GrowingFile(marker)) as file:
        file.sync()
    with suppress(OSError):  # The field is there by now. This only tidies up.
        for addition in additions:
            _commit(addition, name)
        marker.unlink()


def _commit(addition: _Addition, name: str, marker: Path | None = None) -> None:
    """List the field, as pending if there is a `marker`, and remove the files that are listed no longer."""
    target, folder, field = addition.target, addition.folder, addition.field
    with atomic.locked(folder):  # The lock of a job that writes this store anew.
        target.read()
        target.check_not_replaced()
        if marker:
            way = Path(os.path.relpath(marker, folder)).as_posix()
            pending = {"name": name, "field": field.described(), "checksums": addition.checksums, "marker": way}
            contents = target.contents | {"pending": pending}
        else:
            contents = with_field(target.contents, name, field.described(), addition.checksums)
        with closing(GrowingFile(folder / _STAGING / target.path.name)) as new_list:
            new_list.write(json.dumps(contents | {"checksum": checksum_of(contents)}, indent=1).encode() + b"\n")
            new_list.sync()
        if field.file not in target.checksums:
            (folder / _STAGING / field.file).replace(folder / field.file)
        new_list.path.replace(folder / target.path.name)
        target.read()
        for file in set(filter(is_field_file, os.listdir(folder))) - {*target.checksums, field.file}:
            with suppress(PermissionError):  # Windows keeps a file that is mapped. The next addition removes it.
                (folder / file).unlink()
