"""A folder of stores that one job wrote on many machines. Their names say how many there must be."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from ..corpus.base import Corpus
from ..errors import DataError
from ..storage.paths import AnyPath
from .format import INDEX, SUFFIX

_NAME = re.compile(r"part-([0-9]{5,})-of-([0-9]{5,})" + re.escape(SUFFIX))


def part_name(number: int, count: int) -> str:
    return f"part-{number:05}-of-{count:05}{SUFFIX}"


def parse_part(name: str) -> tuple[int, int] | None:
    """A part's number, from 0, and how many there are."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


def check_complete(found: Collection[AnyPath], files: Collection[AnyPath]) -> None:
    """Refuse a folder with parts missing. `found` has each store's index, and `files` those that are there."""
    folders: dict[AnyPath, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for index in found:
        if part := parse_part(index.parent.name):
            folders[index.parent.parent][part[1]].update([part[0]] if index in files else [])
    for folder, by_count in folders.items():
        if len(by_count) > 1 or folder / INDEX in files:
            raise _mixed(folder)
        [(count, numbers)] = by_count.items()
        if missing := count - len(numbers):
            first = [number for number in range(min(count, len(numbers) + 10)) if number not in numbers][:10]
            raise DataError(
                f"{folder} lacks {missing:,} of its {count:,} parts: {', '.join(map(str, first))}"
                f"{', ...' if missing > 10 else ''}. Wait for them, or run the same command again to write them."
            )


def check_one_job(corpora: Sequence[Corpus]) -> None:
    """Parts of different jobs would leave out some documents, and repeat others."""
    jobs: dict[AnyPath, str] = {}
    engines: dict[AnyPath, str] = {}
    documents: dict[AnyPath, int] = defaultdict(int)
    for corpus in corpora:
        path, meta = getattr(corpus, "path", None), getattr(corpus, "meta", None)
        if path and meta and parse_part(path.name):
            job = meta.encoding.get("job")
            if jobs.setdefault(path.parent, job) != job:
                raise _mixed(path.parent)
            engine = meta.encoding.get("engine", "").partition(" ")[0]
            if engines.setdefault(path.parent, engine) != engine:  # A part changes engines when one proves wrong.
                raise DataError(
                    f"{path.parent} has parts by {engines[path.parent]} and by {engine}, so one of these may be "
                    "inexact for this tokenizer. Run the job again with --engine reference --overwrite."
                )
            documents[path.parent] += len(corpus)
    for folder, count in documents.items():
        if not count:
            raise DataError(f"{folder} has no documents. `lm-dataloader info` on a part shows what was skipped.")


def _mixed(folder: AnyPath) -> DataError:
    return DataError(
        f"{folder} mixes the output of jobs with different input, options or numbers of parts. "
        "Run the job that you want again, with overwrite=True (--overwrite)."
    )
