"""The saved state of a stream of records: what it holds, and the checks on loading one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import DataError
from ..util.checksum import checksum_of
from .steps import StreamPosition

State = dict[str, Any]
WorkerShare = tuple[int, int]  # A DataLoader worker's number, and how many workers there are.
WHOLE: WorkerShare = (0, 1)
_VERSION = 1
_POSITION_KEYS = ("epoch", "worker", "place")


@dataclass(frozen=True)
class StateEnvelope:
    """Wraps a place in one stream as a state, and unwraps it again. Checkpoints hold these keys, so they never change.

    {"version": 1, "files": "9f2c...", "steps": ["shuffle(0, 1000)", "map"],    which stream it is
     "epoch": 0, "worker": [0, 1], "place": [...],                              the position in it
     "checksum": "51e0..."}                                                     of the position
    """

    files: str
    steps: list[str]

    def identity(self) -> State:
        """The part that a state must share with the stream that loads it."""
        return {"version": _VERSION, "files": self.files, "steps": list(self.steps)}

    def wrap(self, place: StreamPosition, epoch: int, share: WorkerShare = WHOLE) -> State:
        state = self.identity() | {"epoch": epoch, "worker": list(share), "place": place}
        return state | {"checksum": _checksum(state)}

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse what is no state, another stream's, or damaged."""
        identity = self.identity()
        if not isinstance(state, Mapping) or {*identity, *_POSITION_KEYS} - state.keys():
            raise DataError("This is not the state of an lm_dataloader stream. Pass what its state_dict() gave.")
        for key, value in identity.items():
            if state[key] != value:
                raise DataError(
                    f"The state is of another stream: it has {key} {state[key]}, and this one {value}. "
                    "Build the stream as it was, from the same files with the same options."
                )
        if state.get("checksum") != _checksum(state):
            raise DataError("The state is damaged or was edited. Load another checkpoint.")

    def unwrap(self, state: State, share: WorkerShare = WHOLE) -> StreamPosition:
        """The place from which the reader of `share` goes on."""
        self.check(state)
        if not state["place"]:  # The beginning is the same for any number of workers.
            return None
        if tuple(state["worker"]) != share:
            (_, saved_workers), (_, workers) = state["worker"], share
            raise DataError(
                f"The state is that of one reader of {saved_workers}, and this is one of {workers}. "
                "Resume with the same num_workers, through a Loader or torchdata's StatefulDataLoader."
            )
        return list(state["place"])


def _checksum(state: Mapping[str, Any]) -> str:
    """The position has a checksum because a corrupt one is still a valid one."""
    return checksum_of([state[key] for key in _POSITION_KEYS])
