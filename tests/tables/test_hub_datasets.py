"""Hub names, against a mock Hub, and two whole programs written for `datasets`."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from servers import FileServer, Hub
from texts import prose
from transformers import AutoTokenizer

from lm_dataloader import DataError, load_dataset
from lm_dataloader.storage.compression import zstd

SIZES = {"train": 70, "validation": 9, "test": 5}


def pairs(split):
    return [
        {"sentence1": prose(9, n), "sentence2": f"{split} {prose(7, -n)}", "label": n % 2, "idx": n}
        for n in range(SIZES[split])
    ]


class NamedHub(Hub):
    """Also answers for the bare name `glue`, with a redirect."""

    async def handle(self, request):
        if request.path == "/api/datasets/glue":
            return web.Response(status=307, headers={"Location": "/api/datasets/org/data"})
        return await super().handle(request)


@pytest.fixture
def mock_hub(tmp_path):
    label = {"label": {"_type": "ClassLabel", "names": ["not_equivalent", "equivalent"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": label}})}
    for config in ("cola", "mrpc"):
        (folder := tmp_path / "repo" / config).mkdir(parents=True)
        for split in SIZES:
            table = pa.Table.from_pylist(pairs(split) if config == "mrpc" else [{"other": 1}], metadata=metadata)
            pq.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    with FileServer(tmp_path / "repo") as cdn, NamedHub(cdn) as hub:
        hub.card["configs"] = [
            {"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}-*"} for s in SIZES]}
            for name in ("cola", "mrpc")
        ]
        yield hub


@pytest.fixture
def bert(trained, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(trained["wordpiece"], pad_token="[PAD]", model_max_length=512)
    tokenizer.save_pretrained(tmp_path / "bert")
    return str(tmp_path / "bert")


def run(program, folder, endpoint, **variables):
    """In a process of its own, since `huggingface_hub` reads its endpoint once."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | variables
    env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "hf"), "HF_TOKEN": Hub.TOKEN, "HF_HUB_DISABLE_XET": "1"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run([sys.executable, "-c", program], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_names_resolve_for_tables_and_streams_and_then_offline(mock_hub, tmp_path):
    program = f"""
import pytest
from lm_dataloader import DataError, load_dataset
table = load_dataset("glue", "mrpc", split="validation")
assert list(table) == {pairs("validation")}
assert table.features["label"].int2str(1) == "equivalent"
assert (table.features["label"].str2int("equivalent"), table.features["label"].num_classes) == (1, 2)
"""
    online = f"""
assert list(load_dataset("glue", "mrpc", streaming=True)["test"]) == {pairs("test")}
assert load_dataset("org/data", data_files="cola/test*", split="train")[:] == {{"other": [1]}}
with pytest.raises(DataError, match="'cola', 'mrpc'"):
    load_dataset("glue")
with pytest.raises(DataError, match="Hub did not give it"):
    load_dataset("org/missing")
"""
    run(program + online, tmp_path, mock_hub.url)
    assert not mock_hub.cdn.sent("train-00000-of-00001.parquet")
    assert [path.parent.name for path in (tmp_path / "hf").rglob("test-*.parquet")] == ["cola"]
    run(program, tmp_path, mock_hub.url, HF_HUB_OFFLINE="1")


def write_names(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))


def test_folders_divide_into_splits_by_name(tmp_path, caplog):
    write_names(
        tmp_path, "a/train.jsonl", "a/dev_1.jsonl", "a/notes.jsonl", "b/test/contest.jsonl", "c/train_test.jsonl"
    )
    names = {split: table["name"] for split, table in load_dataset(tmp_path / "a").items()}
    assert names == {"train": ["a/train.jsonl"], "validation": ["a/dev_1.jsonl"]}
    assert "notes.jsonl" in caplog.text
    assert list(load_dataset("json", data_dir=str(tmp_path / "b"))) == ["test"]
    with pytest.raises(DataError, match="Choose with data_files"):
        load_dataset(tmp_path / "c")


def test_a_folder_is_read_through_its_links_and_in_the_format_asked_for(tmp_path):
    write_names(tmp_path, "in [1]/a/1.jsonl", "in [1]/notes.txt", "elsewhere/2.jsonl")
    (folder := tmp_path / "in [1]").joinpath("b").symlink_to(tmp_path / "elsewhere")
    for options in ({}, {"data_files": "*/*.jsonl"}):
        assert load_dataset(folder, split="train", **options)["name"] == ["in [1]/a/1.jsonl", "elsewhere/2.jsonl"]
    assert load_dataset("text", data_dir=folder, split="train")["text"] == [(folder / "notes.txt").read_text()]


def test_files_given_in_no_order_are_sorted(tmp_path):
    write_names(tmp_path, *(names := [f"{number:02}.jsonl" for number in range(20)]))
    backwards = [tmp_path / name for name in reversed(names)]
    for files, expected in ((set(map(str, backwards)), names), (iter(backwards), names), (backwards, names[::-1])):
        assert load_dataset("json", data_files=files, split="train")["name"] == expected


