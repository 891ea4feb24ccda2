"""LMStream against LMDataset on the encoded store, and against runs that were never stopped."""

import gzip
import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from stores import endless
from texts import prose, write_jsonl

import lm_dataloader as lmdl
from lm_dataloader.tokenize.reference import Bytes

END = 256
TEXTS = [f"<{number}>" + "x" * random.Random(number).choice([0, 5, 30, 90, 400]) for number in range(600)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name in ("stream.stream.BLOCK_BYTES", "stream.blocks.BLOCK_BYTES", "stream.shards.SHARD_BYTES"):
        monkeypatch.setattr(f"lm_dataloader.{name}", 700)


def stream_of(source, seq_length=32, **options):
    return lmdl.LMStream(source, seq_length, **{"tokenizer": "bytes", "pool_bytes": 7000, **options})


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def write_input(kind, folder):
    """Files that hold TEXTS, and the options that read them."""
    folder.mkdir()
    rows = [{"text": text} for text in TEXTS]
    if kind == "jsonl":
        write_jsonl(folder / "a.jsonl", TEXTS)
    elif kind == "array":
        (folder / "a.json").write_text(json.dumps(rows))
    elif kind == "gzip":
        for part in range(12):
            lines = write_jsonl(folder.parent / "part", TEXTS[part * 50 : part * 50 + 50]).read_bytes()
            (folder / f"{part:02}.jsonl.gz").write_bytes(gzip.compress(lines))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=17)
    elif kind == "files":
        for number, text in enumerate(TEXTS):
            (folder / f"{number:03}.txt").write_text(text)
    else:
        separator = {"line": "\r\n", "paragraph": "\n \n\n", "==": "=="}[kind]
        (folder / "a.txt").write_bytes(b"\xef\xbb\xbf" + separator.join(TEXTS).encode())
        return {"split_on": kind}
    return {}


def targets(loader):
    labels = (batch[1] if loader.format == "pair" else batch["shift_labels"] for batch in loader)
    return [row[row != -100].tolist() for batch in labels for row in batch]


def evaluated(dataset, **options):
    return lmdl.Loader(dataset, 3, tensors="np", evaluation=True, **options)


def texts_in(stream):
    """Whole documents from rows that hold nothing else."""
    rows = [item["input_ids"][item["attention_mask"] == 1].tolist() for item in stream]
    return [bytes(row[:-1]).decode() for row in rows]


KINDS = ["jsonl", "array", "gzip", "parquet", "files", "line", "paragraph", "=="]


@pytest.mark.parametrize("kind", KINDS)
def test_every_document_comes_once_and_well_mixed(tmp_path, chunk_bytes, kind):
    options = write_input(kind, tmp_path / "in")
    stream = stream_of(tmp_path / "in", 512, mode="pad", **options)
    first = texts_in(stream)
    assert sorted(first) == sorted(TEXTS)
    assert texts_in(stream_of(tmp_path / "in", 512, mode="pad", shuffle=False, **options)) == TEXTS
    early = [TEXTS.index(text) for text in first[:100]]
    assert early != sorted(early) and (kind == "array" or max(early) - min(early) > 400)
    stream.set_epoch(1)
    assert texts_in(stream) != first
    chunk_bytes(333)
    assert texts_in(stream_of(tmp_path / "in", 512, mode="pad", workers=3, **options)) == first


@pytest.mark.parametrize("stride", [None, 1, 13, 33, 9000])
def test_unshuffled_rows_are_those_of_the_store(source, tmp_path, stride):
    dataset = lmdl.LMDataset(lmdl.encode(source, tmp_path / "a", tokenizer="bytes"), 32, stride=stride, shuffle=False)
    stream = stream_of(source, stride=stride, shuffle=False)
    assert np.array_equal(list(stream), list(dataset))
    assert stream.counts["tokens_dropped"] == dataset.dropped_tokens


@pytest.mark.parametrize("options", [{}, {"stride": 7}, {"mode": "fit"}, {"mode": "pad"}])
def test_evaluation_scores_each_target_once(source, options):
    stream = stream_of(source, **options)
    ranks = [evaluated(stream, rank=rank, world_size=3) for rank in range(3)]
    assert len({len(list(loader)) for loader in ranks}) == 1
    found = Counter(token for loader in ranks for row in targets(loader) for token in row)
    want = Counter(token for text in TEXTS for token in [*text.encode(), END])
    want[ord("<")] -= len(TEXTS) if "mode" in options else 1
    assert found == +want


