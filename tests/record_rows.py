"""Runs an example, and appends each batch that its model trains on to a file for this rank.

record_rows.py LOG EXAMPLE [ARGUMENTS...]
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

# Lightning's launcher runs this file again for each further rank, with the arguments that are left here.
if "RECORDED_EXAMPLE" not in os.environ:
    os.environ.update(RECORDED_LOG=sys.argv.pop(1), RECORDED_EXAMPLE=sys.argv.pop(1))
example = Path(os.environ["RECORDED_EXAMPLE"])
log = Path(os.environ["RECORDED_LOG"] + os.environ.get("LOCAL_RANK", "0"))


def record(module, inputs):
    if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():  # Not when a Loader tries the model.
        with log.open("a") as file:
            print(json.dumps(inputs[0].tolist()), file=file)


torch.nn.modules.module.register_module_forward_pre_hook(record)
sys.path.insert(0, str(example.parent))
kept = {"__name__": "__main__", "__file__": str(example)}  # Its model is freed only after the wait.
exec(compile(example.read_text(), example, "exec"), kept)
# Gloo's threads need the GIL to free their last tensors, and abort the process if Python has begun to shut down.
time.sleep(1)
