"""Divides a job's files into parts of about equal size. It reads nothing, so every machine can do it alike."""

from bisect import bisect_left, bisect_right
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from ...errors import DataError
from ...records.files import File, Kind
from ...records.seeking import may_have_separators
from ...util.checksum import digest_of
from ..encoder import Encoder
from ..inputs import Input
from ..options import Options


class Slice(NamedTuple):
    """The records of a file from the first boundary after `edges[number]` to the first after the next edge."""

    file: File
    edges: list[int]
    number: int


@dataclass
class Part:
    job: str  # The same for all the parts that belong together.
    number: int
    count: int
    source: Input
    slices: list[Slice] = field(default_factory=list)


def check_divisible(source: Input) -> None:
    if source.size is None:
        raise DataError(
            "Only files of known size and version can be divided among machines, not tables, iterators or pipes. "
            "Write the input to files, or encode it on one machine."
        )


def plan(source: Input, encoder: Encoder, count: int) -> list[Part]:
    total = max(1, source.size or 0)
    starts = [total * number // count for number in range(count)]
    slices: list[list[Slice]] = [[] for _ in starts]
    at = 0
    for file in source.files:
        # A cut costs some reading, which is not worth it in a file much smaller than a part.
        if 8 * file.size * count > total and _may_seek(file, encoder.options):
            first, end = bisect_right(starts, at), bisect_left(starts, at + file.size)
            edges = [0, *(start - at for start in starts[first:end]), file.size]
            for number in range(len(edges) - 1):
                slices[first - 1 + number].append(Slice(file, edges, number))
        else:
            slices[bisect_right(starts, at + file.size // 2) - 1].append(Slice(file, [0, file.size], 0))
        at += file.size
    job = _job(source, encoder, count)
    return [
        Part(job, number, count, source.only([piece.file for piece in own], strays=number == 0), own)
        for number, own in enumerate(slices)
    ]


def _may_seek(file: File, options: Options) -> bool:
    if file.remote and not file.remote.ranged:
        return False
    return file.kind == Kind("parquet") or may_have_separators(file, options)


def _job(source: Input, encoder: Encoder, count: int) -> str:
    # Of a local file only the time of its last change: `chmod` or a new link must not divide a job in two.
    files = [(f.identity, f.size, f.version if f.remote else f.version.partition(":")[0]) for f in source.files]
    recipe = encoder.settings_hash(dated=False) or (encoder.options.plain(), asdict(encoder.info))
    return digest_of((recipe, files, count))
