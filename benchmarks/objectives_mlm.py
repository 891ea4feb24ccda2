"""Masked batches, beside transformers' collator on rows that are tokenized already and held in memory."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

import lm_dataloader as lmdl

from .harness import Result, best_of

TOKENIZER, SEQ_LENGTH, BATCH_SIZE = "google-bert/bert-base-uncased", 512, 32
DOCUMENTS, OUR_BATCHES, THEIR_BATCHES = 20_000, 2048, 64


def our_batches(corpus: lmdl.Corpus, transform: lmdl.MaskedLM) -> None:
    for _ in lmdl.Loader(lmdl.LMDataset(corpus, SEQ_LENGTH, OUR_BATCHES * BATCH_SIZE, transform=transform), BATCH_SIZE):
        pass


def their_batches(collator: DataCollatorForLanguageModeling, rows: list) -> None:
    for first in range(0, len(rows), BATCH_SIZE):
        collator(rows[first : first + BATCH_SIZE])


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    with corpora[0].open(encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in islice(file, DOCUMENTS)]
    corpus = lmdl.encode(iter(texts), scratch / "bert.lmd", tokenizer=TOKENIZER, progress=False)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    # The collator gets the very rows that we mask, in each form that it takes.
    dataset = lmdl.LMDataset(corpus, SEQ_LENGTH, THEIR_BATCHES * BATCH_SIZE, transform=lmdl.MaskedLM())
    padded = [np.where(row["labels"] == -100, row["input_ids"], row["labels"]) for row in dataset]
    ids = [row[row != tokenizer.pad_token_id] for row in padded]
    specials = [np.isin(row, tokenizer.all_special_ids).astype(int).tolist() for row in ids]
    forms = {
        "collator, lists with special_tokens_mask": [
            {"input_ids": row.tolist(), "special_tokens_mask": mask} for row, mask in zip(ids, specials, strict=True)
        ],
        "collator, padded arrays": padded,
        "collator, padded tensors": [torch.from_numpy(row) for row in padded],
    }
    collator = DataCollatorForLanguageModeling(tokenizer)
    peers = {name: len(rows) / best_of(partial(their_batches, collator, rows)) for name, rows in forms.items()}
    ours, words = (
        OUR_BATCHES * BATCH_SIZE / best_of(partial(our_batches, corpus, lmdl.MaskedLM(whole_words=whole_words)))
        for whole_words in (False, True)
    )
    note = f"ours includes shuffling and reading; {words:,.0f} rows/s with whole words"
    return [Result(f"Masked batches of {BATCH_SIZE} × {SEQ_LENGTH}", "rows/s", ours, peers, note)]
