"""Changes to PyTorch and transformers."""
