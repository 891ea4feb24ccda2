"""A list of texts is refused before any of them is looked up. The lister is a mock, so nothing can be."""

from unittest.mock import Mock

import pytest

import lm_dataloader as lmdl
from lm_dataloader.records import files
from lm_dataloader.storage.listing import Listing


@pytest.fixture
def lister(monkeypatch):
    monkeypatch.setattr(files, "list_paths", mock := Mock(side_effect=lambda *_: Listing()))
    return mock


@pytest.mark.parametrize(
    "text",
    [
        "one\ntwo",
        "https://a.invalid/x\nmore",
        "https://a.invalid is a site",
        "https://a.invalid/x is a page",
        "",
        "a\0",
    ],
)
def test_texts_are_refused_before_anything_is_opened(lister, tmp_path, text):
    texts = ["https://a.invalid/a.jsonl", text]
    with pytest.raises(lmdl.DataError, match=r"Input 1.*iter\(texts\)"):
        lmdl.LMStream(texts, 8, tokenizer="bytes")
    with pytest.raises(lmdl.DataError, match=r"Input 1.*iter\(texts\)"):
        lmdl.encode(texts, tmp_path / "out", tokenizer="bytes")
    lister.assert_not_called()


@pytest.mark.parametrize("name", ["my data/a b.jsonl", "s3://bucket/my data", "https://a.invalid/a b.jsonl.gz"])
def test_names_with_spaces_are_still_looked_for(lister, name):
    with pytest.raises(lmdl.DataError, match=r"No files at.*iter\(texts\)"):
        files.find_files([name])
    lister.assert_called_once()
