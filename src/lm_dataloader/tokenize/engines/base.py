"""The fast engines. None is trusted: `Tokenizer` checks each against the reference."""

import tempfile
import threading
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ...util.parallel import cpu_count
from ...util.per_process import PerProcess
from ...util.ragged import Ragged
from ...util.resources import Share
from ..definition import section, without
from ..reference import compiles

_TOKIE_CALLS = 4  # At once. Each has a thread for every core, so more would only add threads.


class Unsupported(Exception):
    """The engine cannot run this tokenizer."""


class Engine(ABC):
    """A fast way to run a `tokenizer.json`. To add one, subclass this and list it in `ENGINES`."""

    package: ClassVar[str]
    method: ClassVar[str] = ""

    @abstractmethod
    def __init__(self, definition: str, share: Share) -> None:
        """Load a `tokenizer.json`, or raise. Its threads and caches must keep to `share`."""

    @abstractmethod
    def encode(self, texts: pa.Array) -> Ragged:
        """As `Reference.encode`. Safe on many threads at once."""

    def reserve_memory(self, size: int) -> None:  # noqa: B027
        """Expect the caller to hold `size` bytes more, and a training job to share the process."""

    def mistakes(self, char: str) -> bool:
        """Whether it may get texts with `char` wrong in ways that a probe would not show."""
        # Unicode still adds scripts here, with pairs of characters that only newer normalizers join.
        return "\U00010000" <= char < "\U0001d000"


class Fastokens(Engine):
    """BPE with any splitting rule."""

    package = "fastokens"

    def __init__(self, definition: str, share: Share) -> None:
        if compiles():
            raise Unsupported("`tokenizers` 1 is about as fast with most rules, and much faster with some")
        import fastokens

        definition = without(definition, "post_processor", "truncation", "padding")
        self._tokenizer = fastokens.Tokenizer.from_json_str(definition)

    def encode(self, texts: pa.Array) -> Ragged:
        ids, offsets = self._tokenizer.encode_batch_flat(texts.to_pylist())
        return Ragged(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))


class Tokie(Engine):
    """WordPiece only: its BPE and Unigram are wrong on ordinary text."""

    package = "tokie"

    def __init__(self, definition: str, share: Share) -> None:
        import tokie

        splitter = section(definition, "pre_tokenizer") or {}
        if splitter.get("type") != "BertPreTokenizer" or '"max_input_chars_per_word"' not in definition:
            raise Unsupported("it is not BERT's WordPiece")
        if cpu_count() > 2 * share.cores:
            raise Unsupported("each call would start a thread for every core of the machine")
        self._calls = PerProcess(partial(threading.Semaphore, _TOKIE_CALLS))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_text(without(definition, "truncation", "padding"), encoding="utf-8")
            self._tokenizer: Any = tokie.Tokenizer.from_json(str(path))

    def encode(self, texts: pa.Array) -> Ragged:
        strings = texts.to_pylist()
        with self._calls.get():
            ids, sizes = self._tokenizer.encode_batch_flat(strings, False)
        return Ragged(ids, sizes.astype(np.int64))
