"""`load_dataset` and `load_from_disk`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..records.files import find_files
from ..records.options import FILE_FORMATS, FieldReading, Reading
from ..records.read import first_format
from ..storage.urls import StorageOptions, is_url
from . import saved
from .convert import converted
from .files import Files
from .layouts import Fetch, Paths, folder_splits, hub_splits, joined_path
from .pipeline import Pipeline
from .source import Source
from .splits import DatasetDict
from .stream import IterableDataset
from .table import Dataset

_SPLIT = re.compile(r"([^\[+]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_READING = ("encoding", "delimiter", "quoted", "split_on", "skip_bad", "field")
_QUOTE_NONE = 3  # As in the `csv` module.


def load_dataset(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    data_dir: str | None = None,
    data_files: Paths | Mapping[str, Paths] | None = None,
    split: str | Sequence[str] | None = None,
    streaming: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    storage_options: StorageOptions = None,
    column_types: Mapping[str, str] | None = None,
    **options: Any,
) -> Any:
    """A table of the records in some files, or with `streaming` a stream; without `split`, a dict of splits.

    `path` is a format ("json", "parquet", "csv", "tsv", "text" or "arrow") for `data_files`, or a folder or its URL, or
    a dataset's name on the Hugging Face Hub, of which `name` is the configuration. `options` say how to read the files.
    """
    path = os.fspath(path)
    file_format = path if path in FILE_FORMATS else None
    if file_format and data_files is None and data_dir is None:
        raise DataError(f"load_dataset({path!r}) needs data_files or data_dir.")
    fetch: Fetch = list
    named = False
    if file_format or is_url(path) or os.path.isdir(os.path.expanduser(path)):
        root = "" if file_format else path
        root = joined_path(root, os.fspath(data_dir)) if data_dir else root
        splits = folder_splits(root, name, data_files, file_format, storage_options)
        named = data_files is not None
    else:
        splits, fetch = hub_splits(path, name, data_dir, data_files, revision, token, streaming)
        storage_options = {"token": token} if token is not None else None
    requests = [_request(one, splits) for one in ([split] if isinstance(split, str) else split or splits)]

    def files_of(name: str) -> Files:
        files, strays = find_files(fetch(splits[name]), file_format, storage_options, named)
        found = Files(files, _reading(first_format(files[0]), options), column_types or {})
        found.report({"stray_files_skipped": len(strays)})
        return found

    wanted = {name: files_of(name) for name, _, _ in requests}
    if streaming:
        if any(start or stop for _, start, stop in requests):
            raise DataError("A stream has no length to slice. Use take and skip.")
        results: list[Any] = [IterableDataset(Pipeline(Source(wanted[name]))) for name, _, _ in requests]
    else:
        cache = Path(cache_dir).expanduser().absolute() if cache_dir else None
        if any(files.is_csv for files in wanted.values()):  # A column's type must not depend on the split.
            every = [wanted.get(name) or files_of(name) for name in splits]
            data = dict(zip(splits, converted(every, cache), strict=True))
        else:
            data = {name: converted([files], cache)[0] for name, files in wanted.items()}
        results = [_sliced(Dataset(data[name]), start, stop) for name, start, stop in requests]
    return (
        results[0] if isinstance(split, str) else results if split else DatasetDict(zip(splits, results, strict=True))
    )


def _request(split: str, splits: Mapping[str, Any]) -> tuple[str, str | None, str | None]:
    if split in splits:
        return split, None, None
    match = _SPLIT.fullmatch(split.replace(" ", ""))
    if not match or match[1] not in splits:
        raise DataError(f"There is no split {split!r}. Choose one of {list(splits)}, or a slice such as 'train[:10%]'.")
    return match[1], match[2], match[3]


def _sliced(table: Dataset, start: str | None, stop: str | None) -> Dataset:
    def row(end: str | None) -> int | None:
        if end is None:
            return None
        if "%" not in end:
            return int(end)
        percent = int(end[:-1])  # Counted from the start, so that [:-1%] and [-1%:] meet where [:99%] ends.
        return round((percent if percent >= 0 else max(0, 100 + percent)) * len(table) / 100)

    return table.select(range(len(table))[row(start) : row(stop)])


def _reading(file_format: str | None, options: dict[str, Any]) -> Reading:
    """Our reading options, also under the names that `datasets` has for them."""
    options = dict(options)
    if "sep" in options:
        options["delimiter"] = options.pop("sep")
    if "quoting" in options:
        options["quoted"] = options.pop("quoting") != _QUOTE_NONE
    sample_by = options.pop("sample_by", "line")
    if sample_by not in ("line", "paragraph", "document"):
        raise DataError(f"sample_by is {sample_by!r}; choose 'line', 'paragraph' or 'document'.")
    options.setdefault("split_on", None if sample_by == "document" else sample_by)
    if unknown := [name for name in options if name not in _READING]:
        raise DataError(f"load_dataset has no option {unknown[0]!r}. Files are read with: {', '.join(_READING)}.")
    if (field := options.pop("field", None)) is None:
        return Reading(file_format=file_format, **options)
    if file_format != "json":
        raise DataError("field is for JSON files. Leave it out, or call load_dataset('json', ...).")
    return FieldReading(file_format=file_format, field=field, **options)


def load_from_disk(dataset_path: str | os.PathLike[str]) -> Any:
    """The table, or dict of splits, that `save_to_disk` wrote: ours or that of `datasets`."""
    folder = saved.local_folder(dataset_path)
    if (folder / saved.SPLITS).exists():
        return DatasetDict({split: load_from_disk(inner) for split, inner in saved.split_folders(folder).items()})
    data, format = saved.open_saved(folder)
    return Dataset(data).with_format(*format)