@pytest.mark.parametrize("mode", ["pack", "fit"])
def test_long_documents_stay_in_one_piece(tmp_path, short_is_long, mode):
    books = [prose(9000, seed) for seed in range(3)]
    write_jsonl(tmp_path / "a.jsonl", [*TEXTS[:50], books[0], *TEXTS[50:99]])
    for number in (1, 2):
        (tmp_path / f"{number}.txt").write_bytes(books[number].encode())
    rows = targets(evaluated(stream_of(tmp_path, mode=mode)))
    texts = [text.encode() for text in (*books, *TEXTS[:99])]
    assert sum(map(len, rows)) == sum(map(len, texts)) + (len(texts) - 1) * (mode == "pack")
    if mode == "pack":  # No window joins two places unless a document ends between them.
        everything = b"\0".join(texts)
        assert all(part in everything for row in rows for part in bytes(t % END for t in row).split(b"\0"))


def rows_from(loaders, steps):
    """What some ranks deliver together, epoch after epoch."""
    batches = zip(*(islice(endless(loader), steps * loader.accumulation_steps) for loader in loaders), strict=True)
    return [row.tolist() for step in batches for _, batch in step for row in batch if (row != -100).any()]


def blend_of(source, tmp_path):
    store = lmdl.encode(iter(text.upper() for text in TEXTS[:40]), tmp_path / "upper", tokenizer="bytes")
    sources = {"a": stream_of(source, 256), "b": stream_of(source, 256, seed=1), "c": lmdl.LMDataset(store, 256)}
    return lmdl.BlendableDataset(sources, {"a": 5, "b": 3, "c": 2})


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "fit", "blend"])
def test_resume_is_exact_on_any_world_size(tmp_path, kind):
    write_input("gzip" if kind == "gzip" else "jsonl", folder := tmp_path / "in")

    def ranks(world_size, batch_size, state=None, **options):
        dataset = (
            blend_of(folder, tmp_path)
            if kind == "blend"
            else stream_of(folder, 256, mode="fit" if kind == "fit" else None)
        )
        options |= {"format": "pair", "tensors": "np", "world_size": world_size, "isolate_documents": False}
        loaders = [lmdl.Loader(dataset, batch_size, rank=rank, **options) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loaders

    unbroken, found, state, rng = rows_from(ranks(1, 1), 2500), [], None, random.Random(0)
    while len(found) < 2000:
        world_size, batch_size = rng.randint(1, 3), rng.randint(1, 5)
        loaders = ranks(world_size, batch_size, state, global_batch_size=world_size * batch_size * rng.randint(1, 2))
        found += rows_from(loaders, rng.randint(0, 16))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders) and len(json.dumps(state)) < 6000
    assert found == unbroken[: len(found)]
    assert state["epoch"] > 1


def test_resume_tokenizes_only_what_is_near(source, monkeypatch):
    loader = lmdl.Loader(stream_of(source), 8, tensors="np")
    assert len(list(islice(loader, 200))) == 200
    state = loader.state_dict()
    want, seen, encode = next(iter(loader))["input_ids"], [], Bytes.encode
    resumed = lmdl.Loader(stream_of(source), 8, tensors="np")
    monkeypatch.setattr(Bytes, "encode", lambda self, texts: seen.append(texts.nbytes) or encode(self, texts))
    resumed.load_state_dict(state)
    assert np.array_equal(resumed.batch(200)["input_ids"], want)
    assert 0 < sum(seen) < 30_000  # The steps before held 51,200 bytes.


def test_a_state_from_other_data_is_refused(source, tmp_path):
    state = lmdl.Loader(stream_of(source), 2, tensors="np").state_dict()
    other = write_jsonl(tmp_path / "other.jsonl", TEXTS[::-1])
    for stream, name in [
        (stream_of(other), "input"),
        (stream_of(source, seed=1), "seed"),
        (stream_of(source).split([0.5, 0.5])[0], "split"),
    ]:
        with pytest.raises(lmdl.DataError, match=f"{name} was"):
            lmdl.Loader(stream, 2, tensors="np").load_state_dict(state)
    lmdl.Loader(stream_of(source.rename(tmp_path / "moved.jsonl")), 2, tensors="np").load_state_dict(state)


