"""Whether a model has embeddings for the ids that a transform adds."""

import torch

from .isolation import _vocab_size


def check_markers(model: torch.nn.Module, highest: int) -> None:
    """Raise now, since the model would fail on a later batch, and on a GPU without saying why."""
    model = getattr(model, "module", model)  # Inside DDP. Only its config is read, so it needs no weights yet.
    if not hasattr(model, "resize_token_embeddings"):  # In another model, no embedding is known to be the tokens'.
        return
    size = _vocab_size(model)
    if size and highest >= size:
        raise ValueError(
            f"The transform puts id {highest} in rows, but the model has embeddings for only {size} ids."
            f" Call model.resize_token_embeddings({highest + 1}) before you make the optimizer."
        )
