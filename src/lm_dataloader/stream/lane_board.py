"""Where ranks tell each other how long their lanes are: the key-value store of PyTorch's process group.

It only saves time. Whatever is posted, a rank can also find by reading the lane. Nothing here is a collective.
"""

import json
import os
import sys
from typing import Any, NamedTuple

_has_parents_store = False


class LaneLength(NamedTuple):
    """What is known of a lane's length in one pass."""

    rows: int = 0  # It has at least so many.
    has_ended: bool = False  # Whether it has no more.
    last_targets: int | None = None  # Of its last row, if that is known.


def _store() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if _has_parents_store or not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.distributed_c10d._get_default_store()


def _after_fork() -> None:
    """A forked child must not talk on its parent's connection."""
    global _has_parents_store
    distributed = sys.modules.get("torch.distributed")
    _has_parents_store = bool(distributed and distributed.is_available() and distributed.is_initialized())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def has_board() -> bool:
    return _store() is not None


def post(name: str, length: LaneLength) -> None:
    """An end has a key of its own, so that a slower reader of the same lane cannot write over it."""
    if (store := _store()) is not None:
        store.set(f"lm_dataloader/{name}/{'end' if length.has_ended else 'least'}", json.dumps(length))


def look_up(name: str) -> LaneLength:
    if (store := _store()) is not None:
        for key in (f"lm_dataloader/{name}/end", f"lm_dataloader/{name}/least"):
            if store.check([key]):  # `get` would wait for a key that is not there.
                return LaneLength(*json.loads(store.get(key)))
    return LaneLength()