@pytest.mark.parametrize("drop_last", [False, True])
def test_epochs(source, drop_last):
    stream = stream_of(source, 256)
    rows = len(list(stream))
    loader = lmdl.Loader(stream, 7, format="pair", tensors="np", drop_last=drop_last)
    with pytest.raises(TypeError, match="no length"):
        len(loader)
    epochs = [[row for row in targets(loader) if row] for _ in range(2)]
    assert [len(epoch) for epoch in epochs] == [rows - rows % 7 * drop_last] * 2 and epochs[0] != epochs[1]
    assert (loader.epoch, loader.step) == (2, 2 * (rows // 7 if drop_last else -(-rows // 7)))
    assert loader.num_targets() == 256 * (7 if drop_last else (rows - 1) % 7 + 1)
    next(iter(loader))
    loader.set_epoch(1)
    assert [row for row in targets(loader) if row] == epochs[1]


def test_a_blend_keeps_its_shares_and_ends(source, tmp_path):
    rows = [row for row in targets(lmdl.Loader(blend_of(source, tmp_path), 5, format="pair", tensors="np")) if row]
    assert abs(sum(ord("X") in row for row in rows) - 0.2 * len(rows)) <= 2
    assert abs(0.3 * len(rows) - len(list(stream_of(source, 256)))) <= 2
    with pytest.raises(ValueError, match="needs weights"):
        lmdl.BlendableDataset([stream_of(source), stream_of(source)])


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "datasets", "ours"])
def test_splits_share_no_document(tmp_path, source, kind):
    if kind == "datasets":
        table = pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS})
        source = table.to_iterable_dataset(num_shards=5).shuffle(seed=1, buffer_size=50)
    elif kind == "ours":
        source = lmdl.load_dataset("json", data_files=str(source), split="train", streaming=True).shuffle(1)
    else:
        write_input(kind, source := tmp_path / "in")
    train, val = stream_of(source, 512, mode="pad").split([0.8, 0.2])
    train.set_epoch(3)
    assert sorted(texts_in(train) + texts_in(val)) == sorted(TEXTS)
    assert 90 < len(texts_in(val)) < 150


def test_an_iterator_gives_one_epoch():
    loader = lmdl.Loader(stream_of(iter(TEXTS)), 4, format="pair", tensors="np")
    assert sum(map(len, targets(loader))) == (sum(len(text) + 1 for text in TEXTS) - 1) // 32 * 32
    with pytest.raises(lmdl.DataError, match="only once"):
        list(loader)


def test_dataloader_workers_divide_the_rows(source):
    stream = stream_of(source)
    batches = torch.utils.data.DataLoader(stream, 16, num_workers=2, timeout=60)
    assert sorted(torch.cat(list(batches)).tolist()) == sorted(row.tolist() for row in stream)


def test_bad_input(source, tmp_path):
    lines = source.read_bytes().splitlines(keepends=True)
    source.write_bytes(b"".join([*lines[:400], b"{oops\n", *lines[400:]]))
    with pytest.raises(lmdl.DataError, match=r"a\.jsonl, line 401: the row is not valid JSON"):
        list(lmdl.Loader(stream_of(source), 4, tensors="np"))
    stream = stream_of(source, 512, mode="pad", skip_bad=True)
    assert sorted(texts_in(stream)) == sorted(TEXTS) and stream.counts == {"bad_rows_skipped": 1}
    with pytest.raises(lmdl.DataError, match=r"has 4 tokens.*a row needs 33"):
        list(stream_of(write_jsonl(tmp_path / "short.jsonl", ["abc"])))


def records_of(source):
    return lmdl.load_dataset("json", data_files=str(source), split="train", streaming=True)


def test_workers_never_divide_the_source_as_well(source):
    def rows(stream):
        return sorted(torch.cat(list(torch.utils.data.DataLoader(stream, 16, num_workers=2, timeout=60))).tolist())

    assert rows(stream_of(records_of(source))) == sorted(row.tolist() for row in stream_of(records_of(source)))
    for shared in (iter(TEXTS), records_of(source).to_datasets()):
        with pytest.raises(Exception, match="workers cannot share this source"):
            rows(stream_of(shared))


