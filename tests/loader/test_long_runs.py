"""Windows, shares and ranks stay right over epochs and repeated resumes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from stores import write_store
from texts import library_encoder, prose, write_jsonl

import lm_dataloader as lmdl


@pytest.mark.parametrize("mode", ["pack", "fit", "pad"])
def test_a_window_gets_no_start_or_end_token_of_its_own(tmp_path, trained, mode):
    store = lmdl.encode(iter([text := prose(20)]), tmp_path / "a", tokenizer=trained["llama"])
    ids = [*library_encoder(trained["llama"])(text), store.tokenizer.eod_token]
    rows = lmdl.Loader(lmdl.LMDataset(store, 16, mode=mode), 1, evaluation=True, tensors="np")
    found = [[int(b["input_ids"][0, 0]), *b["shift_labels"][b["shift_labels"] != -100].tolist()] for b in rows]
    assert len(found) > 2 and sorted(found) == sorted(ids[at : at + 17] for at in range(0, len(ids) - 1, 16))


def test_weights_count_tokens_and_not_documents(tmp_path):
    sources = {
        "short": write_store(tmp_path / "a", [[1] * 3] * 300),
        "long": write_store(tmp_path / "b", [[2] * 900] * 9),
    }
    blend = lmdl.BlendableDataset({n: lmdl.LMDataset(s, 8) for n, s in sources.items()}, [1, 1], num_samples=100)
    assert np.bincount(np.ravel(list(blend))).tolist() == [0, 450, 450]
    summary = lmdl.Loader(blend, 4, tensors="np").summary(quiet=True)
    assert [line["share"] for line in summary["sources"].values()] == [0.5, 0.5]


def test_packing_after_a_shuffle_buffer_resumes_at_every_step(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [f"<{number}>" + "." * (number % 7) for number in range(60)])

    def loader():
        records = lmdl.load_dataset("json", data_files=str(source), split="train", streaming=True)
        return lmdl.Loader(lmdl.LMStream(records.shuffle(1, buffer_size=16), 16, tokenizer="bytes"), 3, tensors="np")

    unbroken = loader()
    states, rows = zip(*((unbroken.state_dict(), batch["input_ids"].tolist()) for batch in unbroken), strict=True)
    assert len(rows) == 10
    for step, state in enumerate(states[:-1], 1):
        (resumed := loader()).load_state_dict(json.loads(json.dumps(state)))
        assert tuple(batch["input_ids"].tolist() for batch in resumed) == rows[step:]


RESUME = """
import itertools, json, sys, lm_dataloader as lmdl
sources = {kind.__name__: kind(sys.argv[1], 8, tokenizer="bytes") for kind in (lmdl.LMDataset, lmdl.LMStream)}
loader = lmdl.Loader(lmdl.BlendableDataset(sources, [2, 1]), 2, tensors="np")
if state := json.load(sys.stdin):
    loader.load_state_dict(state)
rows = [batch["input_ids"].tolist() for batch in itertools.islice(loader, int(sys.argv[2]))]
print(json.dumps([rows, loader.state_dict()]))
"""


def test_a_run_resumes_again_and_again_in_new_processes(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [prose(9, seed) for seed in range(20)])

    def run(steps, state=None):
        command, env = [sys.executable, "-c", RESUME, source, str(steps)], os.environ | {"PYTHONHASHSEED": str(steps)}
        return json.loads(subprocess.check_output(command, input=json.dumps(state), env=env, text=True, timeout=120))

    found, state = [], None
    for steps in (7, 0, 5, 4):
        rows, state = run(steps, state)
        found += rows
    assert len(found) == 16 and [found, state] == run(16)


def test_ranks_take_as_many_steps_on_uneven_files(tmp_path):
    files = [write_jsonl(tmp_path / f"{count}.jsonl", ["birch"] * count) for count in (9, 40)]
    stream = lmdl.LMStream(files, 8, tokenizer="bytes")
    for evaluation in (False, True):
        ranks = [
            list(lmdl.Loader(stream, 4, rank=rank, world_size=2, evaluation=evaluation, tensors="np"))
            for rank in (0, 1)
        ]
        targets = sum(np.count_nonzero(batch["shift_labels"] != -100) for batches in ranks for batch in batches)
        assert len(ranks[0]) == len(ranks[1]) == 5
        assert targets == (49 * 6 - 1 if evaluation else 36 * 8)
