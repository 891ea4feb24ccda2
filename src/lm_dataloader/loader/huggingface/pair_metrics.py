"""TRL's metrics of preference pairs, put together from batches that hold different numbers of them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_PAIRS, _CHOSEN, _REJECTED, _ANSWERS = range(4)
# What each is a mean over. The others are means over pairs.
_MEAN_OVER = {
    "entropy": _ANSWERS,
    "logits/chosen": _CHOSEN,
    "logits/rejected": _REJECTED,
    "mean_token_accuracy": _CHOSEN,
}
_EXTREMES = {"min_reward": np.min, "max_reward": np.max}


class OwnRank:
    """An accelerator that gathers nothing. Without their filler, ranks have tensors of different sizes."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        return values

    gather_for_metrics = gather


def sizes_of(completion_mask: torch.Tensor) -> list[int]:
    """A batch's pairs, and its targets in the chosen answers, in the rejected, and in both."""
    chosen, rejected = (int(half.sum()) for half in completion_mask[:, 1:].chunk(2))
    return [len(completion_mask) // 2, chosen, rejected, chosen + rejected]


class PairMetrics:
    """The values of every rank's batches since the last entry of the log."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._sizes: list[list[float]] = []

    def add(self, values: Mapping[str, float], sizes: list[int]) -> None:
        """One batch of one rank. It counts for nothing if it has no pair."""
        if sizes[_PAIRS]:
            self._sizes.append(list(sizes))
            for name, value in values.items():
                self._values[name].append(value)

    def combined(self) -> dict[str, float]:
        """What one batch of all those pairs would have given."""
        sizes = np.array(self._sizes)
        return {
            name: float(
                _EXTREMES[name](values)
                if name in _EXTREMES
                else np.average(values, weights=sizes[:, _MEAN_OVER.get(name, _PAIRS)])
            )
            for name, values in self._values.items()
        }
