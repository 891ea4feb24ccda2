"""The parts of a split stream, their versions, and a stream's iterator in a forked child."""

import gzip
import json
import multiprocessing
import os
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import released_runs
from texts import write_jsonl
from version_1 import saved

import lm_dataloader as lmdl

END = 256
TEXTS = [f"text {number} é" + "x" * (number % 50) for number in range(1000)]


def stream_of(source, seq_length=128, **options):
    return lmdl.LMStream(source, seq_length, **{"tokenizer": "bytes", "workers": 1, **options})


def documents(stream):
    """The texts of a stream with mode='pad', sorted."""
    rows = (item["input_ids"][item["attention_mask"] == 1] for item in stream)
    return sorted(bytes(row[row != END].tolist()).decode() for row in rows)


def held_out(source, **options):
    return documents(stream_of(source, mode="pad", **options).split([0.8, 0.2], seed=5)[1])


def test_a_part_depends_on_the_document_alone(tmp_path):
    want = held_out(write_jsonl(tmp_path / "all.jsonl", TEXTS))
    assert 160 < len(want) < 240
    lines = "".join(
        json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS[:300])
    )
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pq.write_table(pa.table({"n": range(300), "text": TEXTS[300:600]}), tmp_path / "b.parquet", row_group_size=70)
    (tmp_path / "c.csv").write_bytes("\n".join(["text", *TEXTS[600:800]]).encode())
    (tmp_path / "d.txt").write_bytes("\r\n".join(TEXTS[:799:-1]).encode())
    files = [tmp_path / name for name in ("a.jsonl.gz", "b.parquet", "c.csv", "d.txt")]
    assert held_out(files, split_on="line") == held_out(files[::-1], split_on="line", seed=9) == want
    assert held_out(iter(TEXTS), shuffle=False) == want
    assert held_out([*files, tmp_path / "all.jsonl"], split_on="line") == sorted(want * 2)
    assert held_out(iter(f" {text}\n" for text in TEXTS), strip=True) == want
    assert documents(stream_of(iter(TEXTS), mode="pad").split([0.8, 0.2], seed=6)[1]) != want


def test_chats_and_ids_go_by_their_content(tmp_path):
    def chat(text, role, content, roles):
        return [{role: roles[0], content: text}, {role: roles[1], content: "yes"}]

    ours = [{"messages": chat(text, "role", "content", ("user", "assistant"))} for text in TEXTS]
    theirs = [{"id": 1, "conversations": chat(text, "from", "value", ("human", "gpt"))} for text in TEXTS[::-1]]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, theirs)))
    options = {"seq_length": 256, "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"}
    want = held_out(ours, messages_key="messages", **options)
    assert 160 < len(want) < 240 and held_out(tmp_path / "a.jsonl", messages_key="conversations", **options) == want

    ids = [{"input_ids": list(text.encode())} for text in TEXTS]
    pq.write_table(pa.Table.from_pylist(ids[::-1]), tmp_path / "ids.parquet")
    want = held_out(ids, tokenizer=None, eod_token=END)
    assert 160 < len(want) < 240 and held_out(tmp_path / "ids.parquet", tokenizer=None, eod_token=END) == want


def words_of(part):
    """With no shuffle, the rows end to end are the part's text."""
    batches = lmdl.Loader(part, 64, evaluation=True, tensors="np")
    rows = [(batch["input_ids"][:1, 0], batch["shift_labels"][batch["shift_labels"] != -100]) for batch in batches]
    ids = np.concatenate([rows[0][0], *(targets for _, targets in rows)])
    return np.where(ids == END, 32, ids).astype(np.uint8).tobytes().decode().split()


@pytest.mark.parametrize(("megabytes", "separator"), [(2, "\n"), (6, " ")])
def test_one_long_text_is_shared_out(tmp_path, chunk_bytes, megabytes, separator):
    words = [f"é{number:017}" for number in range(megabytes * 50_000)]
    text = separator.join(words)
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())

    def parts(source):
        train, rest = stream_of(source, 4096, shuffle=False).split([0.8, 0.2])
        return [train, *rest.split([0.95, 0.05])]

    found = [words_of(part) for part in parts(tmp_path / "a.txt")]
    assert sorted(word for part in found for word in part) == words
    assert [len(part) / len(words) for part in found] == pytest.approx([0.8, 0.19, 0.01], abs=0.004)
    chunk_bytes(300_001)
    pq.write_table(pa.table({"text": [text]}), tmp_path / "a.parquet")
    for source in (tmp_path / "a.txt", write_jsonl(tmp_path / "a.jsonl", [text]), tmp_path / "a.parquet"):
        assert words_of(parts(source)[2]) == found[2]


