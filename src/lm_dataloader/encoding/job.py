"""The job that writes a store, and goes on where an earlier run of it stopped."""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from .. import __version__
from ..corpus.store import MMapIndexedDataset
from ..corpus.writer import StoreWriter, discard_checkpoint, read_checkpoint
from ..errors import DataError
from ..io.atomic import staging_folder
from ..io.retry import Denied, Outage
from ..records.chunk import Chunk
from ..reports import log
from .encoder import Documents, Encoder
from .inputs import Input
from .legs import Leg, Position, Route, whole_legs
from .output import Output
from .progress import Progress, no_documents, report_unfinished
from .stretches import Stretch

# The time between checkpoints follows what the last one cost, so that they take about 1% on any disk.
_LEAST_SECONDS, _MOST_SECONDS, _WORK_PER_CHECKPOINT = 0.5, 60.0, 100


def is_bad_input(error: BaseException) -> bool:
    """Whether the same command would only fail again."""
    return isinstance(error, DataError) and not isinstance(error, Outage | Denied)


class Job:
    may_be_empty = False

    def __init__(self, source: Input, encoder: Encoder, output: Output, workers: int, progress: bool | None) -> None:
        self.source = source
        self.encoder = encoder
        self.output, self.path = output, output.path
        self.workers = workers
        self.progress = progress

    def identity(self) -> str | None:
        recipe, version = self.encoder.recipe(dated=False), self.source.version()
        return recipe and version and f"{recipe}-{version}"

    def legs(self) -> list[Leg]:
        return whole_legs(self.source.files)

    def run(self, overwrite: bool) -> MMapIndexedDataset:
        with self.output.locked():  # Of many ranks that call this at once, one writes and the rest find its store.
            fresh = overwrite or not self.output.exists()
            self.encoder.exactly(partial(self.write, overwrite) if fresh else self.confirm, self.source.repeatable)
            if not fresh and read_checkpoint(self.output.folder):
                report_unfinished(staging_folder(self.output.folder), "It is a replacement that --overwrite began.")
            return self.output.open()

    def write(self, overwrite: bool) -> None:
        if self.output.deliver(self.identity(), overwrite):
            return
        key, filling = self._checkpoint_key(), False
        try:
            with self.output.create(self.encoder.dtype, overwrite=overwrite, checkpoint=self._resumed(key)) as writer:
                filling = True
                self._fill(writer, key)
        except BaseException as error:
            if filling and is_bad_input(error):
                discard_checkpoint(self.output.folder)  # The remedy changes the input or the options.
            elif read_checkpoint(self.output.folder):
                report_unfinished(staging_folder(self.output.folder), "The same command carries on from there.")
            raise

    def _checkpoint_key(self) -> dict[str, str] | None:
        """What a run must share with the one that it continues. None where a change could not be noticed."""
        if not self.identity():
            return None
        return {
            "the tokenizer or the options": str(self.encoder.recipe()),
            "the input": str(self.identity()),
            "the software": f"{__version__} {self.encoder.engine}",
        }

    def _resumed(self, key: dict[str, str] | None) -> dict[str, Any] | None:
        if (checkpoint := read_checkpoint(self.output.folder)) is None:
            return None
        for name, value in checkpoint["job"]["key"].items():
            if (key or {}).get(name) != value:
                log.warning("%r starts from the beginning: %s changed since it stopped.", str(self.path), name)
                return None
        log.warning("%r carries on after %s tokens.", str(self.path), f"{checkpoint['tokens']:,}")
        return checkpoint

    def _fill(self, writer: StoreWriter, key: dict[str, str] | None) -> None:
        saved = writer.resumed
        counts, first_problem = Counter[str](saved.get("counts", {})), saved.get("first_problem", "")
        route = self._route(Position.from_json(saved["position"]) if saved else Position())
        due = time.monotonic() + _LEAST_SECONDS
        with closing(self._documents(route, writer.open_tokens)) as pieces:
            for documents, position in pieces:
                writer.append(documents.tokens, documents.sizes, documents.origins, documents.weights, documents.images)
                counts += documents.ledger.counts
                # A chunk's problems are found kind by kind, and a resumed run cuts other chunks.
                files = {name: number for number, name in enumerate(documents.origins.sources)}
                documents.ledger.skipped.sort(key=lambda entry: (files.get(entry.file, 0), entry.line))
                first_problem = first_problem or documents.ledger.first_problem
                for entry in documents.ledger.skipped:
                    writer.skip(*entry)
                if key and (began := time.monotonic()) >= due:
                    writer.checkpoint(key=key, position=position, counts=counts, first_problem=first_problem)
                    cost = time.monotonic() - began
                    due = began + cost + min(max(_LEAST_SECONDS, _WORK_PER_CHECKPOINT * cost), _MOST_SECONDS)
        for stray in self.source.strays + route.strays:
            counts["stray_files_skipped"] += 1
            writer.skip(stray, None, "not a data file, by its name.")
        if not (writer.documents or self.may_be_empty):
            raise no_documents(counts, first_problem)
        if definition := self.encoder.tokenizer_file:
            (writer.folder / definition[0]).write_bytes(definition[1])
        writer.tokenizer = self.encoder.info
        writer.encoding = self.facts() | {"input_bytes": route.bytes_read, "counts": dict(sorted(counts.items()))}

    def facts(self) -> dict[str, Any]:
        """For `meta.json`."""
        facts = {
            "engine": self.encoder.engine,
            "options": self.encoder.options.plain(),
            "prefix": self.encoder.prefix,
            "suffix": self.encoder.suffix,
            "input_files": len(self.source.files),
            "identity": self.identity(),
        }
        settings = getattr(self.encoder.options.read_hook, "settings", None)  # A config's hook has them.
        return facts | ({"hook": settings} if settings else {})

    def _route(self, start: Position) -> Route:
        return Route(self.legs(), self.encoder, self.workers, start)

    def _documents(self, route: Route, open_tokens: int = 0) -> Generator[tuple[Documents, Position], None, None]:
        positions: deque[Position] = deque()

        def items() -> Iterator[Chunk | Stretch]:
            for item, position in route:
                positions.append(position)
                yield item

        source = items() if self.source.files else self.source.chunks(self.encoder.keys, self.workers)
        size = route.size if self.source.size is not None else None
        with Progress(size, self.progress, done=route.bytes_read) as bar:
            for documents in self.encoder.run_divided(source, self.workers, open_tokens):
                yield documents, positions.popleft() if positions else Position()
                bar.show(route.bytes_read, len(documents.tokens))

    def confirm(self) -> None:
        """Return if the store that is there is the one that this job would write."""
        store = self.output.open()
        meta, identity = store.meta, self.identity()
        if meta and identity and meta.encoding.get("identity") == identity:
            return
        if meta is None or meta.tokenizer is None or meta.tokenizer.fingerprint != self.encoder.info.fingerprint:
            raise self.refusal("another tokenizer")
        # A touched file, an iterator or a callable may or may not give other tokens. Look; a change shows early.
        tokens = count = 0
        with closing(self._documents(self._route(Position()))) as parts:
            for part, _ in parts:
                span = np.array([tokens]), np.array([len(part.tokens)])
                fits = tokens + len(part.tokens) <= store.num_tokens and count + len(part.sizes) <= len(store)
                if not (
                    fits
                    and np.array_equal(store.read(*span), part.tokens)
                    and (part.weights is None) == (store.weight_dtype is None)
                    and (part.weights is None or np.array_equal(store.read_weights(*span), part.weights))
                    and store.tokenizer
                    and store.tokenizer.images == self.encoder.info.images
                    and store.read_images(*span).same_as(part.images)
                    and np.array_equal(np.diff(store.offsets(count + np.arange(len(part.sizes) + 1))), part.sizes)
                ):
                    raise self.refusal("other input or options")
                tokens, count = tokens + len(part.tokens), count + len(part.sizes)
        if count != len(store):
            raise self.refusal("other input or options")

    def refusal(self, difference: str) -> DataError:
        return DataError(
            f"{self.path} exists, and was made with {difference}. "
            "Choose another name, or pass overwrite=True (--overwrite)."
        )
