"""Losses that are made from a model's logits, over the same targets as the model's own loss."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from ..formats import NO_LOSS


def summed_cross_entropy(outputs: Any, shift_labels: torch.Tensor, smoothing: float) -> torch.Tensor:
    logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
    logits = logits[:, -shift_labels.shape[1] :]  # Prompt tuning puts virtual tokens first.
    targets = shift_labels.flatten().to(logits.device)
    return functional.cross_entropy(
        logits.flatten(0, 1).float(), targets, ignore_index=NO_LOSS, reduction="sum", label_smoothing=smoothing
    )


def longer_labels(batch: Mapping[str, Any]) -> torch.Tensor:
    """Unshifted labels with one more column, which holds each row's last target."""
    return torch.cat([batch["labels"][:, :1], batch["shift_labels"]], dim=1)


class WithLastTarget:
    """Lets a loss function that shifts for itself take `longer_labels`.

    Such a function drops the last column of the logits, so it is given one more to drop.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, outputs: Any, labels: Any, **options: Any) -> Any:
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if (
            logits is not None
            and labels is not None
            and logits.ndim == 3
            and labels.shape[1:] == (logits.shape[1] + 1,)
        ):
            outputs = copy.copy(outputs)
            outputs["logits"] = functional.pad(logits, (0, 0, 0, 1))
            if options.get("num_items_in_batch") is None:
                options["num_items_in_batch"] = (labels[:, 1:] != NO_LOSS).sum().clamp(min=1)
        return self._function(outputs, labels, **options)
