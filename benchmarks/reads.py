"""Where each call, store or request has a cost of its own: single items, wide blends and remote rows."""

from collections.abc import Iterator
from functools import partial
from itertools import count, cycle
from pathlib import Path

import numpy as np

import lm_dataloader as lmdl

from .harness import Result
from .loading import BATCH_SIZE, SEQ_LENGTH, SPEED, speed_of
from .loading_peers import endless, megatron_dataset
from .remote import shuffled_rows

SECONDS = 0.2  # For each timed run of items, of which none is read ahead.


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    corpus = lmdl.encode([file for file in corpora if file.suffix == ".jsonl"], scratch / "store", tokenizer="gpt2")
    return [shuffled_rows(scratch), *_items(corpus, scratch), *_blends(corpus, scratch)]


def _items(corpus: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    """Megatron-Core works out position ids for each document only in the rows where we do."""

    def speed(dataset, order: str) -> float:
        size = len(dataset)
        indices = count() if order == "in order" else cycle(np.random.default_rng(0).permutation(size).tolist())
        return speed_of((dataset[i % size] for i in indices), SEQ_LENGTH, SECONDS)

    megatron = partial(megatron_dataset, corpus.path / "dset", SEQ_LENGTH, int(corpus[0][-1]), scratch / "megatron")
    for job, mode in (("packed", "pack"), ("best fit", "fit")):
        ours, theirs = lmdl.LMDataset(corpus, SEQ_LENGTH, mode=mode), megatron(isolate=mode == "fit")
        for order in ("in order", "at random"):
            peers = {"Megatron-Core": speed(theirs, order)}
            yield Result(f"`dataset[i]`, {job}, {order}", SPEED, speed(ours, order), peers)


def _blends(corpus: lmdl.MMapIndexedDataset, scratch: Path) -> Iterator[Result]:
    def speed(dataset: lmdl.LMDataset | lmdl.BlendableDataset) -> float:
        return speed_of(endless(lmdl.Loader(dataset, BATCH_SIZE, format="pair", rank=0, world_size=2)))

    splits = corpus.split([0.01] * 100)
    stores = [lmdl.merge_datasets(part, scratch / f"part{number}") for number, part in enumerate(splits)]
    for job, parts in (("A blend of 100 splits, two ranks", splits), ("A blend of 100 stores, two ranks", stores)):
        blend = lmdl.BlendableDataset([lmdl.LMDataset(part, SEQ_LENGTH) for part in parts], range(1, 101))
        yield Result(job, SPEED, speed(blend), {"one plain store": speed(lmdl.LMDataset(corpus, SEQ_LENGTH))})
