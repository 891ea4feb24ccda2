"""Tells DeepSpeed the batch size, which accelerate looks for only in a PyTorch DataLoader."""

import sys

_BATCH_SIZE = "train_micro_batch_size_per_gpu"


def fill_auto_batch_size(batch_size: int) -> None:
    """If an Accelerator runs DeepSpeed with a batch size of "auto", set it. `prepare` would refuse to go on."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return
    plugin = state.AcceleratorState().deepspeed_plugin
    if plugin is not None and plugin.is_auto(_BATCH_SIZE):
        plugin.deepspeed_config[_BATCH_SIZE] = batch_size
