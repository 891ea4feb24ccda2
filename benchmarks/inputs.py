"""`encode` on every format and on inputs of awkward shapes, and loading from a cold disk."""

import bz2
import csv
import gc
import gzip
import json
import lzma
import os
import shutil
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

import lm_dataloader as lmdl
from lm_dataloader.storage.compression import zstd

from .harness import Result, best_of


def inputs(texts: list[str], folder: Path) -> Iterator[tuple[str, Path, dict]]:
    """The same text in every form: a name, the path, and the options that read it."""
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    whole = "".join(texts)

    def saved(name: str, data: bytes) -> Path:
        (folder / name).write_bytes(data)
        return folder / name

    def cut(size: int) -> Iterator[str]:
        return (whole[start : start + size] for start in range(0, len(whole), size))

    yield "JSON Lines", saved("a.jsonl", lines), {}
    yield "JSON Lines, zstd", saved("a.jsonl.zst", zstd.compress(lines)), {}
    yield "JSON Lines, gzip", saved("a.jsonl.gz", gzip.compress(lines, 6)), {}
    yield "JSON Lines, xz", saved("a.jsonl.xz", lzma.compress(lines, preset=1)), {}
    yield "JSON Lines, bzip2", saved("a.jsonl.bz2", bz2.compress(lines)), {}
    yield "A JSON array", saved("a.json", json.dumps(rows, indent=1).encode()), {}
    pq.write_table(table := pa.Table.from_pylist(rows), folder / "a.parquet")
    yield "Parquet", folder / "a.parquet", {}
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 1000)
    yield "Arrow", folder / "a.arrow", {}
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    yield "CSV", folder / "a.csv", {}
    yield "One text", saved("a.txt", whole.encode()), {}
    yield "Text, a document a line", folder / "a.txt", {"split_on": "line"}
    for name, size in (("20 bytes", 20), ("20 MB", 20 * 10**6)):
        data = "".join(f'{{"text": {json.dumps(text)}}}\n' for text in cut(size)).encode()
        yield f"JSON Lines, documents of {name}", saved("sized.jsonl", data), {}
    (folder / "tiny").mkdir()
    for number, text in enumerate(cut(len(whole) // 50_000 + 1)):
        saved(f"tiny/{number}.txt", text.encode())
    yield "50,000 text files", folder / "tiny", {}


def cold_speed(paths: list[Path], batches: int | None) -> float:
    """Millions of tokens a second, from stores that nothing else has open: mapped pages would stay in the cache."""
    gc.collect()
    for path in paths:
        with (path / "dset.bin").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    loader, start = lmdl.Loader(lmdl.LMDataset(paths, 2048), 32, format="pair", tensors="np"), time.perf_counter()
    return sum(inputs.size for inputs, _ in islice(loader, batches)) / (time.perf_counter() - start) / 1e6


def cold_loading(store: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    """So few rows of so many tokens that almost none shares a page with another."""
    whole = lmdl.merge_datasets([store] * (4 * 10**9 // (2 * store.num_tokens)), scratch / "large")
    shards = [
        lmdl.merge_datasets(part, scratch / f"{n}")
        for n, part in enumerate(whole.split([1 / 400] * 400, shuffle=False))
    ]
    layouts = {"one store": [whole.path], "400 stores": [shard.path for shard in shards]}
    del whole, shards
    for name, paths in layouts.items():
        job = f"Shuffled batches from 4 GB in {name}, none of it in the page cache"
        yield Result(job, "M tokens/s", cold_speed(paths, 1000))


def beyond_memory(store: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    """A whole epoch, so that the page cache fills and has to let go."""
    size = psutil.virtual_memory().total * 5 // 4
    if shutil.disk_usage(scratch).free > 1.2 * size:
        path = lmdl.merge_datasets([store] * (size // (2 * store.num_tokens)), scratch / "huge").path
        job = f"A shuffled epoch of {(path / 'dset.bin').stat().st_size / 1e9:,.0f} GB, which is more than the memory"
        yield Result(job, "M tokens/s", cold_speed([path], None))


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    gpt2 = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    texts = []
    for corpus in (file for file in corpora if file.suffix == ".jsonl"):
        with corpus.open("rb") as lines:
            texts += [json.loads(line)["text"] for line in islice(lines, 0, None, 2)]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    results = []
    for name, path, options in inputs(texts, scratch):

        def encode(path: Path = path, options: dict = options) -> None:
            lmdl.encode(path, scratch / "out", tokenizer=gpt2, eod_token=50_256, overwrite=True, **options)

        results.append(Result(f"Encode {megabytes:,.0f} MB of text: {name}", "MB/s", megabytes / best_of(encode, 2)))
    store = lmdl.open_corpus(scratch / "out")
    return [*results, *cold_loading(store, scratch), *beyond_memory(store, scratch)]
