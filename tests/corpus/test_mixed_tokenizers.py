"""Corpora of different tokenizers are not trained on together."""

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers

import lm_dataloader as lmdl

CHANGES = {
    "normalizers": lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFKC()),
    "normalizers differ": lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Replace("colour", "color")),
    "splitting rules": lambda tokenizer: setattr(
        tokenizer, "pre_tokenizer", pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    ),
    "end tokens": lambda tokenizer: None,
}


def encoded(path, tokenizer, text="Some text.", eod_token=50256):
    return lmdl.encode(iter([text] * 9), path, tokenizer=tokenizer, eod_token=eod_token, engine="reference")


@pytest.mark.parametrize("change", CHANGES)
def test_tokenizers_with_one_vocabulary_and_other_rules_are_refused(tmp_path, hub, change):
    tokenizer = Tokenizer.from_file(f"{hub('openai-community/gpt2')}/tokenizer.json")
    a = encoded(tmp_path / "a", tokenizer)
    CHANGES[change](tokenizer)
    b = encoded(tmp_path / "b", tokenizer, eod_token=198 if change == "end tokens" else 50256)
    with pytest.raises(lmdl.DataError, match=change):
        lmdl.merge_datasets([a, b], tmp_path / "c")
    sources = [lmdl.LMDataset(a, 8), lmdl.LMDataset(b, 8)]
    with pytest.raises(lmdl.DataError, match=change):
        lmdl.BlendableDataset(sources)
    assert len(lmdl.BlendableDataset(sources, check_tokenizers=False)) == sum(map(len, sources))


def test_a_tokenizer_that_only_adds_tokens_is_accepted(tmp_path, hub):
    from transformers import AutoTokenizer

    folder = hub("openai-community/gpt2")
    wide = AutoTokenizer.from_pretrained(folder)
    wide.add_tokens(["<tool>", "quick brown"])
    stores = [encoded(tmp_path / "a", f"{folder}/tokenizer.json"), encoded(tmp_path / "b", wide, "Use <tool>.")]
    for number, order in enumerate((stores, stores[::-1])):
        merged = lmdl.merge_datasets(order, tmp_path / f"m{number}")
        assert merged.tokenizer.vocab_size == 50259 and "<tool>" in merged.tokenizer_file()[1].decode()
    assert lmdl.BlendableDataset([lmdl.LMDataset(store, 8) for store in stores]).tokenizer.vocab_size == 50259
