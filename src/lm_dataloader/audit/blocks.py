"""Reads a corpus in blocks of bounded size, on several threads."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from ..corpus.base import Corpus
from ..util.parallel import in_order
from ..util.ranges import Ints, Tokens

T = TypeVar("T")

BLOCK_TOKENS = 2**20
BLOCK_DOCUMENTS = 2**18


class Block(NamedTuple):
    """Some tokens of a corpus. The documents at its two ends may be cut."""

    tokens: Tokens
    start: int  # Its position in the corpus.
    first_document: int
    edges: Ints  # Where each document starts in `tokens`, and where the last ends. The outer two may lie outside.


class Scanner(NamedTuple):
    """How a corpus is gone through: on how many threads, and whether with a progress bar."""

    workers: int
    progress: bool | None

    def bar(self, label: str, num_tokens: int) -> "tqdm[Any]":
        shown = sys.stderr.isatty() or "ipykernel" in sys.modules if self.progress is None else self.progress
        return tqdm(desc=label, total=num_tokens, unit=" tokens", unit_scale=True, disable=not shown)

    def scan(self, corpus: Corpus, label: str, check: Callable[[Block], T], overlap: int) -> Iterator[T]:
        """What `check` says of each block, in order. Any `overlap` tokens of a document lie whole in some block."""

        def run(start: int, stop: int, first_document: int, offsets: Ints) -> tuple[T, int]:
            length = min(stop + overlap, int(offsets[-1])) - start
            tokens = corpus.read(np.array([start]), np.array([length]))
            return check(Block(tokens, start, first_document, offsets - start)), stop - start

        def tasks() -> Iterator[Callable[[], tuple[T, int]]]:
            for first in range(0, len(corpus), BLOCK_DOCUMENTS):
                offsets = corpus.offsets(np.arange(first, min(first + BLOCK_DOCUMENTS, len(corpus)) + 1))
                for start in range(int(offsets[0]), int(offsets[-1]), BLOCK_TOKENS):
                    stop = min(start + BLOCK_TOKENS, int(offsets[-1]))
                    low, high = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
                    yield partial(run, start, stop, first + low, offsets[low : high + 1])

        with self.bar(label, corpus.num_tokens) as bar:
            for result, num_tokens in in_order(tasks(), self.workers):
                bar.update(num_tokens)
                yield result
