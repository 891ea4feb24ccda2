"""Fill-in-the-middle batches, beside Megatron's method: decode each document, cut it, and tokenize the parts."""

from collections.abc import Callable
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import lm_dataloader as lmdl

from .harness import Result, best_of

SEQ_LENGTH, BATCH_SIZE, OUR_BATCHES, THEIR_BATCHES = 4096, 8, 1000, 20
END, PRE, MID, SUF = range(50256, 50260)


def by_decoding(row: np.ndarray, tokenizer: Tokenizer, random: np.random.Generator) -> np.ndarray:
    """It calls the `tokenizers` library itself, which is faster than through transformers."""
    pieces = []
    for start, end in pairwise([-1, *np.flatnonzero(row == END).tolist(), len(row)]):
        document = row[start + 1 : end]
        if len(document) and random.random() < 0.5:
            text = tokenizer.decode(document.tolist())
            first, second = np.sort(random.integers(0, len(text) + 1, 2))
            parts = tokenizer.encode_batch_fast(
                [text[:first], text[first:second], text[second:]], add_special_tokens=False
            )
            prefix, middle, suffix = (part.ids for part in parts)
            is_spm = random.random() < 0.5
            ids = [PRE, SUF, *suffix, MID, *prefix] if is_spm else [PRE, *prefix, SUF, *suffix, MID]
            document = np.array(ids + middle)
        pieces += [document, row[end : end + 1]]
    return np.resize(np.concatenate(pieces), len(row))


def measure(path: Path, scratch: Path, timer: Callable[[Callable[[], object]], float] = best_of) -> Result:
    store = lmdl.encode(path, tokenizer="gpt2", output_prefix=scratch / path.stem)
    plain = lmdl.LMDataset(store, SEQ_LENGTH, BATCH_SIZE * OUR_BATCHES)
    filled = lmdl.LMDataset(store, SEQ_LENGTH, len(plain), transform=lmdl.FillInMiddle(tokens=(PRE, MID, SUF)))
    tokenizer, random = Tokenizer.from_str(plain.tokenizer_file()[1].decode()), np.random.default_rng(0)
    rows = list(islice(plain, BATCH_SIZE * THEIR_BATCHES))  # Read ahead, so the peer is not charged for that.
    ours = timer(lambda: sum(1 for _ in lmdl.Loader(filled, BATCH_SIZE, format="megatron", tensors="np")))
    theirs = timer(lambda: [by_decoding(row, tokenizer, random) for row in rows])
    millions = BATCH_SIZE * SEQ_LENGTH / 1e6
    return Result(
        f"Fill-in-the-middle, {path.name}",
        "M tokens/s",
        millions * OUR_BATCHES / ours,
        {"Megatron's method": millions * THEIR_BATCHES / theirs},
        f"gpt2, rate 0.5, {plain.corpus.num_tokens // len(plain.corpus):,} tokens a document",
    )


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    return [measure(path, scratch) for path in corpora if path.suffix == ".jsonl"]
