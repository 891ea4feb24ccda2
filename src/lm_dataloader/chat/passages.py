"""Many passages as a few arrays, which are quick to tokenize and to send to another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..corpus.documents import WEIGHTS
from ..util.cached import cached
from ..util.ragged import text_array
from ..util.ranges import Ints, bounds, expand
from .sample import Passage


@dataclass
class Passages:
    """The fields of `Passage`, for many of them."""

    texts: pa.Array  # Every piece of every passage.
    values: Mapping[str, NDArray[Any]]  # For each piece: its weight, and each flag that any passage has.
    counts: Ints  # Of each passage's pieces.
    templated: NDArray[np.bool_]
    first_weights: NDArray[np.float32]
    quoted: Mapping[int, Sequence[int]] = field(default_factory=dict)  # By the passage's number, if it has any.

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> "Passages":
        values = {WEIGHTS: np.fromiter(chain.from_iterable(one.weights for one in passages), np.float32)}
        for name in sorted({name for one in passages for name in one.flags}):
            flags = (one.flags.get(name) or [False] * len(one.texts) for one in passages)
            values[name] = np.fromiter(chain.from_iterable(flags), np.bool_)
        return cls(
            text_array(list(chain.from_iterable(one.texts for one in passages))),
            values,
            np.array([len(one.texts) for one in passages], np.int64),
            np.array([one.templated for one in passages], bool),
            np.array([one.first_weight for one in passages], np.float32),
            {number: one.quoted for number, one in enumerate(passages) if one.quoted},
        )

    def __len__(self) -> int:
        return len(self.counts)

    @cached
    def offsets(self) -> Ints:
        """Where each passage's pieces begin, and where the last one's end."""
        return bounds(self.counts)

    def __getitem__(self, number: int) -> Passage:
        own = slice(*self.offsets[number : number + 2].tolist())
        flags = {name: values[own].tolist() for name, values in self.values.items()}
        weights, first_weight = flags.pop(WEIGHTS), float(self.first_weights[number])
        quoted, templated = self.quoted.get(number, ()), bool(self.templated[number])
        return Passage(self.texts[own].to_pylist(), weights, quoted, templated, first_weight, flags)

    def merged(self, others: "Passages", order: Ints) -> "Passages":
        """These and then `others`, which have the same flags, all taken in this order."""
        counts = np.append(self.counts, others.counts)
        pieces, places = expand(bounds(counts)[order], counts[order]), order.argsort()
        quoted = {**self.quoted, **{len(self) + number: own for number, own in others.quoted.items()}}
        return Passages(
            pa.concat_arrays([self.texts, others.texts]).take(pieces),
            {name: np.append(values, others.values[name])[pieces] for name, values in self.values.items()},
            counts[order],
            np.append(self.templated, others.templated)[order],
            np.append(self.first_weights, others.first_weights)[order],
            {int(places[number]): own for number, own in quoted.items()},
        )
