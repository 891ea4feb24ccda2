"""From a store to batches: steady speed beside the peers, and the time to start at scale."""

import os
import shutil
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

import lm_dataloader as lmdl

from . import loading_peers as peers
from .harness import Result, best_of
from .loading_peers import endless
from .stores import sparse_store

BATCH_SIZE, SEQ_LENGTH = 32, 2048
SPEED = "million tokens/s"
SECONDS = 0.7  # For each timed run; long enough that reading ahead cannot hide the work.


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    corpus = lmdl.encode([file for file in corpora if file.suffix == ".jsonl"], scratch / "store", tokenizer="gpt2")
    return [
        *_pairs(corpus, scratch),
        *_against_megatron(corpus, scratch),
        *_merging(corpus, scratch),
        *_at_scale(scratch),
    ]


def speed_of(batches: Iterator, tokens: int = BATCH_SIZE * SEQ_LENGTH, seconds: float = SECONDS) -> float:
    next(batches)
    deadline = time.perf_counter() + seconds
    repeats = next(n for n, _ in enumerate(batches, 1) if time.perf_counter() > deadline)
    return repeats * tokens / best_of(lambda: deque(islice(batches, repeats), 0)) / 1e6


def _pairs(corpus: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    tokens = np.asarray(np.memmap(corpus.path / "dset.bin", corpus.dtype, "r"))
    for rows, length in ((BATCH_SIZE, SEQ_LENGTH), (1, 128), (64, 32768)):
        others = {
            "LitData": peers.litdata(tokens, rows, length, scratch / f"litdata{length}"),
            "datasets": peers.hugging_face(tokens, rows, length, scratch / f"datasets{length}"),
            "nanoGPT": peers.nanogpt(tokens, rows, length),
        }
        ours = speed_of(endless(lmdl.Loader(lmdl.LMDataset(corpus, length), rows, format="pair")), rows * length)
        figures = {name: speed_of(batches, rows * length) for name, batches in others.items()}
        yield Result(f"Shuffled {rows} × {length:,} batches, `pair`", SPEED, ours, figures)


def _against_megatron(corpus: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    """Megatron-Core works out position ids for each document only in the rows where we do."""

    batches = {}
    for isolate in (False, True):
        theirs = peers.megatron_dataset(
            corpus.path / "dset", SEQ_LENGTH, int(corpus[0][-1]), scratch / "megatron", isolate
        )
        batches[isolate] = {"Megatron-Core": speed_of(endless(DataLoader(theirs, BATCH_SIZE)))}
    packed, fitted = (lmdl.LMDataset(corpus, SEQ_LENGTH, mode=mode) for mode in ("pack", "fit"))
    for job, source in (
        ("With position ids, `megatron`", lmdl.Loader(packed, BATCH_SIZE, format="megatron", isolate_documents=True)),
        ("Best-fit batches, `megatron`", lmdl.Loader(fitted, BATCH_SIZE, format="megatron")),
        ("Best-fit batches, `hf`", lmdl.Loader(fitted, BATCH_SIZE)),
        ("Best-fit rows in a plain DataLoader", DataLoader(fitted, BATCH_SIZE, shuffle=True)),
    ):
        yield Result(job, SPEED, speed_of(endless(source)), batches[True])
    plain = speed_of(endless(DataLoader(packed, BATCH_SIZE, shuffle=True)))
    yield Result("Packed rows in a plain DataLoader", SPEED, plain, batches[False])


def _merging(corpus: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    megabytes = corpus.num_tokens * corpus.dtype.itemsize / 1e6
    merging = best_of(lambda: lmdl.merge_datasets([corpus] * 4, scratch / "merged", overwrite=True))
    copying = best_of(lambda: _copy_to_disk([corpus.path / "dset.bin"] * 4, scratch / "copied.bin"))
    yield Result("Merge four stores", "MB/s", 4 * megabytes / merging, {"copy and fsync": 4 * megabytes / copying})


def _copy_to_disk(sources: list[Path], target: Path) -> None:
    with target.open("wb") as output:
        for source in sources:
            with source.open("rb") as file:
                shutil.copyfileobj(file, output, 2**22)
        output.flush()
        os.fsync(output.fileno())


def _at_scale(scratch: Path) -> Iterator[Result]:
    huge, seeds = sparse_store(scratch / "huge", 30_000_000), count()

    def loader(corpus: lmdl.Corpus | Path, seed: int) -> lmdl.Loader:
        return lmdl.Loader(lmdl.LMDataset(corpus, SEQ_LENGTH, seed=seed), BATCH_SIZE)

    # A new seed each time, so that no run finds its rows in memory.
    ours = best_of(lambda: next(iter(loader(huge, next(seeds)))))
    megatron = partial(peers.megatron_dataset, huge, SEQ_LENGTH, 1, scratch / "index", isolate=False)
    theirs = best_of(lambda: next(iter(DataLoader(megatron(), BATCH_SIZE))), 1)  # Once: it keeps its index.
    written = sum(path.stat().st_size for path in (scratch / "index").iterdir()) / 1e6
    note = f"We write no file; Megatron-Core writes {written:,.0f} MB"
    yield Result("Open 30 million documents and get a batch", "s", ours, {"Megatron-Core": theirs}, note)

    for parts in ([0.98, 0.01, 0.01], [0.5, 0.5]):
        seconds = best_of(lambda parts=parts: next(iter(loader(lmdl.open_corpus(huge).split(parts)[0], next(seeds)))))
        yield Result(f"First batch of a {parts} split of 30 million documents, again", "s", seconds)

    def resume() -> None:
        resumed = loader(huge, 0)
        resumed.load_state_dict(state)
        next(iter(resumed))

    deep = loader(huge, 0)
    deep.set_epoch(10_000_000 // len(deep) + 1)
    state = deep.state_dict()
    yield Result(f"Open that store, resume at step {deep.step:,} and get a batch", "s", best_of(resume))

    large = sparse_store(scratch / "large", 10_000_000)
    seconds, fitted = best_of(lambda: lmdl.LMDataset(large, 4096, mode="fit")), lmdl.LMDataset(large, 4096, mode="fit")
    note = f"{fitted.padding_tokens / (len(fitted) * 4097):.4%} padding"
    yield Result("Best fit from the cache, 10 million log-normal documents, rows of 4,096", "s", seconds, note=note)
