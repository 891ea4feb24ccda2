"""Columns in a store: their files, their values in NumPy, and adding them later."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import lm_dataloader as lmdl
from lm_dataloader.corpus.fields import add_column
from lm_dataloader.store import fields
from lm_dataloader.store.fields import FieldWriter, TypeChange

COUNT = 50
COLUMNS = {
    "score": [None] * 9 + list(range(20)) + [number / 4 for number in range(21)],
    "flag": [None if number % 7 == 0 else number % 2 == 0 for number in range(COUNT)],
    "lang": [[None, "en", "", "日本語"][number % 4] for number in range(COUNT)],
    "url": [None if number % 9 == 0 else f"page/{number}" for number in range(COUNT)],
    "id": [None] + [2**60 + number for number in range(COUNT - 1)],
    "nothing": [None] * COUNT,
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(fields, "BATCH_SIZE", 11)


def make_store(path, count=COUNT, word="text", **options):
    return lmdl.encode(iter([f"{word} {number}" for number in range(count)]), path, tokenizer="bytes", **options)


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "web.lmd")


def append(writer, start, end, step):
    for first in range(start, end, step):
        writer.append({name: pa.array(values[first : min(first + step, end)]) for name, values in COLUMNS.items()})


def test_files_do_not_depend_on_batches_or_on_a_resume(tmp_path):
    results = []
    for step in (1, 7, COUNT):
        (folder := tmp_path / str(step)).mkdir()
        writer = FieldWriter(folder)
        append(writer, 0, step // 2, step)
        saved = json.loads(json.dumps(writer.state()))
        append(writer, step // 2, COUNT, 3)  # Work that the resume does again.
        writer.close()
        writer = FieldWriter(folder, saved)
        append(writer, step // 2, COUNT, step)
        results.append(writer.complete(COUNT))
        for name, field in results[-1].fields.items():
            assert pa.ipc.open_file(folder / field["file"]).read_all().to_pydict() == {name: COLUMNS[name]}
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(("first", "later"), [(1, "a"), (True, 1), (2**60, 0.5), (0.5, 2**60), ("a", [1])])
def test_a_change_of_type_is_refused_with_its_place(tmp_path, first, later):
    writer = FieldWriter(tmp_path)
    writer.append({"x": pa.array([first])})
    with pytest.raises(TypeChange, match="'x'") as caught:
        writer.append({"x": pa.array([None, None, later])})
    writer.close()
    assert caught.value.index == 2


def test_added_columns_read_back_in_any_order(store):
    identity, pickled = store.identity, pickle.dumps(store)
    for name, values in COLUMNS.items():
        add_column(store, name, values)
    chosen = np.random.default_rng(0).integers(0, COUNT, 80)
    for opened in (store, lmdl.open_corpus(store.path), pickle.loads(pickled)):
        assert opened.column_names == [*COLUMNS, "file", "line"]
        assert opened.identity == identity
        for name, values in COLUMNS.items():
            assert opened.read_field(name).to_pylist() == values
            for documents in (chosen, np.sort(chosen), chosen[:1], chosen[:0]):
                assert opened.read_field(name, documents).to_pylist() == [values[number] for number in documents]


def test_no_null_passes_for_a_value(store):
    for name, values in COLUMNS.items():
        add_column(store, name, values)
    assert (store.column("score") >= 0).tolist() == [value is not None for value in COLUMNS["score"]]
    assert (store.column("flag") == 0).tolist() == [value is False for value in COLUMNS["flag"]]
    with pytest.raises(TypeError):
        ~store.column("flag")
    for name in ("lang", "url", "id"):
        assert store.column(name).tolist() == COLUMNS[name]
    assert np.isnan(store.column("nothing")).all()
    with pytest.raises(lmdl.DataError, match=r"no column 'scor'.*'score', 'flag'"):
        store.column("scor")
