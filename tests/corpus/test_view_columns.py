"""Columns through views of one store and of several."""

import numpy as np
import pytest
from stores import numbered, write_store

import lm_dataloader as lmdl


def stores_with(folder, *columns):
    stores = []
    for number, values in enumerate(columns):
        stores.append(write_store(folder / str(number), numbered([2] * 3, first=6 * number)))
        if values is not None:
            stores[-1].add_column("x", values)
    return lmdl.open_corpus(stores)


@pytest.mark.parametrize(
    "columns", [(["a", "b", None], ["c", "a", "a"], [None] * 3), ([1, 2, 3], [0.5, 1.5, 2.5]), ([True, False, True],)]
)
def test_values_follow_their_documents(tmp_path, columns):
    corpus, values = stores_with(tmp_path, *columns), [value for column in columns for value in column]
    for view in (corpus, corpus.shuffle(1), corpus.shuffle().select([2, 0, 2]), corpus.select([])):
        assert view.column("x").tolist() == [values[document[0] // 2] for document in view]


def test_a_store_that_lacks_the_column_is_named(tmp_path, caplog):
    corpus = stores_with(tmp_path, [1, 2, 3], None)
    np.testing.assert_equal(corpus.select([4, 1]).column("x"), [np.nan, 2])
    assert "null for 1 documents" in caplog.text and "1.lmd" in caplog.text


@pytest.mark.parametrize("other", [["a", "b", "c"], [True] * 3, [2**60 + 1] * 3])
def test_stores_that_disagree_on_the_type_are_refused(tmp_path, other):
    corpus = stores_with(tmp_path, [0.5] * 3, other)
    assert "x" in corpus.column_names
    with pytest.raises(lmdl.DataError, match=r"1\.lmd.*one type"):
        corpus.column("x")
