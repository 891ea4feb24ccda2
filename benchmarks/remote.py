"""Training and encoding from servers on the loopback address. Each server is a process that shares our cores."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

import lm_dataloader as lmdl
from lm_dataloader.storage.remote.client import CONNECTIONS
from tests import servers

from .harness import Result, best_of
from .stores import sparse_store

SEQ_LENGTH, BATCH_SIZE, LATENCY = 2048, 32, 0.03
SPEED = "million tokens/s"


def _serve_files(pipe, root: Path, latency: float) -> None:
    with servers.FileServer(root, latency) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send((server.sent(".bin"), len(server.requests)))
            server.requests.clear()


def _serve_moto(pipe) -> None:
    with servers.s3() as bucket:
        pipe.send(bucket.options["endpoint_url"])
        pipe.recv()


@contextmanager
def _server(serve, *arguments):
    """Yields its URL, and a function for the token bytes and the requests that it has served since the last call."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, *arguments), daemon=True)
    process.start()
    try:
        yield ours.recv(), lambda: ours.send(True) or ours.recv()
    finally:
        process.kill()


def _s3_options(endpoint: str) -> dict:
    return {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": "us-east-1"}}


def _train(job: str, url: str, served, scratch: Path, steps: int, options=None, isolate=False, **settings) -> Result:
    os.environ["LMD_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    served()
    began = time.perf_counter()
    dataset = lmdl.LMDataset(lmdl.open_corpus(url, storage_options=options), SEQ_LENGTH, **settings)
    batches = iter(lmdl.Loader(dataset, BATCH_SIZE, tensors="np", isolate_documents=isolate))
    next(batches)
    first = time.perf_counter() - began
    tokens = sum(batch["input_ids"].size for batch in islice(batches, steps))
    seconds = time.perf_counter() - began
    del batches
    time.sleep(1)  # What was being read ahead counts as fetched.
    fetched, requests = served()
    share = fetched / (tokens * dataset.corpus.dtype.itemsize)
    note = f"first batch in {first:.2f} s; fetched {share:.2f}× the token bytes used, in {requests:,} requests"
    return Result(job, SPEED, tokens / seconds / 1e6, note=note)


def _fsspec_rows(url: str, tokens: int, connections: int | None = None) -> float:
    """The same reads with no checks and no loader, by fsspec's own concurrent call."""
    import aiohttp
    import fsspec

    async def get_client(**options) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=connections), **options)

    fs = fsspec.filesystem("http", **({"get_client": get_client} if connections else {}))
    starts = (2 * np.random.default_rng(0).integers(0, tokens - SEQ_LENGTH - 1, 8192)).tolist()
    ends = [start + 2 * (SEQ_LENGTH + 1) for start in starts]
    seconds = best_of(lambda: fs.cat_ranges([url] * len(starts), starts, ends), 1)
    return len(starts) * SEQ_LENGTH / seconds / 1e6


def shuffled_rows(scratch: Path) -> Result:
    """Beside fsspec as it comes, with aiohttp's 100 connections, and with as many as we have."""
    sparse_store(scratch / "huge", 30_000_000)
    with _server(_serve_files, scratch, LATENCY) as (base, served):
        job = "Fully shuffled rows of 30 million documents, HTTP at 30 ms"
        result = _train(job, f"{base}/huge.idx", served, scratch, 700)
        result.peers["fsspec's cat_ranges"] = _fsspec_rows(f"{base}/huge.bin", 10**10)
        result.peers[f"with {CONNECTIONS} connections"] = _fsspec_rows(f"{base}/huge.bin", 10**10, CONNECTIONS)
    return result


def _training(store: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    sparse_store(scratch / "bucket" / "huge", 30_000_000)
    with _server(_serve_files, scratch, LATENCY) as (base, served):
        huge = f"{base}/bucket/huge.idx"
        # The file server answers S3's requests for one object, which moto does far too slowly to measure a client.
        job = "Fully shuffled rows of 30 million documents, the S3 client at 30 ms"
        yield _train(job, "s3://bucket/huge.idx", served, scratch, 700, _s3_options(base))
        yield _train("The same over HTTP, documents isolated", huge, served, scratch, 700, isolate=True)
        url, steps = f"{base}/bucket/web.lmd", store.num_tokens // (SEQ_LENGTH * BATCH_SIZE) - 1
        yield _train('One pass with `shuffle="block"`, HTTP at 30 ms', url, served, scratch, steps, shuffle="block")


def _encoding(corpus: Path, scratch: Path) -> Iterator[Result]:
    def speed(source: str | Path, endpoint: str | None = None) -> float:
        options = {"storage_options": endpoint and _s3_options(endpoint), "tokenizer": "gpt2", "overwrite": True}
        return corpus.stat().st_size / 1e6 / best_of(lambda: lmdl.encode(source, scratch / "out", **options))

    local = {"local file": speed(corpus)}
    (scratch / "bucket" / "raw.jsonl").symlink_to(corpus.absolute())
    with _server(_serve_files, scratch, 0) as (base, _):
        yield Result("Encode through the S3 client, file server", "MB/s", speed("s3://bucket/raw.jsonl", base), local)
    with _server(_serve_moto) as (base, _):
        bucket = servers.s3_bucket(base)
        bucket.fs.put_file(str(corpus), "bucket/raw.jsonl")
        yield Result("Encode from moto's S3", "MB/s", speed("s3://bucket/raw.jsonl", base), local)


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    files = [file for file in corpora if file.suffix == ".jsonl"]
    store = lmdl.encode(files, scratch / "bucket" / "web", tokenizer="gpt2")
    return [*_training(store, scratch), *_encoding(max(files, key=lambda file: file.stat().st_size), scratch)]
