"""Long text is never taken for a conversation and dropped."""

import json

import pytest

import lm_dataloader as lmdl
from lm_dataloader.chat.sample import Document, Pair, Region


def loader_of(dataset, batch_size=4, **options):
    return lmdl.Loader(dataset, batch_size, tensors="np", **options)


LONG = "word " * 40


HOOKS = {
    "one region": (lambda record: [Region(record["text"], 1)], True),
    "masked title": (lambda record: Document([Region("Title: ", 0), Region(record["text"], 1)]), True),
    "prompt": (lambda record: [Region("Question: ", 0), Region(record["text"], 1)], False),
    "trained prompt": (lambda record: Pair([Region("Question: ", 1), Region(record["text"], 1)]), False),
}


@pytest.mark.parametrize("way", ["store", "merged view", "raw", "stream"])
@pytest.mark.parametrize("hook", HOOKS)
def test_long_text_goes_on_in_further_rows_whatever_its_weights(tmp_path, hook, way):
    (path := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in [LONG, "short"] * 5)
    )
    read_hook, is_text = HOOKS[hook]
    options = {"tokenizer": "bytes", "read_hook": read_hook}
    if way in ("raw", "stream"):
        dataset = (lmdl.LMStream if way == "stream" else lmdl.LMDataset)(path, 64, **options)
    else:
        corpus = lmdl.encode(path, tmp_path / "a", **options)
        dataset = lmdl.LMDataset(
            corpus if way == "store" else lmdl.merge_datasets(corpus.shuffle(), tmp_path / "b"), 64
        )
    trained = sum(int((batch["shift_labels"] == ord("d")).sum()) for batch in loader_of(dataset))
    assert trained == (200 if is_text else 0)
    assert dataset.counts.get("overlong_conversations_dropped", 0) == (0 if is_text else 5)
