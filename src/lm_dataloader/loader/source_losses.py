"""Sums of a loss for each source of a blend. They know nothing of how the loss is made."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class SourceLoss(NamedTuple):
    """A source's mean loss, and the weight of that mean: its number of targets, or the sum of their loss weights."""

    loss: float
    weight: float


class SourceLosses:
    """Adds up losses by source, on their own device. Only `pop` waits for that device, or for other ranks."""

    def __init__(self, names: Sequence[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self._sums = torch.zeros(len(self._numbers), 2)  # Of the weighted losses, and of the weights.

    def add(self, sources: Sequence[str | None], losses: torch.Tensor, weights: torch.Tensor) -> None:
        """Count a batch. `losses` and `weights` have one shape: a value for each token or each row, flat or not."""
        weighted = torch.where(weights != 0, losses.detach().float() * weights, 0)  # Padding may have a loss of NaN.
        rows = torch.stack([weighted, weights.float()], dim=-1).reshape(len(sources), -1, 2).sum(dim=1)
        # Filler has no weight, so it can go to any source.
        numbers = torch.tensor([0 if name is None else self._numbers[name] for name in sources])
        exact = torch.float32 if rows.device.type == "mps" else torch.float64  # Apple's GPUs have no float64.
        self._sums = self._sums.to(rows.device, exact)
        self._sums.index_add_(0, numbers.to(rows.device, non_blocking=True), rows.to(exact))

    def pop(self, sum_over_ranks: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, SourceLoss]:
        """The loss of each source that has had a target since the last call. Every rank must call this."""
        sums = sum_over_ranks(self._sums).tolist()
        self._sums = torch.zeros_like(self._sums)
        return {
            name: SourceLoss(loss / weight, weight)
            for name, (loss, weight) in zip(self._numbers, sums, strict=True)
            if weight
        }
