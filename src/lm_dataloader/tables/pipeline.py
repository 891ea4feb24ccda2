"""A stream's source and steps, with no position of their own, and the states that stand for positions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from ..errors import DataError
from ..order import permutation
from ..util.checksum import checksum_of
from .source import Source
from .steps import Columns, Deal, Map, Place, Run, Shuffle, Slice, Step, Upstream

State = dict[str, Any]
Share = tuple[int, int]  # A reader's number, and how many there are.
WHOLE: Share = (0, 1)
_STATE_VERSION = 1
_FILES = 0x57EA4  # A purpose of `permutation`.


@dataclass(frozen=True)
class Pipeline:
    source: Source
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> Self:
        # What a map would give and a slice then drop need not be mapped.
        place = len(self.steps)
        while isinstance(step, Slice) and place and _keeps_rows(self.steps[place - 1]):
            place -= 1
        return replace(self, steps=(*self.steps[:place], step, *self.steps[place:]))

    def runs(self, place: Place, epoch: int, share: Share = WHOLE) -> Iterator[Run]:
        # Up to the last step that counts records, every worker and every epoch must see the same ones.
        fixed = max((number + 1 for number, step in enumerate(self.steps) if step.positional), default=0)
        steps = [
            replace(step, epoch=epoch) if isinstance(step, Shuffle) and number >= fixed else step
            for number, step in enumerate(self.steps)
        ]
        order = list(range(len(self.source.split.files)))
        first = next((step for step in steps if step.positional or isinstance(step, Shuffle)), None)
        if isinstance(first, Shuffle):
            order = permutation(len(order), first.key, _FILES).tolist()
        worker, workers = share
        if not fixed and len(order) >= workers:
            order = order[worker::workers]
        elif workers > 1:
            steps.insert(fixed, Deal(worker, workers))
        upstream: Upstream = partial(self.source.runs, order)
        for step in steps:
            upstream = partial(step.runs, upstream)
        return upstream(place)

    def identity(self) -> State:
        steps = [step.describe() for step in self.steps]
        return {"version": _STATE_VERSION, "files": self.source.identity, "steps": steps}

    def state(self, place: Place, epoch: int, share: Share = WHOLE) -> State:
        return sealed(self.identity() | {"epoch": epoch, "worker": list(share), "place": place})

    def check(self, state: Mapping[str, Any]) -> None:
        own = self.identity()
        if not isinstance(state, Mapping) or {*own, "epoch", "worker", "place"} - state.keys():
            raise DataError("This is not the state of an lm_dataloader stream. Pass what its state_dict() gave.")
        for key, value in own.items():
            if state[key] != value:
                raise DataError(
                    f"The state is of another stream: it has {key} {state[key]}, and this one {value}. "
                    "Build the stream as it was, from the same files with the same options."
                )

    def place_of(self, state: State | None, share: Share = WHOLE) -> Place:
        if state is None:
            return None
        self.check(state)
        if state["place"] and tuple(state["worker"]) != share:
            raise DataError(
                f"The state is that of one reader of {state['worker'][1]}, and this is one of {share[1]}. "
                "Resume with the same num_workers, through a Loader or torchdata's StatefulDataLoader."
            )
        return list(state["place"]) if state["place"] else None


def sealed(state: Mapping[str, Any]) -> State:
    """Any position would seem to make sense, so a state has a checksum of its own."""
    return {**state, "checksum": checksum_of([state[key] for key in ("epoch", "worker", "place")])}


def _keeps_rows(step: Step) -> bool:
    return isinstance(step, Columns) or (type(step) is Map and not step.positional)
