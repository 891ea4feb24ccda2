"""Writes corpora out as one store."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..corpus.base import Corpus
from ..corpus.images import NO_IMAGES, Images
from ..corpus.layout import DTYPES, INDEX
from ..corpus.meta import Origins, TokenizerInfo
from ..corpus.store import MMapIndexedDataset, encoding_facts, first_encoding
from ..corpus.views import View, holders
from ..corpus.weights import Weights
from ..corpus.writer import StoreWriter
from ..errors import DataError
from ..io.places import Place
from ..io.urls import StorageOptions
from ..ranges import Ints, Tokens, groups
from .open import Source, open_corpus
from .output import Output, output_at

_PIECE_TOKENS = 2**21
_PIECE_DOCUMENTS = 2**18
_WAY = ("options", "prefix", "suffix", "hook")  # What `meta.json` says of how a record becomes tokens.


def merge_datasets(
    datasets: Source,
    out_file: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> MMapIndexedDataset:
    """Write the documents of any corpora, in order, as one store, and open it."""
    corpus = open_corpus(datasets, storage_options=storage_options)
    return write_corpora([(corpus, output_at(out_file, storage_options), {})], overwrite)[0]


def write_corpora(parts: Sequence[tuple[Corpus, Output, dict[str, Any]]], overwrite: bool) -> list[MMapIndexedDataset]:
    """Each corpus comes with the facts that say in `meta.json` how it was made.

    However the job is stopped, no new store is left beside an old one, with which it could share documents.
    """
    with ExitStack() as stack:
        writers = []
        for corpus, output, _ in parts:
            _check_output(corpus, output.path)
            dtype = DTYPES[8] if np.can_cast(corpus.dtype, DTYPES[8]) else DTYPES[4]
            writers.append(stack.enter_context(output.create(dtype, overwrite=overwrite)))
        for writer, (corpus, _, facts) in zip(writers, parts, strict=True):
            _fill(writer, corpus, facts)
        for _, output, _ in parts[:-1]:  # The last one is replaced first.
            if output.exists():
                output.remove(INDEX)
    return [output.open() for _, output, _ in parts]


def _fill(writer: StoreWriter, corpus: Corpus, facts: dict[str, Any]) -> None:
    writer.tokenizer = _copy_tokenizer(corpus, writer.folder)
    writer.encoding = _inherited(corpus) | facts
    with ThreadPoolExecutor(1) as pool:
        pieces = _pieces(corpus)
        ahead = pool.submit(next, pieces, None)
        while piece := ahead.result():
            ahead = pool.submit(next, pieces, None)
            writer.append(*piece)


def _check_output(corpus: Corpus, path: Place) -> None:
    if any(isinstance(held, MMapIndexedDataset) and held.path.resolve() == path for held in holders(corpus)):
        raise DataError(f"{path} is one of the inputs. Choose another name for the output.")


def _inherited(corpus: Corpus) -> dict[str, Any]:
    """How the documents were made, if all were made alike, and whether any is only a part of what was made."""
    stores = list(holders(corpus))
    ways = [{key: value for key, value in first_encoding(store).items() if key in _WAY} for store in stores]
    if not (ways and ways[0]) or any(way != ways[0] for way in ways):
        return {}
    cut = any(encoding_facts(store).get("cut") for store in stores) or _cuts_documents(corpus)
    return {"whole": ways[0], "cut": cut}


def _cuts_documents(corpus: Corpus) -> bool:
    if not isinstance(corpus, View):
        return False
    spans, firsts, counts = corpus.runs
    ends = firsts + counts
    whole = (
        (spans.corpora[number].offsets(ends[runs]) - spans.corpora[number].offsets(firsts[runs])).sum()
        for number, runs in groups(spans.corpus)
    )
    return bool(sum(whole) != corpus.num_tokens)


def _copy_tokenizer(corpus: Corpus, folder: Path) -> TokenizerInfo | None:
    if file := corpus.tokenizer_file():
        (folder / file[0]).write_bytes(file[1])
    return corpus.tokenizer and replace(corpus.tokenizer, file=file[0] if file else None)


def _pieces(corpus: Corpus) -> Iterator[tuple[Tokens, Ints, Origins | None, Weights | None, Images]]:
    """Tokens in pieces of bounded size, and after them the documents that they complete."""
    for first in range(0, len(corpus), _PIECE_DOCUMENTS):
        documents = np.arange(first, min(first + _PIECE_DOCUMENTS, len(corpus)) + 1)
        offsets = corpus.offsets(documents)
        for start in range(offsets[0], offsets[-1], _PIECE_TOKENS):
            piece = np.array([start]), np.array([min(_PIECE_TOKENS, offsets[-1] - start)])
            weights = None if corpus.weight_dtype is None else corpus.read_weights(*piece)
            yield corpus.read(*piece), offsets[:0], None, weights, corpus.read_images(*piece)
        yield np.empty(0, corpus.dtype), np.diff(offsets), corpus.origins(documents[:-1]), None, NO_IMAGES
