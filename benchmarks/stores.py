"""A store of any size that takes no space."""

from pathlib import Path

import numpy as np

from tests.stores import write_megatron


def sparse_store(prefix: Path, documents: int) -> Path:
    """Log-normal lengths with a mean of 1,000 tokens, over a file of zeros."""
    return write_megatron(prefix, np.random.default_rng(0).lognormal(np.log(1000) - 0.5, 1, documents).astype(int) + 2)
