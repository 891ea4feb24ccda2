"""Turns NumPy arrays into the caller's tensors."""

import sys
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..rows.formats import NO_LOSS, Batch, Convert


def converter(tensors: str, device: Any) -> Convert:
    if tensors not in ("pt", "np"):
        raise ValueError(f"tensors must be 'pt' or 'np'; got {tensors!r}.")
    if tensors == "np":
        if device is not None:
            raise ValueError("NumPy arrays have no device. Leave it out, or use tensors='pt'.")
        return np.asarray
    try:
        import torch
    except ImportError:
        raise ImportError("The Loader gives PyTorch tensors. Install torch, or pass tensors='np'.") from None
    if device is None or torch.device(device).type == "cpu":
        return torch.from_numpy
    return partial(_to_device, device=torch.device(device))


def _to_device(array: NDArray[Any], device: Any) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # Or pinning would make a context on GPU 0 in every process.
        # PyTorch keeps the pinned block from being used again until this copy is done.
        return tensor.pin_memory().to(device, non_blocking=True)


def register_with_jax() -> None:
    """JAX takes a subclass of dict for one opaque value, unless it is told how to take it apart."""
    if "jax.tree_util" in sys.modules:
        _register_batch()


@cache
def _register_batch() -> None:
    tree_util = sys.modules["jax.tree_util"]

    def flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        batch = _with_fixed_shapes(batch)
        names = tuple(sorted(batch))
        return [(tree_util.DictKey(name), batch[name]) for name in names], names

    tree_util.register_pytree_with_keys(Batch, flatten, lambda names, values: Batch(zip(names, values, strict=True)))


def _with_fixed_shapes(batch: Batch) -> Batch:
    """An `hf` batch with the same keys and shapes as every other of its Loader, or JAX would compile for each anew."""
    targets = batch.get("shift_labels")
    if not isinstance(targets, np.ndarray) or targets.ndim != 2:  # Another format, or what JAX has made of a batch.
        return batch
    fixed = Batch(batch)
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        edges = batch.get(name)
        if isinstance(edges, np.ndarray) and edges.ndim == 1 and 0 < len(edges) <= targets.size:
            # Empty sequences at the end, up to the most that a batch can hold: one for each token.
            fixed[name] = np.pad(edges, (0, targets.size + 1 - len(edges)), "edge")
    if "position_ids" not in batch:  # Packed text has a mask only in an epoch's last step.
        fixed.setdefault("attention_mask", np.ones_like(targets))
    count = batch.get("num_items_in_batch")
    if isinstance(count, np.ndarray) and np.array_equal(count, 1) and (targets == NO_LOSS).all():
        del fixed["num_items_in_batch"]  # Only filler has this, for the models of transformers.
    return fixed
