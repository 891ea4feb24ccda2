"""The `tokenize` step gives what the transformers call gives."""

import json
import random

import pytest
from texts import SAMPLE, library_encoder, odd_texts, prose
from transformers import AutoTokenizer, ByT5Tokenizer

from lm_dataloader import DataError, load_dataset, load_from_disk

_rng = random.Random(0)
_TEXTS = [prose(_rng.randrange(1, 25), seed) for seed in range(300)] + odd_texts(100)
FIRST, SECOND = ["", "a", "", *_TEXTS[:200], SAMPLE[0] * 30], ["", "", "b", *_TEXTS[200:], SAMPLE[1] * 30]
OPTIONS = [
    {},
    {"truncation": True, "max_length": 20, "padding": "max_length"},
    {"truncation": True, "max_length": 21, "padding": True, "padding_side": "left", "return_token_type_ids": True},
    {"max_length": 12, "add_special_tokens": False, "return_attention_mask": False},
    {"max_length": 16, "padding": "max_length", "truncation": False},
    {"padding": "longest", "pad_to_multiple_of": 8},
]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    path.write_text("".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in zip(FIRST, SECOND, strict=True)))
    return lambda **options: load_dataset("json", data_files=path, split="train", **options)


def assert_same(table, tokenizer, options, columns=("a", "b")):
    expected = tokenizer(*(list(table[name]) for name in columns), **options)
    result = table.tokenize(tokenizer, *columns, remove_columns=["a", "b"], **options)
    assert result[:] == dict(expected)
    assert result.column_names == list(expected)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", ["wordpiece", "llama", "python"])
def test_small_tokenizers(pairs, trained, name, options):
    pad = "[PAD]" if name == "wordpiece" else "</s>"
    tokenizer = ByT5Tokenizer() if name == "python" else AutoTokenizer.from_pretrained(trained[name], pad_token=pad)
    table = pairs().filter(lambda row: not any(row[key].rstrip().endswith("</s>") for key in "ab"))
    for tokenizer.truncation_side, columns in (("right", ("a", "b")), ("left", ("a", "b")), ("right", ("a",))):
        assert_same(table, tokenizer, options, columns)


@pytest.mark.parametrize(
    "name", ["distilbert-base-cased", "google-bert/bert-base-cased", "FacebookAI/roberta-base", "google-t5/t5-small"]
)
def test_hub_tokenizers(pairs, hub, name):
    tokenizer = AutoTokenizer.from_pretrained(hub(name))
    assert_same(pairs(), tokenizer, OPTIONS[2])
    options = {"truncation": True, "padding": "max_length", "max_length": None if "bert-" in name else 64}
    result = pairs().tokenize(hub(name), "a", "b", remove_columns=["a", "b"], **options)
    assert result[:] == dict(tokenizer(FIRST, SECOND, **options))


@pytest.mark.parametrize(("truncation", "whole"), [("only_first", "b"), ("only_second", "a")])
def test_cutting_one_text_only(pairs, trained, truncation, whole):
    tokenizer = AutoTokenizer.from_pretrained(trained["wordpiece"])
    options = {"truncation": truncation, "max_length": 30}
    assert_same(pairs().filter(lambda row: len(tokenizer.tokenize(row[whole])) < 27), tokenizer, options)
    with pytest.raises(DataError, match=r"Row \d+.*fills max_length"):
        pairs().tokenize(tokenizer, "a", "b", **options)


def test_streams_give_the_same_and_padding_is_recorded(pairs, trained, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(trained["llama"], pad_token="</s>", padding_side="left")
    table, stream = (
        pairs(streaming=streaming).tokenize(tokenizer, "a", "b", padding=True, batch_size=50) for streaming in (0, 1)
    )
    assert list(stream) == list(table)
    table.map(lambda row: {"input_ids": row["input_ids"][:3]}).shuffle().save_to_disk(tmp_path / "saved")
    assert load_from_disk(tmp_path / "saved").padding == stream.shuffle().padding == (tokenizer.pad_token_id, "left", 0)


def test_bare_vocabularies(pairs, trained):
    for source, path in ((trained["sp_bpe"],) * 2, (trained["wordpiece"] / "tokenizer.json", trained["wordpiece"])):
        assert pairs().tokenize(source, "a")["input_ids"] == list(map(library_encoder(path), FIRST))
    row = pairs().tokenize("bytes", "a", padding="max_length", max_length=3, pad_token_id=256)[1]
    assert (row["input_ids"], row["attention_mask"]) == ([97, 256, 256], [1, 0, 0])


def test_mistakes_are_named(pairs):
    for mistake, message in {
        lambda: pairs().tokenize("bytes"): "no column 'text'",
        lambda: pairs().tokenize("bytes", "a", "b"): "no rule for pairs",
        lambda: pairs().tokenize("bytes", "a", padding=True): "no pad token",
        lambda: pairs().tokenize("bytes", "a", truncation=True): "Pass max_length",
        lambda: pairs().map(lambda row: {"a": row["a"] or None}).tokenize("bytes", "a"): "Row 0 has no 'a'",
        lambda: pairs().map(lambda row: {"a": 1}).tokenize("bytes", "a"): "not only text",
    }.items():
        with pytest.raises(DataError, match=message):
            mistake()


def test_a_state_is_refused_by_another_tokenizer_or_other_options(pairs, trained):
    def stream(name="wordpiece", column="a", **options):
        return pairs(streaming=True).tokenize(trained[name], column, **options)

    next(iter(first := stream()))
    state = first.state_dict()
    (same := stream(engine="reference")).load_state_dict(state)
    assert len(list(same)) == len(FIRST) - 1
    for other in (stream("llama"), stream(column="b"), stream(max_length=8), stream(add_special_tokens=False)):
        with pytest.raises(DataError, match="another stream"):
            other.load_state_dict(state)


@pytest.mark.parametrize("streaming", [False, True])
def test_all_splits_at_once(tmp_path, trained, streaming):
    texts = {"train": FIRST[:20], "test": SECOND[:9]}
    for split, column in texts.items():
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in column))
    tokenizer = AutoTokenizer.from_pretrained(trained["wordpiece"])
    splits = load_dataset(tmp_path, streaming=streaming).tokenize(tokenizer)
    for split, column in texts.items():
        assert [row["input_ids"] for row in splits[split]] == tokenizer(column)["input_ids"]
