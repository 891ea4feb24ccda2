"""torchdata's StatefulDataLoader, for code that is built around one.

torchrun --nproc-per-node 2 examples/with_torchdata.py STORE CHECKPOINT
"""

import torch
import torch.distributed as dist
from tiny import SEQ_LENGTH, arguments, tiny_model
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import lm_dataloader as lmdl

args = arguments()
dist.init_process_group("gloo")

dataset = lmdl.LMDataset(args.store, SEQ_LENGTH, mode="fit")
model = DistributedDataParallel(tiny_model(dataset))
loader = lmdl.Loader(dataset, batch_size=4, model=model)
batches = StatefulDataLoader(loader.as_dataset(), batch_size=None)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

parts, file = {"model": model, "optimizer": optimizer, "batches": batches}, args.checkpoint / "state.pt"
if file.exists():
    for name, state in torch.load(file).items():
        parts[name].load_state_dict(state)

while loader.step < args.steps:
    for batch in batches:
        batch["num_items_in_batch"] = loader.num_targets() / loader.world_size
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if loader.step >= args.steps:
            break

if dist.get_rank() == 0:
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
del model, parts  # A model that outlives the gloo group can hang when it is freed.
dist.destroy_process_group()
