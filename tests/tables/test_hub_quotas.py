"""How many calls the Hub gets, against a mock that pages, limits and signs as the Hub does."""

import json
import time

import numpy as np
import pytest
from servers import FileServer, Hub
from stores import documents_of, numbered, write_store
from test_hub_datasets import run

import lm_dataloader as lmdl
from lm_dataloader.storage.remote.files import list_files, look_up, read_ranges

ROOT = "hf://datasets/org/data"


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repo").mkdir()
    with FileServer(tmp_path / "repo") as cdn, Hub(cdn) as hub:
        yield hub


def fill(hub, count, folders=1):
    names = sorted(f"data/{number % folders}/{number:04}.jsonl" for number in range(count))
    for name in names:
        (hub.root / name).parent.mkdir(parents=True, exist_ok=True)
        (hub.root / name).write_text(json.dumps({"text": name}) + "\n")
    return names


def test_datasets_reads_the_mock_as_we_do(hub, tmp_path):
    names, hub.page_size = fill(hub, 12, folders=2), 5
    program = f"""
import datasets, huggingface_hub, lm_dataloader
assert len(huggingface_hub.dataset_info("org/data").siblings) == 3
assert huggingface_hub.list_repo_files("org/data", repo_type="dataset") == {names}
for library in (datasets, lm_dataloader):
    for streaming in (False, True):
        rows = library.load_dataset("org/data", split="train", streaming=streaming)
        assert [row["text"] for row in rows] == {names}
"""
    run(program, tmp_path, hub.url)


@pytest.mark.parametrize("folders", [1, 200])
def test_a_stream_of_a_thousand_files_starts_after_few_calls(hub, tmp_path, folders):
    names = fill(hub, 1000, folders)
    program = f"""
from lm_dataloader import load_dataset
assert next(iter(load_dataset("org/data", split="train", streaming=True)))["text"] == {names[0]!r}
"""
    run(program, tmp_path, hub.url)
    assert hub.calls["api"] == 3 and hub.calls["resolvers"] <= 10


@pytest.mark.parametrize("source", ["", "data", "data/*/*.jsonl", "**/*.jsonl", None])
def test_a_folder_glob_or_list_of_a_thousand_files_takes_few_calls(hub, tmp_path, source):
    names = fill(hub, 1000, folders=2)
    urls = [f"{ROOT}/{name}" for name in names] if source is None else f"{ROOT}/{source}"
    store = lmdl.encode(urls, tmp_path / "out", tokenizer="bytes", append_eod=False, storage_options=hub.options)
    assert [bytes(document).decode() for document in documents_of(store)] == names
    assert hub.calls["api"] <= 4 and hub.calls["resolvers"] == 1000 and not hub.calls["refused"]
    hub.calls.clear()
    stream = lmdl.LMStream(urls, 16, tokenizer="bytes", storage_options=hub.options)
    next(iter(lmdl.Loader(stream, 1, tensors="np")))
    assert hub.calls["api"] <= 4 and hub.calls["resolvers"] == 0  # The signed URLs still hold.


@pytest.mark.parametrize("kind", ["api", "resolvers"])
def test_a_spent_quota_is_waited_for(hub, kind):
    names = fill(hub, 3)
    hub.page_size, hub.quotas[kind], hub.window = 1, 2, 2
    began = time.monotonic()
    files = list_files(f"{ROOT}/data/0", hub.options)
    assert [json.loads(file.read())["text"] for file in files] == names
    assert time.monotonic() - began > 2 and hub.calls["limited"] == 1


@pytest.mark.parametrize("plain_http", [False, True])
def test_rows_share_one_signed_url_until_it_expires(hub, plain_http):
    data = np.random.default_rng(0).bytes(3_000_000)
    (hub.root / "a b#.bin").write_bytes(data)
    if plain_http:
        login = {"headers": {"Authorization": f"Bearer {hub.TOKEN}"}}
        file = look_up(f"{hub.url}/datasets/org/data/resolve/main/a%20b%23.bin", login)
    else:
        file = look_up(f"{ROOT}@refs/convert/parquet/a b#.bin", hub.options)
    starts = range(5, len(data), 10_000)
    for _ in range(2):
        hub.calls.clear()
        assert read_ranges((file, at, at + 9) for at in starts) == [data[at : at + 9] for at in starts]
        assert hub.calls["resolvers"] == 1
        hub.expire()


def test_a_store_whose_small_files_are_in_git(hub):
    documents = numbered([300, 5, 0, 700, 90])
    write_store(hub.root / "a.lmd", documents)
    hub.in_git = {"a.lmd/meta.json", "a.lmd/dset.idx"}
    assert documents_of(lmdl.open_corpus(f"{ROOT}/a.lmd", storage_options=hub.options)) == documents
    assert not hub.calls["refused"]


def test_a_file_that_is_asked_for_again_is_looked_up_again(hub):
    for text in (b"one", b"other"):
        (hub.root / "a.txt").write_bytes(text)
        assert look_up(f"{ROOT}/a.txt", hub.options).read() == text
        assert list_files(f"{ROOT}/a.txt", hub.options)[0].read() == text


@pytest.mark.parametrize("url, message", [("hf://buckets/org/data/a.jsonl", "storage bucket"), ("hf://x", "org/name")])
def test_what_is_no_repository_is_refused(hub, tmp_path, url, message):
    with pytest.raises(lmdl.DataError, match=message):
        lmdl.encode(url, tmp_path / "out", tokenizer="bytes", storage_options=hub.options)
