"""Every release opens what format version 1 saved. If these fail, mend the code and not the files."""

import zlib

import numpy as np
import pytest
import released_runs
from version_1 import RUNS, STORE, next_rows, saved

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main


def test_the_store_opens_and_verifies():
    store = lmdl.open_corpus(STORE)
    # "what is A plus B ? it is C" and the end token, where the digit 0 has id 7.
    want = [[2, 3, 7 + a, 4, 7 + b, 5, 6, 3, 7 + a + b, 0] for a in range(4) for b in range(5)]
    assert [document.tolist() for document in store] == want
    assert store.read_weights(np.array([0]), np.array([200])).tolist() == ([False] * 6 + [True] * 4) * 20
    origins = store.origins(np.arange(20))
    assert origins.sources == ["pairs.jsonl"] and origins.places["line"].tolist() == list(range(1, 21))
    assert "what is 0 plus 0" in str(
        lmdl.Loader(lmdl.LMDataset(store, 24, mode="pad", shuffle=False), 1, tensors="np").explain(0)
    )
    assert main(["verify", str(STORE)]) == 0


@pytest.mark.parametrize("name", RUNS)
def test_a_state_resumes_to_the_same_rows(name, tmp_path):
    assert next_rows(RUNS[name](tmp_path), saved(f"{name}.state")) == saved(f"{name}.rows")


@pytest.mark.parametrize("name", released_runs.RUNS)
def test_a_stopped_run_goes_on_with_its_old_rows(name, tmp_path):
    run = saved("runs")[name]
    dataset = released_runs.RUNS[name](tmp_path)
    first, second = released_runs.loader_of(dataset), released_runs.loader_of(dataset)
    first.load_state_dict(run["state"])
    second.load_state_dict(released_runs.through_json(first.state_dict()))  # Saved again, it keeps its old order.
    assert released_runs.checksums_of_two_epochs(first) == run["checksums"]
    assert released_runs.checksums_of_two_epochs(second) == run["checksums"]


def test_a_run_on_a_split_that_has_changed_is_told_how_to_go_on(tmp_path):
    loader = released_runs.loader_of(released_runs.split_with_a_huge_document(tmp_path, version=2))
    with pytest.raises(lmdl.DataError, match="pass version=1"):
        loader.load_state_dict(saved("runs")["split with a huge document"]["state"])


def test_a_record_stream_goes_on_from_its_own_state(tmp_path):
    run = saved("record_stream")
    records = released_runs.RUNS["record stream"](tmp_path)
    records.load_state_dict(run["state"])
    assert zlib.crc32(np.array([record["n"] for record in records], "<i8").tobytes()) == run["checksum"]


def test_the_orders_of_a_table_never_change(tmp_path):
    table = released_runs.table(tmp_path)
    parts = table.train_test_split(test_size=0.1, seed=2)
    found = {"shuffle": table.shuffle(1), "train": parts["train"], "test": parts["test"]}
    assert {name: zlib.crc32(np.array(list(part["n"]), "<i8").tobytes()) for name, part in found.items()} == saved(
        "table"
    )
