"""The saved state: plain data, the same on every rank.

No dict is nested in it, because PyTorch's distributed checkpoints load only the keys that a fresh state has.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import DataError
from ..io.checksum import checksum_of
from ..order import ORDER_VERSION
from ..rows.base import Dataset
from ..rows.streamed import Mark
from .cursor import Cursor, Pace

_SHOWN = 6
_POSITION = ("epoch", "row", "step", "batch", "batches_per_step", "closing", "paces", "streams")


def save_state(cursor: Cursor, dataset: Dataset) -> dict[str, Any]:
    row = cursor.row
    state = {
        "version": ORDER_VERSION,
        "epoch": cursor.epoch,
        "row": row,
        "step": cursor.step,
        "batch": cursor.batch,
        "batches_per_step": cursor.batches_per_step,
        "closing": cursor.closing,
        "paces": [list(pace) for pace in cursor.paces],
        "data": [[name, value] for name, value in dataset.describe(row).items()],
        "streams": json.dumps({name: stream.mark_at(own) for name, (stream, own) in dataset.streams(row).items()}),
    }
    return state | {"checksum": _checksum(state)}


def _checksum(state: Mapping[str, Any]) -> str:
    """Any position would seem to make sense. The rest of a state is compared with the dataset."""
    return checksum_of([state[key] for key in _POSITION])


def load_state(state: Mapping[str, Any], dataset: Dataset) -> Cursor:
    """The cursor in `state`, if `dataset` has the same rows up to it."""
    try:
        if state["version"] != ORDER_VERSION:
            raise DataError(f"The state has version {state['version']}, not {ORDER_VERSION}. Upgrade lm_dataloader.")
        if state["checksum"] != _checksum(state):
            raise DataError("The state is damaged or was edited. Load another checkpoint.")
        paces = [Pace(*pace) for pace in state["paces"]]
        cursor = Cursor(paces, *(state[key] for key in ("batches_per_step", "epoch", "step", "batch", "closing")))
        row, saved = state["row"], dict(state["data"])
        marks = {name: Mark(*mark) for name, mark in json.loads(state["streams"]).items()}
    except DataError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"This is not a Loader's state ({error!r}). Pass what state_dict() returned.") from None
    current = dataset.describe(row)
    changes = [
        f"{name} was {_show(saved.get(name))} and is now {_show(current.get(name))}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    ]
    if changes:
        more = f"; and {len(changes) - _SHOWN:,} more" if len(changes) > _SHOWN else ""
        raise DataError(
            f"The state is from other data: {'; '.join(changes[:_SHOWN])}{more}. Restore what differs."
            f" To change a blend, keep its past and add to its schedule at row {row} or later."
        )
    streams = dataset.streams(row)
    begun = [name for name, (_, own) in streams.items() if own]
    if len(begun) == 1 and begun[0] not in marks:  # A run on one stream goes on as a blend, or the reverse.
        marks[begun[0]] = max(marks.values(), key=lambda mark: (mark.row, mark.cursor is not None))
    for name, (stream, _) in streams.items():
        if name in marks:
            stream.resume(marks[name])
        else:
            stream.restart()
    return cursor


def _show(value: Any) -> str:
    with suppress(TypeError, ValueError):  # The pairs of a damaged state may be anything.
        value = dict(value) if isinstance(value, list) else value
    text = "absent" if value is None else repr(value)
    return text if len(text) <= 200 else text[:200] + "..."
