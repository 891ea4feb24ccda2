"""Finds where a slice of a file really begins and ends, and the number of its first line."""

import random
from bisect import bisect_left
from itertools import accumulate

from ...records.chunk import SeekPoint
from ...records.seeking import count_lines, has_separators, records_between, row_groups
from ..legs import Leg, whole_legs
from ..options import Options
from ..output import Output
from .plan import Slice

LINE_COUNTS = ".lines"  # A folder among the parts.


def leg_of(piece: Slice, options: Options, folder: Output, name: str) -> list[Leg]:
    """The slice as a leg, if it has any records. `name` is the same for all slices of its file in this job."""
    file = piece.file
    if file.kind.format == "parquet":
        return _row_groups(piece)
    if not has_separators(file):
        return _whole(piece)
    start, end = piece.edges[piece.number : piece.number + 2]
    with file.open() as stream:
        if not (own := records_between(file, stream, start, end, options)):
            return []
    line = 1 + _lines_before(piece, folder, name) + count_lines(file, start, own.start)
    parser_state = {"layout": "lines"} if file.kind.format == "json" else {}
    return [Leg([file], len(own), SeekPoint(own.start, line, parser_state), own.stop)]


def _whole(piece: Slice) -> list[Leg]:
    """A file that proves indivisible goes to the part that has its start."""
    return [] if piece.number else whole_legs([piece.file])


def _row_groups(piece: Slice) -> list[Leg]:
    if not (groups := row_groups(piece.file)):
        return _whole(piece)
    *starts, total = accumulate((max(1, group.size) for group in groups), initial=0)
    start, end = piece.edges[piece.number : piece.number + 2]
    places = [at * piece.file.size // total for at in starts]
    first, stop = bisect_left(places, start), bisect_left(places, end)
    row = 1 + sum(group.rows for group in groups[:first])
    return [Leg([piece.file], end - start, SeekPoint(first, row, {}), stop)] if first < stop else []


def _lines_before(piece: Slice, folder: Output, name: str) -> int:
    """Parts share their counts as the names of files, so that a huge file is not read once for each part.

    None waits for another: each counts its own slice, and then whichever earlier ones nobody has.
    """
    own = [piece.number] if piece.number < len(piece.edges) - 2 else []  # Nobody needs the last slice's.
    while True:
        entries = (entry.split("-") for entry in folder.names(LINE_COUNTS) if entry.startswith(f"{name}-"))
        counts = {int(number): int(count) for *_, number, count in entries}
        unknown = [n for n in own if n not in counts] or [n for n in range(piece.number) if n not in counts]
        if not unknown:
            return sum(counts[number] for number in range(piece.number))
        number = random.SystemRandom().choice(unknown)
        folder.touch(f"{LINE_COUNTS}/{name}-{number}-{count_lines(piece.file, *piece.edges[number : number + 2])}")
