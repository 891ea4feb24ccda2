"""One bound over the whole cache."""

import gc
import gzip
import json
import subprocess
import sys

import pytest
from servers import FileServer
from texts import decoded, prose

import lm_dataloader as lmdl
from lm_dataloader.storage.cache import Cache
from lm_dataloader.store.writer import StoreWriter

TEXTS = [prose(60, seed) for seed in range(300)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, chunk_bytes):
    chunk_bytes(5000)
    monkeypatch.setenv("LMD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def allow_stores(tmp_path, monkeypatch):
    """Bounds the cache at some number of stores of TEXTS, and gives that in bytes."""
    one = size_of(lmdl.encode(iter(TEXTS), tmp_path / "one", tokenizer="bytes").path)
    return lambda count: monkeypatch.setenv("LMD_CACHE_GB", str(count * one / 1e9)) or count * one


def open_compressed(tmp_path, name):
    if not (path := tmp_path / f"{name}.jsonl.gz").exists():
        path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()))
    return lmdl.open_corpus(path, tokenizer="bytes")


def test_compressed_input_says_first_that_it_writes_and_keeps_to_the_bound(
    tmp_path, cache, allow_stores, monkeypatch, caplog
):
    bound, append = allow_stores(0.5), StoreWriter.append

    def watched(*arguments):
        assert "will be tokenized now" in caplog.text and size_of(cache) <= bound
        append(*arguments)

    with monkeypatch.context() as patch, pytest.raises(lmdl.DataError, match=r"LMD_CACHE_GB.*LMStream"):
        patch.setattr(StoreWriter, "append", watched)
        open_compressed(tmp_path, "a")
    allow_stores(1.5)
    assert decoded(open_compressed(tmp_path, "a")) == TEXTS


def test_the_least_recently_used_goes_and_what_is_in_use_stays(tmp_path, cache, allow_stores):
    bound = allow_stores(3.5)
    held = open_compressed(tmp_path, "held").select(range(10))
    paths = {name: open_compressed(tmp_path, name).path for name in "aba"}
    gc.collect()
    open_compressed(tmp_path, "c")
    assert paths["a"].exists() and not paths["b"].exists() and size_of(cache) <= bound
    gc.collect()
    allow_stores(2.5)
    with FileServer(tmp_path) as server:
        assert decoded(lmdl.open_corpus(f"{server.url}/one.lmd", download=True)) == TEXTS
    assert len(list(cache.glob("raw/*"))) == 1 and decoded(held) == TEXTS[:10]


def test_an_unfinished_upload_is_counted_and_never_evicted(tmp_path, cache, allow_stores, bucket, monkeypatch):
    allow_stores(1.5)
    evicted = open_compressed(tmp_path, "a").path
    gc.collect()
    arguments = {"out_file": f"{bucket.url}/a.lmd", "storage_options": bucket.options}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lm_dataloader.storage.remote.publish.BucketFolder.publish", lambda *arguments: 1 / 0)
        lmdl.merge_datasets(tmp_path / "one.lmd", **arguments)
    assert not evicted.exists()
    with pytest.raises(lmdl.DataError, match="unfinished work in"):
        open_compressed(tmp_path, "a")
    monkeypatch.setattr(StoreWriter, "append", None)
    assert decoded(lmdl.merge_datasets(tmp_path / "one.lmd", **arguments)) == TEXTS


def test_a_scratch_folder_ends_with_its_pin_or_its_process(cache):
    script = "import os; from lm_dataloader.storage.cache import Cache; pin = Cache().scratch(); os._exit(0)"
    first = Cache().scratch()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(cache.glob("scratch/*"))) == 2
    second = Cache().scratch()
    assert set(cache.glob("scratch/*")) == {first.path, second.path}
    del first, second
    assert not list(cache.glob("scratch/*"))