def test_persistent_workers_follow_set_epoch(source):
    stream = stream_of(source, 256)
    batches = torch.utils.data.DataLoader(stream, None, num_workers=2, persistent_workers=True, timeout=60)
    for epoch in (0, 5, 5):
        stream.set_epoch(epoch)
        assert np.array_equal(list(batches), list(stream))


def test_a_split_by_take_and_skip_holds_in_every_epoch():
    shuffled = pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(4).shuffle(seed=1)
    train = stream_of(shuffled.skip(100), 512, mode="pad")
    train.set_epoch(1)
    assert sorted(texts_in(train) + [row["text"] for row in shuffled.take(100)]) == sorted(TEXTS)


def test_unused_fields_do_not_move_chats_between_splits():
    def prompts(extra):
        records = [{"q": text, "a": "yes", "id": number + extra} for number, text in enumerate(TEXTS)]
        return list(stream_of(records, 512, mode="pad", prompt_key="q", completion_key="a").split([0.9, 0.1])[1])

    assert [item["input_ids"].tolist() for item in prompts(0)] == [item["input_ids"].tolist() for item in prompts(1)]


def test_a_state_knows_tables_streams_and_edits(source, tmp_path):
    edited = write_jsonl(tmp_path / "edited.jsonl", TEXTS[:100] + TEXTS[:99:-1])
    table = lmdl.load_dataset("json", data_files=str(source), split="train")
    rows = [{"text": text} for text in TEXTS]
    pairs = [(source, edited), (table, table.shuffle(1)), (records_of(source), records_of(source).shuffle(1))]
    for first, other in [*pairs, (rows, rows[::-1])]:
        state = lmdl.Loader(stream_of(first), 2, tensors="np").state_dict()
        lmdl.Loader(stream_of(first), 2, tensors="np").load_state_dict(state)
        with pytest.raises(lmdl.DataError, match="input was"):
            lmdl.Loader(stream_of(other), 2, tensors="np").load_state_dict(state)


def test_a_blend_can_lose_its_length_and_change_its_epoch(source, tmp_path):
    def loader(**options):
        blend = lmdl.BlendableDataset(blend_of(source, tmp_path).datasets, [5, 3, 2], **options)
        return lmdl.Loader(blend, 4, format="pair", tensors="np")

    sized, endless = loader(num_samples=40), loader()
    found = rows_from([sized], 25)
    endless.load_state_dict(sized.state_dict())
    assert found + rows_from([endless], 5) == rows_from([loader()], 30)
    whole, jumping = len(list(loader())), loader()
    jumping.set_epoch(2)
    assert len(list(jumping)) == whole


def test_a_skipped_long_row_leaves_no_end_token(tmp_path, short_is_long):
    source = tmp_path / "a.jsonl"
    source.write_text('{"text":"abc"}\n{"text":"' + "x " * 9000 + '\n{"text":"def"}\n')
    stream = stream_of(source, 7, skip_bad=True, shuffle=False)
    assert [row.tolist() for row in stream] == [[*b"abc", END, *b"def", END]]


def test_no_part_of_a_utf16_file_passes_for_text(tmp_path):
    source = tmp_path / "a.txt"
    source.write_text("\n".join(TEXTS), "utf-16")
    with pytest.raises(lmdl.DataError, match="UTF-16"):
        next(iter(stream_of(source, split_on="line")))


def test_a_state_from_a_tokenizer_with_other_rules_is_refused(source):
    def loader(tokenize):
        return lmdl.Loader(stream_of(source, tokenizer=tokenize, eod_token=END), 2, tensors="np")

    first, same, other = loader(str.encode), loader(str.encode), loader(lambda text: text.replace("<", "").encode())
    next(iter(first))
    for resumed in (same, other):
        resumed.load_state_dict(first.state_dict())
    assert np.array_equal(next(iter(same))["input_ids"], next(iter(first))["input_ids"])
    with pytest.raises(lmdl.DataError, match="other lengths"):
        next(iter(other))


def test_evaluation_starts_again_after_a_state_is_loaded(source):
    first, second = (lmdl.Loader(stream_of(source), 64, evaluation=True, tensors="np") for _ in range(2))
    want = [batch["input_ids"].tolist() for batch in first]
    second.load_state_dict(first.state_dict())
    assert [batch["input_ids"].tolist() for batch in second] == want
