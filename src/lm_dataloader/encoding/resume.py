"""A job's checkpoints, and how much of one still holds when the input or the options have changed."""

import time
from collections import Counter
from contextlib import suppress
from typing import Any

from .. import __version__
from ..errors import DataError
from ..store.writer import StoreWriter, rewound
from .encoder import Encoded, Encoder
from .legs import Position, Route


class CannotResume(Exception):
    """Its text says what changed."""


def lasting_recipe(encoder: Encoder, dated: bool = True) -> str | None:
    """The recipe of the work that is done before the first bad row, on which `skip_bad` has no bearing.

    Images are the exception: only with `skip_bad` is each decoded, so a run without it may have stored damaged ones.
    """
    return encoder.settings_hash(dated, ignoring=() if encoder.options.has_images else ("skip_bad",))


def _settings(encoder: Encoder) -> dict[str, str | None]:
    return {"the software": f"{__version__} {encoder.engine}", "the tokenizer or the options": lasting_recipe(encoder)}


class Tally:
    """Writes documents, and keeps what a checkpoint needs: the position, the counts, and places to go back to.

    If the file under way is removed or rewritten, a later run goes back to the start of that file, or of its leg.
    """

    def __init__(self, writer: StoreWriter, encoder: Encoder, route: Route) -> None:
        self._writer, self._encoder, self._route = writer, encoder, route
        saved = writer.resumed
        self.counts = Counter[str](saved.get("counts", {}))
        self.first_problem: str = saved.get("first_problem", "")
        self._position = route.start
        self._file: str | None = saved.get("file")
        self._leg_start: dict[str, Any] = saved.get("leg_start") or self._place()
        self._file_start: dict[str, Any] = saved.get("file_start") or self._leg_start

    def _place(self) -> dict[str, Any]:
        return {
            "writer": self._writer.state(),
            "position": self._position,
            "counts": dict(self.counts),
            "first_problem": self.first_problem,
        }

    def add(self, documents: Encoded, file: str | None, position: Position) -> None:
        """Write `documents`, which end in `file`, at `position`."""
        if position.leg != self._position.leg:
            self._position = Position(position.leg, strays=position.strays)
            self._leg_start = self._file_start = self._place()
        elif file != self._file:
            self._file_start = self._place()
        self._writer.append(documents.batch)
        self.counts += documents.skip_log.counts
        # A chunk's problems are found kind by kind, and a resumed run cuts other chunks.
        files = {name: number for number, name in enumerate(documents.batch.sources)}
        documents.skip_log.skipped.sort(key=lambda entry: (files.get(entry.file, 0), entry.line))
        self.first_problem = self.first_problem or documents.skip_log.first_problem
        for entry in documents.skip_log.skipped:
            self._writer.skip(*entry)
        self._file, self._position = file, position

    def checkpoint(self, digests: dict[str, str] | None = None) -> float:
        """Save a checkpoint, and return the seconds that it took."""
        began, leg = time.monotonic(), self._position.leg
        self._writer.checkpoint(
            **self._place(),
            settings=_settings(self._encoder),
            skip_bad=self._encoder.options.skip_bad,
            earlier_files=self._route.version_before(leg),
            leg_files=self._route.version_of(leg),
            file=self._file,
            file_start=self._file_start,
            leg_start=self._leg_start,
            digests=digests or {},
        )
        return time.monotonic() - began

    def checkpoint_for_mending(self) -> None:
        """Add digests of the records used from the leg under way, by which a later run knows them in a mended file.

        That takes another reading of the leg, so it is done only once a job has met bad input.
        """
        steps = {self._position.leg_steps, Position.from_json(self._file_start["position"]).leg_steps}
        with suppress(DataError):
            digests = self._route.digests(self._position.leg, steps)
            self._route.check_unchanged(self._position.leg)
            self.checkpoint(digests)


def usable_part(checkpoint: dict[str, Any], encoder: Encoder, route: Route) -> dict[str, Any]:
    """The checkpoint, taken back as far as is needed for this job to give the store that a fresh run would."""
    saved = checkpoint["job"]
    if "settings" not in saved:
        raise CannotResume("the software")
    for name, value in _settings(encoder).items():
        if saved["settings"][name] != value:
            raise CannotResume(name)
    leg = Position.from_json(saved["position"]).leg
    if route.version_before(leg) != saved["earlier_files"]:
        raise CannotResume("the input")
    if route.version_of(leg) != saved["leg_files"]:
        checkpoint = _before_the_change(checkpoint, route, leg)
    if saved["skip_bad"] and not encoder.options.skip_bad and (problem := checkpoint["job"]["first_problem"]):
        raise DataError(f"{problem} The stopped job skipped this. To carry on, pass skip_bad=True (--skip-bad).")
    return checkpoint


def _before_the_change(checkpoint: dict[str, Any], route: Route, leg: int) -> dict[str, Any]:
    """The checkpoint at the latest of its places up to which a changed leg still has the same records."""
    saved = checkpoint["job"]
    digests = route.digests(leg, {int(steps) for steps in saved["digests"]})
    unchanged = {0} | {int(steps) for steps, digest in digests.items() if saved["digests"][steps] == digest}
    for place in (saved, saved["file_start"], saved["leg_start"]):
        position = Position.from_json(place["position"])
        if position.leg_steps in unchanged and place["writer"]["tokens"]:
            # Offsets may have moved, so the records are counted from the leg's start.
            start = position._replace(mark=None, steps=position.leg_steps)
            job = saved | place | {"position": start, "leg_files": None}
            if place is not saved:
                job |= {"file": None, "file_start": saved["leg_start"]}
            # A digest of records that are dropped here must not vouch for those that will replace them.
            job["digests"] = {steps: digest for steps, digest in digests.items() if int(steps) in unchanged}
            return rewound(checkpoint, place["writer"]) | {"job": job}
    raise CannotResume("the input")
