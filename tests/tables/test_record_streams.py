"""Streams are lazy, divide among workers, and resume exactly."""

import csv
import gzip
import io
import json
import os
import pickle
import subprocess
import sys
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lm_dataloader import DataError, Loader, load_dataset
from lm_dataloader.records.values import to_records

ROWS = [{"id": n, "text": f"row {n}, é" + "!" * (n % 5)} for n in range(60)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def delimited(rows):
    out = io.StringIO()
    csv.writer(out).writerows([["id", "text"], *(row.values() for row in rows)])
    return out.getvalue().encode()


def columnar(writer):
    def write(rows):
        sink, table = pa.BufferOutputStream(), pa.Table.from_pylist(rows)
        with writer(sink, table.schema) as out:
            for batch in table.to_batches(7):
                out.write_batch(batch)
        return sink.getvalue().to_pybytes()

    return write


WRITERS = {
    "jsonl": lambda rows: b"\xef\xbb\xbf" + jsonl(rows),
    "jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": delimited,
    "parquet": columnar(pq.ParquetWriter),
    "arrow": columnar(pa.ipc.new_file),
    "ipc": columnar(pa.ipc.new_stream),
    "txt": lambda rows: "".join(row["text"] + "\r\n" for row in rows).encode(),
}


@pytest.fixture
def stream_of(tmp_path, chunk_bytes):
    chunk_bytes(150)

    def make(suffix="jsonl", files=3):
        for number in range(files):
            part = ROWS[number * 60 // files : (number + 1) * 60 // files]
            (tmp_path / f"{number}.{suffix}").write_bytes(WRITERS[suffix](part))
        return load_dataset(tmp_path, data_files=f"*.{suffix}", split="train", streaming=True)

    return make


def ids(records):
    return [int(record["id"]) for record in records]


def doubled(batch):
    return {"id": batch["id"] * 2}


PIPELINES = {
    "plain": lambda s: s,
    "map": lambda s: s.map(lambda row, n: {"n": n}, with_indices=True, remove_columns="text"),
    "filter": lambda s: s.filter(lambda row: row["id"] % 3).filter(lambda row, n: n % 4, with_indices=True),
    "batched filter": lambda s: s.filter(lambda b: [n > 25 for n in b["id"]], batched=True, batch_size=9),
    "more rows": lambda s: s.map(doubled, batched=True, batch_size=7, remove_columns=["text"]),
    "slices": lambda s: s.map(lambda row: {"n": -row["id"]}).skip(11).take(30).skip(2),
    "columns": lambda s: s.rename_column("text", "t").map(lambda row: {"a": 1, "b": 2}).remove_columns("a"),
}
SHUFFLED = {
    "shuffle": lambda s: s.shuffle(3, buffer_size=16),
    "everything": lambda s: PIPELINES["more rows"](s.shuffle(buffer_size=5).skip(3)).shuffle(1, buffer_size=11),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_steps_match_datasets(stream_of, name):
    theirs = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    stream = PIPELINES[name](stream_of())
    assert list(stream) == list(PIPELINES[name](theirs)) == list(stream) == list(stream.to_datasets())


def resumed_at_every_record(make):
    """Each record comes from a new stream, which has only the state of the one before."""
    state, records = make().state_dict(), []
    while True:
        stream = make()
        stream.load_state_dict(json.loads(json.dumps(state)))
        iterator = iter(stream)
        assert stream.state_dict() == json.loads(json.dumps(state))
        if (record := next(iterator, None)) is None:
            return records, stream
        state, records = stream.state_dict(), [*records, record]


@pytest.mark.parametrize("name", PIPELINES | SHUFFLED)
def test_resume_through_steps(stream_of, name):
    base, pipeline = stream_of(), (PIPELINES | SHUFFLED)[name]
    records, finished = resumed_at_every_record(lambda: pipeline(base))
    assert records == list(pipeline(base)) == list(finished)


@pytest.mark.parametrize("suffix", WRITERS)
def test_resume_in_every_format_and_block_size(stream_of, chunk_bytes, suffix):
    base, sizes = stream_of(suffix, 2), iter([150, 1, 2**20, 90] * 20)

    def make():
        chunk_bytes(next(sizes))
        return base.skip(0)

    assert [row["text"] for row in resumed_at_every_record(make)[0]] == [row["text"] for row in ROWS]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt", "parquet"])
def test_resume_neither_reads_nor_maps_what_came_before(stream_of, tmp_path, suffix):
    seen = []
    stream = stream_of(suffix, 1).map(lambda row: seen.append(row))
    assert len(list(islice(stream, 50))) == len(seen) == 50
    stream.load_state_dict(stream.state_dict())
    before = (path := tmp_path / f"0.{suffix}").stat()
    with path.open("r+b") as file:
        file.seek(10)
        file.write(b"\xff" * 300)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [row["text"] for row in stream] == [row["text"] for row in ROWS[50:]]
    assert len(seen) <= 61


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt"])
@pytest.mark.parametrize("when", ["before", "during", "resumed"])
def test_a_file_that_grows_is_refused_and_none_of_the_new_lines_is_given(
    stream_of, tmp_path, chunk_bytes, suffix, when
):
    chunk_bytes(20)  # So that reading ahead does not reach the end.
    stream, texts = stream_of(suffix, 1), []
    running = iter(stream)
    next(running)
    state = stream.state_dict()
    with (tmp_path / f"0.{suffix}").open("ab") as file:
        file.write(WRITERS[suffix]([{"text": "late"}]))
    if when == "resumed":
        stream.load_state_dict(state)
    with pytest.raises(DataError, match=f"0.{suffix} changed while it was in use"):
        texts.extend(row["text"] for row in (running if when == "during" else stream))
    assert "late" not in texts
    with pytest.raises(DataError, match="same files"):
        load_dataset(tmp_path, data_files=f"*.{suffix}", split="train", streaming=True).load_state_dict(state)


def test_a_bad_line_has_its_number_after_a_resume(stream_of, tmp_path):
    (tmp_path / "0.jsonl").write_bytes(jsonl(ROWS) + b"oops\n")
    stream = load_dataset(tmp_path, split="train", streaming=True)
    list(islice(stream, 40))
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(DataError, match="line 61"):
        list(stream)


def test_blocks_resume_and_leave_the_stream_alone(stream_of):
    stream = SHUFFLED["everything"](stream_of())
    expected, iterator = list(stream), iter(stream)
    next(iterator)
    position = stream.state_dict()
    for number, (state, _) in enumerate(stream.blocks(10)):
        assert [row for _, block in stream.blocks(4, state) for row in to_records(block)] == expected[number * 10 :]
    assert stream.state_dict() == position


def test_a_state_of_another_stream_is_refused(stream_of):
    stream = stream_of()
    for other, message in ((stream.shuffle(1), "steps"), (stream_of("csv"), "files")):
        with pytest.raises(DataError, match=message):
            other.load_state_dict(stream.state_dict())
    stream.load_state_dict(next(islice(stream.blocks(5), 1, None))[0])
    with pytest.raises(DataError, match="same num_workers"):
        list(DataLoader(stream, num_workers=2))


def test_shuffling_never_moves_records_between_take_and_skip(stream_of):
    base = stream_of(files=6)
    assert sorted(ids(base.take(10).shuffle(5))) == list(range(10))
    mixed = base.shuffle(5, buffer_size=8)
    train, held_out = mixed.skip(10).shuffle(1), ids(mixed.take(10))
    orders = []
    for epoch in range(3):
        train.set_epoch(epoch)
        orders.append(tuple(ids(train)))
        assert sorted([*orders[-1], *held_out]) == list(range(60))
    assert len(set(orders)) == 3 and max(held_out) > 20


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("files", [1, 4])
@pytest.mark.parametrize("name", ["plain", "slices", "everything"])
def test_workers_divide_the_stream(stream_of, name, files):
    stream = (PIPELINES | SHUFFLED)[name](stream_of(files=files))
    assert sorted(ids(DataLoader(stream, batch_size=None, num_workers=3))) == sorted(ids(stream))


@pytest.mark.parametrize("batched", [False, True])
def test_indices_depend_on_no_later_shuffle_epoch_or_worker(stream_of, batched):
    base = stream_of(files=6)
    numbered = base.map(lambda _, n: {"n": n}, with_indices=True, batched=batched)
    train = base.filter(lambda _, n: np.array(n) % 7 != 0, with_indices=True, batched=batched).shuffle(1)
    for epoch in range(3):
        train.set_epoch(epoch)
        assert sorted(ids(train)) == [n for n in range(60) if n % 7] != ids(train)
    rows = list(DataLoader(numbered.shuffle(1), batch_size=None, num_workers=2))
    assert sorted((row["id"], row["n"]) for row in rows) == [(n, n) for n in range(60)]


def loaded_at(stream, count):
    list(islice(stream, count))
    stream.load_state_dict(stream.state_dict())
    return stream


def test_a_loaded_state_holds_through_later_steps_or_is_refused(stream_of):
    expected = ids(stream_of().shuffle(buffer_size=8))
    stream = loaded_at(stream_of().shuffle(buffer_size=8), 25)
    mapped = stream.map(lambda row: {"n": 1}).map(lambda batch: batch, batched=True).remove_columns("text")
    for later in (stream.with_format("numpy"), mapped, stream.filter(bool)):
        assert [ids(later), ids(later)] == [expected[25:], expected]
    for step in (stream.shuffle, lambda: stream.take(5), lambda: stream.map(print, with_indices=True)):
        with pytest.raises(DataError, match="load_state_dict last"):
            step()
    with pytest.raises(ValueError, match="Loader keeps its own"):
        Loader(stream, 4)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_uses_a_loaded_state_once(stream_of, persistent):
    stream = loaded_at(stream_of(), 25)
    loader = DataLoader(stream, batch_size=None, num_workers=1, persistent_workers=persistent)
    assert [len(list(loader)) for _ in range(3)] + [len(list(stream))] == [35, 60, 60, 60]
    loaded_at(stream, 10)
    if persistent:
        with pytest.raises(DataError, match="new DataLoader"):
            list(loader)
    else:
        assert len(list(loader)) == 50


def test_the_position_in_workers_is_not_passed_off_as_the_start(stream_of):
    list(DataLoader(stream := stream_of(), num_workers=2))
    with pytest.raises(DataError, match="workers"):
        stream.state_dict()


def test_persistent_workers_learn_the_epoch(stream_of):
    stream = stream_of().shuffle(buffer_size=8)
    orders, persistent = [], DataLoader(stream, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in (0, 1):
        stream.set_epoch(epoch)
        orders.append(ids(persistent))
        assert orders[-1] == ids(DataLoader(stream, batch_size=None, num_workers=2))
    assert orders[0] != orders[1]


def test_stateful_dataloader_resumes_workers(stream_of):
    stream = stream_of(files=1).shuffle(buffer_size=8).with_format("torch")

    def loader():
        return StatefulDataLoader(stream, batch_size=4, num_workers=2)

    expected, first, second = [batch["id"].tolist() for batch in loader()], loader(), loader()
    assert len(list(islice(first, 5))) == 5
    second.load_state_dict(first.state_dict())
    assert [batch["id"].tolist() for batch in second] == expected[5:]


def test_it_pickles_and_serves_spawned_workers_of_a_torch_imported_later(stream_of, tmp_path):
    stream = stream_of().shuffle(1)
    assert list(pickle.loads(pickle.dumps(stream))) == list(stream)
    script = f"""
import sys, lm_dataloader as lmdl
stream = lmdl.load_dataset("json", data_files={str(tmp_path / "*.jsonl")!r}, split="train", streaming=True)
assert next(iter(stream)) and "torch" not in sys.modules
from torch.utils.data import DataLoader
rows = DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context="spawn")
assert sorted(row["id"] for row in rows) == list(range(60))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
