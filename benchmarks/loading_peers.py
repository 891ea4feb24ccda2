"""The peers' batches, each with the fastest settings that we found. Every function gives an endless iterator."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch


def endless(batches: Iterable) -> Iterator:
    while True:
        yield from batches


def _pair(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))


def nanogpt(tokens: np.ndarray, batch_size: int, seq_length: int) -> Iterator:
    """Its method: random offsets, and a slice for each row. The file stays mapped, which is faster than its own way."""
    while True:
        starts = torch.randint(len(tokens) - seq_length, (batch_size,)).tolist()
        yield tuple(
            torch.stack([torch.from_numpy(tokens[i + shift : i + shift + seq_length].astype(np.int64)) for i in starts])
            for shift in (0, 1)
        )


def hugging_face(tokens: np.ndarray, batch_size: int, seq_length: int, folder: Path) -> Iterator:
    """Rows cut beforehand into a fixed-size column, read in the Arrow format, which skips all conversion."""
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    width = seq_length + 1
    column = pa.FixedSizeListArray.from_arrays(pa.array(tokens[: len(tokens) // width * width]), width)
    datasets.Dataset(pa.table({"ids": column})).save_to_disk(folder)
    table = datasets.load_from_disk(folder).with_format("arrow")
    while True:
        order = np.random.permutation(len(table))
        for first in range(0, len(order) - batch_size + 1, batch_size):
            rows = table[order[first : first + batch_size].tolist()]["ids"].combine_chunks()
            yield _pair(rows.flatten().to_numpy().reshape(batch_size, width))


def litdata(tokens: np.ndarray, batch_size: int, seq_length: int, folder: Path) -> Iterator:
    """Its TokensLoader, iterated directly, which is faster than through its DataLoader."""
    from litdata.streaming import Cache, StreamingDataset, TokensLoader

    chunk = (seq_length + 1) * (2**24 // seq_length)
    cache = Cache(str(folder), chunk_size=chunk, item_loader=TokensLoader())
    for number, first in enumerate(range(0, len(tokens), chunk)):
        cache[number] = np.array(tokens[first : first + chunk])
    cache.done()
    cache.merge()
    rows = endless(StreamingDataset(str(folder), item_loader=TokensLoader(seq_length + 1), shuffle=True))
    while True:
        yield _pair(np.array([next(rows) for _ in range(batch_size)]))


def megatron_dataset(prefix: Path, seq_length: int, eod: int, cache: Path, isolate: bool) -> torch.utils.data.Dataset:
    """GPTDataset without its square attention mask. `isolate` gives each document its own position ids."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_length,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=str(cache),
        tokenizer=SimpleNamespace(eod=eod, vocab_size=2**16, unique_identifiers={}),
        reset_position_ids=isolate,
        reset_attention_mask=False,
        eod_mask_loss=isolate,
        create_attention_mask=False,
    )
    indexed = IndexedDataset(str(prefix))
    return GPTDataset(indexed, str(prefix), np.arange(len(indexed), dtype=np.int32), None, Split.train, config)
