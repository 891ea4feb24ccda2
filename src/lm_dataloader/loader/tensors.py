"""Turns NumPy arrays into the caller's tensors."""

import sys
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..rows.formats import Batch, Convert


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
        names = tuple(sorted(batch))
        return [(tree_util.DictKey(name), batch[name]) for name in names], names

    tree_util.register_pytree_with_keys(Batch, flatten, lambda names, values: Batch(zip(names, values, strict=True)))
