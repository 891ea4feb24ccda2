"""Plain PyTorch on several processes, with gradient accumulation and resume.

torchrun --nproc-per-node 2 examples/with_torchrun.py STORE CHECKPOINT
"""

import torch
import torch.distributed as dist
from tiny import SEQ_LENGTH, arguments, tiny_model
from torch.nn.parallel import DistributedDataParallel

import lm_dataloader as lmdl

args = arguments()
dist.init_process_group("gloo")

dataset = lmdl.LMDataset(args.store, SEQ_LENGTH, mode="fit")
model = DistributedDataParallel(tiny_model(dataset))
loader = lmdl.Loader(dataset, batch_size=2, global_batch_size=8, model=model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

parts, file = {"model": model, "optimizer": optimizer, "loader": loader}, args.checkpoint / "state.pt"
if file.exists():
    for name, state in torch.load(file).items():
        parts[name].load_state_dict(state)

while loader.step < args.steps:
    for number, batch in enumerate(loader, 1):
        # Every target of the step weighs the same. DDP takes the mean over ranks, which the division undoes.
        batch["num_items_in_batch"] = loader.num_targets() / loader.world_size
        model(**batch).loss.backward()
        if number % loader.accumulation_steps == 0:
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == args.steps:
                break

if dist.get_rank() == 0:  # The Loader's state is the same on every rank.
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
del model, parts  # A model that outlives the gloo group can hang when it is freed.
dist.destroy_process_group()
