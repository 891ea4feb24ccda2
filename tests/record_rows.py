"""Runs an example, and appends each batch that its model embeds to a file for this rank.

record_rows.py LOG EXAMPLE [ARGUMENTS...]
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch

log, sys.argv = Path(f"{sys.argv[1]}{os.environ['RANK']}"), sys.argv[2:]


def record(module, inputs):
    if isinstance(module, torch.nn.Embedding):
        with log.open("a") as file:
            print(json.dumps(inputs[0].tolist()), file=file)


torch.nn.modules.module.register_module_forward_pre_hook(record)
sys.path.insert(0, str(Path(sys.argv[0]).parent))
kept = runpy.run_path(sys.argv[0], run_name="__main__")  # Its model is freed only after the wait.
# Gloo's threads need the GIL to free their last tensors, and abort the process if Python has begun to shut down.
time.sleep(1)