@pytest.mark.parametrize("streaming", [False, True])
def test_a_folder_in_a_bucket_divides_as_a_local_one(bucket, tmp_path, streaming):
    write_names(tmp_path, "one/a.jsonl", "one/b.jsonl", "two/train.jsonl", "two/test.jsonl")
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: fit, path: one/b*}\n---\n# Data\n"
    (tmp_path / "README.md").write_text(card)
    bucket.fs.put(f"{tmp_path}/", bucket.url, recursive=True)

    def names(*arguments, **options):
        splits = load_dataset(*arguments, streaming=streaming, storage_options=bucket.options, **options)
        return {split: [row["name"] for row in rows] for split, rows in splits.items()}

    for root in (str(tmp_path), bucket.url):
        assert names(root) == {"fit": ["one/b.jsonl"]}
        assert names(root, data_dir="one", data_files="a.*") == {"train": ["one/a.jsonl"]}
        assert names("json", data_dir=f"{root}/two/") == {"train": ["two/train.jsonl"], "test": ["two/test.jsonl"]}


def test_a_signed_url_is_not_shown_or_taken_for_a_name(tmp_path):
    write_names(tmp_path, "a.jsonl")
    with FileServer(tmp_path) as server:
        server.query = "signature=secret"
        assert load_dataset(f"{server.url}?{server.query}", data_files="a.jsonl")["train"]["name"] == ["a.jsonl"]
        with pytest.raises(DataError, match="data_files") as error:
            load_dataset(f"{server.url}/a.jsonl?{server.query}")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("options", [{}, {"delimiter": "\t"}, {"sep": "\t", "quoting": 3}])
def test_the_original_layout_of_mrpc(tmp_path, options, streaming):
    names = ["Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"]
    rows = [
        [1, 702876, 702977, '"All of it, quoted."', "One, with commas, too."],
        [0, 2108705, 2108831, '"It opens a quote and never closes it.', 'She said "no", then left.'],
        [1, 1330381, 1330521, '"Yes," he said, "it is."', 'It ends in a quote."'],
    ]
    path = tmp_path / "msr_paraphrase_train.txt"
    path.write_bytes("".join("\t".join(map(str, row)) + "\r\n" for row in [names, *rows]).encode("utf-8-sig"))
    data = load_dataset("csv", data_files=path, split="train", streaming=streaming, **options)
    assert list(data) == [dict(zip(names, row, strict=True)) for row in rows]


def test_a_program_that_prepares_sentence_pairs(mock_hub, bert, tmp_path):
    program = f"""
from pathlib import Path
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoTokenizer
from lm_dataloader import load_dataset

dataset = load_dataset("glue", "mrpc")
print(dataset)
assert dataset["train"]["sentence1"] == {[row["sentence1"] for row in pairs("train")]}
tokenizer = AutoTokenizer.from_pretrained({bert!r})

def encode(example):
    return tokenizer(example["sentence1"], example["sentence2"], truncation=True, padding="max_length")

train_dataset = dataset["train"].map(encode, batched=True)
train_dataset = train_dataset.map(lambda examples: {{"labels": examples["label"]}}, batched=True)
accelerator = Accelerator(cpu=True)
dataloader = accelerator.prepare(DataLoader(train_dataset, batch_size=32, shuffle=True))
accelerator.save_state(Path("checkpoint"))
accelerator.load_state(Path("checkpoint"))

seen = []
for batch in dataloader:
    assert [[int(id) for id in row] for row in zip(*batch["input_ids"])] == encode(batch)["input_ids"]
    assert len(batch["input_ids"]) == 512 and (batch["labels"] == batch["idx"] % 2).all()
    seen += batch["idx"].tolist()
assert sorted(seen) == list(range(70)) != seen
"""
    printed = run(program, tmp_path, mock_hub.url)
    features = "        features: ['sentence1', 'sentence2', 'label', 'idx'],"
    splits = "".join(f"    {s}: Dataset({{\n{features}\n        num_rows: {n}\n    }})\n" for s, n in SIZES.items())
    assert printed == f"DatasetDict({{\n{splits}}})\n"


def test_a_program_that_maps_and_streams_a_compressed_download(bert, tmp_path, chunk_bytes):
    rows = [{"meta": {"pmid": n, "language": "eng"}, "text": prose(30, n)} for n in range(2500)]
    (tmp_path / "abstracts.jsonl.zst").write_bytes(zstd.compress("\n".join(map(json.dumps, rows)).encode()))
    chunk_bytes(50_000)
    with FileServer(tmp_path) as server:
        data_files = f"{server.url}/abstracts.jsonl.zst"
        large_dataset = load_dataset("json", data_files=data_files, split="train")
        assert large_dataset.dataset_size > sum(len(row["text"]) for row in rows)
        slices = [large_dataset[idx : idx + 1000] for idx in range(0, len(large_dataset), 1000)]
        assert [meta for part in slices for meta in part["meta"]] == [row["meta"] for row in rows]

        streamed = load_dataset("json", data_files=data_files, split="train", streaming=True)
        assert next(iter(streamed)) == rows[0]
        assert type(streamed).__name__ == "IterableDataset"
        tokenizer = AutoTokenizer.from_pretrained(bert)
        tokenized = streamed.map(lambda x: tokenizer(x["text"]))
        assert next(iter(tokenized)) == rows[0] | dict(tokenizer(rows[0]["text"]))
        assert list(streamed.take(5)) == rows[:5]
        assert list(streamed.skip(1000)) == rows[1000:]
        assert list(streamed.take(1000)) == rows[:1000]
