"""Configs for DPO, fill-in-the-middle and masked tokens."""

import json

import numpy as np
import pytest
from configs import fields, write_config
from masked_data import documents, naive_pieces, tokenizer_of
from tokenizers import ByteLevelBPETokenizer

import lm_dataloader as lmdl
from lm_dataloader.cerebras.load import encode_config

ANSWERS = {"chosen_key": "good", "rejected_key": "bad"}
MARKERS = {"fim_prefix_tok": "<user>", "fim_middle_tok": "<bot>", "fim_suffix_tok": "<system>"}
TEXTS = [{"text": " ".join(map(str, range(first, first + 9)))} for first in range(10, 90, 9)]


def dpo(folder, rows, length=8, hook="dpo_read_hook", dataset=(), **keys):
    return write_config(folder, rows, length, hook, ANSWERS | keys, setup={"mode": "dpo"}, dataset=dict(dataset))


def exchange(reply):
    return [{"role": "user", "content": "11"}, {"role": "assistant", "content": reply}]


def own_hook(row, **_):
    return [{"type": type, "content": [{"text": row[type[0]]}]} for type in ("prompt", "chosen", "rejected")]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"q": " 11 ", "good": "21 22", "bad": "31", "id": 7}, {"prompt_key": "q"}),
        ({"good": exchange("21 22"), "bad": exchange("31")}, {}),
        ({"good": "11 21 22", "bad": "11 31"}, {"assistant_role": "11"}),
        ({"p": "11", "c": "21 22", "r": "31"}, {"hook": "test_config_objectives:own_hook"}),
    ],
)
def test_dpo_batches(tmp_path, row, keys):
    path = dpo(tmp_path, [row], dataset={"user_role": "user", "assistant_role": "assistant"}, **keys)
    expected = {
        "chosen_input_ids": [[5, 11, 2, 6, 21, 22, 2, 0]],
        "chosen_attention_mask": [[0, 0, 0, 1, 1, 1, 0, 0]],
        "chosen_labels": [[0, 0, 0, 21, 22, 2, 0, 0]],
        "rejected_input_ids": [[5, 11, 2, 6, 31, 2, 0, 0]],
        "rejected_attention_mask": [[0, 0, 0, 1, 1, 0, 0, 0]],
        "rejected_labels": [[0, 0, 0, 31, 2, 0, 0, 0]],
    }
    assert fields(path) == expected
    [store] = encode_config(path, output=str(tmp_path / "pairs.lmd"))
    assert fields(path, store=store.path) == expected
    assert fields(path, format="preference")["input_ids"] == [[5, 11, 2, 6, 21, 22, 2], [5, 11, 2, 6, 31, 2, 0]]


def test_an_overlong_pair_keeps_the_end_of_its_prompt(tmp_path):
    rows = [{"q": "11 12 13 14 15", "good": "21 22 23 24", "bad": "31"}]
    batch = fields(dpo(tmp_path, rows, dataset={"max_prompt_length": 2}, prompt_key="q"))
    assert batch["chosen_input_ids"] == [[5, 14, 15, 2, 6, 21, 22, 23]]
    assert batch["rejected_input_ids"] == [[5, 14, 15, 2, 6, 31, 2, 0]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"good": exchange("21") + exchange("22"), "bad": exchange("31")}, "holds something else"),
        ({"good": exchange("21"), "bad": exchange("31"), "prompt": "99"}, "Add prompt_key"),
        ({"good": exchange("21"), "bad": exchange("31"), "margin": 2}, "margin"),
    ],
)
def test_no_part_of_a_pair_is_lost(tmp_path, row, message):
    with pytest.raises(lmdl.DataError, match=message):
        fields(dpo(tmp_path, [row]))


@pytest.mark.parametrize("spm_rate", [0, 1])
def test_fim_has_the_configs_markers_and_order(tmp_path, spm_rate):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(documents(8), 300, special_tokens=["<s>", "<p>", "</s>", "<m>", "<f>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def inputs(**keys):
        processing = {"huggingface_tokenizer": str(tmp_path / "tokenizer.json"), "eos_id": 2}
        rows, dataset = [{"text": text} for text in documents(8)], keys | {"pack_sequences": False}
        return fields(write_config(tmp_path, rows, 256, processing=processing, dataset=dataset))["input_ids"]

    keys = {"fim_prefix_tok": "<p>", "fim_middle_tok": "<m>", "fim_suffix_tok": "<f>"}  # 1, 3 and 4.
    rows = inputs(training_objective="fim", fim_rate=1, spm_rate=spm_rate, **keys)
    assert [[id for id in row if id in (1, 3, 4)] for row in rows] == [[1, 4, 3]] * 8
    assert all(row[row.index(1) + 1] == 4 for row in rows) == bool(spm_rate)
    assert inputs(training_objective="fim", fim_rate=0, **keys) == inputs()


@pytest.mark.parametrize("gather", [False, True])
def test_masked_batches(tmp_path, gather):
    tokenizer, texts = tokenizer_of("bert"), documents(100)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    avoided = [token for token, id in json.loads(tokenizer.to_str())["model"]["vocab"].items() if id % 2]
    keys = {"training_objective": "mlm", "mlm_fraction": 0.25, "ignore_index": -1, "mlm_with_gather": gather}
    path = write_config(
        tmp_path,
        [{"text": text} for text in texts],
        32,
        processing={"huggingface_tokenizer": str(tmp_path / "tokenizer.json")},
        dataset=keys | {"excluded_tokens": avoided},
    )
    batch = {name: np.array(values) for name, values in fields(path).items()}
    ids, labels, is_real = batch["input_ids"], batch["labels"], batch["attention_mask"] == 1
    assert set(ids[~is_real].tolist()) == {tokenizer.token_to_id("[PAD]")}
    if gather:
        assert labels.shape == (len(ids), 8)
        assert ((labels != -1) == batch["masked_lm_mask"]).all()
        row, slot = np.nonzero(batch["masked_lm_mask"])
        labels = np.full(ids.shape, -1)
        labels[row, batch["masked_lm_positions"][row, slot]] = batch["labels"][row, slot]
    originals = np.where(labels == -1, ids, labels)
    assert [tuple(row[real]) for row, real in zip(originals, is_real, strict=True)] == [
        *naive_pieces("bert", texts, 32)
    ]
    assert (labels != -1).sum() / (is_real.sum() - 2 * len(ids)) == pytest.approx(0.25, abs=0.03)
    random = ids[(ids != originals) & (ids != 4)]
    assert len(random)
    assert not (random % 2).any()
    assert lmdl.from_config(path, tensors="np").summary()["total"]["trained"] == (labels != -1).sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": {"fim_rate": 0.9}}, "needs dataset.training_objective: fim"),
        ({"dataset": {"training_objective": "fim", "mlm_fraction": 0.2}}, "needs dataset.training_objective: mlm"),
        ({"dataset": {"training_objective": "fim", "fim_prefix_tok": "<user>"}}, "or none"),
        ({"dataset": {"training_objective": "fim"} | MARKERS | {"fim_middle_tok": "<m>"}}, "fim_middle_tok is '<m>'"),
        ({"dataset": {"training_objective": "mlm", "use_vsl": True}}, "use_vsl is not supported with mlm"),
        ({"dataset": {"max_prompt_length": 9}}, "for setup.mode: dpo"),
        ({"setup": {"mode": "dpo"}}, "go together"),
    ],
)
def test_a_key_without_its_objective_is_refused(tmp_path, changes, message):
    with pytest.raises(lmdl.DataError, match=message):
        lmdl.from_config(write_config(tmp_path, TEXTS, 8, **changes))