def test_an_empty_part_gets_the_right_advice(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), "utf-8")
    with pytest.raises(lmdl.DataError, match=r"got no document.*split_on='line'"):
        for part in stream_of(tmp_path / "a.txt").split([0.5, 0.5]):
            list(part)


@pytest.mark.parametrize("padding", [0, 2**20])
def test_every_part_meets_a_bad_row(tmp_path, padding):
    lines = write_jsonl(path := tmp_path / "a.jsonl", TEXTS * 8).read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:7000], b"{oops" + b"s" * padding + b"\n", *lines[7000:]]))
    for part in stream_of(path).split([0.5, 0.5]):
        with pytest.raises(lmdl.DataError, match="line 7001: the row is not valid JSON"):
            list(part)
    for part in stream_of(path, mode="pad", skip_bad=True).split([0.5, 0.5]):
        assert list(part) and part.counts == {"bad_rows_skipped": 1}


def test_the_other_parts_follow_a_state_of_version_1(tmp_path, caplog):
    def rows(batches):
        return [batch["input_ids"].tobytes() for batch in batches]

    def evaluation(part):
        return lmdl.Loader(part, 256, evaluation=True, tensors="np")

    folder, state = released_runs.files(tmp_path), saved("runs")["split stream"]["state"]
    _, old = released_runs.stream(folder).split([0.8, 0.2], seed=1, version=1)
    want, whole = rows(evaluation(old)), released_runs.stream(folder)
    train, val = whole.split([0.8, 0.2], seed=1)
    earlier, again, halves = evaluation(val), whole.split([0.8, 0.2], seed=1)[1], val.split([0.5, 0.5])
    assert rows(earlier) != want
    new_run, old_run = released_runs.loader_of(train), released_runs.loader_of(train)
    new_state = new_run.state_dict()
    old_run.load_state_dict(state)
    assert "version=1" in caplog.text
    assert rows(earlier) == rows(evaluation(val)) == rows(evaluation(again)) == want
    assert np.array_equal(list(halves[0]), list(old.split([0.5, 0.5])[0]))
    old_run.set_epoch(4)
    reference = released_runs.loader_of(released_runs.stream(folder).split([0.8, 0.2], seed=1, version=1)[0])
    reference.set_epoch(4)
    assert rows(islice(old_run, 3)) == rows(islice(reference, 3))

    with pytest.raises(lmdl.DataError, match="Pass version=2"):
        reference.load_state_dict(new_state)
    new_run.load_state_dict(new_state)
    with pytest.raises(lmdl.DataError, match="would share documents"):
        old_run.state_dict()


@pytest.mark.parametrize("shuffle", ["block", "false", None, 2])
def test_a_shuffle_that_is_not_understood_is_refused(shuffle):
    with pytest.raises(ValueError, match="is not True or False"):
        stream_of(iter(TEXTS), shuffle=shuffle)


def test_an_unknown_version_is_refused():
    with pytest.raises(ValueError, match="is not 1 or 2"):
        stream_of(iter(TEXTS)).split([0.5, 0.5], version=3)


def in_a_forked_child(work):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def report():
        try:
            sender.send(work())
        except lmdl.DataError as error:
            sender.send(str(error))

    child = multiprocessing.get_context("fork").Process(target=report)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", ["gzip", "records", "iterator", "pipe"])
def test_a_forked_child_goes_on_or_raises(tmp_path, kind):
    texts = [f"{number} " + "x" * 1000 for number in range(4000)]
    data = write_jsonl(tmp_path / "a.jsonl", texts).read_bytes()
    if kind == "gzip":
        (source := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(data))
    elif kind == "pipe":
        os.mkfifo(source := tmp_path / "pipe.jsonl")
        threading.Thread(target=source.write_bytes, args=[data], daemon=True).start()
    elif kind == "records":
        source = lmdl.load_dataset("json", data_files=str(tmp_path / "a.jsonl"), split="train", streaming=True)
    else:
        source = iter(texts)
    rows = iter(stream_of(source, 1024, pool_bytes=2**18, workers=2))
    next(rows)

    def rest():
        return [int(row.sum()) for row in rows]

    child, parent = in_a_forked_child(rest), rest()
    assert len(parent) == sum(len(text) + 1 for text in texts) // 1024 - 1
    if kind in ("gzip", "records"):
        assert child == parent
    else:
        assert {"iterator": "only once", "pipe": "another process"}[kind] in child
