"""Any callable as a reference. It may be pure Python, so it gets processes once the job proves long."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from itertools import takewhile
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

from ..errors import DataError
from ..util.ragged import Ragged
from .reference import Reference, in_child_process

_SECONDS_BEFORE_PROCESSES = 1.0
_TEXTS_AT_ONCE = 64
_function: Callable[[str], Any]  # In a worker process.


class Function(Reference):
    """A user's function from a text to its ids. It runs here at first, and in processes once it proves slow."""

    library = "callable"
    hidden_specials: tuple[str, ...] = ()  # Control tokens that it is known to find in text, and cannot be kept from.
    seam_chars = 2**14  # Nothing is known of how far it looks.

    def __init__(self, function: Callable[[str], Any], workers: int) -> None:
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self._function = function
        self._workers = workers
        self._lock = threading.Lock()  # It need not be thread-safe.
        self._seconds = 0.0
        self._pool: Executor | None = None
        try:
            samples = [_ids(function(text))[::-1].tolist() for text in ("", "a", "b c.")]
            shared = takewhile(lambda ids: len(set(ids)) == 1, zip(*samples, strict=False))
            self.suffix = tuple(ids[0] for ids in shared)[::-1]
        except Exception:  # A vocabulary made for one corpus may lack these letters; real faults show on real text.
            self.suffix = ()

    def __reduce__(self) -> tuple[Any, ...]:
        kept = ("name", "eos", "summary", "chat_templates", "named_tokens", "hidden_specials")
        state = {name: vars(self)[name] for name in kept if name in vars(self)}
        return _restore, (cloudpickle.dumps(self._function), self._workers), state

    def encode(self, texts: pa.Array) -> Ragged:
        strings = texts.to_pylist()
        rows: list[np.ndarray[Any, Any]] = []
        while len(rows) < len(strings) and self._pool is None:
            with self._lock:
                start = time.perf_counter()
                rows += [_ids(self._function(text)) for text in strings[len(rows) : len(rows) + _TEXTS_AT_ONCE]]
                self._seconds += time.perf_counter() - start
                if self._seconds > _SECONDS_BEFORE_PROCESSES and self._workers > 1 and not in_child_process():
                    self._start_processes()
        if rest := strings[len(rows) :]:
            assert self._pool
            ids, sizes = (
                _encode(self._function, rest) if in_child_process() else self._pool.submit(_work, rest).result()
            )
            rows += np.split(ids, sizes.cumsum()[:-1])
        if self.suffix:
            if any(len(row) and tuple(row[-len(self.suffix) :]) != self.suffix for row in rows):
                raise DataError(
                    f"{self.name} ends some texts with {list(self.suffix)} and not others. Make it uniform."
                )
            rows = [row[: -len(self.suffix)] for row in rows]
        return Ragged.of(rows, np.int64)

    def _start_processes(self) -> None:
        from loky import ProcessPoolExecutor  # Its workers never import `__main__`.

        workers, self._workers = self._workers, 1
        try:
            pickled = cloudpickle.dumps(self._function)
        except Exception:
            return  # It holds something that cannot leave this process, so it runs here.
        self._pool = ProcessPoolExecutor(workers, initializer=_receive, initargs=(pickled,))


def _ids(result: Any) -> np.ndarray[Any, Any]:
    result = result["input_ids"] if isinstance(result, Mapping) else getattr(result, "ids", result)
    ids = np.asarray(list(result) if isinstance(result, bytes) or hasattr(result, "__next__") else result)
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise DataError(f"A tokenizer must return a list of integers, but it returned {repr(result)[:80]}.")
    return ids.astype(np.int64)


def _encode(function: Callable[[str], Any], texts: Sequence[str]) -> Ragged:
    return Ragged.of([_ids(function(text)) for text in texts], np.int64)


def _restore(pickled: bytes, workers: int) -> Function:
    return Function(cloudpickle.loads(pickled), workers)


def _receive(pickled: bytes) -> None:
    global _function
    _function = cloudpickle.loads(pickled)


def _work(texts: list[str]) -> Ragged:
    return _encode(_function, texts)
