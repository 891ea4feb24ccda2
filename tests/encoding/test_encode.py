"""A store appears whole or not at all, and is never taken for another."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash
from stores import documents_of
from texts import SAMPLE, SAMPLE_FILE, decoded, write_jsonl

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main


@pytest.mark.parametrize("size", [257, 70_000])
def test_megatron_opens_what_we_write(tmp_path, monkeypatch, size):
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    monkeypatch.setattr("lm_dataloader.store.writer.MAX_SEQUENCE", 150)
    monkeypatch.setattr("lm_dataloader.store.writer._INDEX_STEP", 5)
    store = lmdl.encode(SAMPLE_FILE, tmp_path / "a.lmd", tokenizer="bytes", tokenizer_vocab_size=size)
    theirs = megatron.IndexedDataset(str(tmp_path / "a.lmd" / "dset"))
    edges = theirs.document_indices
    assert len(theirs) > len(SAMPLE)
    want = [[*text.encode(), 256] for text in SAMPLE]
    assert [np.concatenate(theirs[edges[n] : edges[n + 1]]).tolist() for n in range(len(SAMPLE))] == want
    assert documents_of(store) == want


def test_checksums_cover_each_piece_of_each_file(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_dataloader.store.meta.CHECKSUM_BYTES", 64)
    store = lmdl.encode(SAMPLE_FILE, tmp_path / "a", tokenizer="bytes")
    for name in ("dset.bin", "dset.idx", "origins.bin"):
        data = (store.path / name).read_bytes()
        assert store.meta.checksums[name] == [
            xxhash.xxh3_64_hexdigest(data[at : at + 64]) for at in range(0, len(data), 64)
        ]


def test_the_same_job_returns_the_store_that_is_there(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", SAMPLE)
    written = (lmdl.encode(source, tmp_path / "a", tokenizer="bytes").path / "dset.bin").stat()
    for again in (source, shutil.copy(source, tmp_path / "copy.jsonl"), iter(SAMPLE)):
        store = lmdl.encode(again, tmp_path / "a.lmd", tokenizer="bytes", workers=1)
        assert (store.path / "dset.bin").stat().st_mtime_ns == written.st_mtime_ns
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl", "a.lmd", "copy.jsonl"]


def test_any_change_is_refused(tmp_path, trained):
    tokenizer = shutil.copytree(trained["gpt"], tmp_path / "tokenizer")
    source = write_jsonl(tmp_path / "a.jsonl", SAMPLE)
    before = documents_of(lmdl.encode(source, tmp_path / "a", tokenizer=tokenizer))

    def refused(source, **options):
        with pytest.raises(lmdl.DataError, match=r"exists, and was made with .*overwrite"):
            lmdl.encode(source, tmp_path / "a", tokenizer=tokenizer, **options)

    refused(source, append_eod=False)
    refused(iter(SAMPLE[:-1]))
    refused(iter([*SAMPLE, "more"]))
    definition = (tokenizer / "tokenizer.json").read_text("utf-8")
    (tokenizer / "tokenizer.json").write_text(
        json.dumps(json.loads(definition) | {"normalizer": {"type": "Lowercase"}})
    )
    refused(source)
    (tokenizer / "tokenizer.json").write_text(definition, "utf-8")
    times = source.stat()
    source.write_bytes(source.read_bytes().replace(b"garlic", b"onions"))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    refused(source)
    assert documents_of(lmdl.open_corpus(tmp_path / "a")) == before
    assert documents_of(lmdl.encode(source, tmp_path / "a", tokenizer=tokenizer, overwrite=True)) != before


def test_a_store_survives_a_failed_replacement(tmp_path):
    lmdl.encode(iter(SAMPLE), tmp_path / "a", tokenizer="bytes")
    with pytest.raises(lmdl.DataError):
        lmdl.encode(iter(["new", 7]), tmp_path / "a", tokenizer="bytes", overwrite=True)
    assert decoded(lmdl.open_corpus(tmp_path / "a")) == SAMPLE
    killed = "import os, sys, lm_dataloader as l; l.encode((os._exit(9) if n else 'a' for n in (0, 1)), sys.argv[1], "
    killed += "tokenizer='bytes', overwrite=True)"
    assert subprocess.run([sys.executable, "-c", killed, tmp_path / "a"]).returncode == 9
    assert (tmp_path / ".a.lmd.partial").exists()
    assert decoded(lmdl.open_corpus(tmp_path / "a")) == SAMPLE
    (tmp_path / "a.lmd").rename(tmp_path / ".a.lmd.old")  # As if killed between the two renames.
    assert decoded(lmdl.encode(iter(SAMPLE), tmp_path / "a", tokenizer="bytes")) == SAMPLE
    assert os.listdir(tmp_path) == ["a.lmd"]


def test_overwrite_never_deletes_what_is_not_a_store(tmp_path):
    (tmp_path / "a.lmd").mkdir()
    (tmp_path / "a.lmd" / "thesis.tex").write_text("mine")
    with pytest.raises(lmdl.DataError, match="not a store"):
        lmdl.encode(SAMPLE_FILE, tmp_path / "a", tokenizer="bytes", overwrite=True)
    assert (tmp_path / "a.lmd" / "thesis.tex").read_text() == "mine"


def test_many_callers_share_one_store(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda _: lmdl.encode(SAMPLE_FILE, tmp_path / "a", tokenizer="bytes"), range(4)))
    assert [decoded(store) for store in stores] == [SAMPLE] * 4


def test_commands(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("one\n\ntwo\n\n\n\nthree")
    out = str(tmp_path / "a.lmd")
    assert main(["encode", str(tmp_path / "a.txt"), "-o", out, "--tokenizer", "bytes", "--split-on", r"\n\n"]) == 0
    summary = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"documents 3", "tokens 14 (uint16)", "engine bytes", "empty documents skipped 1"} <= set(summary)
    assert main(["info", out, "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["documents"], info["tokens"], info["tokenizer"]["eod_token"]) == (3, 14, 256)


@pytest.mark.skipif(os.name == "nt", reason="no such file name on Windows")
def test_an_error_is_one_line_of_text(tmp_path, capsys):
    (source := tmp_path / "a\x1b[2J.jsonl").write_text('{"text": "a"}\n{oops\n')
    assert main(["encode", str(source), "-o", str(tmp_path / "a"), "--tokenizer", "bytes"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert r"a\x1b[2J.jsonl, line 2: the row is not valid JSON" in line


def test_progress_shows_bytes_and_tokens(tmp_path, capsys):
    lmdl.encode(SAMPLE_FILE, tmp_path / "a", tokenizer="bytes", progress=True)
    shown = capsys.readouterr().err
    assert "100%" in shown and "tokens/s" in shown


def test_help_imports_nothing_heavy():
    script = "import sys, lm_dataloader.cli.main; assert not {'numpy', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
