"""Hashes of whole documents."""

import numpy as np
import xxhash
from stores import write_store

from lm_dataloader.corpus import hashes
from lm_dataloader.corpus.hashes import document_hashes


def test_hashes_are_equal_just_where_documents_are(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    documents = [random.integers(0, 2, size).tolist() for size in random.integers(0, 9, 500)]
    documents += [[0] * size + [last] for size in (126, 127, 128, 700) for last in (0, 1, 1)]
    found = document_hashes(write_store(tmp_path / "a", documents, "u2")).tolist()
    distinct = set(map(tuple, documents))
    assert len(set(found)) == len(distinct) == len(set(zip(found, map(tuple, documents), strict=True)))
    assert found[-1] == xxhash.xxh3_64_intdigest(np.array(documents[-1], "<u4").tobytes())

    monkeypatch.setattr(hashes, "_TOKENS_AT_ONCE", 200)
    monkeypatch.setattr(hashes, "_DOCUMENTS_AT_ONCE", 37)
    assert document_hashes(write_store(tmp_path / "b", documents, "i4")).tolist() == found
    assert document_hashes(write_store(tmp_path / "c", [[], []])).tolist() == [found[documents.index([])]] * 2
