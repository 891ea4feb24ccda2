"""`lm-dataloader verify`, on whole stores and on damaged ones."""

import json

import numpy as np
import pytest
from chats import chat, chat_tokenizer, write_rows
from servers import FileServer
from stores import write_megatron
from texts import prose, write_jsonl

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main
from lm_dataloader.store import meta
from lm_dataloader.store import verify as damage
from lm_dataloader.store.files import fetched

TEXTS = [f"document number {number:03}" for number in range(300)]  # 20 tokens each, with the end token.


@pytest.fixture
def store(tmp_path, monkeypatch):
    for module in (meta, damage, fetched):
        monkeypatch.setattr(module, "CHECKSUM_BYTES", 400)
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    return lmdl.encode(tmp_path / "a.jsonl", tmp_path / "a", tokenizer="bytes").path


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        status = main(["verify", "--json", *map(str, arguments)])
        [report] = json.loads(capsys.readouterr().out)
        assert status == bool(report["damage"])
        run.compared = report["compared"]
        return {found["problem"]: found["documents"] for found in report["damage"]}

    return run


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_a_whole_store_passes(store, tmp_path, verify, capsys):
    assert verify(store) == verify(store, "--source", tmp_path / "a.jsonl") == {} and verify.compared == 300
    assert main(["verify", str(store)]) == 0 and ": ok." in capsys.readouterr().out


def test_changed_tokens_are_placed(store, tmp_path, verify, capsys):
    overwrite(store / "dset.bin", 40 * 17 + 2, b"x")
    overwrite(store / "dset.bin", 40 * 299, np.uint16(257).tobytes())
    expected = {
        "dset.bin does not match its checksums": [[10, 19], [290, 299]],
        "ids are not from 0 to 256": [[299, 299]],
    }
    assert verify(store) == expected
    with FileServer(tmp_path) as server:
        assert verify(f"{server.url}/a.lmd") == expected
    assert verify(store, "--source", tmp_path / "a.jsonl")["the source gives other tokens"] == [[17, 17], [299, 299]]
    assert main(["verify", str(store)]) == 1 and "in documents 10-19, 290-299" in capsys.readouterr().out


def test_side_files_are_checked(store, verify):
    overwrite(store / "origins.bin", 4, b"\x09")
    assert verify(store) == {"origins.bin does not match its checksums": [[0, 33]]}
    (store / "origins.bin").unlink()
    assert verify(store) == {"origins.bin is missing": []}


def test_a_cut_store_is_refused(store, capsys):
    with (store / "dset.bin").open("r+b") as file:
        file.truncate(1000)
    assert main(["verify", str(store)]) == 1 and "dset.bin has 1,000" in capsys.readouterr().err


def test_another_tools_store(tmp_path, verify, capsys):
    prefix = write_megatron(tmp_path / "m", [3] * 9)
    overwrite(tmp_path / "m.bin", 6 * 4, b"\xff\xff")
    assert verify(prefix) == {}
    assert verify(prefix, "--tokenizer", "bytes") == {"ids are not from 0 to 256": [[4, 4]]}
    assert (
        main(["verify", str(prefix), "--source", str(tmp_path)]) == 1 and "how it was made" in capsys.readouterr().err
    )


def test_a_fault_deep_in_a_large_index(tmp_path, verify):
    pointers = 2 * np.arange(2**20 + 9)
    pointers[500_000] += 2
    [problem] = verify(write_megatron(tmp_path / "m", np.ones(len(pointers)), pointers))
    assert "sequence 499,999" in problem


def test_a_sample_of_a_source_that_moved_and_changed(store, tmp_path, verify, chunk_bytes):
    chunk_bytes(1000)
    write_jsonl(tmp_path / "renamed.jsonl", [*TEXTS[:-1], "other"])
    found = verify(store, "--source", tmp_path / "renamed.jsonl", "--sample", 20)
    assert found == {"the source gives other tokens": [[299, 299]]} and verify.compared == 20


@pytest.mark.parametrize("name", ["llama", "wordpiece", "sp_bpe"])
def test_long_documents_and_files_of_one_name(tmp_path, trained, verify, short_is_long, name):
    for number in range(3):
        (tmp_path / "in" / str(number)).mkdir(parents=True)
        (tmp_path / "in" / str(number) / "a.txt").write_text(prose(6000, number), "utf-8")
    store = lmdl.encode(tmp_path / "in", tmp_path / "a", tokenizer=trained[name]).path
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    assert verify(store, "--source", moved) == {} and verify.compared == 3
    assert verify(store, "--source", moved, "--sample", 2) == {} and verify.compared == 2


def test_loss_masks_are_compared(tmp_path, trained, verify):
    chat_tokenizer(trained["gpt"]).save_pretrained(tmp_path / "tokenizer")
    rows = write_rows(tmp_path / "c.jsonl", [{"messages": chat("Why?", f"Because {n}.")} for n in range(3)])
    store = lmdl.encode(rows, tmp_path / "c", tokenizer=tmp_path / "tokenizer", messages_key="messages").path
    assert verify(store, "--source", rows) == {}
    overwrite(store / "weights.bin", 2, b"\x01")
    expected = {"weights.bin does not match its checksums": [[0, 2]], "the source gives other tokens": [[0, 0]]}
    assert verify(store, "--source", rows) == expected


def test_merged_and_split_stores_are_compared(store, tmp_path, verify, capsys):
    sources = [tmp_path / "a.jsonl", write_jsonl(tmp_path / "b.jsonl", TEXTS[::-1])]
    other = lmdl.encode(sources[1], tmp_path / "b", tokenizer="bytes")
    merged = lmdl.merge_datasets([store, other], tmp_path / "merged")
    part = lmdl.merge_datasets(merged.split([0.5, 0.5])[0].shuffle(1), tmp_path / "part")
    assert verify(merged.path, "--source", *sources) == {} and verify.compared == 600
    assert verify(part.path, "--source", *sources) == {} and verify.compared == 300
    write_jsonl(sources[1], ["other", *TEXTS[-2::-1]])
    assert verify(merged.path, "--source", *sources) == {"the source gives other tokens": [[300, 300]]}

    unended = lmdl.encode(sources[1], tmp_path / "unended", tokenizer="bytes", append_eod=False)
    cut = lmdl.merge_datasets(other.select([0]).split([0.5, 0.5])[0], tmp_path / "cut")
    for inputs, message in ([store, unended], "how it was made"), ([store, cut], "parts of documents"):
        path = lmdl.merge_datasets(inputs, tmp_path / "refused", overwrite=True).path
        assert main(["verify", str(path), "--source", str(sources[0])]) == 1 and message in capsys.readouterr().err
