"""The Loader on tables and streams of records, against the collator of transformers."""

import json
import random
from itertools import islice

import pytest
import torch
import transformers
from texts import prose

import lm_dataloader as lmdl

ROWS = [{"a": prose(n % 9 + 1, n), "b": prose(n % 5 + 1, -n), "label": n % 2, "idx": n} for n in range(2303)]


@pytest.fixture(scope="module")
def tokenizer(trained):
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.AutoTokenizer.from_pretrained(trained["wordpiece"], pad_token="[UNK]", model_input_names=names)


@pytest.fixture(scope="module")
def load(tmp_path_factory, tokenizer):
    file = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in ROWS))

    def tokenized(streaming, **options):
        records = lmdl.load_dataset("json", data_files=str(file), split="train", streaming=streaming)
        return records.tokenize(tokenizer, "a", "b", **options)

    return tokenized


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("side", "ours", "theirs"),
    [
        ("right", {}, {}),
        ("left", {"pad_to_multiple_of": 8}, {"pad_to_multiple_of": 8}),
        ("right", {"pad_to": 200}, {"padding": "max_length", "max_length": 200}),
    ],
)
def test_batches_are_those_of_transformers(load, tokenizer, streaming, side, ours, theirs):
    seen = []
    for batch in lmdl.Loader(load(streaming, padding_side=side), 100, **ours):
        rows = [ROWS[number] for number in batch["idx"].tolist()]
        texts = [row["a"] for row in rows], [row["b"] for row in rows]
        want = tokenizer(*texts, **{"padding": True, **theirs}, padding_side=side, return_tensors="pt")
        assert all(torch.equal(batch[name], want[name]) for name in ("input_ids", "token_type_ids", "attention_mask"))
        assert batch["label"].tolist() == batch["labels"].tolist() == [row["label"] for row in rows]
        assert batch["a"] == texts[0]
        seen += batch["idx"].tolist()
    assert sorted(seen) == list(range(len(ROWS))) and (seen == sorted(seen)) == streaming


@pytest.mark.parametrize("streaming", [False, True])
def test_shards_and_resumes(load, streaming):
    records = load(True).shuffle(3, buffer_size=70) if streaming else load(False)

    def run(world_size, batch_size, state, steps):
        loaders = [lmdl.Loader(records, batch_size, rank=rank, world_size=world_size) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        batches = zip(*(islice(loader, steps) for loader in loaders), strict=True)
        rows = [n for step in batches for batch in step for n in batch["idx"][batch["labels"] != -100].tolist()]
        assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
        return rows, loaders[0].state_dict()

    first, state = run(1, 64, None, None)
    second, _ = run(1, 64, state, None)
    assert sorted(first) == sorted(second) == list(range(len(ROWS))) and first != second
    found, state, rng = [], None, random.Random(0)
    while len(found) < 2 * len(ROWS):
        rows, state = run(rng.randint(1, 3), rng.randint(1, 40), state, rng.randint(0, 20))
        found += rows
    assert found == first + second


def test_a_rank_with_no_row_learns_nothing(load):
    table = load(False, remove_columns=["a", "b", "idx"]).select(range(5))
    ranks = [list(lmdl.Loader(table, 2, rank=rank, world_size=2, evaluation=True)) for rank in range(2)]
    assert [[batch["labels"].tolist() for batch in batches] for batches in ranks] == [[[0, 1], [0]], [[0, 1], [-100]]]
    config = transformers.BertConfig(vocab_size=600, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.BertForSequenceClassification(config)
    assert model(**ranks[0][0]).loss.isfinite()
    model(**ranks[1][1]).loss.backward()
    assert all(not parameter.grad.any() for parameter in model.parameters())
    with pytest.raises(lmdl.DataError, match="drop_last"):
        list(lmdl.Loader(table.remove_columns("label"), 2, rank=1, world_size=2))


def test_a_state_from_another_table_is_refused(load):
    state = lmdl.Loader(load(False), 2).state_dict()
    with pytest.raises(lmdl.DataError, match="fingerprint was"):
        lmdl.Loader(load(False).shuffle(1), 2).load_state_dict(state)


def test_every_rank_refuses_a_last_step_that_cannot_be_masked(load):
    table = load(False).select(range(9)).map(lambda row: {"label": 0.5})
    for rank in range(2):
        with pytest.raises(lmdl.DataError, match="drop_last"):
            next(iter(lmdl.Loader(table, 4, rank=rank, world_size=2)))


def test_a_column_may_change_its_type_in_a_stream(tmp_path):
    ids = [*range(1500), *map(str, range(1500))]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": id}) + "\n" for id in ids))
    stream = lmdl.load_dataset("json", data_files=str(tmp_path / "a.jsonl"), split="train", streaming=True)
    assert [id for batch in lmdl.Loader(stream, 7, tensors="np") for id in batch["id"]] == ids


def test_a_language_model_has_no_loss_on_filler(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}\n')
    [filler] = lmdl.Loader(lmdl.load_dataset("json", data_files=str(path), split="train"), 2, rank=1, world_size=2)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    assert model(**filler).loss.item() == 0
