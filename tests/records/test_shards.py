"""Shards have every record once, and reading resumes at any position."""

import json
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_dataloader.records.chunk import TEXT
from lm_dataloader.records.files import find_files
from lm_dataloader.records.options import Reading
from lm_dataloader.records.shards import PositionTracker, ReadPosition, ShardReader, may_be_cut, shard_between
from lm_dataloader.records.skip_log import SkipLog

TEXTS = [f"{number}" + "é" * (number * 7 % 40) for number in range(60)]
READING = Reading(split_on="line")
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
WRITERS = {
    "a.jsonl": lambda path: path.write_text(LINES, "utf-8"),
    "bom.jsonl": lambda path: path.write_text(LINES, "utf-8-sig", newline="\r\n"),
    "array.json": lambda path: path.write_text(json.dumps([{"text": text} for text in TEXTS]), "utf-8"),
    "a.txt": lambda path: path.write_text("\n".join(TEXTS), "utf-8"),
    "a.parquet": lambda path: pq.write_table(pa.table({"text": TEXTS}), path, row_group_size=7),
}


def shards_of(path, edges=None, count=1):
    [file], _ = find_files([path])
    assert may_be_cut(file, READING)
    edges = edges or [file.size * number // count for number in range(count + 1)]
    return list(filter(None, (shard_between(file, start, end, READING) for start, end in pairwise(edges))))


def read(shards, start):
    """Each text after `start`, with the position that follows it."""
    tracker = PositionTracker(start)
    for number in range(start.shard, len(shards)):
        seek_point = start.seek_point if number == start.shard else None
        for chunk in ShardReader([shards[number]], READING, ["text"]).chunks(seek_point):
            for text in chunk.column("text", TEXT, SkipLog(skip_bad=False)).to_pylist():
                if not tracker.advance(number, chunk.seek_point, 1):
                    yield text, tracker.position


@pytest.mark.parametrize("count", [1, 3, 200])
@pytest.mark.parametrize("name", WRITERS)
def test_shards_have_each_record_once(tmp_path, name, count):
    WRITERS[name](tmp_path / name)
    shards = shards_of(tmp_path / name, count=count)
    assert [text for text, _ in read(shards, ReadPosition())] == TEXTS
    assert (len(shards) > 1) == (count > 1 and name != "array.json")


@pytest.mark.parametrize("name", WRITERS)
def test_a_position_holds_with_chunks_of_another_size(tmp_path, chunk_bytes, name):
    WRITERS[name](tmp_path / name)
    shards = shards_of(tmp_path / name, count=3)
    chunk_bytes(200)
    positions = [position for _, position in read(shards, ReadPosition())]
    chunk_bytes(90)
    for used, position in enumerate(positions, 1):
        assert [text for text, _ in read(shards, position)] == TEXTS[used:]


def test_the_example_in_the_docstring(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"aa\nbbbb\ncc\ndd\n")
    shards = shards_of(tmp_path / "a.txt", edges=[0, 5, 14])
    assert [(shard.start.offset, shard.stop) for shard in shards] == [(0, 8), (8, 14)]
    after = dict(read(shards, ReadPosition()))["cc"]
    assert (after.shard, after.seek_point.offset, after.records) == (1, 8, 1)
