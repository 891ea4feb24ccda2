"""Tries a model on a few tokens, to find how it makes a loss of its labels.

Most causal models of transformers take `shift_labels` and `num_items_in_batch`. Others accept both and use neither.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..formats import NO_LOSS
from .isolation import _device, _probe_rows, _undisturbed, _unwrapped, _vocab_size
from .losses import summed_cross_entropy

_PROBE_LENGTH = 8


@dataclass(frozen=True)
class LossRules:
    """What a model's own loss does."""

    gives_loss: bool  # If not, a subclass of the Trainer must be making the loss.
    uses_shift_labels: bool = False  # Without them, a full row loses its last target.
    uses_count: bool = False  # It divides a sum by `num_items_in_batch`, rather than taking the batch's mean.
    is_cross_entropy: bool = False  # It is that of the logits and the next tokens, with no other term.
    copies_input: bool = False  # It does not shift `labels`, so each position's target is its own token.


def loss_rules(model: torch.nn.Module) -> LossRules:
    """A sharded model communicates as it runs, so every rank must call this at the same point."""
    model = _unwrapped(model)
    rows = _probe_rows(_PROBE_LENGTH, _vocab_size(model) or 64)
    inputs = torch.from_numpy(rows.inputs.copy()).to(_device(model))
    no_labels = torch.full_like(inputs, NO_LOSS)
    first_only = no_labels.clone()
    first_only[:, 0] = inputs[:, 0]

    def loss(labels: torch.Tensor = inputs, **fields: torch.Tensor) -> float | None:
        try:
            return float(loss_of(model(input_ids=inputs, labels=labels, **fields)).nan_to_num())
        except Exception:  # A model can refuse its arguments in any way, and need not give a loss at all.
            return None

    with _undisturbed(model):
        plain = loss()
        if plain is None:
            return LossRules(gives_loss=False)

        def differ(one: float | None, other: float | None) -> bool:
            return one is not None and other is not None and abs(one - other) > 0.01 * abs(plain)

        return LossRules(
            gives_loss=True,
            uses_shift_labels=differ(plain, loss(shift_labels=no_labels)),
            uses_count=differ(plain, loss(num_items_in_batch=inputs.new_tensor(1))),
            is_cross_entropy=_is_cross_entropy(model, inputs),
            # Nothing predicts a row's first token, unless virtual ones come before it.
            copies_input=not virtual_tokens(model) and differ(loss(no_labels), loss(first_only)),
        )


def _is_cross_entropy(model: torch.nn.Module, inputs: torch.Tensor) -> bool:
    targets = torch.nn.functional.pad(inputs[:, 1:], (0, 1), value=NO_LOSS)
    own = loss_of(model(input_ids=inputs, labels=inputs))
    try:
        plain = summed_cross_entropy(model(input_ids=inputs), targets, smoothing=0) / inputs[:, 1:].numel()
    except Exception:  # It needs labels, or gives no logits.
        return False
    return math.isclose(float(own), float(plain), rel_tol=max(2 * torch.finfo(own.dtype).eps, 1e-5))


def virtual_tokens(model: Any) -> int:
    """How many positions PEFT's prompt tuning puts before the logits of a causal model's row."""
    config: Any = getattr(model, "active_peft_config", None)
    if not getattr(config, "is_prompt_learning", False) or config.task_type != "CAUSAL_LM":
        return 0
    return 0 if config.peft_type in ("PREFIX_TUNING", "CARTRIDGE") else int(config.num_virtual_tokens)


def loss_of(outputs: Any) -> torch.Tensor:
    """The loss among a model's outputs, found as the Trainer finds it."""
    loss: torch.Tensor = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
    return loss


def has_last_target(batch: Mapping[str, Any]) -> bool:
    """Whether a row has a target that is in `shift_labels` alone."""
    return bool((batch["shift_labels"][:, -1] != NO_LOSS).any())


def targets_of(batch: Mapping[str, Any]) -> torch.Tensor:
    """What the model must predict at each place. A masked batch has no `shift_labels`."""
    targets: torch.Tensor = batch["shift_labels" if "shift_labels" in batch else "labels"]
    return targets


def count_targets(batch: Mapping[str, Any]) -> torch.Tensor:
    count: torch.Tensor = (targets_of(batch) != NO_LOSS).sum()
    return count
